"""`follmer bootstrap`."""

from typing import Annotated

from typer import Option

from follmer.cli import terminal
from follmer.cli.confidence import ConfidenceOptions, answer
from follmer.cli.options import Encoding, Quiet, Scheduler, Seed, TableOutput, TrainPath, check_file_output
from follmer.cli.reading import read_whole
from follmer.cli.training import Training
from follmer.engine.modelfile import save_model
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.jobs.cluster import workers_of
from follmer.progress import progress_bar
from follmer.train.bootstrap import PROCEDURES, Plan, bootstrap_model
from follmer.train.checkpoint import discard, resumable_seed


def bootstrap(
    train: TrainPath,
    training: Training,
    asking: ConfidenceOptions,
    at: Annotated[str | None, Option(metavar="CONDITIONS", help="The rows to give intervals for.")] = None,
    output: TableOutput = "-",
    save: Annotated[
        str | None,
        Option(metavar="MODEL", help="Keep the replicates, for `follmer confidence` and `sample`."),
    ] = None,
    replicates: Annotated[int, Option(metavar="N", help="Retrained models.")] = Plan.replicates,
    procedure: Annotated[
        str, Option(metavar="NAME", help=f"One of {', '.join(PROCEDURES)}.")
    ] = Plan.procedure,
    warm_start: Annotated[
        bool, Option(help="Continue from the fitted weights where a fresh start would take longer.")
    ] = Plan.warm_start,
    checkpoint: Annotated[
        str | None,
        Option(
            metavar="FOLDER",
            help="Holds finished replicates until the end. Default: the output's name + .parts.",
        ),
    ] = None,
    encoding: Encoding = "utf-8",
    scheduler: Scheduler = None,
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Give confidence intervals for the conditional mean or a quantile. Run it again to resume."""
    if at is None and (save is None or output != "-" or asking.report):
        raise FollmerError("give the rows to answer for with --at, or only keep the replicates with --save")
    inputs = [train] if at is None else [train, at]
    if save is not None:
        check_file_output(save, *inputs)
    asking.check_paths(output, inputs, save)
    named = save if output == "-" else output
    checkpoint = checkpoint or (named and f"{named}.parts")
    settings, plan = training.settings(), Plan(replicates, procedure, warm_start, checkpoint)
    data = training.read(train, encoding, quiet, target_means=False)
    # Whatever is wrong with the questions should show before the long work.
    rows = None if at is None else read_whole(at, encoding, asking.keep or (), data.encoder.used)
    if rows is not None:
        asking.check(data.encoder, rows, replicates, procedure == "paper")

    seed = resumable_seed(checkpoint, seed)
    try:
        with workers_of(scheduler) as workers, progress_bar(terminal.shows_progress(quiet)) as progress:
            model = bootstrap_model(data, settings, plan, seed, progress, workers)
    except FollmerError:
        if checkpoint:
            discard(checkpoint, None)
        raise
    terminal.say(f"Trained {model.replicates - 1:,} replicates (seed {seed}).", quiet)
    if save is not None:
        save_model(model, save)
    if rows is not None:
        backend = "auto" if scheduler else settings.backend  # this machine need not have the workers' GPU
        answer(model, rows, asking, Options(backend=backend, threads=settings.threads), output, quiet)
    if checkpoint:
        discard(checkpoint, model.record["bootstrap"]["checkpoint"])
