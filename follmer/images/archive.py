"""Images and their conditions in numpy's files."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from follmer.atomic import atomic_write
from follmer.errors import FollmerError
from follmer.phrases import listed

SUFFIXES = (".npz", ".npy")

Archive = Mapping[str, np.ndarray]


@contextmanager
def opened(path: str) -> Iterator[Archive]:
    """Arrays by name, each read when it is asked for. A .npy file is one array, which stays on disk."""
    try:
        with ExitStack() as stack:
            found = np.load(path, mmap_mode="r", allow_pickle=False)
            yield {Path(path).stem: found} if isinstance(found, np.ndarray) else stack.enter_context(found)
    except FollmerError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or holds more than plain arrays"
        raise FollmerError(f"cannot read {path}: {cause}") from None


def named(archive: Archive, name: str) -> np.ndarray:
    if name not in archive:
        raise FollmerError(f"there is no array called {name!r}; the file has {listed(list(archive))}")
    return np.asarray(archive[name])


def only(archive: Archive, names: Iterable[str], suits: Callable[[np.ndarray], bool]) -> str:
    """The one array among these that could hold the conditions."""
    fitting = [name for name in names if suits(named(archive, name))]
    if len(fitting) != 1:
        raise FollmerError(
            f"cannot tell which array holds the conditions; name one of {listed(fitting or list(archive))} "
            "with --given, or a mask with --mask"
        )
    return fitting[0]


def write_array(path: str | os.PathLike[str], shape: tuple[int, ...], parts: Iterable[np.ndarray]) -> None:
    """Stream float64 parts, in order, to a .npy file or to the array `samples` of a .npz file."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(atomic_write(path))
        if Path(path).suffix.lower() == ".npz":
            zipped = stack.enter_context(zipfile.ZipFile(file, "w"))
            file = stack.enter_context(zipped.open("samples.npy", "w", force_zip64=True))
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
        for part in parts:
            file.write(part.astype("<f8", copy=False).tobytes())
