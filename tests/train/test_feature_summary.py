from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from follmer.engine.modelfile import load_model, save_model
from follmer.errors import FollmerError
from follmer.tables.training import prepare
from follmer.train.feature_summary import CLUSTER_ROWS, summarise_features
from follmer.train.synthetic import cluster_rows, copula_rows
from tests.export.models import plain


def real_and_synthetic(X, source=copula_rows):
    rng = np.random.default_rng(0)
    data = prepare(X, rng.normal(size=len(X)))
    return data, source(summarise_features(data.features), data.encoder, 20_000, rng)


def test_made_up_rows_keep_the_margins_and_the_correlations():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 3)) @ [[1, 0.9, -0.5], [0, 0.4, 0], [0, 0, 1]]
    data, made = real_and_synthetic(np.column_stack([scores[:, 0], np.exp(scores[:, 1]), scores[:, 2] ** 3]))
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
    data, made = real_and_synthetic(pd.DataFrame({"kind": [f"kind {code}" for code in codes]}), source)
    matches = (made[:, None] == data.encoder.categorical[0].table).all(axis=2)
    assert matches.any(axis=1).all() and matches.any(axis=0).all()
    np.testing.assert_allclose(matches.mean(axis=0)[:3], np.bincount(codes)[:3] / 5000, atol=0.08)


def test_clusters_follow_a_thin_curve_that_the_copula_misses():
    angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 5000)
    X = np.column_stack([np.cos(angle), np.sin(angle)])
    near, broad = (
        np.abs(np.hypot(*real_and_synthetic(X, source)[1].T) / 2**0.5 - 1)
        for source in (cluster_rows, copula_rows)
    )
    assert near.mean() < 0.02 and broad.mean() > 0.2


@given(st.integers(1, 900), st.integers(0, 40))
def test_an_outline_describes_only_large_groups_of_rows(rows, width):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((rows, width), np.float32).round(1)
    feature_summary, shuffled = summarise_features(features), summarise_features(rng.permutation(features))
    assert feature_summary.quantiles.shape == (33, width) and len(feature_summary.loadings) <= 32
    assert np.array_equal(feature_summary.quantiles, shuffled.quantiles)
    assert ((feature_summary.cluster_shares * rows).round() >= CLUSTER_ROWS).all()
    if len(feature_summary.cluster_shares):
        np.testing.assert_allclose(
            feature_summary.cluster_shares @ feature_summary.cluster_means, features.mean(0), atol=1e-5
        )


def test_the_file_keeps_an_outline_and_refuses_a_bad_one(tmp_path):
    feature_summary, path = plain().feature_summary, tmp_path / "model"
    save_model(plain(), path)
    assert all(
        np.array_equal(vars(load_model(path).feature_summary)[k], v) for k, v in vars(feature_summary).items()
    )
    for damage in [
        {"quantiles": feature_summary.quantiles[::-1]},
        {"quantiles": feature_summary.quantiles[:1]},
        {"loadings": feature_summary.loadings[:, :1]},
        {"loadings": feature_summary.loadings * np.float32(1e30)},
        {"means": feature_summary.means * np.nan},
        {"cluster_shares": -feature_summary.cluster_shares},
        {"cluster_loadings": feature_summary.cluster_loadings[1:]},
        {"means": feature_summary.means.astype(np.float64)},
    ]:
        save_model(replace(plain(), feature_summary=replace(feature_summary, **damage)), path)
        with pytest.raises(FollmerError, match="outline"):
            load_model(path)
