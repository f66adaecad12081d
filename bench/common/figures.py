"""docs/figures.md and the README's headlines, written from the records in bench/results/."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from bench.common.machine import RESULTS
from bench.common.report import DOCS, markdown

README = DOCS.parent / "README.md"
INTRODUCTION = """# Figures

Every table model here has default settings, and nothing was measured on a GPU. `python -m bench figures`
writes this page from [the results](../bench/results). `DATA` is a folder of public data sets, which are not
shipped. [The benchmarks' notes](../bench/README.md) give more of each method.

"""


def speed(found: pd.DataFrame) -> str:
    def line(label: str, key: str, form: str = "{:,.1f}") -> dict[str, object]:
        return {"": label} | dict(zip(found["table"], map(form.format, found[key]), strict=True))

    lines = [
        line("numpy's `standard_normal`, ns a draw", "numpy"),
        line("`sample`, 1,000 draws a row, ns a draw", "1,000 draws a row"),
        line("`sample`, 100 draws a row, ns a draw", "100 draws a row"),
        line("`totals`, 10,000 scenarios, ns a draw", "totals"),
        line("the ONNX sampler, 1,000 draws a row, ns a draw", "ONNX"),
        line("`sample`, one draw, ns a row", "1 draw a row", "{:,.0f}"),
        line("`predict`, ns a row", "mean", "{:,.0f}"),
        line("three quantiles, ns a row", "three quantiles", "{:,.0f}"),
        line("`fit`, on up to 10,000 rows, seconds", "fit"),
    ]
    method = (
        "One thread, from a data frame to float64 results, so encoding counts. The fastest round is given."
    )
    return markdown(method, lines)


def tables(found: pd.DataFrame) -> str:
    errors = (found["total"] - 1).abs()
    return (
        f"On {len(found)} public tables, held-out 90% intervals cover "
        f"{_span(found['coverage'], '{:.0%}')}, with ties split at random. "
        f"The predicted training total errs by {errors.median():.1%} in the median and "
        f"{errors.max():.1%} at most, and a point mass's share by at most "
        f"{100 * found['mass_error'].max():.1f} points. "
        f"A fit takes {_span(found['seconds'], '{:.0f}')} CPU seconds. "
        "These tables were in view while the defaults were chosen.\n\n"
    )


def bootstrap(found: pd.DataFrame) -> str:
    means = found.groupby("problem")["coverage"].mean()
    return (
        f"On {len(means)} of the Deep Bootstrap paper's five problems, 95% intervals for the mean cover "
        f"{_span(means, '{:.1%}')} of test rows. Replicates: {found['replicates'].max()}. Seeds: "
        f"{found['seed'].nunique()}.\n\n"
    )


def effects(found: pd.DataFrame) -> str:
    lines = (
        {"rows": "clustered" if clustered else "independent", "runs": len(own)}
        | {name: f"{own[name].mean():.1%}" for name in ("means", "averages", "effects", "curves")}
        | {"band holds": f"{own['band'].sum():.0f} of {len(own)}"}
        for clustered, own in found.groupby("clusters")
    )
    method = (
        f"Coverage of 95% intervals from {found['replicates'].max()} replicates, on five simulated laws of "
        "700 to 2,800 rows. The band must hold at 200 rows at once. A run's intervals move together, so a "
        "few runs leave a share uncertain by several points."
    )
    return markdown(method, lines)


def shift(found: pd.DataFrame) -> str:
    coverage = found.groupby("case")["coverage"].mean()
    return (
        f"Over {len(coverage)} cases of copies, new groups, far values, small tables and forecasts, with "
        f"{found['seed'].nunique()} seeds each, the 90% interval covers {coverage.min():.0%} to "
        f"{coverage.max():.0%}. The median case covers {coverage.median():.0%}, and the worst is "
        f"*{coverage.idxmin()}*.\n\n"
    )


def totals(found: pd.DataFrame) -> str:
    errors = found["point_error"].dropna().abs()
    real = found.dropna(subset="shared")
    return (
        f"On {found['law'].nunique()} simulated laws, the 99.5% point of a total of 1,000 rows errs by at "
        f"most {errors.max():.1%}. In {len(real)} splits of real tables, 90% intervals for held-out days' "
        f"totals cover {_span(real['shared'], '{:.0%}')} with the shared shock, and "
        f"{_span(real['independent'], '{:.0%}')} without.\n\n"
    )


def sbibm(found: pd.DataFrame) -> str:
    lines = (
        {
            "task": own.task,
            "simulations": f"{own.simulations:,}",
            "score": f"{sum(own.scores) / len(own.scores):.3f}",
            "fit, CPU seconds": f"{own.seconds:.0f}",
        }
        for own in found.itertuples()
    )
    method = (
        "Posteriors of sbibm (Lueckmann and others, 2021). The score is a classifier's accuracy at telling "
        "draws from the reference, so 0.5 is ideal."
    )
    return markdown(method, lines)


def wind(found: pd.DataFrame) -> str:
    own = found.iloc[0]
    return (
        "GEFCom2014's wind power has 24 hourly targets and 250 features. With 100 scenarios a test day, the "
        f"CRPS is {own.crps / 100:.4f} and the energy score {own.energy / 100:.4f}, from a fit of "
        f"{own.seconds:.0f} CPU seconds.\n\n"
    )


def mnist(found: pd.DataFrame) -> str:
    shown = found[(found["task"] == "by class") & ~found["sampler"].str.startswith("paper", na=False)]
    lines = (
        {
            "sampler, evaluations": own.sampler,
            "distance": f"{own.pixel:.2f}",
            "accuracy": f"{own.accuracy:.1%}",
        }
        for own in shown.itertuples()
    )
    method = (
        "MNIST by class, after 20,000 training steps: the Fréchet distance on the pixels of 10,000 images, "
        "for which the Föllmer paper gives 1.87, and a classifier's accuracy on them."
    )
    return markdown(method, lines)


# By result: the section's heading, the benchmark's arguments, and what writes the section.
SECTIONS: dict[str, tuple[str, str, Callable[[pd.DataFrame], str]]] = {
    "speed-headline": ("Speed", "speed headline DATA", speed),
    "accuracy-tables": ("Real tables", "accuracy tables DATA", tables),
    "accuracy-shift": ("Rows unlike the training rows", "accuracy shift", shift),
    "accuracy-totals": ("Totals", "accuracy totals DATA", totals),
    "accuracy-effects": ("Confidence intervals", "accuracy effects", effects),
    "papers-bootstrap-default": ("The bootstrap on large tables", "papers bootstrap default", bootstrap),
    "papers-bootstrap-paper": ("The paper's own bootstrap", "papers bootstrap paper", bootstrap),
    "accuracy-sbibm": ("Several targets: posteriors", "accuracy sbibm DATA", sbibm),
    "accuracy-wind": ("Several targets: scenarios", "accuracy wind DATA", wind),
    "papers-mnist": ("Images", "papers mnist DATA", mnist),
}


def pages() -> dict[Path, str]:
    """What each page should hold. A benchmark that has no result has no section."""
    sections = []
    frames = {}
    for name, (heading, command, write) in SECTIONS.items():
        if (file := RESULTS / f"{name}.json").exists():
            saved = json.loads(file.read_bytes())
            machine = saved["machine"]
            frames[name] = pd.DataFrame(saved["data"])
            source = f"follmer {machine['versions']['follmer']} on {machine['cpu']}"
            sections.append(
                f"## {heading}\n\n{write(frames[name])}`python -m bench {command}`; {source}. "
                f"[Full tables](../bench/results/{name}.md).\n"
            )
    before, after = re.split(r"(?s)(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", README.read_text("utf-8"))
    return {
        DOCS / "figures.md": INTRODUCTION + "\n".join(sections),
        README: before + "".join(_headlines(frames)) + after,
    }


def write_figures() -> None:
    for path, text in pages().items():
        path.write_text(text, "utf-8")


def _headlines(frames: dict[str, pd.DataFrame]) -> Iterator[str]:
    if (found := frames.get("speed-headline")) is not None:
        ratios = found["numpy"] / found["1,000 draws a row"]
        yield (
            f"- **Speed**, on one core and {len(found)} real tables: 1,000 draws a row come at "
            f"{_span(ratios, '{:.1f}')} times the rate of numpy's `standard_normal`. A billion draws reduce "
            f"to totals in {_span(found['totals'], '{:.1f}')} seconds.\n"
        )
    if (found := frames.get("accuracy-tables")) is not None:
        yield (
            f"- **Calibration**, on {len(found)} real tables with default settings: 90% intervals cover "
            f"{_span(found['coverage'], '{:.0%}')} of held-out rows.\n"
        )
    yield "\n[Figures](docs/figures.md) has the measurements, with their methods and hardware.\n"


def _span(values: pd.Series, form: str) -> str:
    return " to ".join(dict.fromkeys(map(form.format, (values.min(), values.max()))))
