import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from follmer.kernels.gpu import transfers
from follmer.kernels.gpu.discovery import find_device

pytest.importorskip("triton")


def doubled(values, pieces, seen=lambda channel, out: None):
    out = np.full(values.shape, np.nan)

    def work(channel, rows):
        seen(channel, out)
        channel.download(2 * channel.upload(values[:, rows], torch.float32), out[:, rows])

    transfers.overlap(find_device(), pieces, work)
    return out


def test_pieces_are_queued_ahead_of_their_results_through_reused_buffers():
    values, pieces = np.arange(42.0).reshape(2, 7, 3), [slice(row, row + 1) for row in range(7)]
    buffers, stored = set(), []

    def seen(channel, out):
        buffers.add(channel.buffer.data_ptr())
        stored.append(int(np.isfinite(out[0, :, 0]).sum()))

    for _ in range(2):
        assert_array_equal(doubled(values, pieces, seen), 2 * values)
    assert stored == 2 * [0, 0, 0, 1, 2, 3, 4]
    assert len(buffers) == transfers.CHANNELS


def test_a_row_may_outgrow_the_buffer(monkeypatch):
    monkeypatch.setattr(transfers, "_idle", {})
    monkeypatch.setattr(transfers, "_BUFFER_BYTES", 64)
    values = np.arange(120.0).reshape(1, 2, 60)
    assert_array_equal(doubled(values, transfers.row_pieces(2, 2**40)), 2 * values)
