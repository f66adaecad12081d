"""A field that grows with the evidence.

Most of the flow loss is noise that no field can remove, so it hardly tells a blurred law from a sharp one.
The log density of held-out rows does. A deeper field climbs a ladder of larger networks and longer runs,
each starting where the last ended, for as long as that score rises. It starts afresh, which learns thin modes
much sooner than going on from the first field does.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from follmer.engine.density import state_log_density
from follmer.engine.options import Options
from follmer.kernels.sampling_spec import TIME_INPUTS, Network
from follmer.kernels.training_spec import Member
from follmer.progress import Progress
from follmer.statistics import normal
from follmer.train.examples import Examples
from follmer.train.loop import fresh_network
from follmer.train.policy import GROWTH, Rung
from follmer.train.settings import Settings
from follmer.train.soap import enlarged, minimise, too_wide

_PURPOSE = 20
_LEAST_CHANCE = 2.0**-24  # what float32 can hold beside 1


def grown_field(
    first: Network, held: np.ndarray, examples: Examples, conditions: np.ndarray, settings: Settings,
    progress: Progress, sharp: bool,
) -> tuple[Network, float] | None:  # fmt: skip
    """A field that scores clearly better than `first`, and its score less plain noise's, or else None.

    `first` never saw the rows `held`, in which a group's rows are together. `conditions` is (rows, ·).
    Unless the law is known to be `sharp`, `first` must show that it is far from a Gaussian.
    """
    targets = first.outputs
    capped = settings.max_steps is not None or settings.objective != "angle"
    if capped or examples.rows < GROWTH.least_rows or targets > GROWTH.most_targets or too_wide(first):
        return None
    if targets == 1 and not first.weights[0][:, 1 + TIME_INPUTS :].any():
        return None
    judged = held[: min(GROWTH.judged_rows, GROWTH.judged_values // targets)]
    groups = np.arange(examples.rows) if examples.groups is None else examples.groups
    rows = np.flatnonzero(~np.isin(groups, groups[judged]))
    trainer = _Trainer(examples, conditions, settings, progress, examples.generator(_PURPOSE))
    judge = _Judge(conditions[judged], trainer.states(judged), examples.weights[judged], settings.threads)

    start = judge.scores(first)
    departure, error = judge.gain(start, _gaussian_scores(trainer.states(rows), judge.states))
    # Where there are many targets, the first field may fall short of even the Gaussian.
    shown = departure - GROWTH.lone_departure if targets == 1 else abs(departure) - GROWTH.departure
    if not (sharp or shown > error):
        return None

    best = first
    scores = start
    reached = GROWTH.rungs[0]
    gradings = GROWTH.gradings
    for rung in GROWTH.rungs:
        if examples.rows < rung.least_rows:
            break
        rung = _affordable(rung, settings.hidden or rung.hidden, first.inputs)
        fields = [trainer.cycle(None if best is first else best, rung, rows, grading) for grading in gradings]
        found = [judge.scores(field) for field in fields]
        gains = [judge.gain(own, scores)[0] for own in found]
        pick = int(np.argmax(gains))
        gradings = gradings[pick : pick + 1]
        # The first rung is too short to be sure of catching up with the first field.
        on_trust = best is first and gains[pick] > -abs(departure) / 2
        if gains[pick] > 0 or on_trust:
            best = fields[pick]
            scores = found[pick]
            reached = rung
        if gains[pick] < GROWTH.gain and not on_trust:
            break
    gain, error = judge.gain(scores, start)
    if gain - error < GROWTH.worth:
        return None
    last = replace(reached, steps=int(GROWTH.last_share * reached.steps))
    best = trainer.cycle(best, last, np.arange(examples.rows), gradings[0], GROWTH.last_share)
    return best, judge.gain(scores, normal.log_density(judge.states).sum(axis=1))[0]


def _affordable(rung: Rung, hidden: tuple[int, ...], inputs: int) -> Rung:
    """With these layers, and fewer steps where they or many inputs would make it cost more than planned."""
    planned, actual = (
        sum(a * b for a, b in pairwise(sizes)) for sizes in ((GROWTH.inputs, *rung.hidden), (inputs, *hidden))
    )
    return replace(rung, hidden=hidden, steps=math.ceil(rung.steps * min(1, planned / actual)))


@dataclass(frozen=True, eq=False)
class _Trainer:
    examples: Examples
    conditions: np.ndarray
    settings: Settings
    progress: Progress
    rng: np.random.Generator

    def states(self, rows: np.ndarray) -> np.ndarray:
        """These rows' targets as the field sees them, with fresh jitter."""
        examples = self.examples
        middles = examples.targets[0].take(rows, axis=0)
        drawn = middles + examples.widths[0].take(rows, axis=0) * (
            self.rng.random(middles.shape, np.float32) - 0.5
        )
        return normal.quantile(drawn.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)) if examples.probit else drawn

    def cycle(
        self, start: Network | None, rung: Rung, rows: np.ndarray, grading: float, pace: float = 1.0
    ) -> Network:
        """`start` enlarged, or a new field, trained on the flow loss at `pace` times the rate."""
        rng = self.rng
        order = self.rng.permutation(rows)
        targets = self.examples.targets.shape[2]
        size = GROWTH.lone_batch if targets == 1 else GROWTH.batch
        pairs = size // 2

        def batch(step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            own = order[np.arange(step * pairs, (step + 1) * pairs) % len(order)]
            y = self.states(own)
            w = rng.standard_normal(y.shape, np.float32)
            share = rng.random((pairs, 1), np.float32)
            angle = math.pi / 2 * (1 - GROWTH.even * share - (1 - GROWTH.even) * share**grading)
            # Near the data `u` is mostly noise, which opposite pairs cancel in the gradient.
            own, y, angle, w = (
                np.concatenate(pair) for pair in ((own, own), (y, y), (angle, angle), (w, -w))
            )
            t, sigma = np.sin(angle), np.cos(angle)
            inputs = np.hstack([t * y + sigma * w, t, sigma, self.conditions.take(own, axis=0)])
            return inputs, sigma * y - t * w, self.examples.weights[own, None]

        member = Member(0, int(rng.integers(2**63)), rows, rows)
        fresh = fresh_network(
            [member], [targets + TIME_INPUTS + self.conditions.shape[1], *rung.hidden, targets]
        )
        start = fresh if start is None else enlarged(start, fresh)
        rate = pace * GROWTH.rate * self.settings.learning_rate
        decay = (
            min(self.conditions.shape[1] / GROWTH.decay_inputs, 1) ** 2
            * GROWTH.decay
            * math.sqrt(size / len(rows))
        )
        return minimise(
            start, batch, rung.steps, rate, decay, lambda done: self.progress("growing the field", done)
        )


@dataclass(frozen=True, eq=False)
class _Judge:
    conditions: np.ndarray
    states: np.ndarray
    weights: np.ndarray
    threads: int | None

    def scores(self, field: Network) -> np.ndarray:
        options = Options(backend="cpu", threads=self.threads)
        return state_log_density(
            field, (0.0, 1.0), GROWTH.density_steps, self.conditions, self.states, options
        )

    def gain(self, scores: np.ndarray, before: np.ndarray) -> tuple[float, float]:
        """The mean of the paired differences, and its standard error. A diverged field loses on every row."""
        differences = np.nan_to_num(scores - before, nan=-GROWTH.outlier).clip(
            -GROWTH.outlier, GROWTH.outlier
        )
        shares = self.weights / self.weights.sum()
        mean = float(shares @ differences)
        return mean, float(np.linalg.norm(shares * (differences - mean)))


def _gaussian_scores(fitted: np.ndarray, judged: np.ndarray) -> np.ndarray:
    """The log density at `judged` of the Gaussian with the mean and covariance of `fitted`."""
    variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(fitted.T)))
    variances = np.maximum(variances, 1e-6)
    turned = (judged - fitted.mean(axis=0)) @ directions
    return -(turned**2 / variances + np.log(2 * math.pi * variances)).sum(axis=1) / 2
