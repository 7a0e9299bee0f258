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
from gpuelm.backend.cpu import CPU, variants
from gpuelm.backend.errors import CudaUnavailableError, DeviceFallbackWarning, cuda_is_required
from gpuelm.backend.memory import format_bytes

_TOLERANCES = {"float32": 2e-3, "float64": 1e-8, "tensor cores": 2e-2}
_ADDITIVE = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda z: np.maximum(z, 0), "sine": np.sin}
_KERNELS = {"laplacian": lambda r: np.exp(-r), "cauchy": lambda r: 1 / (1 + r**2)}
_SOLVERS: Any = {"svd": {"rank": None}, "lanczos": {"rank": None}, "sketch": {"tol": 1e-20}}
_ALPHA = 0.5


def _error(estimator: Any, H: np.ndarray | None, X: np.ndarray, y: np.ndarray) -> float:
    """The largest deviation from ridge regression on H (by default the model's), over std(y)."""
    model = estimator.fit(X, y)
    if getattr(model, "tensor_cores", None) is True and not model.tensor_cores_:
        raise RuntimeError("the answer of the tensor cores was discarded")
    H = model.hidden_layer_.set_params(device="cpu").transform(X) if H is None else H
    H = H - H.mean(axis=0)
    coef = np.linalg.solve(H.T @ H + _ALPHA * np.eye(H.shape[1]), H.T @ y)
    return float(np.abs(model.predict(X) - H @ coef - y.mean()).max() / y.std())


def _kernel_error(model: Any, K: np.ndarray, X: np.ndarray, y: np.ndarray) -> float:
    """The same for kernel ridge, over 10: distances near 0 have an error of order sqrt(eps)."""
    expected = K @ np.linalg.solve(K + _ALPHA * np.eye(len(K)), y)
    return float(np.abs(model.fit(X, y).predict(X) - expected).max() / y.std() / 10)


def _trials(device: str, precision: str) -> Iterator[tuple[str, Callable[[], float]]]:
    """Yield each test's name, and a function that runs it and returns the error."""
    rng = np.random.default_rng(0)
    tensor_cores = precision == "tensor cores"
    dtype = "float32" if tensor_cores else precision
    common: dict[str, Any] = {"alpha": _ALPHA, "dtype": dtype, "device": device, "scaling": None}
    for n_features in 5, 150:  # narrow and wide inputs take different kernels
        X = rng.standard_normal((331, n_features)) / np.sqrt(n_features / 5)
        y = np.sin(X.sum(axis=1))
        weights, bias = rng.standard_normal((n_features, 37)), rng.standard_normal(37)
        init = {"weights": weights, "bias": bias}
        layers: Any = {name: (init, g(X @ weights + bias)) for name, g in _ADDITIVE.items()}
        layers["rbf"] = {"centers": X[:37], "widths": 2.0}, np.exp(-(cdist(X, X[:37]) ** 2) / 4)
        for activation, (init, H) in layers.items():
            model = gpuelm.ELMRegressor(activation=activation, init=init, solver="direct", **common)
            model.set_params(tensor_cores=tensor_cores)
            yield f"{activation} nodes, {n_features} inputs", partial(_error, model, H, X, y)
        for kernel, function in _KERNELS.items() if not tensor_cores else ():
            model = gpuelm.KernelELMRegressor(kernel, gamma=1.0, fit_intercept=False, **common)
            K = function(cdist(X[:90], X[:90]))
            trial = partial(_kernel_error, model, K, X[:90], y[:90])
            yield f"{kernel} nodes, {n_features} inputs", trial
    if tensor_cores:
        return
    init, H = layers["sigmoid"]
    for solver, options in _SOLVERS.items():
        model = gpuelm.ELMRegressor(init=init, solver=solver, **options, **common)
        yield f"{solver} solver", partial(_error, model, H, X, y)
    growing = gpuelm.GrowingELMRegressor(20, n_candidates=2, gain=1, random_state=0, **common)
    yield "growth", partial(_error, growing, None, X, y)


def _test_device(device: str, has_tensor_cores: bool) -> bool:
    passed = True
    for precision in _TOLERANCES if has_tensor_cores else ("float32", "float64"):
        limit = _TOLERANCES[precision]
        errors = []
        for name, trial in _trials(device, precision):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error", DeviceFallbackWarning)
                    errors.append(trial())
                problem = None if errors[-1] <= limit else f"off by {errors[-1]:.1e}"
            except Exception as error:  # whatever a broken installation raises is reported
                problem = f"{type(error).__name__}: {error}"
            if problem:
                passed = False
                print(f"  {precision}, {name}: FAILED, {problem}")
        largest = max(errors, default=np.nan)
        print(f"  {precision}: {len(errors)} fits, largest error {largest:.1e} (limit {limit:.0e})")
    print(f"  {device} {'passed' if passed else 'FAILED'}")
    return passed


def run_check() -> int:
    """Print the report. Return 0 if every device that was found passed."""
    print(
        f"gpuelm {gpuelm.__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"SciPy {scipy.__version__}, scikit-learn {sklearn.__version__}"
    )
    libraries = {info["internal_api"] for info in threadpool_info() if info["user_api"] == "blas"}
    blas = ", ".join(sorted(libraries)) or "unknown"
    free = format_bytes(CPU.available_memory())
    print(f"cpu: {platform.machine()}, {CPU.workers()} thread(s), {free} free, BLAS {blas}")
    kernels = variants.current()
    print(f"  compiled kernels: {kernels.variant if kernels else 'none, so NumPy does their work'}")
    passed = _test_device("cpu", has_tensor_cores=False)
    try:
        for index in range(cuda.device_count()):
            print(f"cuda:{index}: {cuda.describe(index)}")
            has_tensor_cores = not math.isinf(cuda.get_backend(index).rates.half)
            if not has_tensor_cores:
                print("  tensor cores: this card has none")
            passed &= _test_device(f"cuda:{index}", has_tensor_cores)
    except CudaUnavailableError as error:
        print(f"cuda: not usable. {error}")
        passed &= not cuda_is_required()
    return 0 if passed else 1
