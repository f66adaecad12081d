"""What the trainer's kernel would use on a card that need not be here.

`python -m bench speed gpu_training_resources` prints the table in docs/gpu-training.md.
TRITON_INTERPRET must be unset.
"""

from itertools import pairwise

import numpy as np
import torch
import triton

from bench.speed.gpu_resources import compile_launch, measure
from follmer.kernels.gpu.device import Device, Launch
from follmer.kernels.gpu.discovery import SHARED_LIMITS
from follmer.kernels.gpu.training.fused import FusedTrainer
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Loss, Member, TrainingProblem

# Chip, loss, hidden layers, targets and features.
CASES = (
    (90, Loss.FIELD, 2, 1, 10),
    (90, Loss.FIELD, 2, 1, 40),
    (90, Loss.CRPS, 4, 1, 800),
    (90, Loss.CRPS, 4, 16, 20),
    (80, Loss.CRPS, 4, 1, 800),
    (89, Loss.FIELD, 2, 1, 10),
)


def blank_launches(loss: Loss, layers: int, targets: int, features: int) -> tuple[Launch, Launch]:
    """The launches that learn and judge, on zeros of the right shapes."""
    inputs, y = (np.zeros((1, 1, width), np.float32) for width in (features, targets))
    problem, rows = (
        TrainingProblem(loss, inputs, y, y, np.ones(1, np.float32), batch=256),
        np.zeros(1, np.int64),
    )
    weights = tuple(
        np.zeros((1, *shape), np.float32) for shape in pairwise(problem.layer_sizes((64,) * layers))
    )
    start = Network(weights, tuple(weight[:, 0] for weight in weights))
    card = Device(torch.device("cpu"), SHARED_LIMITS[90], processors=1)
    return FusedTrainer(problem, [Member(0, 0, rows, rows)], start, card).plan(
        rows, range(1), np.ones(1), 0.1
    )


def main() -> None:
    print(f"Triton {triton.__version__}\n")
    print("| chip | loss | hidden | targets | features | registers | spill bytes | shared KiB |")
    print("| --- " * 8 + "|")
    for capability, loss, layers, targets, features in CASES:
        used = measure(compile_launch(blank_launches(loss, layers, targets, features)[0], capability))
        case = (f"sm_{capability}", loss.name.lower(), f"64 × {layers}", targets, features)
        cells = (*case, used.registers, used.spill_bytes, round(used.shared_bytes / 1024))
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
