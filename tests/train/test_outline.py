from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from follmer.engine.modelfile import load_model, save_model
from follmer.errors import FollmerError
from follmer.tables.training import prepare
from follmer.train.outline import made_up_features, outline_of
from tests.export.models import plain


def real_and_made_up(X):
    rng = np.random.default_rng(0)
    data = prepare(X, rng.normal(size=len(X)))
    return data, made_up_features(outline_of(data.features), data.encoder, 20_000, rng)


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
def test_made_up_categories_are_real_levels_at_about_their_frequencies(levels):
    shares = 1 / np.arange(1, levels + 1)
    codes = np.random.default_rng(1).choice(levels, 5000, p=shares / shares.sum())
    data, made = real_and_made_up(pd.DataFrame({"kind": [f"kind {code}" for code in codes]}))
    matches = (made[:, None] == data.encoder.categorical[0].table).all(axis=2)
    assert matches.any(axis=1).all() and matches.any(axis=0).all()
    np.testing.assert_allclose(matches.mean(axis=0)[:3], np.bincount(codes)[:3] / 5000, atol=0.08)


@given(st.integers(1, 300), st.integers(0, 40))
def test_an_outline_does_not_grow_with_the_rows_or_tell_their_order(rows, width):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((rows, width), np.float32).round(1)
    outline, shuffled = outline_of(features), outline_of(rng.permutation(features))
    assert outline.quantiles.shape == (33, width) and len(outline.loadings) <= 32
    assert np.array_equal(outline.quantiles, shuffled.quantiles)
    np.testing.assert_allclose(*(part.loadings.T @ part.loadings for part in (outline, shuffled)), atol=1e-3)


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
        {"means": outline.means.astype(np.float64)},
    ]:
        save_model(replace(plain(), outline=replace(outline, **damage)), path)
        with pytest.raises(FollmerError, match="outline"):
            load_model(path)
