"""The tables of the kernels' suites."""

from typing import Any

from bench.common.report import Record, Row, judged, markdown
from bench.speed.kernels.suite import Suite


def sampling_tables(suite: Suite, records: list[Record]) -> str:
    """A comparison with a side missing, as after a failure, is left out."""

    def groups(table: str, keys: tuple[str, ...], by: str, sides: int = 0) -> list[dict[Any, Record]]:
        found: dict[tuple[Any, ...], dict[Any, Record]] = {}
        for record in records:
            if record["table"] == table:
                found.setdefault(tuple(record[key] for key in keys), {})[record[by]] = record
        return [group for group in found.values() if len(group) >= sides]

    races = [
        race for race in groups("peers", ("hidden", "threads"), "name") if {*suite.precisions} <= {*race}
    ]
    draws = groups("draws", ("name", "evaluations"), "draws", 2)
    replicates = groups("replicates", ("solver",), "replicates", 2)
    trainers = groups("training", ("network", "members"), "name", 3)
    peaks = [record["flops"] / record["seconds"] for record in records if record["table"] == "peak"]
    copies = [record for record in records if record["table"] in ("resident", "numpy")]
    size = f"{suite.rows:,} rows × {suite.draws} draws"
    ratios = _cpu_ratios if suite.backend == "cpu" else _gpu_ratios
    tables = {
        f"Million row-steps a second, on {size} × {suite.evaluations} Euler steps:": map(_rates, races),
        f"The fused {suite.half} kernel's speed, as a multiple of each peer's:": (
            ratios(suite, race) for race in races
        ),
        "The settings that each peer chose:": (row for row in map(_settings, races) if len(row) > 2),
        "The fused float32 kernel against one core's measured multiply-add peak:": (
            _peak_share(race["float32"], peak) for peak in peaks for race in races
        ),
        f"One draw a row against {suite.draws}, in million row-steps a second:": map(_draws, draws),
        "{} replicates × {:,} conditions × {} draws against one model, in million row-steps a second:".format(
            *suite.replicated
        ): map(_replicates, replicates),
        "The cost of copying to and from the card:": (
            {"field": record["hidden"], "data": record["table"], "million row-steps a second": _rate(record)}
            for record in copies
        ),
        "Training at batch 256, in microseconds for one step of one member:": map(_training, trainers),
    }
    return "".join(markdown(title, rows) for title, rows in tables.items())


def _speed(record: Record) -> float:
    return record["row_steps"] / record["seconds"]


def _rate(record: Record) -> str:
    return f"{_speed(record) / 1e6:,.1f}"


def _label(record: Record) -> Row:
    return {"field": record["hidden"], "threads": record["threads"]}


def _rates(race: dict[str, Record]) -> Row:
    return _label(race["float32"]) | {
        f"fused {name}" if "path" in record["settings"] else name: _rate(record)
        for name, record in race.items()
    }


def _cpu_ratios(suite: Suite, race: dict[str, Record]) -> Row:
    ours = race[suite.half]
    gains = {name: _speed(ours) / _speed(race[name]) for name in suite.peers if name in race}
    # The targets are for a chip with the bfloat16 instruction.
    applies = ours["settings"]["path"].endswith(suite.half)
    targets = {"plain loop": 8 if ours["hidden"].startswith("64×") else 6}
    return _label(ours) | {
        name: judged(gain, "{:.2f}×", least=applies * targets.get(name, 2)) for name, gain in gains.items()
    }


def _gpu_ratios(suite: Suite, race: dict[str, Record]) -> Row:
    ours = race[suite.half]
    applies = ours["hidden"] == "64×3"
    row = _label(ours) | {"path": ours["settings"]["path"]}
    row["row-steps a second"] = judged(_speed(ours), "{:.2e}", least=applies * 1.5e10)
    for name, target in (("torch.compile", 4), ("plain loop", 10)):
        if name in race:
            row[name] = judged(_speed(ours) / _speed(race[name]), "{:.2f}×", least=applies * target)
    return row


def _settings(race: dict[str, Record]) -> Row:
    row = _label(race["float32"])
    for name, record in race.items():
        if "chunk" in (chosen := record["settings"]) and name != "plain loop":
            words = [chosen["precision"], f"{chosen['chunk'] * record['draws']:,} a chunk"]
            words += [flag for flag in ("hoisted", "autotuned") if chosen[flag]]
            row[name] = ", ".join(words + ["a chunk a thread"] * (chosen["workers"] > 1))
    return row


def _peak_share(record: Record, peak: float) -> Row:
    flops = record["flops"] / record["seconds"] / record["threads"]
    applies = record["hidden"].startswith(("64×", "128×"))
    return _label(record) | {
        "GFLOP/s a thread": f"{flops / 1e9:.0f}",
        "peak": f"{peak / 1e9:.0f}",
        "share": judged(flops / peak, "{:.0%}", least=applies * 0.75),
    }


def _draws(pair: dict[int, Record]) -> Row:
    one, many = pair[1], pair[max(pair)]
    return {
        "field": one["hidden"],
        "precision": one["name"],
        "evaluations": one["evaluations"],
        "many draws": _rate(many),
        "one draw": _rate(one),
        "slower by": judged(one["seconds"] / many["seconds"], "{:.2f}×", most=1.5),
    }


def _replicates(pair: dict[int, Record]) -> Row:
    one, many = pair[1], pair[max(pair)]
    return _label(one) | {
        "solver": f"{one['solver']}, {one['evaluations']} steps",
        "one model": _rate(one),
        "replicates": _rate(many),
        "share": judged(one["seconds"] / many["seconds"], "{:.0%}", least=0.85),
    }


def _training(race: dict[str, Record]) -> Row:
    ours, each = race["fused"], {name: record["seconds"] / record["steps"] for name, record in race.items()}
    row = {"network": ours["network"], "members": ours["members"]}
    row |= {name: f"{1e6 * seconds:.2f}" for name, seconds in each.items()}
    applies = ours["members"] >= 200  # the targets are for a bootstrap
    for name, target in (("single fits", 100), ("stacked torch", 4)):
        row[f"gain on {name}"] = judged(each[name] / each["fused"], "{:.1f}×", least=applies * target)
    return row
