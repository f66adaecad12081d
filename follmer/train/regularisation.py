"""How strongly to regularise, left to the data: short trials of a few recipes, judged on held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from follmer.kernels.training_spec import TrainingProblem
from follmer.train.loop import Round, Trained


@dataclass(frozen=True)
class Regularisation:
    """`decay` and `lasso` are in units of √(batch / rows).

    Adam divides a gradient by its spread over batches. After that, √(batch / rows) is the size of the
    gradient that noise alone leaves in the whole table, so one recipe suits every size of table.
    """

    name: str
    decay: float
    lasso: float = 0.0
    bins: int = 0  # the most ramps that a column gets
    least_rows: int = 0  # a smaller table could not tell it from the others
    # A bootstrap's warm start: its rate over the fit's, and the least share of the lasso that it keeps.
    warm_rate: float = 2.25
    warm_lasso: float = 0.5

    def applied(self, problem: TrainingProblem) -> TrainingProblem:
        noise = math.sqrt(min(1.0, problem.batch / len(problem.weights)))
        return replace(problem, decay=self.decay * noise, lasso=self.lasso * noise)


@dataclass(frozen=True, eq=False)
class Stage:
    """One stack's training, which a bootstrap replicate repeats."""

    regularisation: Regularisation
    trained: Trained
    relaxation: tuple[Round, ...] = ()  # rounds without penalties that followed; `trained` holds their result


def best_regularisation(
    regularisations: Sequence[Regularisation], trial: Callable[[Regularisation], Trained], slack: float
) -> Stage:
    """The first recipe, with its trial, whose held-out loss is within a share `slack` of the lowest.

    Closer losses differ by chance, so the most cautious recipes come first.
    """
    stages = [Stage(regularisation, trial(regularisation)) for regularisation in regularisations]
    lowest = min(stage.trained.loss for stage in stages)
    return next(stage for stage in stages if stage.trained.loss <= lowest * (1 + slack))
