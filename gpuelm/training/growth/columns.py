"""The weighted targets and columns of H, as the long rows that a growing fit takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuelm.backend.portable import Array
from gpuelm.training.design import Design
from gpuelm.training.growth.nodes import Node, group


def write_transposed(design: Design, columns: slice, out: Array) -> None:
    """Write some columns of the design's ``[A | 1 | Y]`` to the first N entries of `out`'s rows."""
    backend, shape = design.backend, design.shape
    workers, size = design.passes().transpose()

    def task(start: int, stop: int) -> None:
        for first, block in design.blocks(start, stop, size):
            out[:, first : first + block.shape[0]] = block[:, columns].T

    backend.split(task, shape.n_rows, workers)


def write_nodes(base: Design, nodes: Sequence[Node], out: Array) -> None:
    """Write the nodes' outputs on the rows of `base`, one node to a row of `out`."""
    groups, order = group(nodes)
    layer = replace(base.layer, groups=groups, direct_links=False)
    # With a shift, even of zero, the nodes are worked out as prediction works them out.
    centering = replace(base.centering, shift=np.zeros(len(nodes)))
    design = replace(base, layer=layer, centering=centering)
    write_transposed(design, slice(0, len(nodes)), out)
    if len(groups) > 1:
        backend, n_rows = base.backend, base.shape.n_rows
        out[:, :n_rows] = backend.xp.take(out, backend.upload(order), axis=0)[:, :n_rows]


def accuracy_measure(base: Design, targets: Array, root: Array) -> Callable[[Array], Array]:
    """The weighted accuracy of a residual. A tie counts as a mistake.

    `targets`, (K, N), are ±1 times `root`, the roots of the weights.
    """
    backend, xp = base.backend, base.backend.xp
    weight = backend.cast(root, "float64") ** 2
    weight = weight / xp.sum(weight)

    def share(wrong: Array) -> Array:
        return 1 - xp.sum(backend.cast(wrong, "float64") * weight, keepdims=True)

    if base.source.coding.kind == "multilabel" or targets.shape[0] == 1:
        return lambda residual: share(xp.any((targets - residual) * targets <= 0, axis=0))
    own = backend.cast(targets > 0, base.shape.dtype)
    rivals = xp.where(targets > 0, xp.full_like(targets, -np.inf), targets)
    return lambda residual: share(
        root - xp.sum(residual * own, axis=0) <= xp.max(rivals - residual, axis=0)
    )
