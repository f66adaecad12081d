"""How the rows of one group move together, so that a replicate's responses can do the same.

It is a Gaussian copula with random effects. The normal that drives a row's draw is the sum of its own noise,
its group's intercept, and its group's slopes times the row's features less their means in the group.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.optimize import nnls
from scipy.special import factorial, softmax

from follmer.engine.backends import get_law_sampler
from follmer.engine.laws import RowLaws
from follmer.engine.options import Options
from follmer.kernels.noise import Stream
from follmer.tables.training import TrainingSet
from follmer.train.debiasing import chunked_laws, leading_columns, row_means
from follmer.train.fit import Fit
from follmer.train.policy import DEBIASING as POLICY

_SCORES = np.linspace(-5, 5, 101)
_DEGREE = 8  # of the Hermite series


@dataclass(frozen=True, eq=False)
class RandomEffects:
    groups: np.ndarray  # (rows,), numbered from 0
    design: np.ndarray  # (rows, effects): ones, then the features that may have slopes
    variances: np.ndarray  # (effects, targets)

    def noise(self, seed: int, number: int) -> np.ndarray:
        """Replicate `number`'s standard normals, correlated within groups: (rows, targets)."""
        rng = np.random.default_rng([seed, Stream.BOOTSTRAP_DATA, number])
        effects = rng.standard_normal((self.groups.max() + 1, *self.variances.shape)) * self.variances**0.5
        shared = np.einsum("re,ret->rt", self.design, effects[self.groups])
        share = self.design**2 @ self.variances
        own = rng.standard_normal(shared.shape) * np.sqrt((1 - share).clip(0))
        return (shared + own) / np.sqrt(share.clip(1))


def effective_groups(data: TrainingSet) -> float:
    """Kish's number of equal groups that are worth as much as these. Infinite for a table without groups."""
    if data.groups is None:
        return np.inf
    sizes = np.bincount(data.groups, data.weights)
    return float(1 / ((sizes / sizes.sum()) ** 2).sum())


def learn_random_effects(fit: Fit, data: TrainingSet, groups: np.ndarray, options: Options) -> RandomEffects:
    """By the method of moments, on products of the held-out residuals of two rows of a group.

    Two responses whose normals have correlation ρ have covariance Σ aₖbₖρᵏ, where a and b are their Hermite
    coefficients (Mehler's formula). So the estimate holds for counts and yes-or-no outcomes too.
    """
    columns = data.features[:, leading_columns(data.features)[: POLICY.interacting_columns]].astype(float)
    within = columns - (_totals(columns, groups) / np.bincount(groups)[:, None])[groups]
    design = np.column_stack([np.ones(len(groups)), within[:, np.abs(within).max(axis=0, initial=0) > 1e-4]])
    variances = np.zeros((design.shape[1], fit.model.targets))
    errors = data.targets - row_means(fit.model, fit.held_out, options)
    for target in range(fit.model.targets):
        chunks = chunked_laws(fit.model, fit.held_out, options, len(_SCORES))
        series = np.concatenate([_hermite_series(laws, target) for laws in chunks])
        spread = np.sqrt((series**2).sum(axis=1))
        if not spread.any():
            continue
        spread += spread.mean()  # so that a row whose law is nearly certain cannot outweigh the rest
        series /= spread[:, None]
        first_order = _variance_components(design, series[:, 0], errors[:, target] / spread, groups)
        if mean := (design**2 @ first_order).mean():
            sizes = (series**2).mean(axis=0)
            grid = np.linspace(0, 1, 1001)
            correlation = np.interp(sizes[0] * mean, np.polyval([*sizes[::-1], 0], grid), grid)
            variances[:, target] = first_order * correlation / mean
    return RandomEffects(groups, design, variances)


def _hermite_series(laws: RowLaws, target: int) -> np.ndarray:
    """Each row's response as a function of its normal: coefficients 1 and up, as (rows, degree)."""
    values = np.empty((1, len(laws.rows.features), len(_SCORES)))
    get_law_sampler(laws.options).draw(laws.marginal(target), _SCORES[None, None].astype(np.float32), values)
    weights = softmax(-(_SCORES**2) / 2)
    polynomials = hermevander(_SCORES, _DEGREE) / np.sqrt(factorial(np.arange(_DEGREE + 1)))
    return (values[0] - (values[0] @ weights)[:, None]) * weights @ polynomials[:, 1:]


def _variance_components(
    design: np.ndarray, slopes: np.ndarray, residuals: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Non-negative least squares of rᵢrⱼ on sᵢsⱼ·dᵢₖdⱼₖ, over all pairs of different rows in a group."""

    def over_pairs(values: np.ndarray) -> np.ndarray:
        return (_totals(values, groups) ** 2).sum(axis=0) - (values**2).sum(axis=0)

    loadings = design * slopes[:, None]
    gram = np.array([over_pairs(loadings * column[:, None]) for column in loadings.T])
    sizes, directions = np.linalg.eigh(gram)
    if not (kept := sizes > 1e-9 * max(sizes[-1], 1)).any():  # no group has two rows
        return np.zeros(len(gram))
    roots = np.sqrt(sizes[kept])
    directions = directions[:, kept].T
    return nnls(roots[:, None] * directions, directions @ over_pairs(loadings * residuals[:, None]) / roots)[
        0
    ]


def _totals(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    totals = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(totals, groups, values)
    return totals
