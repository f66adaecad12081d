"""Learn the conditional distribution of a response, then sample it through fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from follmer.backtesting import backtest
    from follmer.bootstrap import DeepBootstrap
    from follmer.errors import FollmerError, FollmerWarning
    from follmer.estimator import FollmerRegressor
    from follmer.images.estimator import ImageFlow
    from follmer.loading import load
    from follmer.predictor import Predictor

__version__ = "0.3.0"
__all__ = [
    "DeepBootstrap",
    "FollmerError",
    "FollmerRegressor",
    "FollmerWarning",
    "ImageFlow",
    "Predictor",
    "backtest",
    "load",
]

# Imported on first use, so that sampling a saved model never pays for scikit-learn.
_HOMES = {
    "DeepBootstrap": "bootstrap",
    "FollmerError": "errors",
    "FollmerRegressor": "estimator",
    "FollmerWarning": "errors",
    "ImageFlow": "images.estimator",
    "Predictor": "predictor",
    "backtest": "backtesting",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'follmer' has no attribute {name!r}")
    return getattr(import_module(f"follmer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
