"""``load`` and ``to_onnx``: between the public classes and files."""

import os
from typing import Any

from gpuelm.backend.devices import check_device
from gpuelm.estimators.auto import AutoELMClassifier, AutoELMRegressor
from gpuelm.estimators.autoencoder import ELMAutoencoder
from gpuelm.estimators.base import LayerEstimator
from gpuelm.estimators.elm import ELMClassifier, ELMRegressor
from gpuelm.estimators.growing import GrowingELMClassifier, GrowingELMRegressor
from gpuelm.estimators.hidden_layer import HiddenLayer
from gpuelm.estimators.kernel import KernelELMClassifier, KernelELMRegressor
from gpuelm.estimators.sequence import SequenceELMClassifier, SequenceELMRegressor, SequenceLayer
from gpuelm.files import onnx, storage

_CLASSES = (
    ELMRegressor,
    ELMClassifier,
    HiddenLayer,
    GrowingELMRegressor,
    GrowingELMClassifier,
    KernelELMRegressor,
    KernelELMClassifier,
    AutoELMRegressor,
    AutoELMClassifier,
    ELMAutoencoder,
    SequenceELMClassifier,
    SequenceELMRegressor,
    SequenceLayer,
)


def load(path: str | os.PathLike[str], *, device: str = "auto") -> Any:
    """Return the estimator that ``model.save(path)`` wrote, in this release or an earlier one.

    The file holds only arrays and JSON, and no code runs. `device` becomes the estimator's
    ``device`` parameter, wherever it was trained; ``device_`` still records the fit.

    Raises
    ------
    ModelFileError
        If the file is truncated, altered, inconsistent, of a newer format or not a model file.
    OSError
        If it cannot be opened or read.
    """
    return storage.load(path, _CLASSES, check_device(device))


def to_onnx(model: Any) -> Any:
    """Return a fitted estimator as an ``onnx.ModelProto``, for ``onnx.save`` or a runtime.

    The input ``X`` is float64, (N, n_features), whatever the model's ``dtype_``: it is scaled
    before any downcast, so a column such as Unix time keeps its digits. A table with text, dates or
    gaps has an input (N,) for each column instead: strings with "" for a gap, or float64 with NaN,
    and times in seconds since 1970.

    A model on series takes (N, length), or with several channels (N, channels, length). It must
    have been fitted on series of one length with no gaps, and takes only such.

    The outputs are those of the methods, and all but labels are float64:

    - a regressor: ``prediction``;
    - a classifier: ``label``, ``probabilities`` and ``logits``;
    - ``HiddenLayer`` and ``SequenceLayer``: ``hidden``;
    - ``ELMAutoencoder``: ``hidden`` and ``score``.

    Infinity gives NaN and an arbitrary label, as does NaN in a model of complete numbers. Labels
    that are neither numbers nor text become text. It needs the ``onnx`` extra.
    """
    if not isinstance(model, LayerEstimator):
        raise TypeError(f"to_onnx takes a gpuelm estimator, not {type(model).__name__}.")
    return onnx.export(type(model).__name__, model._fitted())
