"""What follows the location-scale network, in one launch: on one row, numpy's calls take far longer."""

import numpy as np

from follmer.kernels.cpu.compiled import Kernel

KERNEL = Kernel("rows", "finish_rows")


def finish_rows(
    summary: np.ndarray, reach: np.ndarray, offset: np.ndarray, unit: np.ndarray,
    features: np.ndarray, centre: np.ndarray, spread: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # fmt: skip
    """The conditions, in float32, then the location and scale, in float64: each (replicates, rows, ·).

    A condition is the row's features, then its summary less `centre`, over `spread`. The location is
    `offset + unit·μ`, with μ as in `training_spec.mean_link`, and the scale is `unit·s`.

    `summary` is (replicates, rows, 2·targets), `features` is (rows, width), and `centre` and `spread` are
    (replicates, 2·targets), all float32. The rest are (targets,), float64. All are C-contiguous.
    """
    (replicates, rows, outputs), width = summary.shape, features.shape[1]
    conditions = np.empty((replicates, rows, width + outputs), np.float32)
    both = np.empty((2, replicates, rows, outputs // 2))
    KERNEL(
        summary,
        replicates,
        rows,
        outputs // 2,
        reach,
        offset,
        unit,
        features,
        width,
        centre,
        spread,
        conditions,
        both,
    )
    return conditions, both[0], both[1]
