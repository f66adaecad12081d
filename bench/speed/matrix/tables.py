"""The matrix as tables."""

from collections.abc import Iterator

from bench.common.report import Record, Row, judged, markdown
from bench.speed.matrix.cells import SAMPLE_SIZES, SHAPES

_LINEAR = 11.5  # ten times the work, and room for timing noise


def _seconds(value: float) -> str:
    size, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if value >= pair[0] * 0.9995)
    return f"{value / size:.3g} {unit}"


def _find(records: list[Record], **wanted: object) -> Record:
    (found,) = (record for record in records if record.items() >= wanted.items())
    return found


def _figures(cell: Record) -> Row:
    return {
        "cold": _seconds(cell["cold"]),
        "warm": _seconds(cell["warm"]),
        "peak MB": f"{cell['megabytes']:,.0f}",
    }


def _sampling(records: list[Record], interface: str) -> Iterator[Row]:
    for model in SHAPES:
        for rows, draws in SAMPLE_SIZES:
            cell = _find(records, feature="sample", interface=interface, model=model, rows=rows, size=draws)
            yield {"model": model, "rows × draws": f"{rows:,} × {draws:,}", **_figures(cell)}


def _others(records: list[Record]) -> Iterator[Row]:
    for cell in records:
        if cell["feature"] != "sample":
            rows = f"{cell['rows']:,}" * (cell["rows"] > 0) + f", {cell['size']} replicates" * (
                cell["size"] > 0
            )
            named = {key: cell[key] for key in ("feature", "interface", "model")}
            yield named | {"rows": rows, **_figures(cell)}


def _growth(records: list[Record]) -> Iterator[Row]:
    for large in records:
        for key, noun in (
            ("rows", "rows"),
            ("size", "replicates" if large["feature"] == "bootstrap" else "draws"),
        ):
            wanted = {name: large[name] for name in ("feature", "interface", "model", "rows", "size")}
            wanted[key] /= 10
            for small in (each for each in records if large[key] and each.items() >= wanted.items()):
                if large["model"] == "default":
                    yield {
                        "feature": large["feature"],
                        "interface": large["interface"],
                        "from": f"{small[key]:,} {noun}",
                        "time": judged(large["warm"] / small["warm"], "{:.1f}×", most=_LINEAR),
                        "peak memory": judged(large["megabytes"] / small["megabytes"], "{:.2f}×", most=10),
                    }


def matrix_tables(records: list[Record]) -> str:
    ways = {"Python": "in Python", "command": "on the command line", "ONNX": "in ONNX Runtime"}
    sampling = (markdown(f"### Sampling {where}", _sampling(records, way)) for way, where in ways.items())
    others = markdown("### The other features", _others(records))
    return "".join(sampling) + others + markdown("### Growth at ten times the size", _growth(records))
