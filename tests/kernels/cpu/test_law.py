"""The CPU's law kernels, against closed forms and against the torch reference."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import ndtr, ndtri

from follmer.kernels.cpu import law
from follmer.kernels.cpu.chip import SPAN
from follmer.kernels.cpu.law import CpuLawSampler, body_means, normal_cdf, rising_knots, score_latents
from follmer.kernels.law_reference import ReferenceLawSampler, made_scores
from follmer.kernels.law_spec import LEAST_SLOPE, Curve, Support
from tests.kernels.law_cases import SUPPORTS, bounded, counters_for, drawn, random_laws

CPU, REFERENCE = CpuLawSampler(threads=1), ReferenceLawSampler()
LEVELS = (np.arange(20_000) + 0.5) / 20_000
EVEN = ndtri(LEVELS).astype(np.float32)[None, None]


def gaussian(support, location=0.4, scale=1.3, chances=None, gain=None):
    """One row, whose latent value is normal."""
    return replace(
        random_laws(support, 1, 1, knots=2),
        residuals=Curve.identity(1),
        location=np.array([[location]]),
        scale=np.array([[scale]]),
        gain=gain and np.array([[gain]]),
        chances=chances and np.array([[chances]]),
    )


def softplus(x, softness):
    return softness * np.logaddexp(0, x / softness)


def assert_matches_reference(found, laws, scores):
    """A law is monotone, so the slack goes on the score, and a tie may fall either way."""
    low, high = (drawn(REFERENCE, laws, scores.astype(np.float64) + side) for side in (-1e-5, 1e-5))
    slack = 0 if laws.support.step else 1e-5 * np.abs(found) + 2e-6
    assert ((low - slack <= found) & (found <= high + slack)).all()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("knots", "shared"), [(2, True), (17, True), (33, False)])
@pytest.mark.parametrize("name", SUPPORTS)
def test_seeded_draws_and_given_scores_match_the_reference(name, knots, shared, packed):
    laws = random_laws(SUPPORTS[name], knots=knots, shared=shared, gain=name in ("zeros", "counts"))
    counters = counters_for(laws, first_row=7, first_draw=3, packed=packed)
    scores = made_scores(counters, 3, SPAN + 41).astype(np.float32)
    assert_matches_reference(drawn(CPU, laws, counters, SPAN + 41), laws, scores)
    for own in (scores, 2 * scores[:1, :1]):
        assert_matches_reference(drawn(CPU, laws, own), laws, own)


@pytest.mark.parametrize("name", ["positive", "both ends", "inner masses"])
def test_body_scores_and_given_states_split_a_draw_in_two(name):
    laws, (found, wanted) = random_laws(SUPPORTS[name]), np.empty((2, 2, 3, 600), np.float32)
    counters = counters_for(laws)
    CPU.body_scores(laws, counters, found)
    REFERENCE.body_scores(laws, counters, wanted)
    np.testing.assert_allclose(ndtr(found), ndtr(wanted), atol=2e-5)
    states = np.float32([[laws.knots[at, row](found[at, row]) for row in range(3)] for at in range(2)])
    whole = drawn(CPU, laws, counters, 600)
    np.testing.assert_allclose(drawn(CPU, laws, counters, 600, states=states), whole, rtol=2e-5, atol=1e-5)
    np.testing.assert_allclose(
        *(drawn(each, laws, counters, 600, states=-states) for each in (CPU, REFERENCE)), rtol=2e-5, atol=1e-5
    )


@pytest.mark.parametrize(
    ("support", "link"),
    [
        (bounded(-1.0, 2.5), lambda x: x.clip(-1, 2.5)),
        (bounded(0.0, softness=0.1), lambda x: softplus(x, 0.1)),
        (bounded(high=0.0, softness=0.1), lambda x: -softplus(-x, 0.1)),
        (bounded(0.0, 2.0, 0.3), lambda x: softplus(x, 0.3) - softplus(x - 2, 0.3)),
    ],
)
def test_links_keep_their_relative_precision_next_to_a_bound(support, link):
    found = drawn(CPU, gaussian(support), EVEN)
    np.testing.assert_allclose(
        found, link(0.4 + 1.3 * EVEN.astype(float)), rtol=1e-5, atol=1e-7 * (not support.softness)
    )


def test_a_gain_multiplies_the_body_before_it_is_rounded():
    laws = gaussian(SUPPORTS["counts"], chances=[0.25, 0.75], gain=7.0)
    body = 7 * (0.5 + softplus(0.4 + 1.3 * ndtri((LEVELS[5000:] - 0.25) / 0.75) - 0.5, 1.5))
    found = drawn(CPU, laws, EVEN).ravel()
    assert not found[:5000].any() and (found[5000:] != body.round()).sum() < 3


@pytest.mark.parametrize("chances", [[0.1, 0.25, 0.05, 0.6], [0.0, 0.999, 0.0, 0.001], [0.5, 0.2, 0.3, 0.0]])
def test_inner_masses_take_their_shares_and_their_places_in_order(chances):
    support = SUPPORTS["inner masses"]
    found = drawn(CPU, gaussian(support, chances=chances), EVEN).ravel()
    assert (np.diff(found) >= 0).all()
    np.testing.assert_allclose((found[:, None] == support.masses).mean(axis=0), chances[:3], atol=5.1e-5)
    y = np.linspace(-3, 4, 71)
    truth = chances[3] * ndtr((y - 0.4) / 1.3) + (support.masses <= y[:, None]) @ chances[:3]
    np.testing.assert_allclose(found.searchsorted(y, "right") / len(found), truth, atol=5.1e-5)


@pytest.mark.parametrize("rare", [1e-3, 1e-6])
def test_a_rare_mass_at_either_end_has_its_chance_to_float32_precision(rare):
    near = ndtri(rare + np.array([[[-1.2e-7, 1.2e-7]]])).astype(np.float32)
    ends = gaussian(SUPPORTS["both ends"], chances=[rare, rare, 1 - 2 * rare])
    assert (drawn(CPU, ends, near) == 0).ravel().tolist() == [True, False]
    assert (drawn(CPU, ends, -near) == 1).ravel().tolist() == [True, False]


@pytest.mark.parametrize(("rare", "levels"), [(1e-3, [0.1, 0.5, 0.9]), (1e-6, [0.6, 0.99, 1 - 1e-9])])
def test_a_rare_body_keeps_the_digits_of_its_far_tail(rare, levels):
    levels = np.array([[levels]])
    claims = gaussian(SUPPORTS["zeros"], chances=[1 - rare, rare])
    found = drawn(CPU, claims, -ndtri(rare * (1 - levels)).astype(np.float32))
    np.testing.assert_allclose(found, softplus(0.4 + 1.3 * ndtri(levels), 2.0), rtol=1e-4)


def test_a_grid_gives_the_numbers_that_its_digits_parse_to():
    values, counts = np.unique(drawn(CPU, gaussian(SUPPORTS["decimals"]), EVEN), return_counts=True)
    assert values.tolist() == [float(Fraction(cents, 100)) for cents in range(-190, 211, 25)]
    np.testing.assert_allclose(
        counts.cumsum()[:-1] / 20_000, ndtr((values[:-1] + 0.125 - 0.4) / 1.3), atol=5e-5
    )


def test_a_list_gives_its_values_with_a_mass_among_them():
    found = drawn(CPU, gaussian(SUPPORTS["list"], chances=[0.2, 0.8]), EVEN).ravel()
    values, counts = np.unique(found, return_counts=True)
    assert values.tolist() == [-4, 0.1, 1, 2, 50] and (np.diff(found) >= 0).all()
    body = np.diff(ndtr((np.array([-np.inf, 0.5, 1.5, 2.5, np.inf]) - 0.4) / 1.3))
    np.testing.assert_allclose(counts / 20_000, np.insert(0.8 * body, 2, 0.2), atol=1e-4)


@pytest.mark.parametrize("sampler", [CPU, REFERENCE], ids=["cpu", "reference"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("low", "high"), [(0.0, 1.0), (0.1, 0.7), (-0.3, 1e9 + 1)])
def test_no_rounding_reaches_a_soft_bound_but_a_mass_lies_on_it(sampler, dtype, low, high):
    support, wide = bounded(low, high, 0.01), {"location": (low + high) / 2, "scale": 30 * (high - low)}
    found = drawn(sampler, gaussian(support, **wide), EVEN[..., ::20], dtype=dtype).astype(float)
    assert low < found.min() < low + 1e-7 and high * (1 - 2e-7) < found.max() < high
    laws = gaussian(replace(support, masses=np.array([low])), chances=[0.3, 0.7], **wide)
    assert (drawn(sampler, laws, EVEN[..., 10::20], dtype=dtype)[..., :300] == dtype(low)).all()


@pytest.mark.parametrize("name", SUPPORTS)
def test_float32_and_strided_results_hold_the_same_draws(name):
    laws = random_laws(SUPPORTS[name])
    wanted = drawn(CPU, laws, counters_for(laws), 70)
    for dtype, tolerance in ((np.float64, 0), (np.float32, 1.2e-7)):
        np.testing.assert_allclose(drawn(CPU, laws, counters_for(laws), 70, dtype), wanted, tolerance, 1e-44)
        out = np.full((2, 3, 75, 3), -9, dtype)
        CPU.draw(laws, counters_for(laws), out[:, :, 2:72, 1])
        np.testing.assert_allclose(out[:, :, 2:72, 1], wanted, tolerance, 1e-44)
        assert np.count_nonzero(out != -9) == wanted.size


@given(
    st.integers(0, SPAN + 70),
    st.sampled_from([1, 2, 15, 16, 17, 63, 64, 65, SPAN - 3, SPAN - 1, SPAN, SPAN + 1, 2 * SPAN]),
    st.sampled_from(["share", "inner masses"]),
    st.booleans(),
)
def test_any_stretch_of_draws_is_that_part_of_the_whole(first, count, name, packed):
    laws = random_laws(SUPPORTS[name])
    whole = drawn(CPU, laws, counters_for(laws, packed=packed), 4 * SPAN)
    part = drawn(CPU, laws, counters_for(laws, first_draw=first, packed=packed), count)
    np.testing.assert_array_equal(part, whole[..., first : first + count])


@pytest.mark.parametrize("piece", [37, 1000])
def test_pieces_and_threads_change_nothing(monkeypatch, piece):
    laws = random_laws(SUPPORTS["counts"], rows=9, gain=True)

    def results(threads):
        sampler, counters = CpuLawSampler(threads), counters_for(laws, first_draw=5)
        states = np.float32(np.sin(np.arange(2 * 9 * 150)).reshape(2, 9, 150))
        draws = drawn(sampler, laws, counters, 150), drawn(sampler, laws, states, states=-states)
        return *draws, body_means(laws, threads), *score_latents(laws, np.arange(9.0), threads)

    whole = results(1)
    monkeypatch.setattr(law, "_PIECE_DRAWS", piece)
    for found, wanted in zip(results(3), whole, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("row", "draw"), [(2**32 - 2, 0), (2**62, 1), (5, 2**31 - 30), (5, 2**32 - 102)])
def test_far_rows_and_draws_have_noise_of_their_own(row, draw, packed):
    laws = random_laws(SUPPORTS["free"], rows=4)
    counters = counters_for(laws, first_row=row, first_draw=draw, packed=packed)
    found = drawn(CPU, laws, counters, 100)
    assert_matches_reference(found, laws, made_scores(counters, 4, 100))
    assert not np.isin(found, drawn(CPU, laws, counters_for(laws, packed=packed), 100)).any()


def test_packed_noise_is_normal_and_unrelated_along_every_axis():
    laws, noise = random_laws(Support(), 8, 128), np.empty((8, 128, 256), np.float32)
    CPU.body_scores(laws, counters_for(laws), noise)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert abs(np.count_nonzero(np.abs(noise) > 3.5) - (far := 2 * ndtr(-3.5) * noise.size)) < 4 * far**0.5
    # The last axis runs over the four words of a counter and of the next.
    noise = noise.reshape(8, 16, 8, 32, 8)
    for axis in range(5):
        for power in (1, 2):
            lines = np.moveaxis(noise**power, axis, 0)[:8].reshape(8, -1)
            assert np.abs(np.corrcoef(lines) - np.eye(8)).max() < 4.5 / np.sqrt(lines.shape[1])


def test_scoring_a_latent_value_undoes_its_draw_and_gives_the_slope():
    laws = random_laws(Support(), rows=40)
    scores = np.linspace(-9.1, 9, 40, dtype=np.float32)[None, :, None]
    latents, above = (drawn(REFERENCE, laws, scores.astype(float) + step)[..., 0] for step in (0, 1e-7))
    found, slopes = score_latents(laws, latents)
    np.testing.assert_allclose(found, np.tile(scores[..., 0], (2, 1)), atol=1e-9)
    np.testing.assert_allclose(slopes, (above - latents) / 1e-7, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in SUPPORTS if name != "list"])
def test_a_bodys_mean_is_that_of_its_quantiles(name):
    support = replace(SUPPORTS[name], masses=np.zeros(0))
    laws = random_laws(support, gain=name in ("zeros", "counts"))
    values = drawn(REFERENCE, laws, EVEN)
    slack = 0.004 * np.maximum(values.std(axis=2), support.step / support.divisor)
    assert (np.abs(body_means(laws) - values.mean(axis=2)) <= slack).all()


@given(st.integers(1, 128), st.floats(0, 2), st.integers(0, 99))
def test_knots_rise_from_the_middle_and_keep_every_step_that_rose(half, size, seed):
    scores = np.linspace(-4, 4, 2 * half + 1)
    shifts = np.float32(size * np.random.default_rng(seed).normal(size=(3, len(scores))) / half)
    found = rising_knots(shifts.copy(), 4.0).values
    rises = np.maximum(np.diff(shifts + scores), LEAST_SLOPE * 4 / half)
    wanted = np.pad(rises.cumsum(axis=1), [(0, 0), (1, 0)])
    np.testing.assert_allclose(found, wanted + (shifts - wanted)[:, half, None], atol=3e-7 * half)


def test_the_normal_cdf_keeps_its_far_tail():
    scores = np.array([-np.inf, -37, -8, -0.3, 0, 2, 9, np.inf, np.nan])
    np.testing.assert_allclose(normal_cdf(scores), ndtr(scores), rtol=1e-12)
