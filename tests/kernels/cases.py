"""Random flows and batches of any shape, with different weights for each replicate."""

from itertools import pairwise

import numpy as np

from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import TIME_INPUTS, Batch, Flow, Network
from follmer.kernels.training_spec import Member, PiecewiseLinearEncoding, TrainingProblem


def random_network(members, sizes, seed=0):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(members, a, b)) / np.sqrt(max(a, 1)) for a, b in pairwise(sizes)]
    biases = [0.3 * rng.normal(size=(members, b)) for b in sizes[1:]]
    return Network(tuple(w.astype(np.float32) for w in weights), tuple(b.astype(np.float32) for b in biases))


def random_flow(replicates=1, hidden=(64, 64), targets=1, features=5, steps=4, stochastic=False):
    """Every coefficient of the table is in use, so that a back end cannot drop one unnoticed."""
    rng = np.random.default_rng(1)
    t = np.linspace(0.1, 0.9, steps)
    low, high = [0.8, 0.1, -0.2, 0.1, -0.3, 0.2], [1.0, 0.4, 0.2, 0.4, 0.3, 1.0]
    table = np.column_stack([t, np.sqrt(1 - t**2), rng.uniform(low, high, size=(steps, 6))])
    table[:, 5] *= stochastic * (np.arange(steps) != 1)
    field = random_network(replicates, [targets + TIME_INPUTS + features, *hidden, targets])
    return Flow(field, table)


def random_batch(flow, rows, draws, shared=False, seed=0, **fields):
    rng = np.random.default_rng(2)
    replicates = flow.field.members
    leading = (1 if shared else replicates, rows)
    return Batch(
        conditions=rng.normal(size=(*leading, flow.field.inputs - flow.targets - TIME_INPUTS)).astype(
            np.float32
        ),
        draws=draws,
        keys=stream_keys(seed, Stream.SAMPLING, range(replicates)),
        **fields,
    )


def draws_of(sampler, flow, batch):
    out = np.full((len(batch.keys), batch.rows, batch.draws, flow.targets), np.nan, np.float32)
    sampler.draw(batch, out)
    return out


def random_problem(loss, members=2, hidden=(40, 24), targets=2, features=5, ramps=False, rows=300, **fields):
    """A lesson, its members and their starting network."""
    rng = np.random.default_rng(3)

    def draw(*shape):
        return rng.normal(size=shape).astype(np.float32)

    if ramps:
        edges = np.float32([-1, -0.5, 0.25, 1, 0, 2])
        low, high = edges[[0, 1, 2, 4]], edges[[1, 2, 3, 5]]
        fields |= {"ramps": PiecewiseLinearEncoding(np.array([0, 0, 0, 3]), low, high, abs(draw(4)))}
    problem = TrainingProblem(
        loss,
        inputs=draw(members, rows, features),
        targets=draw(members, rows, targets),
        widths=abs(draw(members, rows, targets)),
        weights=abs(draw(rows)),
        **{"batch": 128, "decay": 0.1, "lasso": 0.3, "reach": np.linspace(0, 0.5, targets)} | fields,
    )
    keys = stream_keys(0, Stream.TRAINING, range(members)).tolist()
    splits = [np.split(rng.permutation(rows), [rows - 70 - number]) for number in range(members)]
    team = [Member(number, keys[number], *splits[number]) for number in range(members)]
    return problem, team, random_network(members, problem.layer_sizes(hidden))
