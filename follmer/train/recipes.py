"""How strongly to regularise, left to the data: short trials of a few recipes, judged on held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from follmer.kernels.lesson import Lesson
from follmer.train.loop import Trained


@dataclass(frozen=True)
class Recipe:
    """`decay` and `lasso` are in units of √(batch / rows).

    Adam divides a gradient by its spread over batches. After that, √(batch / rows) is the size of the
    gradient that noise alone leaves in the whole table, so one recipe suits every size of table.
    """

    name: str
    decay: float
    lasso: float = 0.0
    bins: int = 0  # the most ramps that a column gets
    bend: bool = False  # whether μ bends for heavy-tailed targets

    def applied(self, lesson: Lesson) -> Lesson:
        noise = math.sqrt(min(1.0, lesson.batch / len(lesson.weights)))
        return replace(lesson, decay=self.decay * noise, lasso=self.lasso * noise)


def best_recipe(recipes: Sequence[Recipe], trial: Callable[[Recipe], Trained]) -> tuple[Recipe, Trained]:
    """The first of the recipes with the lowest held-out loss, and its trial."""
    return min(
        ((recipe, trial(recipe).checked()) for recipe in recipes), key=lambda pair: pair[1].losses.mean()
    )
