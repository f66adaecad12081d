"""Expected shortfall: the mean of the quantiles beyond a level."""

import numpy as np

from follmer.engine.laws import RowLaws
from follmer.engine.limits import MAX_DRAWS
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import DEFAULTS
from follmer.statistics import normal
from follmer.statistics.chunks import over_chunks
from follmer.statistics.intervals import one_level
from follmer.statistics.marginals import LAW_DRAWS, fixed_draws
from follmer.statistics.summaries import check_reach, law_means


def expected_shortfall(
    model: Model, features: np.ndarray, level: float, options: Options = DEFAULTS
) -> np.ndarray:
    """(replicates, rows, targets): `q + E[(Y − q)₊]/(1 − level)`, where `q` is the quantile at the level.

    That form (Rockafellar and Uryasev, 2002) also holds where `q` is a point mass.
    """
    level = one_level(level)
    score = normal.quantile(np.array([level]))
    if model.targets > 1:
        check_reach(np.array([level]))

    def work(laws: RowLaws, rows: slice) -> np.ndarray:
        if model.targets == 1:
            quantile = laws.at(score[None, None, :, None], MAX_DRAWS)[:, :, 0]
            excess = law_means(laws, over=quantile[..., 0])[..., None]
        else:
            draws = np.sort(fixed_draws(laws, LAW_DRAWS))
            quantile = draws[..., int(level * LAW_DRAWS)]
            excess = np.maximum(draws - quantile[..., None], 0).mean(axis=-1)
        return np.minimum(quantile + excess / (1 - level), model.response.upper)

    return over_chunks(
        model, features, options, 8 if model.targets == 1 else LAW_DRAWS, (model.targets,), work
    )
