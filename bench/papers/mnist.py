"""The Föllmer paper's section 5.4 on MNIST: images by class and by inpainting, with its Figures 2 and 3.

    python -m bench papers mnist DATA_FOLDER --cache FOLDER [--only class|inpainting|generator]

Models and checkpoints are kept in --cache, so the command can be stopped and run again. --only trains one
model and stops, so that processes can share the training.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.common.digits import Judge, train_classifier
from bench.common.machine import RESULTS
from bench.common.report import DOCS, Record, judged, markdown, publish
from follmer import ImageFlow, load
from follmer.images.grid import write_grid

IMAGES, TIMED_IMAGES, PAPER_STEPS = 10_000, 512, 100
CLASS_STEPS, INPAINTING_STEPS = 20_000, 5000
SDE = {"solver": "euler-maruyama", "steps": 19}  # 20 evaluations, with the closing step
# By the share that is hidden: the observed pixels, and the paper's distance for the ODE.
_DOWN, _ACROSS = np.indices((28, 28)) >= 14
MASKS = {"3/4": (_DOWN & ~_ACROSS, 1.85), "1/2": (~_ACROSS, 1.83), "1/4": (~(_DOWN & _ACROSS), 1.75)}
PAPER_BY_CLASS = 1.87


def trained(name: str, cache: Path, x: np.ndarray, y: np.ndarray) -> tuple[Any, float]:
    """A model, and the CPU seconds that it took."""
    masks = np.stack([mask for mask, _ in MASKS.values()])[np.arange(len(x)) % len(MASKS)]
    common = {"random_state": 0, "checkpoint": cache / f"{name}.parts"}
    recipes: dict[str, Callable[[], Any]] = {
        "class": lambda: ImageFlow(max_steps=CLASS_STEPS, **common).fit(y, x),
        "inpainting": lambda: ImageFlow(max_steps=INPAINTING_STEPS, **common).fit(None, x, mask=masks),
        "generator": lambda: load(cache / "class.follmer").distill(random_state=0),
    }
    file, seconds = cache / f"{name}.follmer", cache / f"{name}.json"
    if not file.exists():
        start = time.process_time()
        recipes[name]().save(file)
        seconds.write_text(json.dumps(time.process_time() - start))
    return load(file), json.loads(seconds.read_text())


@torch.no_grad()
def plain_loop(model: Any, labels: np.ndarray) -> np.ndarray:
    """The paper's sampler as one would first write it: Euler steps on one float32 batch."""
    network, response = model.model_.field.network, model.model_.response
    z = torch.randn(len(labels), 1, 28, 28, generator=torch.Generator().manual_seed(0))
    condition, h = torch.eye(10)[labels.astype(int)], 0.999 / PAPER_STEPS
    for t in np.arange(PAPER_STEPS) * h:
        z = z + h * network(z, torch.full((len(z),), t), condition) / (1 - t * t) ** 0.5
    return (response.offset + response.unit * z[:, 0].numpy()).clip(0, 255).round()


def speeds(models: dict[str, Any], labels: np.ndarray) -> list[Record]:
    ways = {
        "plain loop": lambda: plain_loop(models["class"], labels),
        "default": lambda: models["class"].sample(labels),
        "generator": lambda: models["generator"].sample(labels),
    }
    records = []
    for name, way in ways.items():
        times = []
        for _ in range(2 if name == "plain loop" else 4):
            start = time.perf_counter()
            way()
            times.append(time.perf_counter() - start)
        records.append({"table": "speed", "sampler": name, "images_a_second": len(labels) / min(times)})
    return records


def qualities(models: dict[str, Any], data: Any) -> list[Record]:
    x, y, test, labels = (data[name] for name in ("x_train", "y_train", "x_test", "y_test"))
    judge, test, labels = Judge(train_classifier(x, y), x), test[:IMAGES], labels[:IMAGES]
    records = [{"table": "quality", "task": "real test images", "sampler": "", **judge(test, labels)}]

    def add(task: str, name: str, sampler: str, limit: float, X: np.ndarray, **more: Any) -> None:
        solver = models[name].model_.solver
        evaluations = more["steps"] + more.get("closing_step", True) if "steps" in more else len(solver.table)
        images = models[name].sample(X, random_state=1, **more)[:, 0]
        sampler = f"{sampler}: {more.get('solver', solver.name)}, {evaluations}"
        records.append({"table": "quality", "task": task, "sampler": sampler, "limit": limit})
        records[-1] |= judge(images, labels)
        print(records[-1], flush=True)

    add("by class", "class", "ODE", PAPER_BY_CLASS, labels)
    add("by class", "class", "SDE", PAPER_BY_CLASS, labels, **SDE)
    add(
        "by class",
        "class",
        "paper",
        PAPER_BY_CLASS,
        labels,
        solver="euler",
        steps=PAPER_STEPS,
        closing_step=False,
    )
    add("by class", "generator", "one step", PAPER_BY_CLASS, labels)
    for share, (mask, limit) in MASKS.items():
        for sampler, solving in (("ODE", {}), ("SDE", SDE)):
            add(f"{share} hidden", "inpainting", sampler, limit, test, mask=mask, **solving)
    return records


