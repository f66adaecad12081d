import shutil

import pytest

from follmer.cli import main
from tests.cli.running import Result, people


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    train = people(3000, 0)
    train.to_csv(folder / "train.csv", index=False)
    people(1000, 1).to_csv(folder / "test.csv", index=False)
    people(40, 2).drop(columns="y").to_csv(folder / "rows.csv", index=False)
    train.assign(z=(train["y"] * 2).round()).to_csv(folder / "pair.csv", index=False)
    for table, model, more in (("train.csv", "model", []), ("pair.csv", "pair", ["--target", "z"])):
        common = ["--target", "y", "--drop", "id", "--seed", "0", "--max-steps", "600", "--quiet"]
        assert main(["fit", str(folder / table), "-o", str(folder / model), *common, *more]) == 0
    return folder


@pytest.fixture
def folder(fitted, tmp_path, monkeypatch):
    """The working folder: `model` of y, `pair` of y and z = round(2y), and their tables."""
    work = shutil.copytree(fitted, tmp_path / "work")
    monkeypatch.chdir(work)
    return work


@pytest.fixture
def attempt(folder, capsys):
    """Run a command in this process. The first argument is split at spaces, and the others are not."""

    def run(line, *more):
        capsys.readouterr()
        status = main([*line.split(), *map(str, more)])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def follmer(attempt):
    """As `attempt`, for a command that must succeed."""

    def run(line, *more):
        result = attempt(line, *more)
        assert result.status == 0, result.err
        return result

    return run
