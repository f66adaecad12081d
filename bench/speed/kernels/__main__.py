"""Run a sampling suite, print its tables, and record them in bench/results/.

python -m bench speed kernels cpu
python -m bench speed kernels gpu              every GPU test, then the benchmarks
python -m bench speed kernels gpu --dry-run    tiny sizes in Triton's interpreter; nothing is recorded
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench.common.machine import save_result
from bench.common.report import publish
from bench.speed.kernels.suite import SUITES
from bench.speed.kernels.tables import sampling_tables
from follmer.kernels.cpu.threads import available_threads

ROOT = Path(__file__).parents[3]
# Seconds for the GPU's tests and benchmarks together, and for the tests' part of that.
_GPU_SECONDS, _GPU_TEST_SECONDS = 455, 200
_GRACE_SECONDS = 10
_TEST_WORKERS = 12


def marked_files() -> list[str]:
    """GPU tests outside tests/kernels. Other files may import a library that a GPU host lacks."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [
        str(file.relative_to(ROOT))
        for file in files
        if not file.is_relative_to(ROOT / "tests" / "kernels")
        and "mark.gpu" in file.read_text(encoding="utf-8")
    ]


def run_pytest(arguments: list[str], environment: dict[str, str], deadline: float | None = None) -> bool:
    """Whether all passed by the deadline, which is on `time.monotonic`'s clock."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-q", *arguments], cwd=ROOT, env=environment
    ) as process:
        try:
            return process.wait(None if deadline is None else deadline - time.monotonic()) == 0
        except subprocess.TimeoutExpired:
            print("\nOut of time; stopping pytest.", flush=True)
            process.send_signal(signal.SIGINT)  # so that it still reports its failures
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["cpu", "gpu"])
    parser.add_argument("--dry-run", action="store_true")
    options, start = parser.parse_args(), time.monotonic()
    name, on_card = options.suite + "-dry" * options.dry_run, options.suite == "gpu" and not options.dry_run
    if on_card and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --dry-run checks the suite without one")

    environment, passed = {"FOLLMER_BENCH": name, "TRITON_INTERPRET": str(int(name == "gpu-dry"))}, True
    if options.suite == "gpu":
        workers = ["-n", str(min(_TEST_WORKERS, available_threads()))]
        mode = ["--collect-only", "-qq"] if options.dry_run else workers
        marked = marked_files()
        for selection in [["tests/kernels"]] + [["-m", "gpu", *marked]] * bool(marked):
            passed &= run_pytest([*mode, *selection], {"OMP_NUM_THREADS": "1"}, start + _GPU_TEST_SECONDS)

    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as file:
        environment["FOLLMER_BENCH_RECORDS"] = file.name
        arguments = [
            "bench/speed/kernels",
            "--benchmark-quiet",
            "--tb=short",
            "--show-capture=stderr",
            "--disable-warnings",
        ]
        passed &= run_pytest(arguments, environment, start + _GPU_SECONDS if on_card else None)
        records = [json.loads(line) for line in file]
    tables = sampling_tables(SUITES[name], records)
    print(f"\n{tables}Took {time.monotonic() - start:.0f} s.")
    if options.dry_run:
        print("A dry run: these figures mean nothing, and none was recorded.")
    elif passed:
        publish(f"speed-kernels-{name}", records, tables)
    else:
        saved = save_result(f"speed-kernels-{name}-incomplete", records)
        print(f"Not everything passed. What was measured is in {saved}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
