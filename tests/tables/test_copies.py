import numpy as np
import pandas as pd
import pytest

from follmer.tables.training import prepare


def table(kind, rng, rows=300):
    x, noise = rng.normal(size=(rows, 1)), rng.normal(size=rows)
    wide = rng.normal(size=(rows, 12))
    return {
        "line": (x, x[:, 0] + noise),
        "wide": (wide, wide[:, 0] + noise),
        "two targets": (x, np.column_stack([noise, x[:, 0] + noise])),
        "even steps": (np.arange(rows)[:, None] / 7, noise),
        "replicated design": (np.arange(rows)[:, None] // 30, noise),
        "counts": (wide[:, :3], rng.poisson(2, rows)),
        "yes or no": (wide[:, :3], noise > 0),
    }[kind]


KINDS = ["line", "wide", "two targets", "even steps", "replicated design", "counts", "yes or no"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("times", [2, 5])
def test_a_table_given_several_times_is_the_table_given_once(kind, times):
    X, y = table(kind, np.random.default_rng(times))
    once, many = prepare(X, y), prepare(np.concatenate([X] * times), np.concatenate([y] * times))
    assert many.weights is None and not once.notices
    assert np.array_equal(many.features, once.features) and np.array_equal(many.targets, once.targets)
    assert many.notices == [f"Merged {300 * (times - 1):,} rows into the rows that they are copies of."]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("jitter", "target_jitter"), [(0, 0), (1e-6, 0), (1e-6, 1e-6), (1e-3, 0)])
def test_resampled_rows_become_one_row_with_their_count_as_its_weight(kind, jitter, target_jitter):
    rng = np.random.default_rng(0)
    X, y = table(kind, rng)
    picks = rng.integers(300, size=600)
    X, y = X[picks], y[picks].astype(float)
    data = prepare(X + jitter * rng.normal(size=X.shape), y + target_jitter * rng.normal(size=y.shape))
    assert len(data.targets) == pytest.approx(len(set(picks)), rel=0.04)
    assert data.weights.sum() == 600
    assert np.allclose(np.average(data.targets, 0, data.weights), y.mean(axis=0), atol=1e-4)


def chance_tables(rng):
    shop, x, step = rng.integers(20, size=3000), rng.uniform(size=3000), rng.integers(1000, size=3000)
    group, sparse = rng.integers(4, size=3000), rng.random((3000, 30)) < 0.05
    yield "counts by shop", {"shop": shop.astype(str)}, rng.poisson(3, 3000)
    yield "large counts by shop", {"shop": shop}, rng.poisson(1.6**shop)
    yield "a shop's attributes", rng.normal(size=(20, 6))[shop], rng.poisson(3, 3000)
    yield "rounded line", {"step": step}, np.round(step / 10 + rng.normal(size=3000))
    yield "mostly zeros", {"step": step // 10}, rng.lognormal(size=3000) * (x < 0.1)
    yield "sparse flags", sparse, sparse[:, 0] + (x < 0.3)
    yield "a function on a grid", {"shop": shop}, np.sin(shop)
    yield "a dense curve", {"x": x}, np.sin(6 * x)
    yield "a dense curve with a little noise", {"x": x}, x + 1e-3 * rng.normal(size=3000)
    yield "a dense step", {"x": x}, x > 0.5
    yield "far groups", {"group": group}, 100.0**group * (1 + 0.1 * rng.normal(size=3000))
    yield "skewed both ways", {"x": np.exp(12 * x)}, np.exp(12 * x + 0.1 * rng.normal(size=3000))
    yield "replicates that differ", {"x": np.repeat(x[:300], 10)}, rng.normal(size=3000).round(1)


@pytest.mark.parametrize("rows", [60, 400, 3000])
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_tie_by_chance_are_left_alone(seed, rows):
    for name, X, y in chance_tables(np.random.default_rng(seed)):
        if rows > 60 or name != "a function on a grid":  # three rows to a point could as well be copies
            assert len(prepare(pd.DataFrame(X)[:rows], y[:rows]).targets) == rows, name


def test_copies_are_merged_before_ids_weights_and_groups_are_read():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"name": [f"p{n}" for n in range(100)], "x": rng.normal(size=100)})
    y, weights = rng.normal(size=100), rng.uniform(size=200)
    y[0] = np.nan
    data = prepare(pd.concat([X, X]), np.tile(y, 2), weights, pd.Series(np.arange(200) // 10, name="clinic"))
    assert data.encoder.used == ("x",) and data.encoder.group == "clinic"
    assert np.allclose(data.weights, (weights[:100] + weights[100:])[1:])
    assert data.groups.tolist() == [row // 10 for row in range(1, 100)]
