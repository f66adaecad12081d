"""The registers and memory that the Triton kernels would use, by the compiler's report. It needs no GPU."""

from dataclasses import asdict

from bench.common.report import markdown, publish
from follmer.kernels.gpu.discovery import SHARED_LIMITS
from follmer.kernels.training_spec import Loss
from tests.kernels.gpu import compiling

CASES = {
    "conditioner, 8 folds of 64 × 4": (compiling.ensemble, {}),
    "generator, 64 × 2, 33 knots": (compiling.ensemble, {"sizes": (64, 64, 33), "folds": 1}),
    "laws with a point mass": (compiling.laws, {}),
    "totals with a shared shock": (compiling.totals, {}),
    "field, 64 × 2": (compiling.field, {}),
    "field, 64 × 2, float32": (compiling.field, {"half_precision": False}),
    "field, 64 × 3, 3 targets": (compiling.field, {"hidden": (64,) * 3, "targets": 3}),
    "field, 128 × 3": (compiling.field, {"hidden": (128,) * 3}),
    "trainer, field, 64 × 2": (compiling.trainer, {}),
    "trainer, events, 64 × 2": (compiling.trainer, {"loss": Loss.EVENT}),
}


def main() -> None:
    compiling.leave_the_interpreter()
    records = [
        {"case": name, "chip": f"sm_{capability}", **asdict(used)}
        for name, (case, shape) in CASES.items()
        for capability in SHARED_LIMITS
        for used in compiling.resources(capability, case, **shape)
    ]
    for record in records:
        del record["hash"]
    rows = ({name.replace("_", " "): value for name, value in record.items()} for record in records)
    publish("speed-gpu_resources", records, markdown("Compiled, and not run:", rows))


if __name__ == "__main__":
    main()
