"""Choosing between the fused trainer and stacked torch."""

from follmer.kernels.gpu.discovery import find_device
from follmer.kernels.gpu.training.layout import Layout
from follmer.kernels.reference_trainer import ReferenceTrainer
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Member, StackTrainer, TrainingProblem


def gpu_trainer(problem: TrainingProblem, members: list[Member], start: Network) -> StackTrainer:
    """Raises BackendUnavailable where there is neither a card nor the interpreter."""
    card = find_device()
    if not (card.fused_products and Layout.of(start).holds(problem)):
        return ReferenceTrainer(problem, members, start, str(card.device))
    # This imports Triton, which is only now known to be there.
    from follmer.kernels.gpu.training.fused import FusedTrainer

    return FusedTrainer(problem, members, start, card)
