"""`follmer bootstrap`."""

from typing import Annotated

from typer import Option

from follmer.bootstrap import DeepBootstrap
from follmer.cli import terminal
from follmer.cli.confidence import ConfidenceOptions, answer
from follmer.cli.options import (
    Encoding,
    Quiet,
    Scheduler,
    Seed,
    Sheet,
    TableOutput,
    TrainPath,
    check_file_output,
)
from follmer.cli.reading import read_whole
from follmer.cli.training import Training
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.estimator import FollmerRegressor
from follmer.train.bootstrap import PROCEDURES, Plan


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
    sheet: Sheet = None,
    at_sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of the --at workbook.")] = None,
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
    settings = training.settings()
    Plan(replicates, procedure, warm_start)  # a wrong setting should not wait for the table
    data = training.read(train, encoding, sheet, quiet, target_means=False)
    # Whatever is wrong with the questions should show before the long work.
    rows = (
        None if at is None else read_whole(at, encoding, asking.keep or (), data.encoder.used, sheet=at_sheet)
    )
    if rows is not None:
        asking.check(data.encoder, rows, replicates, procedure == "paper")

    fitted = DeepBootstrap(
        FollmerRegressor(**training.parameters()),
        replicates,
        procedure=procedure,
        warm_start=warm_start,
        checkpoint=checkpoint,
        random_state=seed,
        verbose=terminal.shows_progress(quiet),
    )
    with fitted._fitting(data, scheduler):
        model = fitted.model_
        terminal.say(f"Trained {fitted.n_replicates_:,} replicates (seed {model.record['seed']}).", quiet)
        if save is not None:
            fitted.save(save)
        if rows is not None:
            backend = "auto" if scheduler else settings.backend  # the workers' GPU need not be here
            answer(model, rows, asking, Options(backend=backend, threads=settings.threads), output, quiet)
