"""Unfinished work on disk, so that an interrupted bootstrap or image fit resumes with the same result."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from follmer.engine.model import Model
from follmer.engine.modelfile import load_model, model_bytes, save_model
from follmer.engine.sampling import resolve_seed
from follmer.errors import FollmerError

Folder = str | os.PathLike[str]

_SEED_FILE = re.compile(r"seed-\d+")


class Checkpoint:
    """Files are named after the fit that they came from, so another table, seed or setting never mixes in."""

    def __init__(self, folder: Folder | None, fitted: Model, variant: str) -> None:
        self.folder = None if folder is None else Path(folder)
        self.name = sha256(model_bytes(fitted) + variant.encode()).hexdigest()[:16]

    def read(self, number: int) -> Model | None:
        with contextlib.suppress(FollmerError):  # one that is missing or damaged is trained again
            return load_model(self._path(self.folder, number)) if self.folder else None
        return None

    def write(self, number: int, replicate: Model) -> None:
        if self.folder:
            self.folder.mkdir(exist_ok=True)
            save_model(replicate, self._path(self.folder, number))

    def _path(self, folder: Path, number: int) -> Path:
        return folder / f"replicate-{self.name}-{number}.follmer"


@dataclass
class Run:
    seed: int
    name: str | None = None  # what its files are called after, which the fit sets


@contextlib.contextmanager
def resumable(folder: Folder | None, random_state: object) -> Iterator[Run]:
    """A run whose files stay in `folder` if it is stopped or fails, and go once it has ended well."""
    run = Run(_seed(folder, random_state))
    try:
        yield run
    except FollmerError:
        _discard(folder, None)
        raise
    _discard(folder, run.name)


def _seed(folder: Folder | None, random_state: object) -> int:
    """Without a `random_state`, a run leaves its fresh seed in the folder, for the next one to find."""
    if folder is None:
        return resolve_seed(random_state)
    try:
        Path(folder).mkdir(exist_ok=True)
    except OSError as error:
        raise FollmerError(f"cannot make the checkpoint folder {folder}: {error.strerror}") from None
    if random_state is not None:
        return resolve_seed(random_state)
    earlier = sorted(filter(_SEED_FILE.fullmatch, os.listdir(folder)))
    seed = resolve_seed(int(earlier[0].removeprefix("seed-")) if earlier else None)
    Path(folder, f"seed-{seed}").touch()
    return seed


def _discard(folder: Folder | None, name: str | None) -> None:
    """Remove the files of a finished run's checkpoint, and then the folder, unless other work is in it."""
    if folder is None:
        return
    with contextlib.suppress(OSError):
        for file in Path(folder).glob(f"*-{name}-*") if name else ():
            file.unlink()
        if all(map(_SEED_FILE.fullmatch, os.listdir(folder))):
            shutil.rmtree(folder)
