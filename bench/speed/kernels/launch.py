"""Running a suite in a process of its own, which saves each record as it comes."""

import json
import os
from pathlib import Path

from bench.common.report import Record

ROOT = Path(__file__).parents[3]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
BENCHMARKS = [
    *PYTEST,
    "bench/speed/kernels",
    "--benchmark-quiet",
    "--show-capture=stderr",
    "--disable-warnings",
]


def environment(suite: str, records: os.PathLike[str] | str) -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "FOLLMER_BENCH": suite,
        "FOLLMER_BENCH_RECORDS": os.fspath(records),
        "TRITON_INTERPRET": str(int(suite == "gpu-dry")),
    }


def save_record(record: Record) -> None:
    """Written at once, so that a run that is cut short keeps what it measured."""
    if records := os.environ.get("FOLLMER_BENCH_RECORDS"):
        with open(records, "a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
