"""The matrix as tables and a plot."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from bench.matrix.cells import SAMPLE_SIZES, SHAPES
from bench.report import DOCS, Record, Row, judged, markdown

_LINEAR = 11.5  # ten times the work, and room for timing noise


def _seconds(value: float) -> str:
    size, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if value >= pair[0] * 0.9995)
    return f"{value / size:.3g} {unit}"


def _find(records: list[Record], **wanted: object) -> Record:
    (found,) = (record for record in records if record.items() >= wanted.items())
    return found


def _fastest_peer(records: list[Record], cell: Record) -> tuple[str, float]:
    """The exported graph is a peer too, except of itself. A command's peer pays for the same files."""
    same = {key: cell[key] for key in ("feature", "model", "rows", "size")}
    torch = _find(records, interface="torch", model=cell["model"]).get(f"{cell['rows']} {cell['size']}", {})
    graph = {"ONNX Runtime": _find(records, interface="ONNX", **same)["warm"]}
    name, seconds = min((torch if cell["interface"] == "ONNX" else torch | graph).items(), key=lambda p: p[1])
    return name, seconds + cell["floor"]


def _gain(records: list[Record], cell: Record) -> float:
    return _fastest_peer(records, cell)[1] / cell["warm"]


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
            row = {"model": model, "rows × draws": f"{rows:,} × {draws:,}", **_figures(cell)}
            if rows == 1 and interface != "Python":
                yield row | {"fastest peer": "", "gain": ""}
                continue
            name, seconds = _fastest_peer(records, cell)
            gain = judged(_gain(records, cell), "{:.2f}×", least=1 if rows == 1 else 2)
            yield row | {"fastest peer": f"{name}, {_seconds(seconds)}", "gain": gain}


def _others(records: list[Record]) -> Iterator[Row]:
    for cell in records:
        if cell["feature"] != "sample":
            rows = f"{cell['rows']:,}" * (cell["rows"] > 0) + f", {cell['size']} replicates" * (
                cell["size"] > 0
            )
            share = (cell["floor"] or cell["kernels"]) / cell["warm"]
            named = {key: cell[key] for key in ("feature", "interface", "model")}
            yield named | {"rows": rows, **_figures(cell), "the floor's share": f"{share:.0%}"}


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


def draw_plot(records: list[Record]) -> None:
    figure, sizes = Figure(figsize=(9, 3.4), layout="constrained"), SAMPLE_SIZES
    axes, places = figure.subplots(), np.arange(len(SHAPES))
    for number, (rows, draws) in enumerate(sizes):
        wanted = {"feature": "sample", "interface": "Python", "rows": rows, "size": draws}
        gains = [_gain(records, _find(records, model=model, **wanted)) for model in SHAPES]
        bars = axes.bar(places + (number - 1.5) / 5, gains, 0.19, label=f"{rows:,} × {draws:,}")
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(2, color="grey", linestyle="--", linewidth=0.8)
    axes.set_xticks(places, list(SHAPES))
    axes.set_ylabel("times the fastest peer's speed")
    axes.margins(y=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="rows × draws", ncols=len(sizes), frameon=False, fontsize=8, loc="upper center")
    figure.savefig(DOCS / "images" / "matrix.png", dpi=100, metadata={"Software": None})
