"""Writing a file so that its name never holds a partial one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write beside `path` and take its name only on success, so an earlier file survives any failure.

    As with a plain write, a link is followed and an earlier file's permissions are kept.
    """
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".{final.name[:50]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(OSError):  # there may be no earlier file, or no permissions on this disk
                shutil.copymode(final, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, final)
    except OSError as error:
        if error.filename == os.fspath(partial):  # a name that the caller never gave
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)
