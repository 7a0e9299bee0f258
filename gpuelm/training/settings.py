"""An estimator's parameters, checked."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self, TypeVar

from gpuelm._checks import LARGEST_COUNT, check_choice, check_number
from gpuelm.backend import Resources
from gpuelm.backend.devices import check_device
from gpuelm.data import Coding
from gpuelm.hidden.activations import CHOICES
from gpuelm.hidden.nodes import Nodes, kind_of
from gpuelm.hidden.sampler import INITS
from gpuelm.hidden.scaling import SCALINGS
from gpuelm.hidden.spec import LayerSpec, given_nodes
from gpuelm.linalg.losses import Huber, Loss, Pinball, Poisson
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner.shape import Options

S = TypeVar("S", bound="Settings")


@dataclass(frozen=True, eq=False, kw_only=True)
class Settings:
    layer: LayerSpec
    dtype: str
    resources: Resources
    intercept: bool = True
    solver: str = "auto"
    options: Options = Options()  # noqa: RUF009  (immutable)
    verbose: bool | str = False
    resumable: bool = False
    forgetting: float = 1.0
    tensor_cores: bool | str = False
    #: The parameter that sets the number of nodes.
    size_name: str = "n_hidden"
    #: The groups after which cross-validation tests no further fold.
    enough_tested: int | None = None
    #: Whether to warn when a solver hands over to another, which only some users can prevent.
    warns: bool = True
    #: None is squared error.
    loss: Loss | None = None

    def seeded(self, seed: int) -> Self:
        return replace(self, options=replace(self.options, seed=seed))

    def options_for(self, coding: Coding) -> Options:
        """Quantities are judged apart. A classifier's outputs are compared, so they are pooled."""
        is_apart = (
            coding.kind == "regression" and coding.n_outputs and self.options.outputs == "pooled"
        )
        return replace(self.options, outputs="shared") if is_apart else self.options


def read_memory_limit(value: Any) -> int | None:
    """``memory_limit`` in bytes, or None for "auto"."""
    if not isinstance(value, str):
        return int(check_number("memory_limit", value, low=1, other=("auto",)))
    if value == "auto":
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b?)\s*", value.lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if 1 <= (size := float(match[1]) * (1024 if match[3] else 1000) ** power) < math.inf:
            return int(size)
    raise ValueError(
        f"memory_limit must be 'auto', a number of bytes or text such as '2GB', not {value!r}."
    )


def read_resources(estimator: Any) -> Resources:
    limit = read_memory_limit(getattr(estimator, "memory_limit", "auto"))
    return Resources(check_device(estimator.device), limit)


def _read_nodes(init: Mapping[str, Any], activations: tuple[str, ...]) -> Nodes:
    if len(set(activations)) != 1:
        raise ValueError(
            f"Nodes given as init need one activation, but activation={activations!r}."
        )
    keys = kind_of(activations[0]).keys
    if set(init) != set(keys):
        raise ValueError(
            f"With activation={activations[0]!r}, init needs the keys {keys}, not {tuple(init)}."
        )
    return given_nodes(activations[0], *(init[key] for key in keys))


def _read_layer(estimator: Any, n_hidden: int) -> LayerSpec:
    names = estimator.activation
    names = names if isinstance(names, tuple | list) and names else (names,)
    activations = tuple(check_choice("activation", name, CHOICES) for name in names)
    init: str | Nodes
    if isinstance(estimator.init, Mapping):
        init = _read_nodes(estimator.init, activations)
        n_hidden, activations = init.size, activations[:1]
    else:
        init = check_choice("init", estimator.init, ("auto", *INITS))
    gain = check_number("gain", estimator.gain, low=0, strict=True, other=("auto",))
    scaling = check_choice("scaling", estimator.scaling, ("auto", *SCALINGS))
    if scaling == "auto" and (isinstance(init, Nodes) or init == "uniform"):
        scaling = "robust"
    links = check_choice("direct_links", estimator.direct_links, ("auto", True, False))
    gain, links = (None if value == "auto" else value for value in (gain, links))
    return LayerSpec(n_hidden, activations, init, gain, scaling, links)


def read_count(estimator: Any, name: str, other: tuple[Any, ...] = ()) -> Any:
    """A number of things to make."""
    value = getattr(estimator, name)
    return check_number(name, value, low=1, high=LARGEST_COUNT, integer=True, other=other)


def read_bound(estimator: Any, name: str, other: tuple[Any, ...] = ()) -> Any:
    """A count that need not be reached, so that any size has a meaning."""
    return check_number(name, getattr(estimator, name), low=1, integer=True, other=other)


def read_flag(estimator: Any, name: str) -> bool:
    return check_choice(name, getattr(estimator, name), (True, False))


