"""Test and time everything on a GPU, saving each result in a folder as it comes.

python -m bench speed gpu FOLDER
python -m bench speed gpu FOLDER --dry-run    tiny sizes in Triton's interpreter; the figures mean nothing
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from bench.common.machine import describe
from bench.common.report import Record, judged, markdown, provenance
from bench.speed.kernels.launch import BENCHMARKS, PYTEST, ROOT, environment
from bench.speed.kernels.suite import SUITES
from bench.speed.kernels.tables import sampling_tables
from follmer.kernels.cpu.threads import available_threads

TESTS = [
    "tests/engine/test_gpu_jobs.py",
    "tests/kernels/gpu",
    "tests/kernels/test_agreement.py",
    "--ignore=tests/kernels/gpu/test_compile.py",  # it needs no GPU
]
# Each stage's arguments to Python, and the second by which it must end. One that ends early leaves its time.
STAGES = {
    "tests": ([*PYTEST, *TESTS], 130),
    "jobs": (["-m", "bench.speed.gpu.jobs"], 310),
    "kernels": ([*BENCHMARKS, "-k", "test_kernels and not compile"], 365),
    "trainer": ([*BENCHMARKS, "-k", "test_training"], 410),
    "torch.compile": ([*BENCHMARKS, "-k", "compile"], 455),
}
_GRACE_SECONDS = 5


def run_stage(arguments: list[str], variables: dict[str, str], log: Path, seconds: float | None) -> str:
    with (
        open(log, "wb") as file,
        subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=variables, stdout=file, stderr=file, process_group=0
        ) as process,
    ):
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that pytest still reports its failures
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too


def job_table(records: list[Record]) -> str:
    rows = (
        {
            "job": record["job"],
            "back end": record["backend"],
            "first call, s": f"{record['first_seconds']:.3g}",
            "best, s": f"{record['seconds']:.3g}",
            "a second": judged(record["per_second"], "{:.2e}", least=record["least_rate"]),
            "of": record["unit"],
            "gain on the CPU": judged(record["speed_up"], "{:.2f}×", least=record["least_gain"]),
            "error": f"{record['error']:.1e}",
        }
        for record in records
        if record["table"] == "jobs"
    )
    return markdown("Whole jobs through the public API, against the CPU back end on every core:", rows)


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    options = parser.parse_args()
    if not (options.dry_run or torch.cuda.is_available()):
        parser.error("there is no CUDA device; --dry-run checks the command without one")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if (saved := folder / "records.jsonl").exists():
        parser.error(f"{folder} holds an earlier run; choose another folder")
    saved.touch()
    machine = describe()
    (folder / "machine.json").write_text(json.dumps(machine, indent=1), encoding="utf-8")
    suite = "gpu-dry" if options.dry_run else "gpu"

    outcomes = []
    for name in options.stages:
        arguments, deadline = STAGES[name]
        variables = environment(suite, saved)
        if name == "tests":
            arguments = [
                *arguments,
                "--collect-only" if options.dry_run else f"-n{min(12, available_threads())}",
            ]
            variables["OMP_NUM_THREADS"] = "1"
        seconds = None if options.dry_run else max(1, start + deadline - time.monotonic())
        outcome = run_stage(arguments, variables, folder / f"{name}.log", seconds)
        outcomes.append({"stage": name, "outcome": outcome, "ended at, s": round(time.monotonic() - start)})
        print(f"{name}: {outcome}", flush=True)
        # A stage that was stopped may have left half a line.
        lines = saved.read_text(encoding="utf-8").splitlines()
        records = [json.loads(line) for line in lines if line.endswith("}") and line.count('"table"') == 1]
        report = "A dry run: these figures mean nothing.\n\n" * options.dry_run + provenance(machine) + "\n\n"
        report += markdown("Stages:", outcomes) + job_table(records) + sampling_tables(SUITES[suite], records)
        (folder / "report.md").write_text(report, encoding="utf-8")
    print(f"\n{report}")
    return int(any(outcome["outcome"] != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
