"""Solver tables against closed-form fields, where the true flow and law are known."""

import numpy as np
import pytest
import torch
from scipy import stats

from follmer.engine.path import OBJECTIVES, trained_range
from follmer.engine.solvers import SOLVERS, solver_table
from follmer.errors import FollmerError
from follmer.kernels.reference import integrate

SHARES, MEANS, SPREADS = np.array([0.35, 0.65]), np.array([-1.2, 0.8]), np.array([0.35, 0.5])
SCORES = stats.norm.ppf((np.arange(400) + 0.5) / 400)


def mixture_field(z, t, sigma):
    """E[σ·y − t·w | z] when y is the mixture."""
    shares, means, spreads = map(torch.tensor, (SHARES, MEANS, SPREADS))
    variance, distance = (t * spreads) ** 2 + sigma**2, z[:, None] - t * means
    posterior = torch.softmax(shares.log() - variance.log() / 2 - distance**2 / (2 * variance), dim=1)
    y, w = means + t * spreads**2 * distance / variance, sigma * distance / variance
    return (posterior * (sigma * y - t * w)).sum(dim=1)


def mixture_quantiles(levels):
    grid = np.linspace(-6, 6, 400_001)
    return np.interp(levels, stats.norm.cdf(grid[:, None], MEANS, SPREADS) @ SHARES, grid)


def solve(table, noise):
    generator = torch.Generator().manual_seed(0)
    fresh = lambda step: torch.randn(len(noise), generator=generator, dtype=torch.float64)  # noqa: E731
    return integrate(mixture_field, table, torch.tensor(noise), fresh).numpy()


@pytest.mark.parametrize(
    "solver, order, error_at_32",
    [("euler", 1, 0.04), ("multistep", 2, 0.002), ("graded", 2, 0.002), ("midpoint", 2, 0.0005)],
)
def test_deterministic_solvers_converge_at_their_order(solver, order, error_at_32):
    truth = mixture_quantiles(stats.norm.cdf(SCORES))
    coarse, fine = (np.abs(solve(solver_table(solver, steps), SCORES) - truth).mean() for steps in (32, 64))
    assert coarse < error_at_32
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)


def gaussian_law(table, mean=1.5, spread=0.5):
    """The exact mean and variance of the result when y is Gaussian, whose field is linear."""
    centre, variance = 0.0, 1.0
    for t, sigma, a, b, _, s, _, _ in table:
        slope = t * sigma * (spread**2 - 1) / ((t * spread) ** 2 + sigma**2)
        centre = a * centre + b * (sigma * mean + slope * (centre - t * mean))
        variance = (a + b * slope) ** 2 * variance + s**2
    return centre, variance


@pytest.mark.parametrize("solver", ["exponential", "euler-maruyama"])
@pytest.mark.parametrize("closing", [True, False])
def test_stochastic_solvers_converge_at_first_order(solver, closing):
    coarse, fine = (
        np.abs(np.subtract(gaussian_law(solver_table(solver, steps, closing)), (1.5, 0.25))).sum()
        for steps in (200, 400)
    )
    assert fine < 0.01
    assert np.log2(coarse / fine) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("solver", ["exponential", "euler-maruyama"])
def test_stochastic_solvers_draw_the_mixture_and_the_closing_step_helps(solver):
    noise, truth = (
        np.random.default_rng(0).normal(size=40_000),
        mixture_quantiles((np.arange(40_000) + 0.5) / 40_000),
    )
    closed, printed = (
        np.abs(np.sort(solve(solver_table(solver, 50, c), noise)) - truth).mean() for c in (True, False)
    )
    assert closed < 0.03 and closed < printed


def test_euler_without_closing_is_algorithm_1_of_the_follmer_paper():
    z, last = torch.tensor(SCORES), 0.999
    for step in range(20):
        t = step * last / 20
        z = z + last / 20 * mixture_field(z, t, np.sqrt(1 - t * t)) / np.sqrt(1 - t * t)
    np.testing.assert_allclose(solve(solver_table("euler", 20, closing=False), SCORES), z, atol=1e-12)


def test_exponential_without_closing_is_algorithm_1_of_the_deep_bootstrap():
    z, times, generator = (
        torch.tensor(SCORES),
        np.linspace(1 / 22, 21 / 22, 21),
        torch.Generator().manual_seed(0),
    )
    for t, later in zip(times[:-1], times[1:], strict=True):  # noqa: RUF007
        assert later <= 2 * t + 1e-12
        sigma = np.sqrt(1 - t * t)
        score = t * mixture_field(z, t, sigma) / sigma - z
        noise = torch.randn(len(z), generator=generator, dtype=torch.float64)
        z = z + (later - t) * (z + 2 * score) / t + np.sqrt(2 * np.log(later / t)) * noise
    np.testing.assert_allclose(solve(solver_table("exponential", 20, closing=False), SCORES), z, atol=1e-12)


@pytest.mark.parametrize(
    "objective, weight", [("velocity", lambda t: 1 / (1 - t * t)), ("score", lambda t: t / (1 - t * t))]
)
def test_objectives_weight_time_as_the_papers_do(objective, weight):
    law, places = OBJECTIVES[objective], (np.arange(200_000) + 0.5) / 200_000
    angle = law.low + (law.high - law.low) * places
    ours = (np.sin(angle) if law.times_t else 1) / (np.cos(angle) if law.over_sigma else 1)
    t = np.interp(places, [0, 1], [0.001 * (objective == "score"), 0.999])
    for power in (1, 4):
        assert np.average(np.sin(angle) ** power, weights=ours) == pytest.approx(
            np.average(t**power, weights=weight(t)), 1e-4
        )


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_network_is_read_only_where_it_was_trained(solver):
    earliest, latest = trained_range(OBJECTIVES["score"])
    t, sigma = solver_table(solver, 500, True, (earliest, latest)).T[:2]
    assert earliest <= t.min() and t.max() <= latest
    np.testing.assert_allclose(t**2 + sigma**2, 1)


@pytest.mark.parametrize("solver, steps", [("heun", 4), ("euler", 0), ("euler", 2.5), ("euler", 10**6)])
def test_bad_requests_are_refused(solver, steps):
    with pytest.raises(FollmerError):
        solver_table(solver, steps)
