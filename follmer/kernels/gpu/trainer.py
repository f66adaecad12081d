"""Choosing between the fused trainer and stacked torch."""

from follmer.kernels.contract import Network
from follmer.kernels.gpu.sampler import find_card
from follmer.kernels.gpu.training.layout import Layout
from follmer.kernels.lesson import Lesson, Member, Trainer
from follmer.kernels.reference_trainer import ReferenceTrainer


def gpu_trainer(lesson: Lesson, members: list[Member], start: Network) -> Trainer:
    """Raises BackendUnavailable where there is neither a card nor the interpreter."""
    card = find_card()
    if not Layout.of(start).holds(lesson):
        return ReferenceTrainer(lesson, members, start, str(card.device))
    # This imports Triton, which is only now known to be there.
    from follmer.kernels.gpu.training.fused import FusedTrainer

    return FusedTrainer(lesson, members, start, card)
