"""Dask collections as delayed pieces of whole rows, cut alike. Imported on first use."""

import re
from typing import Any

import dask
import dask.array
import numpy as np
import scipy.sparse

from gpuelm.backend import to_numpy
from gpuelm.data.inputs import check_row_count, host_array, is_dask

# The tasks that end a frame's shuffle, which also underlies its merges and sorts.
_SHUFFLE = re.compile(r"((disk|task|simple|p2p)shuffle|hashjoinp2p)-[0-9a-f]{32}")
_REORDERING = re.compile("shuffle|join|merge|sort")


def is_frame(collection: Any) -> bool:
    return not isinstance(collection, dask.array.Array)


def n_columns(array: Any) -> int:
    is_unknown = np.isnan(array.shape[1])
    return int((array.copy().compute_chunk_sizes() if is_unknown else array).shape[1])


def _side_by_side(*blocks: Any) -> Any:
    """Dask's own join would drop masks, and cast to the dtype of the first block."""
    if scipy.sparse.issparse(blocks[0]):
        return scipy.sparse.hstack(blocks, format="csr")
    return np.hstack(list(map(to_numpy, blocks)))


def _cut(piece: Any, start: int, stop: int) -> np.ndarray:
    return np.asarray(to_numpy(piece))[start:stop]


class Pieces:
    """A collection's delayed runs of rows.

    The order after a shuffle differs from run to run, and the optimiser gives each selection of
    columns a shuffle of its own. So such a frame is left as it is, and its columns share one.
    """

    def __init__(self, collection: Any) -> None:
        names = {str(k[0] if isinstance(k, tuple) else k) for k in collection.__dask_graph__()}
        self.shuffles = set(filter(_SHUFFLE.fullmatch, names))
        pieces = collection.to_delayed(optimize_graph=not any(map(_REORDERING.search, names)))
        self.known: tuple[float, ...] = (np.nan,) * len(pieces)
        if not is_frame(collection):
            self.known, rows = collection.chunks[0], pieces.reshape(len(pieces), -1)
            pieces = [
                row[0] if len(row) == 1 else dask.delayed(_side_by_side)(*row) for row in rows
            ]
        self.pieces = list(pieces)

    def counts(self) -> tuple[int, ...]:
        if np.isnan(self.known).any():
            return dask.compute(*(piece.shape[0] for piece in self.pieces))
        return tuple(map(int, self.known))

    def beside(self, values: Any, name: str, counts: tuple[int, ...]) -> list[Any]:
        """y, the weights or the groups, cut where these rows are."""
        if values is None or np.isscalar(values):
            return [values] * len(counts)
        if not is_dask(values):
            values = dask.array.from_array(np.asarray(host_array(values)), chunks=-1, name=False)
        other = Pieces(values)
        if other.shuffles != self.shuffles:
            raise ValueError(
                f"The rows of X and {name} cannot be paired safely: they do not come from the same "
                "shuffle, merge or sort, after which the order of rows differs from run to run. "
                "Pass columns of one Dask DataFrame as they are, or persist() that frame first."
            )
        own = other.counts()
        check_row_count(name, sum(own), sum(counts))
        if own == counts:
            return other.pieces
        cut, edges = [], np.cumsum([0, *own])
        for start, stop in zip(np.cumsum([0, *counts[:-1]]), np.cumsum(counts), strict=True):
            touched = np.flatnonzero(
                (edges[:-1] < stop) & (edges[1:] > start) & (np.diff(edges) > 0)
            )
            ranges = [(other.pieces[i], max(0, start - edges[i]), stop - edges[i]) for i in touched]
            slices = [dask.delayed(_cut)(*piece) for piece in ranges]
            cut.append(dask.delayed(np.concatenate)(slices) if slices else None)
        return cut
