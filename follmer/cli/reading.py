"""Whole tables, for the commands that cannot stream."""

import sys
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from follmer.cli import terminal
from follmer.engine.model import Model
from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.tables.by_row import read_targets, target_frame
from follmer.tables.frames import find_columns
from follmer.tables.reader import open_table
from follmer.tables.training import split_columns


def read_whole(
    path: str,
    encoding: str,
    needed: Sequence[str],
    features: Sequence[str] = (),
    answered_by_row: bool = True,
    sheet: str | None = None,
) -> pa.Table:
    """A model's `features` only help to find the header, since a table without names matches by position."""
    with open_table(path, encoding, [*needed, *features], sheet) as table:
        find_columns(table.names, needed)  # a misspelt name should not have to wait for a long read
        whole = pa.concat_tables(table.batches(sys.maxsize))
    for notice in table.blank_row_notices() if answered_by_row else ():
        terminal.warn(notice)
    return whole


def read_held_out(
    model: Model, path: str, encoding: str, sheet: str | None, targets: Sequence[str] | None
) -> tuple[pa.Table, np.ndarray, pa.Table]:
    """The features, the outcomes (rows, targets) with NaN for missing, and the table itself."""
    names = targets or model.response.names
    if len(names) != model.targets:
        raise FollmerError(
            f"the model has {counted(model.targets, 'target')}, but --target names {len(names)}"
        )
    table = read_whole(path, encoding, names, answered_by_row=False, sheet=sheet)
    X, y, _, _ = split_columns(table, names)
    outcomes = read_targets(target_frame(X, y))
    if missing := int(np.isnan(outcomes).any(axis=1).sum()):
        terminal.warn(f"Left out {counted(missing, 'row')} with no target.")
    return X, outcomes, table
