"""A sharded job's output: a folder of parts, with a record of the job that they belong to."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from follmer.errors import FollmerError
from follmer.tables.dataset import UNFINISHED
from follmer.tables.writer import SUFFIXES

_RECORD = "_follmer.json"
_SUCCESS = "_SUCCESS"


@dataclass(frozen=True)
class Folder:
    path: Path
    suffix: str  # of its parts

    @staticmethod
    def named(output: str, conditions: str) -> "Folder":
        """The parts take the format that the folder's name ends in, or else Parquet."""
        path, source = Path(os.path.realpath(output)), Path(os.path.realpath(conditions))
        if output == "-" or path.is_file():
            raise FollmerError(f"a cluster writes a folder of parts, and {output} is not a folder")
        if not path.parent.is_dir():
            raise FollmerError(f"Cannot write {output}: there is no folder {path.parent}.")
        if path.is_relative_to(source):
            raise FollmerError(f"the output {output} would become a part of its own input; choose another")
        suffix = Path(output).suffix.lower()
        return Folder(path, suffix if suffix in SUFFIXES else ".parquet")

    def part(self, number: int, count: int) -> Path:
        """Padded, so that the names sort in the rows' order."""
        return self.path / f"part-{number:0{max(6, len(str(count)))}}{self.suffix}"

    def record(self) -> dict[str, Any] | None:
        """What an earlier run claimed the folder for."""
        try:
            return dict(json.loads((self.path / _RECORD).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def claim(self, record: dict[str, Any]) -> None:
        """Take the folder for this job, unless anything else is in it."""
        self.path.mkdir(exist_ok=True)
        text = json.dumps(record, indent=1)
        if self.record() is None:
            if any(not name.startswith(".") for name in os.listdir(self.path)):
                raise FollmerError(f"the folder {self.path} holds other files; choose a new or empty one")
            # Of two jobs that start at once, only one may create it.
            with suppress(FileExistsError), open(self.path / _RECORD, "x", encoding="ascii") as file:
                file.write(text)
        earlier = self.record() or {}
        if changed := [name for name, value in json.loads(text).items() if earlier.get(name) != value]:
            raise FollmerError(
                f"{self.path} holds parts of a job with another {' and '.join(changed)}; "
                "repeat that job, choose another output, or delete the folder"
            )

    def mark_unfinished(self) -> None:
        self._marker.write_text("The job that writes this folder has not finished. Run it again.\n")
        (self.path / _SUCCESS).unlink(missing_ok=True)

    def remove_if_unused(self) -> None:
        """After a failure that wrote nothing, so that the corrected command is not refused."""
        if set(os.listdir(self.path)) <= {_RECORD, self._marker.name}:
            shutil.rmtree(self.path)

    def mark_finished(self) -> None:
        for left in self.path.glob(".*.partial"):  # by workers that were killed
            left.unlink(missing_ok=True)
        self._marker.unlink(missing_ok=True)
        (self.path / _SUCCESS).touch()

    @property
    def _marker(self) -> Path:
        return self.path / f"{UNFINISHED}{self.suffix}"
