"""Long studies that can be stopped and run again."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.common.report import Record


def cached_runs(measure: Callable[..., Record], runs: Iterable[tuple], folder: Path | None) -> list[Record]:
    """`measure(*run)` for each run. With a folder, each record is kept there, and is not measured twice."""
    records = []
    for run in runs:
        file = folder and folder / f"{' '.join(map(str, run))}.json"
        records.append(json.loads(file.read_text()) if file and file.exists() else measure(*run))
        print(records[-1], flush=True)
        if file:
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(records[-1]))
    return records
