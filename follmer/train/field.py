"""Training the field.

Scouts, each with a fold held out, decide when to stop. The field that is kept follows them step for step
on all the rows, so no data is lost to early stopping.
"""

from dataclasses import replace

import numpy as np

from follmer.engine.path import time_law
from follmer.kernels.lesson import Lesson, Loss
from follmer.train.examples import Examples
from follmer.train.loop import Schedule, Trained, fresh_network, train
from follmer.train.settings import Progress, Settings

_PURPOSE = 2
_FOLDS = 5
_JUDGED_ROWS = 1000  # scouts are added until they hold out this many rows between them
_HELD_EXAMPLES = 4096  # held-out rows repeat, with new times and noise, to at least this many
TUNE = dict(batch=256, decay=0.01, rate=1.0, max_steps=40000, round_steps=100, patience=3)


def fit_field(examples: Examples, conditions: np.ndarray, settings: Settings, progress: Progress) -> Trained:
    """One field for each data set, given `conditions`: (datasets|1, rows, ·)."""
    cells = examples.cells(_PURPOSE)
    folds = min(_FOLDS, cells.max() + 1)
    scouts = min(folds, -(-_JUDGED_ROWS * folds // examples.rows))
    splits = [
        (rows, np.tile(held, -(-_HELD_EXAMPLES // len(held))))
        for rows, held in examples.splits(cells % folds == np.arange(scouts)[:, None])
    ]
    members = examples.members([*splits, (np.arange(examples.rows), splits[0][1][:64])], _PURPOSE)
    lesson = Lesson(
        Loss.FIELD,
        conditions,
        examples.targets,
        examples.widths,
        examples.weights,
        batch=TUNE["batch"],
        decay=TUNE["decay"],
        time=time_law(settings.objective),
    )
    schedule = Schedule(
        settings.learning_rate * TUNE["rate"],
        settings.max_steps or TUNE["max_steps"],
        TUNE["round_steps"],
        TUNE["patience"],
        team=scouts + 1,
        judges=scouts,
    )
    start = fresh_network(members, lesson.layer_sizes(settings.hidden))
    trained = train(lesson, members, start, schedule, settings, lambda done: progress("field", done))
    return replace(trained, network=trained.network.select(np.arange(scouts, len(members), scouts + 1)))
