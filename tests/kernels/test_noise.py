import numpy as np
import pytest
from scipy import stats

from follmer.kernels.noise import Stream, normals, philox, stream_keys


# The known-answer vectors that the generator's authors publish with Random123.
@pytest.mark.parametrize(
    "key, counter, expected",
    [
        (0, (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (2**64 - 1, (2**32 - 1,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            0x299F31D0_A4093822,
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_published_words(key, counter, expected):
    assert tuple(map(int, philox(key, *counter))) == expected


def test_normals_are_standard_and_unrelated_along_every_axis():
    noise = normals(stream_keys(0, Stream.SAMPLING, range(8)), range(60), range(60), range(8))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    for axis in range(4):
        for power in (1, 2):
            lines = np.moveaxis(noise**power, axis, 0)[:8].reshape(8, -1)
            assert np.abs(np.corrcoef(lines) - np.eye(8)).max() < 4.5 / np.sqrt(lines.shape[1])


def test_streams_seeds_and_distant_rows_share_no_noise():
    keys = np.concatenate([stream_keys(seed, stream, range(3)) for seed in (0, 1) for stream in Stream])
    near, far = (normals(keys, range(row, row + 2), range(2), range(4)) for row in (0, 2**32))
    # Each pair comes from two words. Single float32 values would tie by chance among so many.
    assert len(np.unique(np.reshape([near, far], (-1, 2)), axis=0)) == near.size
