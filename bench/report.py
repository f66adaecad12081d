"""Markdown tables from a benchmark's records, and the part of the manual that shows them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench.machine import describe, save_result
from follmer.atomic import atomic_write

DOCS = Path(__file__).parent.parent / "docs"

Record = dict[str, Any]
Row = dict[str, object]  # cells by heading


def markdown(title: str, rows: Iterable[Row]) -> str:
    listed = list(rows)
    if not listed:
        return ""
    lines = [listed[0], ["---"] * len(listed[0]), *(row.values() for row in listed)]
    return f"{title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) + "\n"


def judged(value: float, form: str, least: float | None = None, most: float | None = None) -> str:
    """A figure, followed by its target where it misses that."""
    target = least if least and value < least else most if most and value > most else None
    return (
        form.format(value) if target is None else f"**{form.format(value)}** (misses {form.format(target)})"
    )


def publish(name: str, records: list[Record], tables: str, page: str = "benchmarks.md") -> None:
    """Save the records, and replace what lies between the page's markers for `name`."""
    save_result(name, [_rounded(record) for record in records])
    machine = describe()
    versions = ", ".join(f"{library} {version}" for library, version in machine["versions"].items())
    hardware = f"{machine['cpu']}, {machine['cores']} cores, with {', '.join(machine['instruction_sets'])}"
    hardware = f"{machine['gpu']}, hosted by {hardware}" if machine["gpu"] else hardware
    text = f"\nMeasured on {machine['date']}, at load {machine['load']}: {hardware}; {versions}.\n\n{tables}"
    between = re.compile(f"(?<=<!-- {name} -->).*(?=<!-- /{name} -->)", re.DOTALL)
    before, after = between.split((DOCS / page).read_text(encoding="utf-8"))
    with atomic_write(DOCS / page) as file:
        file.write((before + text + after).encode())


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(part) for key, part in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
