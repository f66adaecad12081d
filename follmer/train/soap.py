"""Regression for one ReLU network with SOAP: Adam in the eigenbasis of Shampoo's preconditioner.

The method is from Vyas and others (2024). A step costs about twice one of Adam's, and it fits sharp functions
of correlated inputs that Adam does not reach. A layer is one matrix here, whose last row is its bias.
"""

from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from follmer.kernels.sampling_spec import Network
from follmer.train.policy import SOAP

# Inputs (batch, ·), wanted outputs (batch, ·) and weights (batch, 1), in float32, for a step's number.
Batches = Callable[[int], tuple[np.ndarray, np.ndarray, np.ndarray]]
_NEGLIGIBLE = 1e-18


class _Layer:
    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        self.values = np.vstack([weight, bias], dtype=np.float32)
        self.averaged = self.values.copy()
        self.first, self.second = np.zeros((2, *self.values.shape), np.float32)
        self.rows, self.columns = (np.zeros((size, size), np.float32) for size in self.values.shape)
        self.left, self.right = (np.eye(size, dtype=np.float32) for size in self.values.shape)

    def update(self, gradient: np.ndarray, step: int, rate: float, decay: float) -> None:
        early = step < 2 * SOAP.refresh
        if early or step % SOAP.stride == 0:
            self.rows += SOAP.covariance_rate * (gradient @ gradient.T - self.rows)
            self.columns += SOAP.covariance_rate * (gradient.T @ gradient - self.columns)
        if step % (SOAP.refresh // 5 if early else SOAP.refresh) == 0:
            self._turn()
        turned = self.left.T @ gradient @ self.right
        self.first += (1 - SOAP.beta_1) * (turned - self.first)
        self.second += (1 - SOAP.beta_2) * (turned * turned + SOAP.epsilon**2 - self.second)
        unbiased = (1 - SOAP.beta_2 ** (step + 1)) ** 0.5 / (1 - SOAP.beta_1 ** (step + 1))
        self.values *= 1 - rate * decay
        self.values -= rate * unbiased * (self.left @ (self.first / np.sqrt(self.second)) @ self.right.T)

    def _turn(self) -> None:
        """Carry Adam's moments over to the present eigenvectors."""
        left, right = (np.linalg.eigh(np.nan_to_num(part))[1] for part in (self.rows, self.columns))
        before = left.T @ self.left
        after = self.right.T @ right
        self.first = before @ self.first @ after
        self.second = before**2 @ self.second @ after**2
        self.left, self.right = left, right
        # A dead unit's values decay towards the subnormal range, where arithmetic is many times slower.
        for part in (self.rows, self.columns, self.first, left, right):
            part[np.abs(part) < _NEGLIGIBLE] = 0


def gradients(
    layers: list[np.ndarray], inputs: np.ndarray, wanted: np.ndarray, weights: np.ndarray, bend: float | None
) -> list[np.ndarray]:
    """Of the weighted loss, summed over outputs and averaged over the batch.

    The loss of an error `e` is `e²/2`, or with a `bend` it is `√(e² + bend²)`, which is nearly `|e|`.
    """
    activations = [inputs]
    for layer in layers[:-1]:
        sums = activations[-1] @ layer[:-1]
        sums += layer[-1]
        activations.append(np.maximum(sums, 0, out=sums))
    errors = activations[-1] @ layers[-1][:-1] + layers[-1][-1] - wanted
    if bend is not None:
        errors /= np.sqrt(errors * errors + bend * bend)
    errors *= weights / len(inputs)
    found = [np.empty_like(layer) for layer in layers]
    ones = np.ones(len(inputs), inputs.dtype)
    for at in reversed(range(len(layers))):
        np.matmul(activations[at].T, errors, out=found[at][:-1])
        found[at][-1] = ones @ errors
        if at:
            errors = errors @ layers[at][:-1].T
            errors *= activations[at] > 0
    return found


def minimise(
    start: Network, batches: Batches, steps: int, rate: float, decay: float,
    progress: Callable[[float], None], bend: float | None = None,
) -> Network:  # fmt: skip
    """The averaged weights after one cycle of the rate: a short rise, a plateau and a fall to zero."""
    layers = [_Layer(weight[0], bias[0]) for weight, bias in zip(start.weights, start.biases, strict=True)]
    # Products this small gain nothing from threads, and their number must not change the fit.
    with threadpool_limits(1, "blas"), np.errstate(all="ignore"):
        for step in range(steps):
            own_rate = rate * min(1, (step + 1) / SOAP.refresh, 1.5 * (1 - step / steps))
            found = gradients([layer.values for layer in layers], *batches(step), bend)
            for layer, gradient in zip(layers, found, strict=True):
                layer.update(gradient, step, own_rate, decay)
                if step % SOAP.stride == 0:  # the average spans about the last tenth of the run
                    layer.averaged += SOAP.stride / (10 + step / 10) * (layer.values - layer.averaged)
            if step % 100 == 0:
                progress(step / steps)
    return Network(
        tuple(layer.averaged[None, :-1].copy() for layer in layers),
        tuple(layer.averaged[None, -1].copy() for layer in layers),
    )


def too_wide(network: Network) -> bool:
    return max(network.inputs, *network.hidden, network.outputs) > SOAP.widest


def enlarged(network: Network, fresh: Network) -> Network:
    """`fresh`, no narrower or shallower, made to compute what `network` does (Chen and others, 2016)."""
    weights, biases = list(network.weights), list(network.biases)
    extra = len(fresh.hidden) - len(network.hidden)
    # After a ReLU, an identity layer changes nothing.
    weights[-1:-1] = [np.eye(network.hidden[-1])[None]] * extra
    biases[-1:-1] = [np.zeros((1, network.hidden[-1]))] * extra
    grown = fresh.select(np.arange(1))  # a copy
    for own, bias, weight, old_bias in zip(grown.weights, grown.biases, weights, biases, strict=True):
        _, inputs, outputs = weight.shape
        own[..., :outputs] = 0
        own[:, :inputs, :outputs] = weight
        bias[:, :outputs] = old_bias
    return grown
