"""Choosing between the fused kernel and the stepped path."""

from follmer.kernels.gpu.batches import GpuSampler
from follmer.kernels.gpu.discovery import find_device
from follmer.kernels.gpu.layout import Layout
from follmer.kernels.sampling_spec import Flow


def gpu_sampler(flow: Flow, half_precision: bool) -> GpuSampler:
    """`half_precision` multiplies in float16 and adds in float32. Otherwise all is as exact as float32."""
    card = find_device()
    # These import Triton, which is only now known to be there.
    from follmer.kernels.gpu.fused import FusedFlow
    from follmer.kernels.gpu.stepped import SteppedFlow

    layout, precision = Layout.of(flow.field, half_precision), "float16" if half_precision else "float32"
    fused = card.fused_products and layout.fits(card.shared_limit)
    run = FusedFlow(flow, layout, card) if fused else SteppedFlow(flow, half_precision, card)
    card.synchronize()  # callers on other streams must find the weights in place
    return GpuSampler(f"{card.name} {'fused' if fused else 'stepped'} {precision}", card, flow.targets, run)
