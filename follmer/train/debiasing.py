"""Taking the bias of regularisation out of averages and effects.

Averages are taken of `m(x) + s(x)·φ(x)·δ`, where `φ` is a basis, `s` is `headroom`, and `δ` leaves the
residuals uncorrelated with `φ`. That is the augmented, doubly robust estimator whose balancing weights are
linear in `φ`: what bias remains is the product of the errors in `m` and in those weights. `δ` does not depend
on which rows are asked about later, so no training row need be kept.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.conditioner import Conditioned
from follmer.engine.debiasing import Basis, headroom
from follmer.engine.laws import RowLaws, rows_per_chunk
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.statistics.summaries import law_means
from follmer.tables.training import TrainingSet
from follmer.train.policy import DEBIASING as POLICY


@dataclass(frozen=True, eq=False)
class ResidualRegression:
    """The parts of a ridge regression on the training rows that every replicate shares."""

    basis: Basis
    inverses: np.ndarray  # (targets, terms, terms): of the penalised Gram matrices
    weights: np.ndarray  # (rows, 1), with mean 1
    fitted_means: np.ndarray  # (rows, targets)
    probed: np.ndarray  # the rows at which a replicate's means are found
    probed_means: np.ndarray  # (probed, targets)
    chances: np.ndarray  # (probed, 1): the chance that each had of being one

    def coefficients(self, features: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Of the fit's residuals: from (datasets, rows, targets) to (datasets, terms, targets)."""
        return self._solved(self.basis.sums(features, self.weights * (y - self.fitted_means)))

    def retrained(self, features: np.ndarray, y: np.ndarray, model: Model, options: Options) -> np.ndarray:
        """Of each replicate's residuals on its own `y`.

        Its means differ from the fit's by far less than the noise, so a sample of rows shows the difference.
        """
        probed = features[self.probed]
        moved = np.stack([_means(model.select(at), probed, options) for at in range(model.replicates)])
        moved -= self.probed_means
        sums = self.basis.sums(probed, moved * self.weights[self.probed] / self.chances)
        return self.coefficients(features, y) - self._solved(sums)

    def _solved(self, sums: np.ndarray) -> np.ndarray:
        return np.einsum("tab,dbt->dat", self.inverses, sums)


def residual_regression(model: Model, data: TrainingSet, options: Options, seed: int) -> ResidualRegression:
    """`model` is the fit to `data`."""
    features = data.features
    weights = np.ones(len(features)) if data.weights is None else data.weights / data.weights.mean()
    basis, penalties = choose_basis(features)
    penalties *= _rows_a_unit(basis, features, data.groups) / len(features)
    means = _means(model, features, options)
    inverses, leverage = np.zeros((model.targets, len(basis), len(basis))), np.zeros(len(features))
    for inverse, own in zip(inverses, weights * headroom(model.response, means).T, strict=True):
        gram = np.zeros_like(inverse)
        for rows, terms in basis.chunks(features):
            gram += terms.T @ (own[rows, None] * terms)
        sizes = np.diag(gram)
        inverse[:] = np.linalg.inv(gram + np.diag(np.where(sizes > 0, penalties * sizes, 1)))
        for rows, terms in basis.chunks(features):
            leverage[rows] += own[rows] * (terms @ inverse * terms).sum(axis=1)

    # Sampling by leverage keeps the rows of rare categories.
    shares = (leverage / max(leverage.sum(), 1) + 1 / len(features)) / 2
    chances = np.minimum(1, POLICY.probed_rows * shares + (len(features) <= POLICY.probed_rows))
    probed = np.flatnonzero(np.random.default_rng(seed).random(len(features)) < chances)
    probed_means = _means(model, features[probed], options)
    return ResidualRegression(
        basis, inverses, weights[:, None], means, probed, probed_means, chances[probed, None]
    )


