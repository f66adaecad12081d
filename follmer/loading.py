"""Opening a model file of any kind."""

from typing import Any

from follmer.engine.container import holds_images
from follmer.engine.modelfile import load_model
from follmer.errors import FollmerError
from follmer.predictor import Path, Predictor
from follmer.replicates import Replicates


def load(path: Path, field: Any = None) -> Any:
    """Read a saved model: a `Predictor`, `Replicates` for a bootstrap, or an `ImagePredictor`.

    Parameters
    ----------
    path : a file that `save` wrote, in this version or an earlier one
    field : for an image model of your own torch module, one like it, since a file holds no code

    Examples
    --------
    >>> model.save("diabetes.follmer")
    >>> load("diabetes.follmer").sample(X[:3], 5).shape
    (3, 5)
    """
    if holds_images(path):
        from follmer.images.modelfile import load_image_model
        from follmer.images.predictor import ImagePredictor

        return ImagePredictor(load_image_model(path, field))
    if field is not None:
        raise FollmerError(f"{path} is a model of a table, so it takes no field")
    model = load_model(path)
    if model.kind == "bootstrap":
        return Replicates(model)
    return Predictor(model)
