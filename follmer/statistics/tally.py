"""Running totals over a table that comes in batches, or in parts from several machines."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from follmer.engine.limits import draw_count, require_memory
from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.engine.shocks import default_groups, grouping
from follmer.engine.totals import add_sums, add_totals
from follmer.errors import FollmerError
from follmer.kernels.totals_spec import Terms
from follmer.phrases import named_rows
from follmer.statistics.totals import WHOLE, Totals
from follmer.tables import cells
from follmer.tables.by_row import is_one_value, row_column, row_numbers
from follmer.tables.encoder import LazyFeatures
from follmer.tables.frames import as_frame
from follmer.tables.limits import ABSURD


@dataclass(frozen=True, eq=False)
class TotalsRequest:
    """The arguments of `Predictor.totals`."""

    scenarios: int
    seed: int
    by: Any = None
    weights: Any = None
    groups: Any = None
    deductible: Any = 0
    limit: Any = None

    def by_row(self) -> dict[str, Any]:
        return {name: given for name, given in vars(self).items() if name not in ("scenarios", "seed")}


@dataclass(eq=False)
class Tally:
    """The sums so far. A segment is known by its value's text, and takes the next place when first seen."""

    sums: np.ndarray  # (room, targets, replicates, 2, scenarios of each); see `totals_spec`
    places: dict[str, int] = field(default_factory=dict)
    rows: dict[int, int] = field(default_factory=dict)  # by place
    by: str | None = None
    dates: bool = False  # the segments came as datetime64
    shared: str | None = None

    @staticmethod
    def empty(model: Model, request: TotalsRequest, options: Options) -> "Tally":
        table_for(model, options)
        each = -(-draw_count(request.scenarios) // max(model.replicates - 1, 1))
        return Tally(np.zeros((0, model.targets, model.replicates, 2, each)))

    def add(
        self,
        model: Model,
        X: Any,
        features: np.ndarray | LazyFeatures,
        request: TotalsRequest,
        options: Options,
        first_row: int = 0,
    ) -> None:
        """`features` are those of `X`, whose first row has this number in the whole table."""
        groups = default_groups(model, X) if request.groups is None else request.groups
        if (related := grouping(model, X, groups, options)) is not None:
            self.shared = groups if isinstance(groups, str) else "group"
        terms = _terms(X, self._segments(X, request.by), request, first_row)
        add_totals(model, features, terms, related, self.sums, request.seed, options, first_row)

    def absorb(self, other: "Tally") -> None:
        """Add another part of the table."""
        places = self._place(list(other.places), [other.rows[place] for place in other.places.values()])
        add_sums(self.sums, places, other.sums[: len(places)])
        self.by, self.dates, self.shared = other.by, other.dates, other.shared

    def result(self, model: Model, request: TotalsRequest) -> Totals:
        if request.by is None:
            self._place([WHOLE], [0])
        segments, order = _sorted_values(list(self.places), self.dates)
        # A bootstrap's replicate 0 is the fit itself, which has none of the fit's error.
        sums = self.sums[: len(order), :, model.replicates > 1 :].sum(axis=3)[order]
        draws = sums.transpose(0, 3, 2, 1).reshape(len(order), sums.shape[2] * sums.shape[3], model.targets)
        draws = draws[:, : request.scenarios]
        return Totals(
            segments=segments,
            draws=np.ascontiguousarray(draws[..., 0] if model.response.flat else draws),
            rows=np.array([self.rows[place] for place in order.tolist()], np.int64),
            names=model.response.names,
            by=self.by,
            shared=self.shared,
            seed=request.seed,
            replicates=model.replicates - 1,
        )

    def _segments(self, X: Any, by: Any) -> np.ndarray:
        """Each row's place."""
        if by is None:
            codes = np.zeros(as_frame(X).rows, np.int64)
            texts = [WHOLE]
        else:
            column = row_column(X, by, "by")
            codes, texts = cells.distinct(column)
            self.by = column.name
            self.dates = isinstance(column.values, np.ndarray) and column.values.dtype.kind == "M"
        present, codes, counts = np.unique(codes, return_inverse=True, return_counts=True)
        return self._place([texts[code].strip() for code in present], counts.tolist())[codes]

    def _place(self, texts: list[str], counts: list[int]) -> np.ndarray:
        places = [self.places.setdefault(text, len(self.places)) for text in texts]
        for place, count in zip(places, counts, strict=True):
            self.rows[place] = self.rows.get(place, 0) + count
        if len(self.places) > len(self.sums):
            shape = (max(len(self.places), 3 * len(self.sums) // 2), *self.sums.shape[1:])
            require_memory(2 * int(np.prod(shape, dtype=float)), "ask for fewer segments or scenarios")
            grown = np.zeros(shape)
            grown[: len(self.sums)] = self.sums
            self.sums = grown
        return np.array(places, np.int64)


def _terms(X: Any, segments: np.ndarray, request: TotalsRequest, first_row: int) -> Terms:
    def read(what: str, given: Any, usual: float, least: float, most: float, fault: str) -> np.ndarray:
        values = row_numbers(X, usual if given is None else given, what, first_row)
        if len(bad := np.flatnonzero(~((values >= least) & (values <= most)))):
            where = f" in {named_rows(bad + first_row)}" * (isinstance(given, str) or not is_one_value(given))
            raise FollmerError(f"The {what} is {fault}{where}.")
        return np.ascontiguousarray(values)

    terms = Terms(
        segments,
        read("weight", request.weights, 1.0, -ABSURD, ABSURD, "missing or infinite"),
        read("deductible", request.deductible, 0.0, -ABSURD, ABSURD, "missing or infinite"),
        read("limit", request.limit, np.inf, 0.0, np.inf, "missing or negative"),
        floor=0.0,
    )
    deductible = request.deductible
    no_deductible = is_one_value(deductible) and not isinstance(deductible, str) and not deductible
    return replace(terms, floor=-np.inf) if no_deductible and request.limit is None else terms


def _sorted_values(texts: list[str], dates: bool) -> tuple[np.ndarray, np.ndarray]:
    """The segments' values in order, with a missing one last, and the places that they had.

    They are numbers if every one is spelt as its number prints, so that `007` stays text.
    """
    values: np.ndarray = np.array(texts, object)
    if dates:
        values = np.array(texts, "M8")
    elif (typed := _as(int, texts)) is not None or (typed := _as(float, texts)) is not None:
        values = typed
    elif texts and set(texts) <= {"True", "False"}:
        values = values == "True"
    order = np.argsort(values, kind="stable")
    order = np.roll(order, -1) if "" in texts and values.dtype == object else order
    return values[order], order


def _as(kind: type, texts: list[str]) -> np.ndarray | None:
    try:
        numbers = [kind(text or "nan") for text in texts]
    except ValueError:
        return None
    spelt = all(
        not text or text in (repr(own), repr(own).removesuffix(".0"))
        for text, own in zip(texts, numbers, strict=True)
    )
    return np.array(numbers) if spelt and len(set(map(repr, numbers))) == len(texts) else None
