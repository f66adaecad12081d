"""Predictive checks: statistics of the outcomes, set against what the model says they should be.

Each kind of check gets an equal part of one chance of a false alarm, and shares it among its members
(a weighted Bonferroni correction). So a right model raises no finding in 19 evaluations of 20, however many
checks there are. A check is *off* if it is outside its range, and by enough to matter.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from follmer.statistics.chance import share_range, simulated_range
from follmer.statistics.segments import Segments, segment_sums

FALSE_ALARM = 0.05
LEAST_DRAWS = 200  # fewer simulated totals than this say too little of their range
FIFTHS = ("lowest", "second", "middle", "fourth", "highest")

_KINDS = 8  # total, fifth, mass, values, tail, extreme, coverage and skill; `by` adds one
_TAILS = (0.99, 0.999)
_COVERAGES = (0.5, 0.9)
_COUNTED_DRAWS = 100  # a row, for shares: their error is then a hundredth of the outcomes' variance
_MASS_SHARE = 0.005  # the least share, of outcomes or of draws, that makes a value worth a check
_MASS_TIES = 5
_SHOWN_MASSES = 5

# What is too small to matter, however many rows make it certain.
_SHARE_TOLERANCE = 0.1  # of the share, or of its complement
_POINTS_TOLERANCE = 0.02  # or this much of all rows
_VALUES_TOLERANCE = 0.1  # of all rows, since copied rows also repeat values
_SPREAD_TOLERANCE = 0.1  # of a row's standard deviation, for a mean
_SIZE_TOLERANCE = 0.05  # or this much of the outcomes' size


@dataclass(frozen=True)
class Check:
    kind: str
    subject: str  # in words
    observed: float
    predicted: float
    low: float  # the range of chance
    high: float
    off: bool
    is_share: bool

    def texts(self) -> tuple[str, str, str]:
        """The observed value, the predicted one and the range, to the digits that the range can tell."""
        values = np.array([self.observed, self.predicted, self.low, self.high]) * (
            100 if self.is_share else 1
        )
        gap = values[3] - values[2] or np.abs(values[:2]).max() or 1
        decimals = 2 - self.is_share - int(np.floor(np.log10(gap)))
        plain = decimals < 9 and np.abs(values).max() < 1e15
        form = f",.{max(decimals, int(self.is_share))}f" if plain else ".6g"
        observed, predicted, low, high = (format(value + 0.0, form) + "%" * self.is_share for value in values)
        return observed, predicted, f"{low} to {high}"

    def sentence(self) -> str:
        observed, predicted, allowed = self.texts()
        return f"{self.subject} is {observed}, where the model predicts {predicted} (by chance, {allowed})."


class Checker:
    """Gathers what the checks of one target need from draws that pass by in chunks."""

    def __init__(
        self,
        y: np.ndarray,
        weights: np.ndarray,
        means: np.ndarray,
        pilot: np.ndarray,
        segments: Segments | None,
        alpha: float,
    ) -> None:
        """`y`, `weights` and `means` are (rows,), and `pilot` is a few draws from all over the table."""
        self.y = y
        self.weights = weights
        self.means = means
        self.segments = segments
        self.alpha = alpha / (_KINDS + (segments is not None))
        self.pit = np.empty(len(y))
        self.variances = np.empty(len(y))
        # Values match if they differ only by rounding, as a multiple of a grid's step and its decimal may.
        self.slack = 1e-10 * np.ptp(y) + 4 * np.spacing(np.abs(y).max())
        frequent = np.union1d(_frequent(y), _frequent(pilot))
        self.masses = frequent[np.diff(frequent, prepend=-np.inf) > self.slack]
        self.seen = np.unique(y[::2])  # looked for in the other rows, which are independent of these
        self.shares = np.zeros(len(self.masses) + 3)

        order = np.argsort(means, kind="stable")
        fifths = np.empty(len(y), np.int64)
        fifths[order] = (np.cumsum(weights[order]) - weights[order] / 2) * len(FIFTHS) // weights.sum()
        self.splits = [(fifths.clip(max=len(FIFTHS) - 1), len(FIFTHS))]
        if segments is not None:
            self.splits.append((segments.codes, len(segments.labels)))
        self.simulated = [np.zeros((count, 1)) for _, count in self.splits]

    def add(self, rows: slice, draws: np.ndarray, pit: np.ndarray) -> None:
        """`draws` is (rows, draws)."""
        self.pit[rows] = pit
        self.variances[rows] = draws.var(axis=1)
        self.shares += self._shares(rows, draws[:, :_COUNTED_DRAWS])
        weighted = draws * self.weights[rows, None]
        self.simulated = [
            sums + segment_sums(weighted, codes[rows], count)
            for sums, (codes, count) in zip(self.simulated, self.splits, strict=True)
        ]

    def checks(self) -> list[Check]:
        total = self._mean("total", "The total", slice(None), self.simulated[0].sum(axis=0), self.alpha)
        return [total, *self._values(), *self._levels(), *self._fifths(), *self._segments()]

    def _shares(self, rows: slice, values: np.ndarray) -> np.ndarray:
        """The weight of (rows, draws) on each mass, on seen values, and beyond each extreme outcome."""
        weights = self.weights[rows] / values.shape[1]
        places = self._places(self.masses, values)
        on_masses = np.bincount(places.ravel(), weights.repeat(values.shape[1]), len(self.masses) + 1)[:-1]
        odd = slice(1 - rows.start % 2, None, 2)
        on_seen = weights[odd] @ (self._places(self.seen, values[odd]) < len(self.seen)).sum(axis=1)
        beyond = (values > self.y.max() + self.slack, values < self.y.min() - self.slack)
        return np.append(on_masses, [on_seen, *(weights @ side.sum(axis=1) for side in beyond)])

    def _places(self, listed: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Each value's place in a sorted list, or the list's length if it is not there."""
        places = np.searchsorted(listed, values - self.slack)
        return np.where(np.append(listed, np.inf)[places] <= values + self.slack, places, len(listed))

    def _values(self) -> Iterator[Check]:
        weights = self.weights
        whole = self.weights.sum()
        observed = self._shares(slice(0, None), self.y[:, None])
        least = 0.5 / (_COUNTED_DRAWS * len(weights))  # what no draw hit may still be this likely
        largest = np.argsort(-np.maximum(observed, self.shares)[:-3], kind="stable")[:_SHOWN_MASSES]
        for at, value in enumerate(self.masses):
            predicted = self.shares[at] / whole
            # The outcomes choose some of these, so the chance is shared among all values, by probability.
            alpha = self.alpha * max(predicted, least)
            subject = f"The share of outcomes equal to {value:.12g}"
            check = _share("mass", subject, observed[at] / whole, predicted, weights, alpha, least)
            if check.off or at in largest:
                yield check
        if observed[-3] or self.shares[-3]:
            found, predicted = (share[-3] / weights[1::2].sum() for share in (observed, self.shares))
            subject = "The share of outcomes on values that other rows also take"
            yield _share("values", subject, found, predicted, weights[1::2], self.alpha, least)
        # The chance that no outcome passes the largest is uniform under a right model, like any p-value.
        for share, words, value in zip(
            self.shares[-2:],
            ("above the largest", "below the smallest"),
            (self.y.max(), self.y.min()),
            strict=True,
        ):
            if share:
                subject = f"The share {words} outcome, {value:.6g},"
                yield _share("extreme", subject, 0.0, share / whole, weights, self.alpha)

    def _levels(self) -> Iterator[Check]:
        for level in _TAILS:
            alpha = self.alpha / (2 * len(_TAILS))
            for words, quantile, events in (
                ("above", level, self.pit > level),
                ("below", 1 - level, self.pit < 1 - level),
            ):
                subject = f"The share {words} the {100 * quantile:.4g}% quantile"
                observed = np.average(events, weights=self.weights)
                yield _share("tail", subject, observed, 1 - level, self.weights, alpha)
        for level in _COVERAGES:
            yield self._coverage("coverage", "", slice(None), level, self.alpha / len(_COVERAGES))

    def _fifths(self) -> Iterator[Check]:
        codes = self.splits[0][0]
        if len(np.unique(codes)) == len(FIFTHS):
            for code, word in enumerate(FIFTHS):
                subject = f"The mean in the {word} fifth of predicted means"
                simulated = self.simulated[0][code]
                yield self._mean("fifth", subject, codes == code, simulated, self.alpha / len(FIFTHS))

    def _segments(self) -> Iterator[Check]:
        if (segments := self.segments) is None:
            return
        alpha = self.alpha / (2 * len(segments.labels))
        for code, label in enumerate(segments.labels):
            rows = segments.codes == code
            where = f" where {segments.name} is {label}"
            yield self._mean("segment mean", f"The mean{where}", rows, self.simulated[1][code], alpha)
            yield self._coverage("segment coverage", where, rows, _COVERAGES[-1], alpha)

    def _coverage(self, kind: str, where: str, rows: slice | np.ndarray, level: float, alpha: float) -> Check:
        observed = np.average(np.abs(2 * self.pit[rows] - 1) <= level, weights=self.weights[rows])
        subject = f"The {level:.0%} interval's coverage{where}"
        return _share(kind, subject, observed, level, self.weights[rows], alpha)

    def _mean(
        self, kind: str, subject: str, rows: slice | np.ndarray, simulated: np.ndarray, alpha: float
    ) -> Check:
        weights = self.weights[rows]
        unit = 1.0 if kind == "total" else weights.sum()
        observed = weights @ self.y[rows] / unit
        predicted = weights @ self.means[rows] / unit
        low, high = simulated_range(simulated / unit, alpha)
        tolerance = min(
            _SPREAD_TOLERANCE * (weights @ np.sqrt(self.variances[rows])),
            _SIZE_TOLERANCE * (weights @ np.abs(self.y[rows])),
        )
        rounding = 1e-11 * abs(observed)
        off = not low <= observed <= high and abs(observed - predicted) > tolerance / unit + rounding
        return Check(kind, subject, float(observed), float(predicted), low, high, bool(off), False)


def _share(
    kind: str,
    subject: str,
    observed: float,
    predicted: float,
    weights: np.ndarray,
    alpha: float,
    least: float = 0.0,
) -> Check:
    low, high = share_range(float(np.clip(predicted, least, 1 - least)), weights, alpha)
    tolerance = min(_SHARE_TOLERANCE * min(predicted, 1 - predicted), _POINTS_TOLERANCE)
    tolerance = _VALUES_TOLERANCE if kind == "values" else tolerance
    off = not low - 1e-9 <= observed <= high + 1e-9 and abs(observed - predicted) > tolerance
    return Check(kind, subject, float(observed), float(predicted), low, high, bool(off), True)


def _frequent(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts >= max(_MASS_TIES, _MASS_SHARE * values.size)]
