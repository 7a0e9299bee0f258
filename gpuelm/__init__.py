"""Fast extreme learning machines on NumPy and CUDA."""

from gpuelm import hidden, linalg, plot
from gpuelm._persistence import load, to_onnx
from gpuelm._version import VERSION
from gpuelm.backend.errors import DeviceFallbackWarning
from gpuelm.estimators.auto import AutoELMClassifier, AutoELMRegressor
from gpuelm.estimators.autoencoder import ELMAutoencoder
from gpuelm.estimators.elm import ELMClassifier, ELMRegressor
from gpuelm.estimators.growing import GrowingELMClassifier, GrowingELMRegressor
from gpuelm.estimators.hidden_layer import HiddenLayer
from gpuelm.estimators.kernel import KernelELMClassifier, KernelELMRegressor
from gpuelm.estimators.merging import merge
from gpuelm.estimators.sequence import SequenceELMClassifier, SequenceELMRegressor, SequenceLayer
from gpuelm.files.container import ModelFileError

__version__ = VERSION

__all__ = [
    "AutoELMClassifier",
    "AutoELMRegressor",
    "DeviceFallbackWarning",
    "ELMAutoencoder",
    "ELMClassifier",
    "ELMRegressor",
    "GrowingELMClassifier",
    "GrowingELMRegressor",
    "HiddenLayer",
    "KernelELMClassifier",
    "KernelELMRegressor",
    "ModelFileError",
    "SequenceELMClassifier",
    "SequenceELMRegressor",
    "SequenceLayer",
    "hidden",
    "linalg",
    "load",
    "merge",
    "plot",
    "to_onnx",
]
