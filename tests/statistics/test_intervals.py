import numpy as np
import pytest
from scipy import stats

from follmer import FollmerError, Predictor, load
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.kernels.law_spec import Support
from follmer.statistics.intervals import calibrate, interval
from tests.statistics.laws import JUMP, built, column, fitted, simulate, stacked

X = column(-1, 0.5)


def inside(model, features, y, level):
    low, high = interval(model, features, level)[0].swapaxes(0, 1)
    return (low <= y) & (y <= high)


def test_the_default_is_the_central_interval():
    np.testing.assert_allclose(interval(built(), X, 0.8)[0, :, :, 0], X + stats.norm.interval(0.8), atol=1e-6)


@pytest.mark.parametrize("solver", [None, "euler-maruyama"])
def test_the_student_t_interval_follows_the_papers_formula(solver):
    model, options = fitted("heavy"), Options(solver=solver)
    features = model.encoder.encode(simulate("heavy", 5, 1)[0])
    draws = sample(model, features, 12, 3, options)[0]
    expected = stats.t.interval(0.95, 11, draws.mean(axis=1), draws.std(axis=1, ddof=1) * np.sqrt(1 + 1 / 12))
    found = interval(model, features, 0.95, "student-t", options, draws=12, seed=3)[0]
    np.testing.assert_allclose(found, np.stack(expected, axis=1), rtol=1e-9)


def test_no_end_leaves_the_bounds():
    features = np.zeros((50, 1), np.float32)
    model = calibrate(built(lower=0.0, upper=1.0), features, np.linspace(-5, 5, 50)[:, None])
    for method in ("quantile", "student-t", "conformal"):
        assert interval(model, features[:1], 0.95, method).ravel().tolist() == [0, 1]


def test_conformal_on_a_normal_model_ranks_the_absolute_residuals():
    residuals = np.array([0.1, -0.4, 0.9, -1.31, 1.7, -2.2, 2.9, -4.0, 50.0])[:, None]
    model = calibrate(built(), np.zeros((10, 1), np.float32), np.vstack([residuals, [np.nan]]))
    for level, half in [(0.1, 0.1), (0.35, 1.31), (0.8, 4.0), (0.9, 50.0)]:
        np.testing.assert_allclose(
            interval(model, X, level)[0, :, :, 0], X + np.array([-half, half]), rtol=1e-5
        )
    with pytest.raises(FollmerError, match="needs 99 calibration rows, and the model has 9"):
        interval(model, X, 0.99)


@pytest.mark.parametrize(
    "model",
    [
        built(JUMP),
        built(unit=0.01, offset=3.0),
        built(unit=0.0, support=Support()),
        built(targets=2),
        built(atoms=[(0, 20)], offset=9),
    ],
)
def test_conformal_repairs_a_wrong_model(model):
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (4000, 1)).astype(np.float32)
    y = 2 * features + rng.standard_t(2, (4000, model.targets)) * np.arange(1, model.targets + 1)
    model = calibrate(model, features[:1999], y[:1999])
    for level in (0.5, 0.9):
        assert (inside(model, features[:1999], y[:1999], level).sum(axis=0) == round(2000 * level)).all()
        assert inside(model, features[1999:], y[1999:], level).mean(axis=0) == pytest.approx(level, abs=0.04)


@pytest.mark.parametrize("unit", [0.05, 1.0, 30.0])
def test_conformal_keeps_tied_whole_numbers_inside_and_its_ends_whole(unit):
    rng = np.random.default_rng(0)
    features = rng.integers(2, size=(500, 1)).astype(np.float32)
    y = rng.poisson(3 + 2 * features).astype(float)
    model = calibrate(built(offset=3.0, unit=unit, whole=True, lower=0.0), features, y)
    for level in (0.3, 0.8, 0.95):
        assert inside(model, features, y, level).mean() >= level
        assert (interval(model, features, level) % 1 == 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: interval(built(), X, 90), "give 0.9"),
        (lambda: interval(built(), X, [0.5, 0.9]), "one level"),
        (lambda: interval(built(), X, 0.9, "normal"), "unknown interval method"),
        (lambda: interval(built(), X, 0.9, "conformal"), "calibrated"),
        (lambda: interval(built(), X, 0.9, "student-t", draws=1), "draws"),
        (lambda: calibrate(built(), X, np.full((2, 1), np.nan)), "nothing to calibrate"),
        (lambda: calibrate(stacked([built()] * 2), X, np.zeros((2, 1))), "bootstrap"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(FollmerError, match=message):
        call()


def test_weighted_calibration_covers_the_weighted_population(tmp_path):
    """Half the rows have three times the noise, and nine tenths of the weight."""
    rng = np.random.default_rng(0)
    noisy = np.arange(4000) % 2
    y, weights = rng.normal(size=4000) * (1 + 2 * noisy), 1 + 8 * noisy

    def coverage(**more):
        Predictor(built()).calibrate(np.zeros((4000, 1)), y, **more).save(tmp_path / "model")
        low, high = load(tmp_path / "model").predict_interval([[0.0]])[0]
        return np.diff(stats.norm.cdf([[low], [high]], scale=[1, 3]), axis=0)[0] @ [0.1, 0.9]

    assert coverage(sample_weight=weights) == pytest.approx(0.9, abs=0.012)
    assert coverage() < 0.84
    assert coverage(sample_weight=np.full(4000, 0.3)) == coverage()


def test_a_few_heavy_rows_support_only_low_levels():
    weights = np.r_[np.ones(5), np.full(95, 1e-6)]
    model = Predictor(built()).calibrate(np.zeros((100, 1)), np.linspace(-2, 2, 100), weights)
    model.predict_interval([[0.0]], 0.8)
    with pytest.raises(FollmerError, match="worth 5 under their weights"):
        model.predict_interval([[0.0]], 0.9)
