"""Whole jobs on a GPU: encoded features go there a piece at a time, and only the answer comes back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from follmer.engine import selfcheck
from follmer.engine.backends import required_device
from follmer.engine.gpu_laws import GpuModel, GpuRowLaws
from follmer.engine.laws import RowLaws, knot_count, reads_knots
from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.kernels.gpu import transfers
from follmer.kernels.gpu.laws.device_laws import DeviceCounters
from follmer.kernels.law_spec import Counters
from follmer.kernels.sampling_spec import by_table_row
from follmer.tables.encoder import LazyFeatures

Upload = Callable[[np.ndarray, torch.dtype], torch.Tensor]
Features = np.ndarray | LazyFeatures
Piece = tuple[np.ndarray, slice, slice]  # some rows' features, those rows, and some of their draws

WORKING_BYTES = 1 << 28  # of the GPU's memory, for one piece
_FAR = 7.0  # encoded features are under 8
_PIECE_ROWS = 1 << 16  # so that the host encodes the next rows while the GPU works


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

    def fill(self, features: Features, out: np.ndarray | torch.Tensor) -> None:
        """`out` is (replicates, rows, draws, targets), on the host or on the GPU."""
        on_host = isinstance(out, np.ndarray)
        dtype = torch.from_numpy(out).dtype if isinstance(out, np.ndarray) else out.dtype

        def work(channel: transfers.Channel, piece: Piece) -> None:
            place = out[:, piece[1], piece[2]]
            if isinstance(place, np.ndarray):
                channel.download(self.drawn(channel.upload, piece, dtype), place)
            else:
                self._draw(channel.upload, piece, place)

        size = self.model.replicates * self.model.targets * dtype.itemsize
        given = self.noise is not None or self.step_noise is not None
        # Draws from the knots need no memory but their own.
        free = not on_host and not given and reads_knots(self.model, self.options, self._method_draws)
        span = self.draws if free else min(self.draws, max(1, transfers.PIECE_BYTES // size))
        self.run(features, work, span, span * size * on_host, span * size * 3 * (not free), dtype)

    def reduce(
        self, features: Features, out: np.ndarray, reduce: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Fill `out`, (replicates, rows, ...), with `reduce` of each piece's float64 draws."""

        def work(channel: transfers.Channel, piece: Piece) -> None:
            channel.download(reduce(self.drawn(channel.upload, piece, torch.float64)), out[:, piece[1]])

        held = 32 * self.model.replicates * self.draws * self.model.targets  # a sort's order and copy too
        self.run(features, work, self.draws, out[:, :1].nbytes, held, torch.float64)

    def run(
        self,
        features: Features,
        work: Callable[[transfers.Channel, Piece], None],
        span: int,
        returned: int,
        held: int,
        dtype: torch.dtype,
    ) -> None:
        """Do `work` on pieces of `span` draws a row. It downloads and holds that many bytes a row."""
        model = self.model
        sent = 4 * model.encoder.width
        if self.noise is not None and len(self.noise) > 1:
            sent += 4 * span * model.targets
        if self.step_noise is not None:
            sent += 4 * span * model.targets * model.replicates * len(table_for(model, self.options))
        held += sent + 12 * model.replicates * (model.field.inputs + knot_count(model, self.options))
        height = max(
            1, min(_PIECE_ROWS, transfers.PIECE_BYTES // (sent + returned + 1), WORKING_BYTES // held)
        )

        def pieces() -> Iterator[Piece]:
            for top in range(0, len(features), height):
                own = features[(rows := slice(top, min(top + height, len(features))))]
                self._check(own, dtype)
                for start in range(0, self.draws, span):
                    yield own, rows, slice(start, min(start + span, self.draws))

        with selfcheck.gpu_failures():
            transfers.overlap(required_device(), pieces(), work)

    def drawn(self, upload: Upload, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
        shape = (self.model.replicates, len(piece[0]), piece[2].stop - piece[2].start, self.model.targets)
        self._draw(upload, piece, out := torch.empty(shape, dtype=dtype, device=required_device().device))
        return out

    @property
    def _method_draws(self) -> int:
        return self.method_draws or self.draws

    def _draw(self, upload: Upload, piece: Piece, out: torch.Tensor) -> None:
        features, rows, part = piece
        model, counters = self.model, self.counters
        keys = upload(counters.keys.view(np.int64), torch.int64)
        first_row = counters.first_row + rows.start
        noise = step_noise = None
        if self.noise is not None:
            noise = upload(self.noise[None, rows if len(self.noise) > 1 else slice(1), part], torch.float32)
        if self.step_noise is not None:
            step_noise = upload(self._steps(rows, part), torch.float32)
        laws = GpuRowLaws.of(model, upload(features, torch.float32), self.options)
        own = DeviceCounters(keys, first_row, counters.first_draw + part.start, counters.packed)
        laws.draw(own, out, self._method_draws, noise, step_noise)

    def _steps(self, rows: slice, part: slice) -> np.ndarray:
        assert self.step_noise is not None
        table = table_for(self.model, self.options)
        return by_table_row(table, self.step_noise[:, rows, part], self.model.replicates)

    def _check(self, features: np.ndarray, dtype: torch.dtype) -> None:
        """The same kernels on a few of these rows, against the CPU, unless they have passed before."""
        model, card = self.model, required_device()
        knots = reads_knots(model, self.options, self._method_draws)
        given, given_steps = self.noise is not None, self.step_noise is not None
        variant = replace(self.options, threads=None), knots, given, given_steps, self.counters.packed, dtype
        if variant in (checked := GpuModel.of(model, card).checked):
            return
        shape = (selfcheck.ROWS, selfcheck.DRAWS, model.targets)
        rows, part = slice(0, shape[0]), slice(0, shape[1])
        few = features[np.arange(shape[0]) % len(features)]
        if outside := model.conditioner.extrapolation:  # since a later row may lie out there
            few[-1, : len(outside.high)] = np.minimum(outside.high + 0.5, _FAR)
        trial = replace(
            self,
            counters=replace(self.counters, first_draw=0),
            noise=selfcheck.some_noise(given, *shape),
            step_noise=None
            if self.step_noise is None
            else selfcheck.some_noise(True, len(self.step_noise), *shape),
        )
        found = torch.full((model.replicates, *shape), np.nan, dtype=dtype, device=card.device)
        trial._draw(card.tensor, (few, rows, part), found)

        exact = replace(self.options, backend="cpu", precision=self.options.precision if knots else "float32")
        expected = np.empty(found.shape)
        noise = trial.counters if trial.noise is None else trial.noise[None]
        steps = trial._steps(rows, part) if given_steps else None
        RowLaws.of(model, few, exact).draw(noise, expected, self._method_draws, trial.counters, steps)
        selfcheck.require_agreement("sampling", found.cpu().numpy(), expected)
        checked.add(variant)
