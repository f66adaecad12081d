"""Finding the linear equalities and the orderings that hold among the targets in every row.

A *form* is a row of a constant and a weight for each target. As an inequality, it is never negative.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from follmer.engine.relations import EQUAL, LOWER, UPPER, Relations
from follmer.engine.response import Response
from follmer.kernels.law_spec import Support
from follmer.tables.training import TrainingSet
from follmer.train.examples import Examples
from follmer.train.policy import RELATIONS

_PURPOSE = 21
_NEGLIGIBLE = 1e-9  # of a form's largest term: what cancellation leaves


def learn_relations(data: TrainingSet, supports: Sequence[Support]) -> tuple[Relations | None, list[str]]:
    """The relations among the targets, if they have any, and each in words."""
    y, names = data.targets, data.target_names
    rows, targets = y.shape
    varied = np.flatnonzero((y != np.median(y, axis=0)).sum(axis=0) >= RELATIONS.evidence)
    if len(varied) < 2 or rows < 2 * (targets + RELATIONS.evidence):
        return None, []
    steps = np.array([support.step / support.divisor for support in supports])
    counted = np.array([support.counted for support in supports])
    spread = np.abs(y - np.median(y, axis=0)).mean(axis=0)
    rounding = np.where(counted, 0, steps / 2) + RELATIONS.precision * spread

    equalities = _equalities(y, varied, rounding)
    if (
        not equalities
    ):  # shares written to a few digits look like counts, and their sum is off by a step or so
        coarse = rounding + np.where(
            counted & (steps < np.minimum(1, RELATIONS.coarsest * spread)), steps / 2, 0
        )
        equalities = _equalities(y, varied, rounding := coarse)
    orderings = _orderings(y, varied, steps)
    if not equalities and not orderings:
        return None, []

    # A value that must move takes its limit's grid, so the coarsest grids come first.
    coarseness = np.where([len(support.values) for support in supports], np.inf, steps)
    free = [at for at in np.argsort(-coarseness, kind="stable").tolist() if at not in equalities]
    slack = rounding + sum((np.abs(form[1:]) @ rounding for form in equalities.values()), 0.0)
    response = Response(names, False, np.zeros(targets), spread, tuple(supports))
    limits = _Elimination(y, response, spread).limits(free, equalities, orderings)
    words = [f"{names[target]} = {_spelt(form, names)}" for target, form in equalities.items()]
    words += [
        f"{names[form[1:].argmin()]} {'<' if form[0] else '≤'} {names[form[1:].argmax()]}"
        for form in orderings
    ]
    return Relations(np.array(limits), slack), words


def decoupled(examples: Examples, relations: Relations | None) -> Examples:
    """The examples with plain noise for each computed target, which spares the field a law of no width."""
    if relations is None:
        return examples
    targets = examples.targets.copy()
    widths = examples.widths.copy()
    computed = relations.computed
    noise = examples.generator(_PURPOSE).standard_normal((examples.rows, computed.sum()))
    targets[..., computed] = 0.5 if examples.probit else noise
    widths[..., computed] = examples.probit
    return replace(examples, targets=targets, widths=widths)


def _values(forms: np.ndarray, y: np.ndarray) -> np.ndarray:
    return forms[..., 0] + y @ forms[..., 1:].T


def _sample(y: np.ndarray) -> np.ndarray:
    return y[:: -(-len(y) // max(RELATIONS.sample_rows, 4 * y.shape[1]))]


def _equalities(y: np.ndarray, varied: np.ndarray, rounding: np.ndarray) -> dict[int, np.ndarray]:
    """For each target to be computed, its form in those that are not."""
    centred = y[:, varied] - y[:, varied].mean(axis=0)
    deviations = centred.std(axis=0)
    _, sizes, directions = np.linalg.svd(np.linalg.qr(centred / deviations, mode="r"))
    noise = (rounding[varied] / deviations).max() + RELATIONS.digits * np.abs(y[:, varied] / deviations).max()
    for count in range(np.count_nonzero(sizes[1:] / len(y) ** 0.5 <= noise), 0, -1):
        # Pivoting picks the widest terms, which the errors of the others disturb the least.
        from scipy.linalg import qr

        computed = varied[qr(directions[-count:], mode="r", pivoting=True)[1][:count]].tolist()
        forms = {}
        for target in sorted(computed):
            if (form := _exact_form(y, target, np.setdiff1d(varied, computed), rounding)) is None:
                break
            forms[target] = form
        else:
            return forms
    return {}


def _exact_form(y: np.ndarray, target: int, others: np.ndarray, rounding: np.ndarray) -> np.ndarray | None:
    """The form with the fewest digits that gives this target in every row."""

    def regression(columns: np.ndarray) -> np.ndarray:
        centred = y[:, columns] - y[:, columns].mean(axis=0)
        weights = np.zeros(y.shape[1])
        sizes = centred.std(axis=0)
        weights[columns] = np.linalg.lstsq(centred / sizes, y[:, target] - y[:, target].mean())[0] / sizes
        return weights

    fitted = regression(others)
    fitted = regression(np.flatnonzero(np.abs(fitted) * y.std(axis=0) > rounding[target] / 4))
    errors = rounding + RELATIONS.digits * np.abs(y)
    # Fewer digits must not leave much more than the regression does.
    least = np.ptp(y[:, target] - y @ fitted) + RELATIONS.digits * y[:, target].std()
    for weights in (fitted.round(digits) for digits in (*range(5), 18)):
        rest = y[:, target] - y @ weights
        allowed = errors[:, target] + errors @ np.abs(weights)
        for constant in (rest.mean().round(digits) for digits in (*range(5), 18)):
            if (np.abs(rest - constant) <= np.minimum(allowed, 2 * least)).all():
                return np.concatenate([[constant], weights]) + 0.0
    return None


def _orderings(y: np.ndarray, varied: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
    """Those that independent targets would often have broken, less those that follow from the rest."""
    targets = y.shape[1]
    ordered = np.sort(y, axis=0)
    under = np.zeros((targets, targets), bool)
    for low in varied:
        for high in varied[(y[:64, low, None] <= y[:64, varied]).all(axis=0)]:
            gaps = y[:, high] - y[:, low]
            if gaps.min() >= 0 and gaps.max() > 0:
                expected = ordered[:, high].searchsorted(ordered[:, low]).mean()
                under[low, high] = expected >= RELATIONS.evidence
    forms = []
    for low, high in np.argwhere(under & (under.astype(np.float32) @ under == 0)):
        form = np.zeros(1 + targets)
        form[[1 + low, 1 + high]] = -1, 1
        if steps[low] == steps[high] and (y[:, high] - y[:, low]).min() > steps[low] / 2:
            form[0] = -steps[low]
        forms.append(form)
    return forms


class _Elimination:
    """Fourier-Motzkin elimination, from the last target to the first."""

    def __init__(self, y: np.ndarray, response: Response, spread: np.ndarray) -> None:
        self.y = _sample(y)
        self.response = response
        self.spread = spread

    def limits(
        self, free: list[int], equalities: dict[int, np.ndarray], orderings: list[np.ndarray]
    ) -> list[np.ndarray]:
        found: list[np.ndarray] = []
        forms = orderings
        for target in reversed([*free, *equalities]):
            own = [form for form in forms if form[1 + target]]
            forms = [form for form in forms if not form[1 + target]]
            if not own and target not in equalities:
                continue
            touched = any(
                np.abs(_values(form / form[1 + target], self.y)).min() <= self._tie(target) for form in own
            )
            own = [form / abs(form[1 + target]) for form in own] + self._bounds(target)
            unit = np.eye(len(self.spread) + 1)[1 + target]
            lower = [unit - form for form in own if form[1 + target] > 0]
            upper = [unit + form for form in own if form[1 + target] < 0]
            equal = [equalities[target]] if target in equalities else []
            sides = [(EQUAL, equal), (LOWER, lower), (UPPER, upper)]
            reflects = not equal and not touched
            found[:0] = [np.array([target, side, reflects, *form]) for side, some in sides for form in some]
            # What is left must leave this target room.
            pairs = [*product(lower, equal), *product(equal, upper)] if equal else [*product(lower, upper)]
            forms = self._needed(forms + [high - low for low, high in pairs])
        return found

    def _tie(self, target: int) -> float:
        """Nearer than this, a row lies on its limit."""
        return _NEGLIGIBLE * self.spread[target] + 1e-7 * float(np.median(np.abs(self.y[:, target])))

    def _bounds(self, target: int) -> list[np.ndarray]:
        unit = np.eye(len(self.spread))[target]
        ends = ((1, self.response.lower[target]), (-1, self.response.upper[target]))
        return [sign * np.concatenate([[-end], unit]) for sign, end in ends if np.isfinite(end)]

    def _needed(self, forms: list[np.ndarray]) -> list[np.ndarray]:
        """Without repeats or what the bounds imply, and if many remain, those that the rows come nearest."""
        kept = {}
        for form in forms:
            sizes = np.abs(form[1:]) * self.spread
            used = np.flatnonzero(sizes > _NEGLIGIBLE * sizes.max())
            weights = form[1 + used]
            ends = np.where(weights > 0, self.response.lower[used], self.response.upper[used])
            if len(used) and form[0] + weights @ ends < -_NEGLIGIBLE * sizes.max():
                form = np.r_[form[0], np.isin(np.arange(len(sizes)), used) * form[1:]]
                kept[((form / sizes.max()).round(9) + 0.0).tobytes()] = (
                    form,
                    _values(form, self.y).min() / sizes.max(),
                )
        nearest = sorted(kept.values(), key=lambda entry: entry[1])
        return [form for form, _ in nearest[: RELATIONS.forms_a_target * len(self.spread)]]


def _spelt(form: np.ndarray, names: Sequence[str]) -> str:
    terms = [f"{form[0]:g}"] if form[0] else []
    for weight, name in zip(form[1:], names, strict=True):
        if weight:
            terms.append(
                f"{'+' if weight > 0 else '−'} {'' if abs(weight) == 1 else f'{abs(weight):g}·'}{name}"
            )
    return " ".join(terms).removeprefix("+ ")
