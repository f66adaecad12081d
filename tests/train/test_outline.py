from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from follmer.engine.modelfile import load_model, save_model
from follmer.errors import FollmerError
from follmer.tables.training import prepare
from follmer.train.made_up import cluster_rows, copula_rows
from follmer.train.outline import CLUSTER_ROWS, outline_of
from tests.export.models import plain


def real_and_made_up(X, source=copula_rows):
    rng = np.random.default_rng(0)
    data = prepare(X, rng.normal(size=len(X)))
    return data, source(outline_of(data.features), data.encoder, 20_000, rng)


def test_made_up_rows_keep_the_margins_and_the_correlations():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 3)) @ [[1, 0.9, -0.5], [0, 0.4, 0], [0, 0, 1]]
    data, made = real_and_made_up(np.column_stack([scores[:, 0], np.exp(scores[:, 1]), scores[:, 2] ** 3]))
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    shares = (made[:, None] < np.quantile(data.features, levels, axis=0)).mean(axis=0)
    assert np.abs(shares.T - levels).max() < 0.02
    ranks = [pd.DataFrame(rows).corr("spearman") for rows in (data.features, made)]
    np.testing.assert_allclose(*ranks, atol=0.03)


@pytest.mark.parametrize("levels", [3, 50])
@pytest.mark.parametrize("source", [copula_rows, cluster_rows])
def test_made_up_categories_are_real_levels_at_about_their_frequencies(levels, source):
    shares = 1 / np.arange(1, levels + 1)
    codes = np.random.default_rng(1).choice(levels, 5000, p=shares / shares.sum())
    data, made = real_and_made_up(pd.DataFrame({"kind": [f"kind {code}" for code in codes]}), source)
    matches = (made[:, None] == data.encoder.categorical[0].table).all(axis=2)
    assert matches.any(axis=1).all() and matches.any(axis=0).all()
    np.testing.assert_allclose(matches.mean(axis=0)[:3], np.bincount(codes)[:3] / 5000, atol=0.08)


def test_clusters_follow_a_thin_curve_that_the_copula_misses():
    angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 5000)
    X = np.column_stack([np.cos(angle), np.sin(angle)])
    near, broad = (
        np.abs(np.hypot(*real_and_made_up(X, source)[1].T) / 2**0.5 - 1)
        for source in (cluster_rows, copula_rows)
    )
    assert near.mean() < 0.02 and broad.mean() > 0.2


@given(st.integers(1, 900), st.integers(0, 40))
def test_an_outline_describes_only_large_groups_of_rows(rows, width):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((rows, width), np.float32).round(1)
    outline, shuffled = outline_of(features), outline_of(rng.permutation(features))
    assert outline.quantiles.shape == (33, width) and len(outline.loadings) <= 32
    assert np.array_equal(outline.quantiles, shuffled.quantiles)
    assert ((outline.cluster_shares * rows).round() >= CLUSTER_ROWS).all()
    if len(outline.cluster_shares):
        np.testing.assert_allclose(
            outline.cluster_shares @ outline.cluster_means, features.mean(0), atol=1e-5
        )


def test_the_file_keeps_an_outline_and_refuses_a_bad_one(tmp_path):
    outline, path = plain().outline, tmp_path / "model"
    save_model(plain(), path)
    assert all(np.array_equal(vars(load_model(path).outline)[k], v) for k, v in vars(outline).items())
    for damage in [
        {"quantiles": outline.quantiles[::-1]},
        {"quantiles": outline.quantiles[:1]},
        {"loadings": outline.loadings[:, :1]},
        {"loadings": outline.loadings * np.float32(1e30)},
        {"means": outline.means * np.nan},
        {"cluster_shares": -outline.cluster_shares},
        {"cluster_loadings": outline.cluster_loadings[1:]},
        {"means": outline.means.astype(np.float64)},
    ]:
        save_model(replace(plain(), outline=replace(outline, **damage)), path)
        with pytest.raises(FollmerError, match="outline"):
            load_model(path)
