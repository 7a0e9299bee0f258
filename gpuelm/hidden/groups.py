"""What a layer asks of a group of nodes. A new kind of node subclasses these two."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from gpuelm.backend import Array, Backend, Rescaling
from gpuelm.hidden.stages import Chain, Stage


@dataclass(frozen=True, eq=False)
class NodeGroup(ABC):
    """Nodes on the host. Their inputs pass through the layer's stages, and then their own."""

    stages: tuple[Stage, ...] = field(default=(), kw_only=True)

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of nodes."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """The multiply-adds that one output takes."""

    @abstractmethod
    def on(self, backend: Backend, dtype: str) -> "GroupMap": ...


class GroupMap(ABC):
    """A group on one device. Z, (n, d), is in float64, and the outputs H, (n, size), in `dtype`."""

    def __init__(self, group: NodeGroup, backend: Backend, dtype: str) -> None:
        self.backend, self.dtype, self.size = backend, dtype, group.size
        self._chain = Chain(group.stages, backend) if group.stages else None

    def inputs(self, Z: Array) -> Array:
        """Z after the group's own stages, in `dtype`."""
        return self.backend.cast(self._chain(Z) if self._chain else Z, self.dtype)

    @abstractmethod
    def fill(self, Z: Array, out: Array, shift: Array | None = None) -> None:
        """``out <- H - shift``. `out` may be a range of columns of a wider matrix."""

    def outputs(self, Z: Array) -> Array:
        H = self.backend.empty((Z.shape[0], self.size), self.dtype)
        workers = self.backend.workers(Z.shape[0] * self.size * self.backend.rates.entry)
        self.backend.split(lambda i, j: self.fill(Z[i:j, :], H[i:j, :]), Z.shape[0], workers)
        return H

    def fill_half(self, Z: Array, out: Array, rescaling: Rescaling) -> None:
        """``out <- rescaling(H)``, in float16."""
        self.backend.store_half(self.outputs(Z), out, rescaling)

    def predict(self, Z: Array, coef: Array) -> Array:
        """``H @ coef.T``"""
        return self.outputs(Z) @ coef.T
