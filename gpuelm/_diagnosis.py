"""A report of the devices, and a test of each against float64 NumPy."""

import math
import platform
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy
import sklearn
from scipy.spatial.distance import cdist
from scipy.special import expit
from threadpoolctl import threadpool_info

import gpuelm
from gpuelm.backend import cuda
from gpuelm.backend.cpu import CPU
from gpuelm.backend.errors import CudaUnavailableError, DeviceFallbackWarning, cuda_is_required
from gpuelm.backend.memory import format_bytes

_TOLERANCES = {"float32": 2e-3, "float64": 1e-8}
_HALF_TOLERANCE = 2e-2
_ADDITIVE = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda z: np.maximum(z, 0), "sine": np.sin}
_KERNELS = {"laplacian": lambda r: np.exp(-r), "cauchy": lambda r: 1 / (1 + r**2)}
_SOLVERS: Any = {"svd": {"rank": None}, "lanczos": {"rank": None}, "sketch": {"tol": 1e-20}}
_ALPHA = 0.5


def _error(estimator: Any, H: np.ndarray | None, X: np.ndarray, y: np.ndarray) -> float:
    """How far predictions are from ridge regression on H, or else on the model's own features."""
    model = estimator.fit(X, y)
    if getattr(model, "tensor_cores", None) is True and not model.tensor_cores_:
        raise RuntimeError("the answer of the tensor cores was discarded")
    H = model.hidden_layer_.set_params(device="cpu").transform(X) if H is None else H
    H = H - H.mean(axis=0)
    coef = np.linalg.solve(H.T @ H + _ALPHA * np.eye(H.shape[1]), H.T @ y)
    return float(np.abs(model.predict(X) - H @ coef - y.mean()).max() / y.std())


def _kernel_error(model: Any, K: np.ndarray, X: np.ndarray, y: np.ndarray) -> float:
    """A row's distance from itself keeps only half of its digits, so this counts a tenth."""
    expected = K @ np.linalg.solve(K + _ALPHA * np.eye(len(K)), y)
    return float(np.abs(model.fit(X, y).predict(X) - expected).max() / y.std() / 10)


def _trials(device: str, kind: str) -> Iterator[tuple[str, Callable[[], float]]]:
    """`kind` is a dtype, or "tensor cores"."""
    rng, is_half = np.random.default_rng(0), kind == "tensor cores"
    dtype = "float32" if is_half else kind
    common: dict[str, Any] = {"alpha": _ALPHA, "dtype": dtype, "device": device, "scaling": None}
    for n_features in 5, 150:  # narrow and wide inputs take different kernels
        X = rng.standard_normal((331, n_features)) / np.sqrt(n_features / 5)
        y = np.sin(X.sum(axis=1))
        weights, bias = rng.standard_normal((n_features, 37)), rng.standard_normal(37)
        init, arguments = {"weights": weights, "bias": bias}, X @ weights + bias
        layers: dict[str, Any] = {name: (init, g(arguments)) for name, g in _ADDITIVE.items()}
        layers["rbf"] = {"centers": X[:37], "widths": 2.0}, np.exp(-(cdist(X, X[:37]) ** 2) / 4)
        for activation, (init, H) in layers.items():
            model = gpuelm.ELMRegressor(activation=activation, init=init, solver="direct", **common)
            model.set_params(tensor_cores=is_half)
            yield f"{activation} nodes, {n_features} inputs", partial(_error, model, H, X, y)
        for kernel, function in _KERNELS.items() if not is_half else ():
            model = gpuelm.KernelELMRegressor(kernel, gamma=1.0, fit_intercept=False, **common)
            K = function(cdist(X[:90], X[:90]))
            yield (
                f"{kernel} nodes, {n_features} inputs",
                partial(_kernel_error, model, K, X[:90], y[:90]),
            )
    if is_half:
        return
    init, H = layers["sigmoid"]
    for solver, options in _SOLVERS.items():
        model = gpuelm.ELMRegressor(init=init, solver=solver, **options, **common)
        yield f"{solver} solver", partial(_error, model, H, X, y)
    growing = gpuelm.GrowingELMRegressor(20, n_candidates=2, gain=1, random_state=0, **common)
    yield "growth", partial(_error, growing, None, X, y)


def _test_device(device: str, tolerances: dict[str, float]) -> bool:
    passed = True
    for kind, tolerance in tolerances.items():
        errors = []
        for name, trial in _trials(device, kind):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error", DeviceFallbackWarning)
                    errors.append(trial())
                problem = None if errors[-1] <= tolerance else f"off by {errors[-1]:.1e}"
            except Exception as error:  # whatever a broken installation raises is reported
                problem = f"{type(error).__name__}: {error}"
            if problem:
                passed = False
                print(f"  {kind}, {name}: FAILED, {problem}")
        largest = max(errors, default=np.nan)
        print(f"  {kind}: {len(errors)} fits, largest error {largest:.1e} (limit {tolerance:.0e})")
    print(f"  {device} {'passed' if passed else 'FAILED'}")
    return passed


def run_check() -> int:
    """Print the report. Return 0 if every device that was found passed."""
    print(
        f"gpuelm {gpuelm.__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"SciPy {scipy.__version__}, scikit-learn {sklearn.__version__}"
    )
    libraries = {info["internal_api"] for info in threadpool_info() if info["user_api"] == "blas"}
    blas, free = ", ".join(sorted(libraries)) or "unknown", format_bytes(CPU.available_memory())
    print(f"cpu: {platform.machine()}, {CPU.workers()} thread(s), {free} free, BLAS {blas}")
    passed = _test_device("cpu", _TOLERANCES)
    try:
        for index in range(cuda.device_count()):
            print(f"cuda:{index}: {cuda.describe(index)}")
            tolerances = _TOLERANCES | {"tensor cores": _HALF_TOLERANCE}
            if math.isinf(cuda.get_backend(index).rates.half):
                print("  tensor cores: this card has none")
                tolerances = _TOLERANCES
            passed &= _test_device(f"cuda:{index}", tolerances)
    except CudaUnavailableError as error:
        print(f"cuda: not usable. {error}")
        passed &= not cuda_is_required()
    return 0 if passed else 1
