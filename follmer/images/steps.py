"""Choosing an image model's solver, steps and precision, by measuring each against a fine solve."""

from dataclasses import replace

import numpy as np

from follmer.engine.model import Solver
from follmer.engine.options import Options
from follmer.engine.solvers import solver_table
from follmer.images.model import ImageModel
from follmer.images.sampling import gathered, image_chunks
from follmer.train.solver_search import cheapest_solver

# See `Probe.distance`. An image that is slightly off is still a plausible one, so this is far looser than a
# table's limit.
ERROR_LIMIT = 0.1
# But where a channel has this few levels, one wrong pixel shows as a speck.
_COARSE_LEVELS = 8
_COARSE_LIMIT = 0.01
_EVALUATIONS = (4, 6, 8, 10, 12, 16, 20)
_FINE_STEPS = 32
_PROBE_DRAWS = 4
_PROBE_ROWS = (2, 16)  # the fewest and the most
_PROBE_VALUES = 1 << 16


class Probe:
    """A few images of a flow, finely solved."""

    def __init__(self, model: ImageModel, given: np.ndarray, seed: int, device: str) -> None:
        count = np.clip(_PROBE_VALUES // (_PROBE_DRAWS * np.prod(model.shape)), *_PROBE_ROWS)
        self.given = given[np.random.default_rng(seed).integers(len(given), size=count)]
        self.seed = seed
        self.options = Options(backend="cpu" if device == "cpu" else "torch")
        self.truth = self._images(_solved_by(model, "midpoint", _FINE_STEPS, False))
        self.spread = float(np.sqrt(self.truth.var(axis=1, ddof=1).mean())) + 1e-30

    def distance(self, model: ImageModel) -> float:
        """An image's root mean square error, on average, over the spread of the images of one condition."""
        return float(np.sqrt(((self._images(model) - self.truth) ** 2).mean(axis=2)).mean() / self.spread)

    def _images(self, model: ImageModel) -> np.ndarray:
        chunks = image_chunks(model, self.given, _PROBE_DRAWS, self.seed, self.options)
        images = gathered(model, len(self.given), _PROBE_DRAWS, chunks).reshape(-1, model.shape[2])
        return model.response.standardised(images).reshape(len(self.given), _PROBE_DRAWS, -1)


def choose_solver(model: ImageModel, given: np.ndarray, seed: int, device: str) -> Solver:
    """The cheapest solver within the limit on some of these rows, or else the best of 20 evaluations."""
    probe = Probe(model, given, seed, device)
    coarse = any(1 < len(levels) <= _COARSE_LEVELS for levels in model.response.levels)
    limit = _COARSE_LIMIT if coarse else ERROR_LIMIT

    def measured(name: str, steps: int, half_precision: bool) -> Solver:
        trial = _solved_by(model, name, steps, half_precision)
        return replace(trial.solver, error=probe.distance(trial))

    return cheapest_solver(_EVALUATIONS, measured, lambda solver: solver.error < limit)


def _solved_by(model: ImageModel, name: str, steps: int, half_precision: bool) -> ImageModel:
    return replace(
        model,
        solver=Solver(name, steps, solver_table(name, steps, True, model.time_range), half_precision, 0.0),
    )
