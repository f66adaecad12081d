"""Where `auto` runs a job: on the GPU only if that should save more time than starting it costs.

The choice depends on the job and the threads alone, so the same call always rounds in the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from follmer.engine import backends
from follmer.engine.laws import knot_count, reads_knots
from follmer.engine.model import Model
from follmer.engine.options import Options, drawing_model, table_for
from follmer.kernels.cpu.threads import available_threads
from follmer.kernels.sampling_spec import Network

Result = TypeVar("Result")


@dataclass(frozen=True)
class Rates:
    """Estimates, which lean towards the CPU: those of a fast core, and of a modest GPU."""

    core_multiply_adds: float = 1e11  # a second, like all but the last
    core_draws: float = 5e8
    gpu_multiply_adds: float = 5e12
    gpu_draws: float = 2e10
    bus_bytes: float = 5e9  # over PCIe, and on into a fresh array
    start_seconds: float = 10.0  # importing torch, starting CUDA, compiling and the self-check


RATES = Rates()


@dataclass(frozen=True)
class Work:
    multiply_adds: float
    draws: float
    moved_bytes: float

    @staticmethod
    def of(model: Model, options: Options, rows: float, draws: int, returned: float) -> "Work":
        """A whole job of this many draws a row. Each replicate and row hands back `returned` bytes."""
        networks = [ensemble.network for ensemble in model.conditioner.ensembles]
        if model.knots and model.knots.generator and reads_knots(model, options, draws):
            networks.append(model.knots.generator.network)
        return Work(
            rows * sum(map(_weights, networks)) + Work.of_flow(model, options, rows, draws).multiply_adds,
            rows * model.replicates * draws * model.targets,
            rows * (4 * model.encoder.width + model.replicates * returned),
        )

    @staticmethod
    def of_flow(model: Model, options: Options, rows: float, draws: int) -> "Work":
        """Only the trajectories behind that many draws, for a job that does the rest on the CPU."""
        if reads_knots(model, options, draws):
            ready = (model.knots and model.knots.generator) or model.unconditional
            draws = 0 if ready else knot_count(model, options)
        model = drawing_model(model, options)
        # The condition's share of the field is computed once a row.
        step = _weights(model.field) - model.replicates * model.condition_width * sum(model.field.hidden[:1])
        moved = 4 * model.replicates * (model.condition_width + draws * model.targets)
        return Work(rows * draws * len(table_for(model, options)) * step, 0, rows * moved)

    def repays_a_gpu(self, threads: int | None) -> bool:
        core = self.multiply_adds / RATES.core_multiply_adds + self.draws / RATES.core_draws
        gpu = self.multiply_adds / RATES.gpu_multiply_adds + self.draws / RATES.gpu_draws
        gpu += self.moved_bytes / RATES.bus_bytes + RATES.start_seconds
        return gpu < core / (threads or available_threads())


def run_on_best(options: Options, work: Callable[[], Work], job: Callable[[Options], Result]) -> Result:
    """Run `job` on one back end; to it, `auto` means the CPU. `work` is asked only if there may be a GPU."""
    if options.backend == "auto" and backends.has_gpu_driver() and work().repays_a_gpu(options.threads):
        return gpu_or_cpu(options, job)
    return on_named(options, job)


def on_named(options: Options, job: Callable[[Options], Result]) -> Result:
    if options.backend == "triton":
        backends.required_device()  # before the job imports Triton, and even if it launches nothing
    return job(options)


def gpu_or_cpu(options: Options, job: Callable[[Options], Result]) -> Result:
    """If the GPU fails at any point, all of the job is done again on the CPU."""
    on_gpu = replace(options, backend="triton")
    return backends.or_on_cpu(
        "auto", lambda name: on_named(on_gpu if name == "auto" else replace(options, backend=name), job)
    )


def _weights(network: Network) -> int:
    return sum(weight.size for weight in network.weights)
