"""One location and scale for all rows, where a lone target's shape matters more than they do.

A location that bends with the features also bends every mode, and the field must then bend each one back. For
thin modes, such as concentric rings, that costs more than the location explains.
"""

from dataclasses import replace

import numpy as np

from follmer.kernels.law_spec import Curve, Laws
from follmer.kernels.sampling_spec import Network
from follmer.statistics.probabilities import law_log_prob
from follmer.tables.training import TrainingSet
from follmer.train.crossfit import CrossFit
from follmer.train.regularisation import Stage
from follmer.train.stages import Learnt


def shape_dominates(learnt: Learnt, field: Stage, data: TrainingSet) -> bool:
    """Whether a grown field adds more to the log density than the location and scale did."""
    response = learnt.held_out.response
    lone = len(response.names) == 1 and not len(response.supports[0].masses)
    # Forecasts and exposures act through the location.
    needs_location = data.encoder.time is not None or data.encoder.exposure is not None
    if field.growth is None or learnt.location is None or not lone or needs_location:
        return False
    scale = learnt.held_out.location_and_scale(0)[1]
    return bool(field.growth > -np.log(scale / response.unit[0]).mean())


def pooled(crossed: CrossFit) -> CrossFit:
    """The same networks, with all their outputs 0."""
    network = crossed.ensemble.network
    silent = Network(
        *((*parts[:-1], np.zeros_like(parts[-1])) for parts in (network.weights, network.biases))
    )
    nothing = np.zeros_like(crossed.outputs)
    return replace(
        crossed, ensemble=replace(crossed.ensemble, network=silent), outputs=nothing, apart=nothing
    )


def held_out_score(learnt: Learnt, field: Stage, data: TrainingSet) -> float:
    """The mean log density of a lone target: that of its residual curve, and what a grown field adds."""
    support = learnt.held_out.response.supports[0]
    location, scale = learnt.held_out.location_and_scale(0)
    laws = Laws(support, learnt.residuals[:, 0], Curve.identity(1, 1), location, scale, None, None)
    scores = law_log_prob(laws, data.targets[:, 0], 1)[0]
    kept = np.isfinite(scores) * (1.0 if data.weights is None else data.weights)
    return float(np.average(np.nan_to_num(scores, neginf=0, posinf=0), weights=kept)) + (field.growth or 0.0)
