"""Other libraries on one UCI split. It needs only numpy and the library, so it runs in any environment.

python -m bench.common.libraries DATA PEER SET OUT.npz|speed
"""

import sys
import time
import timeit
from collections.abc import Callable
from importlib import import_module

import numpy as np

from bench.common.problems import uci_split

DRAWS, SPEED_DRAWS = 200, 1000
_DIFFUSED_ROWS = 8  # timed with diffgbm, which would take many minutes over all rows

Sampler = Callable[[np.ndarray, int], np.ndarray]  # from test rows and a count to (rows, draws)


def treeffuser(X: np.ndarray, y: np.ndarray) -> Sampler:
    from treeffuser import Treeffuser

    model = Treeffuser(seed=0, n_jobs=1)
    model.fit(X, y)
    return lambda rows, n: model.sample(rows, n_samples=n, n_parallel=n, seed=0).reshape(n, -1).T


def diffgbm(X: np.ndarray, y: np.ndarray) -> Sampler:
    """Flow matching in five Heun steps, which is far quicker than its default of 50 score steps."""
    from diffgbm import DiffGBM

    model = DiffGBM(seed=0, n_jobs=1, training_objective="flow_matching")
    model.fit(X, y)
    quick = {"n_steps": 5, "sampler_method": "heun", "seed": 0}
    return lambda rows, n: model.sample(rows, n_samples=n, n_parallel=n, **quick).reshape(n, -1).T


def ngboost(X: np.ndarray, y: np.ndarray) -> Sampler:
    from ngboost import NGBRegressor

    model = NGBRegressor(random_state=0, verbose=False).fit(X, y)
    return lambda rows, n: model.pred_dist(rows).sample(n).T


def quantile_forest(X: np.ndarray, y: np.ndarray) -> Sampler:
    from quantile_forest import RandomForestQuantileRegressor

    model = RandomForestQuantileRegressor(random_state=0).fit(X, y)
    return lambda rows, n: model.predict(rows, quantiles=((np.arange(n) + 0.5) / n).tolist())


def engression(X: np.ndarray, y: np.ndarray) -> Sampler:
    """Its defaults underfit these tables, so it gets a higher rate, three layers and 1,000 epochs."""
    import torch
    from engression import engression

    torch.manual_seed(0)
    torch.set_num_threads(1)
    varied = X.std(axis=0) > 1e-9

    def tensor(values: np.ndarray) -> "torch.Tensor":
        return torch.tensor(values, dtype=torch.float32)

    model = engression(
        tensor(X[:, varied]), tensor(y[:, None]), lr=3e-3, num_layer=3, num_epochs=1000, verbose=False
    )
    return lambda rows, n: model.sample(tensor(rows[:, varied]), sample_size=n)[:, 0].numpy()


PEERS = {
    "Treeffuser": treeffuser,
    "diffgbm": diffgbm,
    "NGBoost": ngboost,
    "quantile-forest": quantile_forest,
    "engression": engression,
}

if __name__ == "__main__":
    folder, peer, name, out = sys.argv[1:]
    X, y, test_rows, _ = uci_split(folder, name)
    np.random.seed(0)
    import_module(PEERS[peer].__name__)  # not part of the fit's time
    start = time.process_time()
    sample = PEERS[peer](X, y)
    if out == "speed":
        rows, repeats = (test_rows[:_DIFFUSED_ROWS], 1) if peer == "diffgbm" else (test_rows, 3)
        seconds = min(timeit.repeat(lambda: sample(rows, SPEED_DRAWS), number=1, repeat=repeats))
        print(len(rows) * SPEED_DRAWS / seconds)
    else:
        np.savez(out, seconds=time.process_time() - start, draws=sample(test_rows, DRAWS))
