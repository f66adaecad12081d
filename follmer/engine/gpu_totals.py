"""Totals on a GPU. The sums stay there until the last row has been added."""

from dataclasses import dataclass

import numpy as np
import torch

from follmer.engine import selfcheck
from follmer.engine.backends import required_device
from follmer.engine.gpu_jobs import Features, GpuDraws, Piece
from follmer.kernels.gpu import transfers
from follmer.kernels.gpu.device import BufferLock
from follmer.kernels.gpu.laws.totals import RUN, DeviceTerms
from follmer.kernels.gpu.transfers import Upload
from follmer.kernels.totals_spec import Terms


@dataclass(frozen=True, eq=False)
class GpuTotals(GpuDraws):
    def sums(self, features: Features, terms: Terms, segments: int) -> np.ndarray:
        """(segments, targets, replicates, 2, scenarios), as `add_totals` has them."""
        model, card = self.model, required_device()
        with selfcheck.gpu_failures(), card.current():
            sums, lock = self._zeros(segments, self.draws), BufferLock(card)

            def work(channel: transfers.Channel, piece: Piece) -> None:
                self._add(channel.upload, piece, terms[piece.rows], sums[..., piece.draws], lock)

            size = 8 * model.replicates * model.targets
            span = min(self.draws, max(1, transfers.PIECE_BYTES // size))
            held = 2 * span * size // RUN if self.reads_knots else 5 * span * size
            self.run(features, work, span, 48, held, torch.float64)  # the terms cross the bus too
            return sums.cpu().numpy()

    def _zeros(self, segments: int, scenarios: int) -> torch.Tensor:
        shape = (segments, self.model.targets, self.model.replicates, 2, scenarios)
        return torch.zeros(shape, dtype=torch.float64, device=required_device().device)

    def _add(self, upload: Upload, piece: Piece, terms: Terms, sums: torch.Tensor, lock: BufferLock) -> None:
        own = DeviceTerms(terms, upload)
        if self.reads_knots:
            laws, counters = self._laws(upload, piece)
            shock = self._shock(upload, piece, laws, 0)
            parts = [own.sum_laws(laws.from_knots(), counters, shock, sums.shape[-1])]
        else:
            parts = [own.sum_draws(drawn) for drawn in self.drawn(upload, piece, torch.float64).unbind(3)]
        with lock.take():  # other channels add to the same sums
            for target, part in enumerate(parts):
                own.add(part, sums[:, target])

    def _compare(self, piece: Piece, expected: np.ndarray, dtype: torch.dtype) -> None:
        """Pairs of rows make up the segments, with weights that even out their spreads."""
        card, rows = required_device(), len(piece.features)
        weights = 1 / (expected.std(axis=2).max(axis=(0, 2)) + 1e-4 * np.abs(expected).max() + 1e-300)
        terms = Terms(np.arange(rows) // 2, weights, np.zeros(rows), np.full(rows, np.inf), -np.inf)
        sums = self._zeros(rows // 2, expected.shape[2])
        self._add(card.tensor, piece, terms, sums, BufferLock(card))
        weighted = expected * weights[:, None, None]
        found = sums.sum(dim=3).permute(2, 0, 3, 1).cpu().numpy()
        selfcheck.require_agreement("summing", found, weighted[:, ::2] + weighted[:, 1::2])
