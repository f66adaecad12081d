"""The manual's examples run, and its links lead somewhere. Training is cut short; nothing else is changed."""

import copy
import doctest
import importlib
import re
import shlex
import shutil
from contextlib import chdir, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_digits

from bench.common.figures import pages
from follmer import FollmerRegressor
from follmer.cli import main
from follmer.train.loop import Schedule
from tests.cli.running import people
from tests.local_cluster import local_cluster

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("follmer/**/*.py"))
    if ">>> " in file.read_text("utf-8")
]
ADDRESS = "tcp://10.0.0.1:8786"


def examples(page):
    """Python blocks, and the `follmer` lines of shell blocks, less any after a comment on what it needs."""
    blocks = re.findall(
        r"(<!-- needs [\w ]+ -->\n)?```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL
    )
    for needs, language, text in blocks:
        if not needs and language == "python":
            yield text
        elif not needs:
            yield from (line for line in text.splitlines() if line.startswith("follmer "))


@pytest.fixture(scope="module")
def short_training():
    rounds = Schedule.rounds
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Schedule, "rounds", lambda self: rounds(replace(self, max_steps=10)))
        patch.setattr("follmer.images.distill._STEPS", 1)
        yield


@pytest.fixture(scope="module")
def granted(tmp_path_factory, short_training):
    """The files and variables that the examples take for granted."""
    with chdir(folder := tmp_path_factory.mktemp("granted")):
        for seed, name in enumerate(("train", "test", "new")):
            people(200, seed).rename(columns={"y": "price"}).to_csv(f"{name}.csv", index=False)
        people(200, 3).to_parquet("rows.parquet")
        assert main(shlex.split("fit train.csv --target price --drop id -o price.follmer --seed 0")) == 0
        shutil.copy("price.follmer", "model.follmer")
        digits = load_digits()
        left = np.indices((8, 8))[1] < 4
        np.savez("digits.npz", images=digits.images[:50], labels=digits.target[:50], left=left)
        np.save("labels.npy", np.arange(10))
    X, y = load_diabetes(return_X_y=True)
    return folder, {"X": X, "y": y, "model": FollmerRegressor(random_state=0).fit(X, y)}


@pytest.fixture
def names(granted, tmp_path, monkeypatch):
    folder, variables = granted
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    return copy.deepcopy(variables)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if any(examples(page))])
def test_the_examples_run(name, names, tmp_path, capsys):
    with local_cluster(tmp_path) if ADDRESS in PAGES[name].read_text("utf-8") else nullcontext() as cluster:
        if cluster:
            cluster.resize(1)
        for example in examples(PAGES[name]):
            text = example.replace(ADDRESS, cluster.address) if cluster else example
            if text.startswith("follmer "):
                assert main(shlex.split(text, comments=True)[1:]) == 0, capsys.readouterr().err
            else:
                exec(compile(text, name, "exec"), names)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_docstrings_examples_run(module, names):
    """A method's example goes on from its class's."""
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(importlib.import_module(module)):
        names |= example.globs  # the module's own
        example.globs = names
        runner.run(example, clear_globs=False)
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_to_a_file_and_heading(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / (path or name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_figures_are_those_of_the_saved_results():
    for path, text in pages().items():
        assert path.read_text("utf-8") == text, "run `python -m bench figures`"


def test_the_manual_stays_short():
    manual = [page.read_text("utf-8") for name, page in PAGES.items() if name != "CHANGELOG.md"]
    assert sum(len(text.split()) for text in manual) <= 16_000