def chunked_laws(model: Model, rows: Conditioned, options: Options, draws: int) -> Iterator[RowLaws]:
    size = rows_per_chunk(model, draws, options)
    for start in range(0, len(rows.features), size):
        own = slice(start, start + size)
        terms = None if rows.terms is None else rows.terms[..., own]
        yield RowLaws(
            model,
            options,
            replace(
                rows,
                features=rows.features[own],
                outputs=rows.outputs[:, own],
                terms=terms,
                given=None if rows.given is None else rows.given[own],
            ),
        )


def row_means(model: Model, rows: Conditioned, options: Options) -> np.ndarray:
    """(rows, targets), for a model of one replicate.

    Several targets take a few antithetic draws, the same in every call. Their errors average out over rows.
    """
    rng = np.random.default_rng(0)
    means = []
    for laws in chunked_laws(model, rows, options, 2 * POLICY.pairs):
        if model.targets == 1:
            means.append(law_means(laws)[0, :, None])
        else:
            noise = rng.standard_normal((1, len(laws.rows.features), POLICY.pairs, model.targets), np.float32)
            means.append(laws.at(np.concatenate([noise, -noise], axis=2))[0].mean(axis=1))
    return np.concatenate(means)


def _means(model: Model, features: np.ndarray, options: Options) -> np.ndarray:
    return row_means(model, model.conditioner(features, model.response, options.threads), options)


def leading_columns(features: np.ndarray) -> np.ndarray:
    """The columns that vary: first those with two common values, as a treatment has, then by variance."""
    low, high = features.min(axis=0), features.max(axis=0)
    lowest, highest = (features == low).mean(axis=0), (features == high).mean(axis=0)
    treatment = (lowest + highest > 1 - 1e-12) & (np.minimum(lowest, highest) >= POLICY.least_share)
    order = np.lexsort([-features.var(axis=0, dtype=np.float64).round(1), ~treatment])
    return order[(low < high)[order]]


def choose_basis(features: np.ndarray) -> tuple[Basis, np.ndarray]:
    """Linear terms, then linear splines and products as the rows allow. Also each term's ridge penalty."""
    rows = len(features)
    linear = leading_columns(features)[: POLICY.linear_terms]
    ramps = [(column, features[:, column].min(), features[:, column].max()) for column in linear]
    sample = features[:: max(1, rows // POLICY.probed_rows)]
    curved = [column for column in linear if len(np.unique(sample[:, column])) > 2]
    allowed = min(rows // POLICY.rows_a_term, POLICY.curved_terms)
    bins = min(round(rows ** (1 / 3) / 2), POLICY.bins, allowed // max(len(curved), 1))
    for column in curved if bins > 1 else ():
        knots = np.unique(np.quantile(sample[:, column], np.linspace(0, 1, bins + 1), method="nearest"))
        ramps += [(column, *ends) for ends in itertools.pairwise(knots)]
    pairs = list(itertools.combinations(range(min(len(linear), POLICY.interacting_columns)), 2))[:allowed]

    columns, low, high = np.array(ramps, np.float64).reshape(-1, 3).T
    centre = [features[:, column].clip(*ends).mean(dtype=np.float64) for column, *ends in ramps]
    basis = Basis(
        columns.astype(np.int64),
        low.astype(np.float32),
        high.astype(np.float32),
        np.array(centre, np.float32),
        np.array(pairs, np.int64).reshape(-1, 2),
    )
    penalties = np.full(len(basis), POLICY.curved_penalty)
    penalties[: 1 + len(linear)] = [0, *[POLICY.linear_penalty] * len(linear)]
    return basis, penalties


def _rows_a_unit(basis: Basis, features: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each term, the rows that make one independent observation: a group's, if it is constant in each."""
    if groups is None:
        return np.ones(len(basis))
    groups = groups % POLICY.probed_rows  # bounds the memory; it changes little, as terms are nearly centred
    totals, squares = np.zeros((groups.max() + 1, len(basis))), np.zeros(len(basis))
    for rows, terms in basis.chunks(features):
        np.add.at(totals, groups[rows], terms)
        squares += (terms**2).sum(axis=0)
    return np.maximum(1, (totals**2).sum(axis=0) / np.maximum(squares, 1e-300))
