"""A default fit against the papers' recipe: time to draw, and the quality of the draws on held-out rows."""

from dataclasses import replace

import numpy as np
import pytest

from bench.contenders import peer
from bench.problems import simulate
from bench.suite import SUITE
from bench.workload import check
from follmer.engine.backends import get_sampler
from follmer.engine.options import PAPER_STEPS, Options
from follmer.engine.sampling import condition, sample
from follmer.statistics.scores import crps
from follmer.tables.training import prepare
from follmer.train.fit import fit_model
from follmer.train.settings import Settings

LAWS = {"Gaussian": "M1", "bimodal": "M3"}
SCORED_ROWS = 1000
pytestmark = pytest.mark.parametrize("law", LAWS)


def fitted(law, **settings):
    """The model, the held-out rows and their encoded features."""
    rng = np.random.default_rng(0)
    train, held = simulate(LAWS[law], SUITE.training_rows, rng), simulate(LAWS[law], SUITE.rows, rng)
    model = fit_model(
        prepare(train.X, train.y), Settings(backend="cpu", max_steps=SUITE.max_steps, **settings), 0
    )
    return model, held, model.encoder.encode(held.X)


def true_draws(law, held, seed):
    rng, shape = np.random.default_rng(seed), (len(held.y), SUITE.draws)
    if law == "bimodal":
        return held.X * rng.choice([-1, 1], shape) + 0.25 * rng.normal(size=shape)
    return held.mean[:, None] + held.deviation[:, None] * rng.normal(size=shape)


def scores(draws, law, held):
    """The fair CRPS at the held-out responses, and the Wasserstein-1 distance from as many true draws."""
    ordered, truth = (np.sort(part[:SCORED_ROWS]) for part in (draws, true_draws(law, held, seed=1)))
    return {"crps": crps(ordered, held.y[:SCORED_ROWS]).mean(), "wasserstein": np.abs(ordered - truth).mean()}


def quality(model, options, law, held, features):
    draws = sample(model, features[:SCORED_ROWS], SUITE.draws, 0, options)[0, ..., 0]
    return scores(draws, law, held) | {"floor": scores(true_draws(law, held, seed=2), law, held)}


@pytest.fixture
def record(measure, law):
    def time(run, **facts):
        measure(run, table="recipe", law=law, draws=SUITE.plain_rows * SUITE.draws, **facts)

    return time


def test_default(record, law):
    model, held, features = fitted(law)
    options = Options(backend=SUITE.backend, threads=1 if SUITE.backend == "cpu" else None)

    def run(options=options):
        return sample(model, features[: SUITE.plain_rows], SUITE.draws, 0, options)

    wanted = run(replace(options, backend="torch"))
    assert (np.abs(run() - wanted).mean(axis=2) / wanted.std(axis=2)).mean() < 0.01
    flow, sampler = get_sampler(model, options, draws=SUITE.draws)
    scored = quality(model, options, law, held, features)
    record(
        run, name="default", how=f"{model.solver.name}, {sampler.path}", evaluations=len(flow.table), **scored
    )


def test_papers_recipe(record, law):
    model, held, features = fitted(law, location_scale=False, objective="velocity")
    options = Options("euler", PAPER_STEPS, closing_step=False, backend="cpu", precision="float32")
    flow = get_sampler(model, options)[0]
    batch = replace(condition(model, features[: SUITE.plain_rows]), draws=SUITE.draws)
    contender = peer("plain loop", flow, batch, threads=1)
    check(contender, flow, batch)
    # The plain loop and the fused kernel compute one map, so the faster one can make the draws to score.
    scored = quality(model, options, law, held, features)
    record(contender.run, name="papers", how="euler, plain loop", evaluations=len(flow.table), **scored)
