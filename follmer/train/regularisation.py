"""How strongly to regularise, left to the data: a race of short trials, judged on held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from follmer.kernels.training_spec import TrainingProblem
from follmer.train.loop import LossCurve, Round, Trained
from follmer.train.policy import STOPPING, Regularisation

Hopeless = Callable[[LossCurve], bool]


def regularised(problem: TrainingProblem, regularisation: Regularisation) -> TrainingProblem:
    noise = math.sqrt(min(1.0, problem.batch / len(problem.weights)))
    return replace(problem, decay=regularisation.decay * noise, lasso=regularisation.lasso * noise)


@dataclass(frozen=True, eq=False)
class Stage:
    """One stack's training, which a bootstrap replicate repeats."""

    regularisation: Regularisation
    trained: Trained
    relaxation: tuple[Round, ...] = ()  # rounds without penalties that followed; `trained` holds their result
    # Where `trained` holds a field that grew after these rounds: its held-out log density less plain noise's.
    growth: float | None = None

    @property
    def grown(self) -> bool:
        return self.growth is not None


def best_regularisation(
    candidates: Sequence[Regularisation],
    trial: Callable[[Regularisation, Hopeless], Trained],
    slack: float,
    favourites: Sequence[str] = (),
) -> Stage:
    """The first candidate, with its trial, whose held-out loss is within a share `slack` of the lowest.

    Closer losses differ by chance, so the most cautious candidates come first. The `favourites` run before
    the others, and each trial is told when it has fallen hopelessly behind the best so far.
    """
    trials: dict[Regularisation, Trained] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.name not in favourites):
        leader = min(trials.values(), key=lambda trained: trained.loss, default=None)
        trials[candidate] = trial(candidate, partial(_behind, leader))
    lowest = min(trained.loss for trained in trials.values())
    best = next(candidate for candidate in candidates if trials[candidate].loss <= lowest * (1 + slack))
    return Stage(best, trials[best])


def _behind(leader: Trained | None, curve: LossCurve) -> bool:
    """Whether a run trails the leader by more than it would gain if it went on closing as it lately has."""
    if leader is None or len(curve) < 4:
        return False
    now = curve[-1][0]
    end = leader.curve[-1][0]
    if now < STOPPING.race_from * end:
        return False

    def gap(step: float) -> float:
        own, best = (np.array(run).T for run in (curve, leader.curve))
        return math.log(
            np.interp(step, own[0], np.minimum.accumulate(own[1]))
            / np.interp(step, best[0], np.minimum.accumulate(best[1]))
        )

    doublings = max(math.log2(end / now), 1.0)
    return gap(now) - doublings * max(gap(now / 2) - gap(now), 0.0) > STOPPING.race_margin
