"""`follmer export`."""

from typing import Annotated

from typer import Option

from follmer.cli import terminal
from follmer.cli.image_options import refuse
from follmer.cli.options import (
    ClosingStep,
    FileOutput,
    ModelPath,
    Quiet,
    SolverName,
    Steps,
    check_file_output,
)
from follmer.engine.container import holds_images
from follmer.engine.modelfile import load_model
from follmer.loading import load
from follmer.predictor import Predictor


def export(
    path: ModelPath,
    output: FileOutput,
    graph: Annotated[
        str,
        Option(
            metavar="NAME", help="sampler: from raw columns and noise to responses. step: the network alone."
        ),
    ] = "sampler",
    form: Annotated[
        str,
        Option(
            metavar="NAME",
            help="auto; loop, always an ONNX Loop; or unrolled, "
            "on encoded features at fixed shapes for CUDA graphs.",
        ),
    ] = "auto",
    rows: Annotated[int | None, Option(metavar="N", help="The unrolled form's rows.")] = None,
    draws: Annotated[int | None, Option("--draws", "-n", metavar="N", help="Its draws for each row.")] = None,
    solver: SolverName = None,
    steps: Steps = None,
    closing_step: ClosingStep = True,
    quiet: Quiet = False,
) -> None:
    """Write a model as one ONNX file, after checking the file against the engine."""
    check_file_output(output, path)
    shaping = {"form": None if form == "auto" else form, "rows": rows, "draws": draws}
    if holds_images(path):
        refuse(shaping, "tables")
        load(path).export_onnx(output, graph, solver=solver, steps=steps, closing_step=closing_step)
    else:
        Predictor(load_model(path)).export_onnx(
            output,
            graph,
            solver=solver,
            steps=steps,
            closing_step=closing_step,
            form=form,
            rows=rows,
            draws=draws,
        )
    terminal.say(f"Wrote the {graph} graph to {output}. Its output matches the engine's.", quiet)
