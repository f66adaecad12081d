"""Whole jobs on a GPU: encoded features go there a piece at a time, and only the answer comes back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from follmer.engine import selfcheck
from follmer.engine.backends import required_device
from follmer.engine.gpu_laws import GpuModel, GpuRowLaws
from follmer.engine.laws import RowLaws, knot_count, reads_knots
from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.engine.shocks import Grouping, shared_noise
from follmer.kernels.gpu import transfers
from follmer.kernels.gpu.laws.device_laws import DeviceCounters
from follmer.kernels.gpu.laws.totals import DeviceShock
from follmer.kernels.gpu.transfers import Upload
from follmer.kernels.law_spec import Counters
from follmer.kernels.sampling_spec import by_table_row, noisy_steps
from follmer.tables.encoder import LazyFeatures

Features = np.ndarray | LazyFeatures

WORKING_BYTES = 1 << 28  # of the GPU's memory, for one piece
_FAR = 7.0  # encoded features are under 8
_PIECE_ROWS = 1 << 16  # so that the host encodes the next rows while the GPU works


class Piece(NamedTuple):
    features: np.ndarray
    rows: slice
    draws: slice


@dataclass(frozen=True, eq=False)
class GpuDraws:
    """A job's draws. `noise` is (rows|1, draws, targets), and `step_noise` has noisy steps before those."""

    model: Model
    options: Options
    draws: int
    counters: Counters
    noise: np.ndarray | None = None
    step_noise: np.ndarray | None = None
    method_draws: int | None = None  # the count that decides the method, as in `RowLaws.draw`
    grouping: Grouping | None = None
    seed: int = 0  # of the shocks that groups share

    @property
    def reads_knots(self) -> bool:
        return reads_knots(self.model, self.options, self.method_draws or self.draws)

    def fill(self, features: Features, out: np.ndarray | torch.Tensor) -> None:
        """`out` is (replicates, rows, draws, targets), on the host or on the GPU."""
        on_host = isinstance(out, np.ndarray)
        dtype = torch.from_numpy(out).dtype if isinstance(out, np.ndarray) else out.dtype

        def work(channel: transfers.Channel, piece: Piece) -> None:
            place = out[:, piece.rows, piece.draws]
            if isinstance(place, np.ndarray):
                channel.download(self.drawn(channel.upload, piece, dtype), place)
            else:
                self._draw(channel.upload, piece, place)

        size = self.model.replicates * self.model.targets * dtype.itemsize
        given = any(part is not None for part in (self.noise, self.step_noise, self.grouping))
        # Draws from the knots need no memory but their own.
        free = not on_host and not given and self.reads_knots
        span = self.draws if free else min(self.draws, max(1, transfers.PIECE_BYTES // size))
        self.run(features, work, span, span * size * on_host, span * size * 4 * (not free), dtype)

    def reduce(
        self, features: Features, out: np.ndarray, reduce: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Fill `out`, (replicates, rows, ...), with `reduce` of each piece's float64 draws."""

        def work(channel: transfers.Channel, piece: Piece) -> None:
            channel.download(reduce(self.drawn(channel.upload, piece, torch.float64)), out[:, piece.rows])

        held = 32 * self.model.replicates * self.draws * self.model.targets  # a sort's order and copy too
        self.run(features, work, self.draws, out[:, :1].nbytes, held, torch.float64)

    def run(
        self,
        features: Features,
        work: Callable[[transfers.Channel, Piece], None],
        span: int,
        moved: int,
        held: int,
        dtype: torch.dtype,
    ) -> None:
        """Do `work` on pieces of `span` draws a row. It copies and holds that many more bytes a row."""
        model = self.model
        sent = 4 * model.encoder.width + 64 * model.targets * (self.grouping is not None)
        if self.noise is not None and len(self.noise) > 1:
            sent += 4 * span * model.targets
        if self.step_noise is not None:
            sent += 4 * span * model.targets * model.replicates * len(table_for(model, self.options))
        held += sent + 12 * model.replicates * (model.field.inputs + knot_count(model, self.options))
        height = max(1, min(_PIECE_ROWS, transfers.PIECE_BYTES // (sent + moved + 1), WORKING_BYTES // held))

        def pieces() -> Iterator[Piece]:
            for top in range(0, len(features), height):
                own = features[(rows := slice(top, min(top + height, len(features))))]
                self._check(own, dtype)
                for start in range(0, self.draws, span):
                    yield Piece(own, rows, slice(start, min(start + span, self.draws)))

        with selfcheck.gpu_failures():
            transfers.overlap(required_device(), pieces(), work)

    def drawn(self, upload: Upload, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
        shape = (
            self.model.replicates,
            len(piece.features),
            piece.draws.stop - piece.draws.start,
            self.model.targets,
        )
        self._draw(upload, piece, out := torch.empty(shape, dtype=dtype, device=required_device().device))
        return out

    def _laws(self, upload: Upload, piece: Piece) -> tuple[GpuRowLaws, DeviceCounters]:
        counters = self._counters(piece)
        keys = upload(counters.keys.view(np.int64), torch.int64)
        laws = GpuRowLaws.of(self.model, upload(piece.features, torch.float32), self.options)
        return laws, DeviceCounters(keys, counters.first_row, counters.first_draw, counters.packed)

    def _counters(self, piece: Piece) -> Counters:
        first_row = self.counters.first_row + piece.rows.start
        return replace(self.counters, first_row=first_row, first_draw=piece.draws.start)

    def _shock(self, upload: Upload, piece: Piece, laws: GpuRowLaws, target: int) -> DeviceShock | None:
        if self.grouping is None:
            return None
        return laws.shock(upload, self.grouping[piece.rows], self._counters(piece), self.seed, target)

    def _draw(self, upload: Upload, piece: Piece, out: torch.Tensor) -> None:
        laws, counters = self._laws(upload, piece)
        noise = steps = None
        if self.noise is not None:
            rows = piece.rows if len(self.noise) > 1 else slice(1)
            noise = upload(self.noise[None, rows, piece.draws], torch.float32)
        elif self.grouping is not None:
            noise = laws.features.new_empty(out.shape)
            for target in range(self.model.targets):
                if shock := self._shock(upload, piece, laws, target):
                    shock.scores(counters.first_draw, noise[..., target])
        if (given := self._steps(piece)) is not None:
            steps = upload(given, torch.float32)
        laws.draw(counters, out, self.method_draws or self.draws, noise, steps)

    def _steps(self, piece: Piece) -> np.ndarray | None:
        if self.step_noise is None:
            return None
        table = table_for(self.model, self.options)
        return by_table_row(table, self.step_noise[:, piece.rows, piece.draws], self.model.replicates)

    def _check(self, features: np.ndarray, dtype: torch.dtype) -> None:
        """The same kernels on a few of these rows, against the CPU, unless they have passed before."""
        model = self.model
        given = [part is not None for part in (self.noise, self.step_noise, self.grouping)]
        variant = type(self), replace(self.options, threads=None), self.reads_knots, *given, dtype
        if (key := (*variant, self.counters.packed)) in (
            checked := GpuModel.of(model, required_device()).checked
        ):
            return
        shape = (selfcheck.ROWS, selfcheck.DRAWS, model.targets)
        numbers = np.arange(shape[0])
        telling, few = _telling(model, features[numbers % len(features)])
        piece = Piece(few, slice(0, shape[0]), slice(0, shape[1]))
        steps = noisy_steps(table_for(model, self.options))
        trial = replace(
            self,
            model=telling,
            noise=selfcheck.some_noise(given[0], *shape),
            step_noise=selfcheck.some_noise(given[1], steps, *shape),
            grouping=Grouping(numbers // 2, numbers // 4) if given[2] else None,
        )
        trial._compare(piece, trial._on_cpu(piece), dtype)
        checked.add(key)

    def _on_cpu(self, piece: Piece) -> np.ndarray:
        laws = RowLaws.of(_in_float32(self.model), piece.features, replace(self.options, backend="cpu"))
        noise: Counters | np.ndarray = self.counters if self.noise is None else self.noise[None]
        if self.grouping is not None:
            noise = shared_noise(laws, self.grouping, self.counters, self.seed, piece.draws)
        out = np.empty((self.model.replicates, len(piece.features), piece.draws.stop, self.model.targets))
        laws.draw(noise, out, self.method_draws or self.draws, self.counters, self._steps(piece))
        return out

    def _compare(self, piece: Piece, expected: np.ndarray, dtype: torch.dtype) -> None:
        card = required_device()
        self._draw(
            card.tensor, piece, found := torch.full(expected.shape, np.nan, dtype=dtype, device=card.device)
        )
        selfcheck.require_agreement("sampling", found.cpu().numpy(), expected)


def _telling(model: Model, rows: np.ndarray) -> tuple[Model, np.ndarray]:
    """The model and rows, changed so that a few draws take every way through the same kernels."""
    conditioner = model.conditioner
    if outside := conditioner.extrapolation:
        rows[-1, : len(outside.high)] = np.minimum(outside.high + 0.5, _FAR)
    if conditioner.exposure is not None:
        rows[:, conditioner.exposure] = np.linspace(0.5, 2, len(rows))
    logits = conditioner(rows, model.response).outputs[..., conditioner.summaries :]
    if not logits.size:
        return model, rows
    # Where events are rare, every draw could fall on a point mass.
    bias = conditioner.bias.copy()
    bias[:, conditioner.summaries :] += 1 - logits.mean(axis=1)
    return replace(model, conditioner=replace(conditioner, bias=bias)), rows


def _in_float32(model: Model) -> Model:
    """The same method without 16-bit products. `precision="float32"` would choose another method."""
    flow_map = model.flow_map
    if flow_map is not None:
        flow_map = replace(flow_map, solver=replace(flow_map.solver, reduced_precision=False))
    return replace(model, solver=replace(model.solver, reduced_precision=False), flow_map=flow_map)
