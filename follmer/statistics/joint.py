"""The joint density of several targets: their marginals times the flow's copula (Sklar's theorem)."""

import numpy as np

from follmer.engine.density import state_log_density
from follmer.engine.laws import RowLaws
from follmer.engine.model import Model
from follmer.errors import FollmerError
from follmer.statistics import normal

# The copula is averaged over the cell of probabilities that give a discrete outcome, on a Korobov lattice.
# Its points would be too sparse in more dimensions.
_LATTICE = (np.arange(101)[:, None] * [1, 40, 85] % 101 + 0.5) / 101
MOST_DISCRETE = _LATTICE.shape[1]
_FINE_GRID = 0.02  # of a target's unit: so narrow a cell's middle stands for it
_LEAST_CHANCE = 1e-15
_LEAST_STEPS = 8
_NUDGE = 1e-3


def lacks_density(model: Model) -> str | None:
    """Why a model of several targets has no `log_prob`, if it has none."""
    if model.kind == "generator":
        return "a distilled generator of several targets has no density; use the model that it came from"
    if (count := int(_discrete(model).sum())) > MOST_DISCRETE:
        return (
            f"a joint log_prob allows {MOST_DISCRETE} targets with point masses or a coarse grid, "
            f"and this model has {count}; judge it by the energy score"
        )
    return None


def require_density(model: Model) -> None:
    if reason := lacks_density(model):
        raise FollmerError(reason)


def points_a_row(model: Model) -> int:
    return len(_LATTICE) if _discrete(model).any() else 1


def log_copula(row_laws: RowLaws, limits: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """(replicates, rows), from each target's P(Y < y) and P(Y ≤ y) under its `RowLaws.marginal`."""
    model, options = row_laws.model, row_laws.options
    low, high = (
        np.nan_to_num(np.stack(ends, axis=-1), nan=0.5)[:, :, None] for ends in zip(*limits, strict=True)
    )
    discrete = np.flatnonzero(_discrete(model))
    shares = np.full((points_a_row(model), model.targets), 0.5)
    shares[:, discrete] = _LATTICE[: len(shares), : len(discrete)]
    scores = normal.quantile((low + shares * (high - low)).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))
    scores[..., computed(model)] = 0
    steps = options.steps or max(_LEAST_STEPS, 3 * len(model.solver.table) // 2)

    found = -normal.log_density(scores).sum(axis=-1)
    for replicate, own in enumerate(scores):
        states = own.copy()
        for target in range(model.targets if model.margins is not None else 0):
            assert model.margins is not None
            inverse = model.margins[replicate, target].inverse
            states[..., target] = inverse(own[..., target])
            rise = inverse(own[..., target] + _NUDGE) - inverse(own[..., target] - _NUDGE)
            found[replicate] += np.log(rise / (2 * _NUDGE))
        conditions = row_laws.rows.conditions[replicate % len(row_laws.rows.conditions)].repeat(
            own.shape[1], axis=0
        )
        field = model.field.select(slice(replicate, replicate + 1))
        states = states.reshape(-1, model.targets)
        densities = state_log_density(field, model.time_range, steps, conditions, states, options)
        found[replicate] += densities.reshape(own.shape[:2])
    return np.logaddexp.reduce(found, axis=-1) - np.log(found.shape[-1])


def computed(model: Model) -> np.ndarray:
    """(targets,), bool: those that follow from the others, and so add nothing to the density."""
    return np.zeros(model.targets, bool) if model.relations is None else model.relations.computed


def _discrete(model: Model) -> np.ndarray:
    response = model.response
    steps = np.array([support.step / support.divisor * support.counted for support in response.supports])
    massed = np.array([len(support.masses) + len(support.plateaus) > 0 for support in response.supports])
    return (massed | (steps > _FINE_GRID * response.unit)) & ~computed(model)
