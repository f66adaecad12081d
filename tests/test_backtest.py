import json

import numpy as np
import pandas as pd
import pytest

from follmer import FollmerError, FollmerRegressor, backtest
from follmer.cli import main
from follmer.statistics.forecasts import RollingOrigins

QUICK = FollmerRegressor(max_steps=30, threads=1)


def shops(days=60):
    """Two series in one table, in no order."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"date": pd.date_range("2024-01-01", periods=days).repeat(2), "shop": ["a", "<b>"] * days}
    )
    table["sales"] = 5 * (table["shop"] == "a") + rng.normal(size=2 * days)
    return table.sample(frac=1, random_state=0)


def test_each_fold_is_a_fit_on_the_past_alone_scored_on_what_follows():
    table = shops()
    table.loc[table["date"] > "2024-02-19", "sales"] += 100  # a leak from these would show
    X, y = table[["date", "shop"]], table["sales"]
    result = backtest(X, y, "date", folds=2, horizon=10, estimator=QUICK, by="shop")
    found = json.loads(json.dumps(result.summary(), allow_nan=False))["targets"]["sales"]
    assert [own["origin"] for own in found["folds"]] == ["2024-02-09", "2024-02-19"]
    assert [(own["segment"], own["rows"]) for own in found["segments"]] == [("<b>", 20), ("a", 20)]
    assert [own["rows"] for own in found["horizons"]] == [8, 8, 4, 4, 4, 4, 4, 4]
    assert (found["horizons"][0]["from"], found["horizons"][-1]["to"]) == (1, 10)

    last_day = []
    for fold in found["folds"]:
        ahead = (X["date"] - pd.Timestamp(fold["origin"])).dt.days
        past, test = ahead <= 0, ahead.between(1, 10)
        model = FollmerRegressor(max_steps=30, threads=1, random_state=0).fit(X[past], y[past], 1.0)
        levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
        errors = y[test].to_numpy()[:, None] - model.predict_quantiles(X[test], levels)
        losses = np.maximum(levels * errors, (levels - 1) * errors)
        assert fold["pinball"] == pytest.approx(losses.mean(), rel=1e-3)
        assert fold["intervals"][1]["coverage"] == np.mean((errors[:, 0] >= 0) & (errors[:, -1] <= 0))
        last_day.append(losses[ahead[test] == 10].mean())
    assert found["horizons"][-1]["pinball"] == pytest.approx(np.mean(last_day), rel=1e-3)


def test_elapsed_time_follows_uneven_steps():
    origins = RollingOrigins("t", False, np.array([0.0, 1, 2, 4, 8]), np.arange(5), 1, 2)
    assert origins.elapsed(np.array([1, 2])).tolist() == [2, 6]


def test_the_command_prints_tables_and_writes_a_page(tmp_path, capsys):
    shops().to_csv(tmp_path / "t.csv", index=False)
    line = f"backtest {tmp_path}/t.csv --target sales --max-steps 30 --threads 1 --folds 1 --by shop"
    assert main([*line.split(), "--time", "date", "--report", str(tmp_path / "r.html")]) == 0
    out = capsys.readouterr().out
    assert out.startswith("1 fit, each forecasting the next 30 values of date: 60 rows in all.")
    assert "Ahead, days" in out
    page = (tmp_path / "r.html").read_text()
    assert "Coverage by horizon" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert main(line.split()) == 1
    assert "--time" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"time": "shop"}, "dates or numbers"),
        ({"time": "day"}, "no column"),
        ({"time": None}, "by name or position"),
        ({"time": "gappy"}, "missing or infinite in row 1"),
        ({"time": "date", "folds": 0}, "folds"),
        ({"time": "date", "horizon": 12}, "leaves none to fit on"),
        ({"time": "date", "estimator": "auto"}, "FollmerRegressor"),
    ],
)
def test_mistakes_are_refused_before_any_fit(given, words):
    table = shops().assign(gappy=[np.nan, *range(119)])
    with pytest.raises(FollmerError, match=words):
        backtest(table, table.pop("sales"), **given)
