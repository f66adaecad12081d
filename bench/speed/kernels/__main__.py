"""Run the CPU's suite, print its tables, and record them in bench/results/. `speed gpu` runs the GPU's."""

import argparse
import json
import subprocess
import sys
import tempfile

from bench.common.machine import save_result
from bench.common.report import publish
from bench.speed.kernels.launch import BENCHMARKS, ROOT, environment
from bench.speed.kernels.suite import SUITES
from bench.speed.kernels.tables import sampling_tables


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes; nothing is recorded")
    dry_run = parser.parse_args().dry_run
    name = "cpu-dry" if dry_run else "cpu"
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as file:
        status = subprocess.call([sys.executable, *BENCHMARKS], cwd=ROOT, env=environment(name, file.name))
        records = [json.loads(line) for line in file]
    tables = sampling_tables(SUITES[name], records)
    if dry_run:
        print(f"\n{tables}A dry run: these figures mean nothing, and none was recorded.")
    elif status:
        saved = save_result("speed-kernels-incomplete", records)
        print(f"Not everything passed. What was measured is in {saved}.")
    else:
        publish("speed-kernels", records, tables)
    return status


if __name__ == "__main__":
    sys.exit(main())
