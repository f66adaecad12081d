"""A default fit against the papers' recipe: time to draw, and the quality of the draws on held-out rows."""

from dataclasses import replace

import numpy as np
import pytest

from bench.contenders import peer
from bench.problems import simulate
from bench.suite import SUITE
from bench.workload import check
from follmer.engine.backends import PAPER_STEPS, Options, prepared, table_for
from follmer.engine.sampling import condition, sample
from follmer.kernels.contract import Flow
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
    count = ordered.shape[1]
    half_gap = ordered @ (2 * np.arange(count) - count + 1) / (count * (count - 1))
    crps = np.abs(ordered - held.y[:SCORED_ROWS, None]).mean(axis=1) - half_gap
    return {"crps": crps.mean(), "wasserstein": np.abs(ordered - truth).mean()}


def facts(law, held, draws):
    floor = scores(true_draws(law, held, seed=2), law, held)
    return {"table": "recipe", "law": law, "draws": draws.size, **scores(draws, law, held), "floor": floor}


def test_default(measure, law):
    model, held, features = fitted(law)
    options = Options(backend=SUITE.backend, threads=1 if SUITE.backend == "cpu" else None)

    def run():
        return sample(model, features, SUITE.draws, 0, options)[0, ..., 0]

    draws = run()
    wanted = sample(model, features[:100], SUITE.draws, 0, replace(options, backend="torch"))[0, ..., 0]
    assert (np.abs(draws[:100] - wanted).mean(axis=1) / wanted.std(axis=1)).mean() < 0.01
    flow, sampler = prepared(model, options)
    how = f"{model.solver.name}, {sampler.path}"
    measure(run, name="default", how=how, evaluations=len(flow.table), **facts(law, held, draws))


def test_papers_recipe(measure, law):
    model, held, features = fitted(law, location_scale=False, objective="velocity")
    table = table_for(model, Options("euler", PAPER_STEPS, closing_step=False))
    flow = Flow(model.field, table, model.response.transform)
    batch = replace(condition(model, features), draws=SUITE.draws)
    contender = peer("plain loop", flow, batch, threads=1)
    check(contender, flow, batch)
    draws = contender.out[0, ..., 0].cpu().numpy()
    measure(
        contender.run,
        name="papers",
        how="euler, plain loop",
        evaluations=len(table),
        **facts(law, held, draws),
    )