def draw_figures(models: dict[str, Any], data: Any) -> None:
    test, labels, digits = data["x_test"], data["y_test"], np.arange(10)
    real = np.stack([test[labels == digit][:8] for digit in digits])
    ways = (("class", {}), ("class", SDE), ("generator", {}))
    panels = [real, *(models[name].sample(digits, 8, random_state=2, **solving) for name, solving in ways)]
    _write_panels([[_coloured(panel) for panel in panels]], DOCS / "images" / "mnist-classes.png")

    def inpainted(mask: np.ndarray, solving: dict[str, Any]) -> np.ndarray:
        drawn = models["inpainting"].sample(real[:, 0], 5, random_state=2, mask=mask, **solving)
        panel = _coloured(np.concatenate([real[:, :1], real[:, :1], drawn], axis=1))
        panel[:, 1, ~mask] = (150, 30, 30)
        return panel

    sheet = [[inpainted(mask, solving) for mask, _ in MASKS.values()] for solving in ({}, SDE)]
    _write_panels(sheet, RESULTS / "papers-mnist-inpainting.png")


def _coloured(images: np.ndarray) -> np.ndarray:
    return images[..., None].repeat(3, axis=-1).astype(np.uint8)


def _write_panels(sheet: list[list[np.ndarray]], path: Path) -> None:
    """A white cell parts each panel from the next."""
    margin = [(0, 1), (0, 1), (0, 0), (0, 0), (0, 0)]
    rows = [np.hstack([np.pad(panel, margin, constant_values=255) for panel in row]) for row in sheet]
    write_grid(np.vstack(rows)[:-1, :-1], path, zoom=1)


def tables(records: list[Record]) -> str:
    def quality(record: Record) -> Record:
        least = {"ODE": 0.97, "one step": 0.95}.get(record["sampler"].partition(":")[0], 0)
        return {
            "task": record["task"],
            "sampler: solver, evaluations": record["sampler"],
            "pixel distance": judged(record["pixel"], "{:.2f}", most=record.get("limit")),
            "the paper's ODE": record.get("limit", ""),
            "feature distance": f"{record['feature']:.1f}",
            "accuracy": judged(record["accuracy"], "{:.1%}", least=least * (record["task"] == "by class")),
        }

    def speed(record: Record) -> Record:
        gain = record["images_a_second"] / timed[0]["images_a_second"]
        shown = judged(gain, "{:.1f}×", least=10 * (gain != 1))
        return {
            "sampler": record["sampler"],
            "images a second": f"{record['images_a_second']:,.0f}",
            "gain": shown,
        }

    found, timed, budgets = (
        [r for r in records if r["table"] == name] for name in ("quality", "speed", "budget")
    )
    spent = [{"model": r["model"], "CPU minutes": f"{r['cpu_seconds'] / 60:.0f}"} for r in budgets]
    return (
        markdown(f"Quality, on {IMAGES:,} images a line:", map(quality, found))
        + markdown(f"Speed by class, on {TIMED_IMAGES} images and one thread:", map(speed, timed))
        + markdown("Training, on one thread:", spent)
    )


def main() -> None:
    names = ("class", "inpainting", "generator")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--only", choices=names)
    given = parser.parse_args()
    torch.set_num_threads(1)
    data, cache = dict(np.load(given.data / "mnist.npz")), given.cache or Path(tempfile.mkdtemp())
    cache.mkdir(exist_ok=True)
    models, records = {}, []
    for name in [given.only] if given.only else names:
        models[name], seconds = trained(name, cache, data["x_train"], data["y_train"])
        records.append({"table": "budget", "model": name, "cpu_seconds": seconds})
    if not given.only:
        records += speeds(models, data["y_test"][:TIMED_IMAGES]) + qualities(models, data)
        draw_figures(models, data)
        publish("papers-mnist", records, tables(records))


if __name__ == "__main__":
    main()
