"""What `fit`, `sample` and `distill` do with images."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from follmer.cli import terminal
from follmer.cli.image_options import Arrays, ImageTraining, changed, refuse
from follmer.cli.info import describe_solver
from follmer.cli.options import check_file_output
from follmer.cli.reading import read_whole
from follmer.cli.training import Training
from follmer.engine.options import Options, table_for
from follmer.errors import FollmerError
from follmer.images import archive, grid
from follmer.images.model import ImageModel
from follmer.images.modelfile import load_image_model
from follmer.images.predictor import ImagePredictor
from follmer.images.sampling import image_chunks, sampler_for
from follmer.phrases import counted
from follmer.progress import progress_bar

_SHARED_SETTINGS = ("objective", "learning_rate", "max_steps", "backend", "threads")


def fit(
    train: str,
    output: str,
    training: Training,
    arrays: Arrays,
    own: ImageTraining,
    seed: int | None,
    quiet: bool,
) -> None:
    from follmer.images.estimator import ImageFlow

    chosen = changed(training)
    shared = {name: chosen.pop(name) for name in _SHARED_SETTINGS if name in chosen}
    refuse(chosen, "tables")
    if len(training.target) > 1:
        raise FollmerError("--target names the one array of images")
    checkpoint = own.checkpoint or f"{output}.parts"
    if Path(checkpoint).resolve() == Path(output).resolve():
        raise FollmerError("the checkpoint folder and the output have the same path")
    settings: dict[str, Any] = shared | changed(own) | {"checkpoint": checkpoint}
    flow = ImageFlow(**settings, random_state=seed, verbose=terminal.shows_progress(quiet))
    with archive.opened(train) as stored:
        images = archive.named(stored, training.target[0])
        mask = _mask(stored, arrays, arrays.given is None)
        others = [name for name in stored if name != training.target[0]]
        given = arrays.given
        if given is None and mask is None:
            given = archive.only(stored, others, lambda array: array.shape[:1] == images.shape[:1])
        X = None if given is None else archive.named(stored, given)

    start = time.perf_counter()
    with flow._fitting(X, images, mask):
        flow.save(output)
    model = flow.model_
    terminal.say(f"Learnt {counted(len(images), 'image')}, each given a {model.conditioning.kind}.", quiet)
    terminal.say(f"Solver: {describe_solver(model.solver)}.", quiet)
    terminal.say(
        f"Wrote {output} in {time.perf_counter() - start:.1f} s (seed {model.record['seed']}).", quiet
    )


def sample(
    path: str, conditions: str, output: str, arrays: Arrays, draws: int, seed: int, options: Options,
    encoding: str, sheet: str | None, quiet: bool,
) -> None:  # fmt: skip
    start = time.perf_counter()
    suffix = Path(output).suffix.lower()
    if suffix not in (".png", *archive.SUFFIXES):
        raise FollmerError(f"images go to a .npy, .npz or .png file, not to {output}")
    check_file_output(output, path, conditions)
    model = load_image_model(path)
    given = model.conditioning.read(*_conditions(model, conditions, arrays, encoding, sheet), model.response)
    shape = (len(given), draws, *model.outer_shape)
    if suffix == ".png":
        grid.check_grid(len(given), draws, model.shape)
    path_taken = sampler_for(model, options).path

    with progress_bar(terminal.shows_progress(quiet)) as progress:

        def chunks() -> Iterator[np.ndarray]:
            for (rows, own), images in image_chunks(model, given, draws, seed, options):
                yield images
                progress("images", ((rows.stop - 1) * draws + own.stop) / (len(given) * draws))

        if suffix == ".png":
            ends = model.response.lower.min(), model.response.upper.max()
            shades = np.concatenate([grid.shades(images, *ends).ravel() for images in chunks()])
            grid.write_grid(shades.reshape(*shape[:2], *model.shape), output)
        else:
            archive.write_array(output, shape, chunks())
    terminal.say(
        f"Drew {counted(draws, 'image')} for each of {counted(len(given), 'row')} in "
        f"{time.perf_counter() - start:.2f} s "
        f"({path_taken}, {counted(len(table_for(model, options)), 'evaluation')} a draw, seed {seed}).",
        quiet,
    )


def distill(
    path: str, conditions: str | None, output: str, arrays: Arrays, max_steps: int | None, seed: int,
    options: Options, encoding: str, sheet: str | None, quiet: bool,
) -> None:  # fmt: skip
    model = load_image_model(path)
    X, mask = (None, None) if conditions is None else _conditions(model, conditions, arrays, encoding, sheet)
    generator = ImagePredictor(model).distill(
        X,
        seed,
        mask=mask,
        max_steps=max_steps,
        backend=options.backend,
        threads=options.threads,
        verbose=terminal.shows_progress(quiet),
    )
    generator.save(output)
    terminal.say(
        f"One evaluation replaces {len(model.solver.table)}. From the same noise, its images lie "
        f"{generator.model_.solver.error:.2f} standard deviations from the model's.",
        quiet,
    )
    terminal.say(f"Wrote {output} (seed {seed}).", quiet)


def _mask(stored: archive.Archive, arrays: Arrays, by_default: bool) -> np.ndarray | None:
    name = arrays.mask or ("mask" if by_default and "mask" in stored else None)
    return None if name is None else archive.named(stored, name)


def _conditions(
    model: ImageModel, path: str, arrays: Arrays, encoding: str, sheet: str | None
) -> tuple[Any, Any]:
    """X and the mask. Labels and vectors may also come in a table."""
    inpaints = model.conditioning.kind == "mask"
    if not path.lower().endswith(archive.SUFFIXES):
        refuse(changed(arrays), ".npz files")
        if inpaints:
            raise FollmerError("images to be inpainted come in a .npz or .npy file")
        table = read_whole(path, encoding, (), sheet=sheet)
        if model.conditioning.encoder:
            return table, None
        if table.num_columns > 1:
            raise FollmerError(f"a table of labels has one column, and {path} has {table.num_columns}")
        if (header := table.column_names[0].strip()) in model.conditioning.labels:
            raise FollmerError(f"{path} needs a header, and its first line is the label {header!r}")
        return np.array(table.column(0).to_pylist(), object), None
    with archive.opened(path) as stored:
        names = [name for name in stored if name != (arrays.mask or "mask") or len(stored) == 1]
        alone = len(names) == 1
        given = arrays.given or archive.only(
            stored, names, lambda array: alone or inpaints == (array.ndim > 2)
        )
        return archive.named(stored, given), _mask(stored, arrays, inpaints)