def read_layer_settings(estimator: Any, n_hidden: int) -> Settings:
    """The parameters that every estimator has. The seed is left at 0."""
    layer, resources = _read_layer(estimator, n_hidden), read_resources(estimator)
    dtype = check_choice("dtype", estimator.dtype, ("auto", "float32", "float64"))
    return Settings(layer=layer, dtype=dtype, resources=resources)


def read_predictor_settings(estimator: Any, n_hidden: int) -> Settings:
    """Those, and the ones that every regressor and classifier has."""
    return read_readout(estimator, read_layer_settings(estimator, n_hidden))


def read_verbose(estimator: Any) -> bool | str:
    return check_choice("verbose", estimator.verbose, ("auto", True, False, 0, 1))


def read_alpha(estimator: Any, choices: tuple[str, ...]) -> float | None:
    alpha = check_number("alpha", estimator.alpha, low=0, other=choices)
    return None if alpha in choices else alpha


def read_readout(estimator: Any, settings: S) -> S:
    alpha, verbose = read_alpha(estimator, ("auto", "each")), read_verbose(estimator)
    options = Options(alpha, outputs="each" if estimator.alpha == "each" else "pooled")
    intercept = read_flag(estimator, "fit_intercept")
    return replace(settings, intercept=intercept, options=options, verbose=verbose)


def refuse_iteration_limits(options: Options, stream: str) -> None:
    for name, value in ("tol", options.tol), ("max_iter", options.max_iter):
        if value is not None:
            raise ValueError(
                f"{name}={value!r} does not work with {stream}, which solves directly. Leave "
                f"{name} at its default."
            )


def read_tensor_cores(estimator: Any, dtype: str) -> bool | str:
    tensor_cores = check_choice("tensor_cores", estimator.tensor_cores, ("auto", True, False))
    if tensor_cores is True and dtype == "float64":
        raise ValueError(
            "tensor_cores=True does not work with dtype='float64', as their answer is checked in "
            "float32. Use dtype='auto' or 'float32', or leave tensor_cores at its default."
        )
    return tensor_cores


def _read_loss(estimator: Any) -> Loss | None:
    if not hasattr(estimator, "loss"):
        return None
    name = check_choice("loss", estimator.loss, ("squared_error", "huber", "quantile", "poisson"))
    if not (isinstance(level := estimator.quantile, Real) and 0 < float(level) < 1):
        raise ValueError(f"quantile must be a number above 0 and below 1, not {level!r:.80}.")
    if name == "squared_error":
        return None
    if estimator.resumable:
        raise ValueError(
            f"loss={name!r} does not work with resumable=True: it reads the rows many times, and "
            "a stream keeps only their sums. Use loss='squared_error', or fit all rows at once."
        )
    return {"huber": Huber(), "quantile": Pinball(quantile=float(level)), "poisson": Poisson()}[
        name
    ]


def read_settings(estimator: Any) -> Settings:
    """Check the parameters of ``ELMRegressor`` or ``ELMClassifier``."""
    settings = read_predictor_settings(estimator, read_count(estimator, "n_hidden"))
    solver = check_choice("solver", estimator.solver, ("auto", *SOLVERS))
    rank = read_bound(estimator, "rank", ("auto", "gcv", None))
    tol = check_number("tol", estimator.tol, low=0, high=1, strict=True, other=(None,))
    max_iter = read_bound(estimator, "max_iter", (None,))
    options = replace(settings.options, rank=rank, tol=tol, max_iter=max_iter)
    resumable, loss = read_flag(estimator, "resumable"), _read_loss(estimator)
    iterative = "auto", *["direct"] * bool(loss), "lanczos", "sketch"
    for name, is_set, solvers in (
        ("rank", options.rank != "auto", ("svd", "lanczos")),
        ("loss", loss is not None, ("auto", "direct", "sketch")),
        ("tol", options.tol is not None, iterative),
        ("max_iter", options.max_iter is not None, iterative),
        ("alpha", options.outputs == "each", ("auto", "direct", "sketch")),
        ("resumable", resumable, ("auto", "direct")),
    ):
        if is_set and solver not in solvers:
            raise ValueError(
                f"{name}={getattr(estimator, name)!r} does not work with solver={solver!r}. Use "
                f"solver={' or '.join(map(repr, solvers))}, or leave {name} at its default."
            )
    if resumable:
        refuse_iteration_limits(options, "resumable=True")
    if isinstance(options.rank, int) and options.rank > (options.max_iter or options.rank):
        raise ValueError(f"rank={options.rank} takes more steps than max_iter={options.max_iter}.")
    forgetting = check_number("forgetting", estimator.forgetting, low=0, high=1, strict=True)
    tensor_cores = read_tensor_cores(estimator, settings.dtype)
    settings = replace(settings, solver=solver, options=options, tensor_cores=tensor_cores)
    return replace(settings, resumable=resumable, forgetting=forgetting, loss=loss)
