"""What the steps of one fit share: the checked parameters, the rows, the device and a budget."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from gpuelm._progress import Progress
from gpuelm.backend import Backend, Resources, choose_backend, cuda
from gpuelm.backend.errors import memory_advice
from gpuelm.backend.filters import TAPS
from gpuelm.data import Schema, Source
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.convex.losses import Loss
from gpuelm.linalg.rounding import PrecisionError
from gpuelm.planner.budget import Budget
from gpuelm.planner.cpu_cost import cpu_fit_cost
from gpuelm.planner.shape import Options, Shape
from gpuelm.prediction.state import Grown


@dataclass(frozen=True, eq=False, kw_only=True)
class Settings:
    """An estimator's parameters, once ``gpuelm.estimators`` has checked them."""

    layer: LayerSpec
    dtype: str
    resources: Resources
    intercept: bool = True
    solver: str = "auto"
    options: Options = Options()  # noqa: RUF009  (immutable)
    verbose: bool | str = False
    #: Whether the model is a stream, which keeps its Gram matrix.
    resumable: bool = False
    forgetting: float = 1.0
    #: Whether a stream weighs its classes equally when it solves. Its sums stay unweighted.
    balances: bool = False
    tensor_cores: bool | str = False
    #: None is squared error.
    loss: Loss | None = None
    #: The quantiles, if they were given as a list. The model then has an output for each.
    levels: tuple[float, ...] = ()
    #: The parameter that sets the number of nodes, for messages.
    size_name: str = "n_hidden"
    #: Whether to warn when a solver does not converge. Not all estimators offer a cure.
    warns: bool = True
    #: Cross-validation tests no further fold once it has tested this many groups.
    enough_tested: int = 2000
    #: Whether a fit to the sample alone chooses alpha, unless the signal is weak.
    chooses_on_sample: bool = False

    @property
    def precise_dtype(self) -> str:
        """For work that does not climb the precision ladder."""
        return "float64" if self.dtype == "auto" else self.dtype

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))

    def with_layer(self, **changes: Any) -> Self:
        return replace(self, layer=replace(self.layer, **changes))


@dataclass(frozen=True, eq=False, kw_only=True)
class Growth:
    """An `n_candidates` of None is to be chosen. `target` is an accuracy if `classify`."""

    max_hidden: int
    initial_hidden: int
    step: int
    n_candidates: int | None
    classify: bool
    target: float | None
    prune: bool
    #: The model that a warm start goes on from.
    earlier: Grown | None = None
    #: Whether the user left alpha open, even if a warm start takes it from the earlier model.
    chooses_alpha: bool = False
    #: ``time.perf_counter()`` at the start of the fit, from which the history counts seconds.
    began: float = 0.0


def _shape(source: Source, settings: Settings, dtype: str) -> Shape:
    spec = settings.layer
    n_columns = spec.n_hidden + (source.n_features if spec.direct_links else 0)
    n_targets = source.coding.n_outputs or source.n_features  # an autoencoder's are its inputs
    return Shape(source.n_rows, n_columns, n_targets, settings.intercept, dtype, source.local)


def rows_per_thread(source: Source) -> int:
    """All the rows, or each thread's share of them on a Dask cluster."""
    if source.local:
        return source.n_rows
    from dask.base import get_scheduler

    client = getattr(get_scheduler(), "__self__", None)  # a cluster's scheduler is ``Client.get``
    n_threads = sum(client.nthreads().values()) if client else 1
    return source.n_rows // max(1, n_threads)


def _backend_for_fit(source: Source, settings: Settings) -> Backend:
    resources = settings.resources
    if resources.device != "auto":
        return choose_backend(resources.device, source.home, 0)
    shape = _shape(source, settings, "float64" if settings.dtype == "float64" else "float32")
    shape = replace(shape, n_rows=rows_per_thread(source))
    solver = "direct" if settings.resumable else settings.solver
    depth = min(source.n_features, source.row_bytes // 8)  # a sparse row has few entries
    flops = cpu_fit_cost(shape, settings.options, solver, depth, resources.memory_limit)
    return choose_backend("auto", source.home, flops, shape.n_rows * source.row_bytes)


@dataclass(frozen=True, eq=False)
class Job:
    """A step that changes any of these, such as by reserving memory, returns a new job."""

    source: Source
    schema: Schema
    settings: Settings
    backend: Backend
    budget: Budget
    progress: Progress

    @classmethod
    def of(
        cls, source: Source, schema: Schema, settings: Settings, backend: Backend | None = None
    ) -> "Job":
        backend = backend or _backend_for_fit(source, settings)
        budget = Budget.of(settings.resources.memory_limit, backend)
        return cls(source, schema, settings, backend, budget, Progress(settings.verbose))

    @property
    def seed(self) -> int:
        return self.settings.options.seed

    @property
    def node_weights(self) -> int:
        """About how many numbers a node holds."""
        return TAPS if self.schema.n_channels else self.source.n_features

    def with_layer(self, **changes: Any) -> "Job":
        return replace(self, settings=self.settings.with_layer(**changes))

    def shape(self, dtype: str) -> Shape:
        """The problem's size before the search, which may still add direct links."""
        return _shape(self.source, self.settings, dtype)

    @contextmanager
    def running(self, *, blas_threads: bool = False) -> Iterator[None]:
        """Make the device current, and close the progress bar at the end.

        On a CPU, BLAS gives up its threads to the steps, unless `blas_threads` is set.
        """
        on_device = self.backend.active() if blas_threads else self.backend.exclusive()
        with memory_advice(), on_device, closing(self.progress):
            if cuda.will_compile(self.backend):
                self.progress.explain("compiling GPU kernels")
            try:
                yield
            except PrecisionError as error:
                raise PrecisionError(f"{error} scaling='robust' scales the inputs.") from None
        cuda.record_fit(self.backend)
