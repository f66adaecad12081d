import numpy as np
from scipy.stats import norm

from follmer.statistics import normal


def test_the_cdf_and_its_log_keep_their_digits_in_the_far_tail():
    scores = np.array([-np.inf, -1e4, -45, -30.01, -29.99, -8, 0, 3, np.inf])
    np.testing.assert_allclose(normal.cdf(scores), norm.cdf(scores), rtol=1e-12)
    np.testing.assert_allclose(normal.log_cdf(scores), norm.logcdf(scores), rtol=1e-9)


def test_a_mass_far_in_either_tail_is_finite():
    low, high = np.array([[50, 51], [-51, -50], [-1, 2], [-np.inf, np.inf], [3, 3], [np.inf, np.inf]]).T
    expected = [norm.logsf(50), norm.logsf(50), np.log(norm.cdf(2) - norm.cdf(-1)), 0, -np.inf, -np.inf]
    np.testing.assert_allclose(normal.log_mass(low, high), expected, rtol=1e-9)
