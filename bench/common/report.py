"""A benchmark's records and Markdown tables, kept in bench/results/."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench.common.machine import RESULTS, save_result
from follmer.atomic import atomic_write

DOCS = Path(__file__).parents[2] / "docs"

Record = dict[str, Any]
Row = dict[str, object]  # cells by heading


def markdown(title: str, rows: Iterable[Row]) -> str:
    listed = list(rows)
    if not listed:
        return ""
    headings = list(dict.fromkeys(heading for row in listed for heading in row))
    lines = [headings, ["---"] * len(headings), *([row.get(name, "") for name in headings] for row in listed)]
    return f"{title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) + "\n"


def judged(value: float, form: str, least: float | None = None, most: float | None = None) -> str:
    """A figure, followed by its target where it misses that."""
    target = least if least and value < least else most if most and value > most else None
    return (
        form.format(value) if target is None else f"**{form.format(value)}** (misses {form.format(target)})"
    )


def publish(name: str, records: list[Record], tables: str) -> None:
    """Write the records to results/NAME.json and the tables to results/NAME.md, both with the hardware.

    `name` is GROUP-BENCHMARK. The tables are printed too.
    """
    saved = json.loads(save_result(name, [_rounded(record) for record in records]).read_bytes())
    with atomic_write(RESULTS / f"{name}.md") as file:
        file.write(f"# {name}\n\n{provenance(saved['machine'])}\n\n{tables.rstrip()}\n".encode())
    print(tables)


def provenance(machine: Record) -> str:
    """One sentence on when, and on what, a result was measured."""
    versions = ", ".join(f"{library} {version}" for library, version in machine["versions"].items())
    hardware = f"{machine['cpu']}, {machine['cores']} cores, with {', '.join(machine['instruction_sets'])}"
    if machine["gpu"]:
        hardware = f"{machine['gpu']}, hosted by {hardware}"
    return f"Measured on {machine['date']}, at load {machine['load']}: {hardware}; {versions}."


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(part) for key, part in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
