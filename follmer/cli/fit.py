"""`follmer fit`."""

import time

from follmer.cli import terminal
from follmer.cli.image_options import Arrays, ImageTraining, changed, refuse
from follmer.cli.info import describe_solver, describe_targets
from follmer.cli.options import Encoding, FileOutput, Quiet, Seed, Sheet, TrainPath, check_file_output
from follmer.cli.training import Training
from follmer.engine.sampling import resolve_seed
from follmer.fitter import Fitter


def fit(
    train: TrainPath,
    output: FileOutput,
    training: Training,
    arrays: Arrays,
    image_training: ImageTraining,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Learn the targets given every other column, or the images in a .npz file, and save the model."""
    check_file_output(output, train)
    if train.lower().endswith(".npz"):
        from follmer.cli import images

        refuse({"sheet": sheet}, "workbooks")
        return images.fit(train, output, training, arrays, image_training, seed, quiet)
    refuse(changed(arrays) | changed(image_training), "images, in a .npz file")
    seed = resolve_seed(seed)
    fitter = Fitter(**training.parameters(), random_state=seed, verbose=terminal.shows_progress(quiet))
    data = training.read(train, encoding, sheet, quiet)
    start = time.perf_counter()
    fitter._learn(data).save(output)
    model = fitter.model_
    for name, description in describe_targets(model):
        terminal.say(f"Target {name}: {description}.", quiet)
    terminal.say(f"Solver: {describe_solver(model.solver)}.", quiet)
    terminal.say(f"Wrote {output} in {time.perf_counter() - start:.1f} s (seed {seed}).", quiet)
