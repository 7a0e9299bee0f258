"""Training rows in a document: those that a stream has buffered, and its sample."""

from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.data.dataset import Schema
from gpuelm.data.sample import Sample
from gpuelm.files.container import is_storable
from gpuelm.files.network import Document
from gpuelm.files.record import Record
from gpuelm.training.streams.buffer import Chunk

BATCH_FIELDS = "X y weight decay"


def _numbers(array: np.ndarray) -> np.ndarray:
    """An array in its own dtype, except that long doubles become what they are computed in."""
    return array if is_storable(array) else array.astype(np.float64)


def _write_rows(rows: Chunk | Sample) -> Document:
    X, y = rows.X, np.asarray(rows.y)
    if scipy.sparse.issparse(X):
        X = {"data": _numbers(X.data), "indices": X.indices, "indptr": X.indptr}
    else:
        X = _numbers(X)
    y = y.astype(np.int64) if rows.coding.kind == "classes" else _numbers(y)
    return {"X": X, "y": y, "weight": _numbers(rows.weight)}


def _read_rows(rows: Record, schema: Schema) -> tuple[Any, np.ndarray, np.ndarray]:
    weight, coding = rows.array("weight", None, kinds="biuf", at_least=0), schema.coding
    shape = len(weight), schema.n_features
    if not len(weight):
        rows.refuse("weight", "is empty")
    if isinstance(rows["X"], dict):
        X = _read_sparse(rows.child("X", "data indices indptr"), *shape)
    else:
        X = rows.array("X", *shape, kinds="biuf")
    if coding.kind != "classes":
        return X, rows.array("y", len(weight), *coding.shape, kinds="biuf"), weight
    codes = rows.array("y", len(weight), kinds="i", at_least=0)
    if codes.max() >= len(coding.labels):
        rows.refuse("y", "refers to a class that does not exist")
    return X, codes, weight


def _read_sparse(matrix: Record, n_rows: int, n_features: int) -> Any:
    data = matrix.array("data", None, kinds="biuf")
    indices = matrix.array("indices", len(data), kinds="i", at_least=0)
    indptr = matrix.array("indptr", n_rows + 1, kinds="i")
    if data.dtype == np.float16:
        matrix.refuse("data", "cannot have the dtype float16")
    if indices.max(initial=0) >= n_features:
        matrix.refuse("indices", "refers to a column that does not exist")
    if indptr[0] != 0 or indptr[-1] != len(data) or (indptr[1:] < indptr[:-1]).any():
        matrix.refuse("indptr", "must ascend from 0 to the number of entries")
    return scipy.sparse.csr_array((data, indices, indptr), shape=(n_rows, n_features))


def write_batch(chunk: Chunk) -> Document:
    return _write_rows(chunk) | {"decay": float(chunk.decay)}


def read_batch(batch: Record, schema: Schema) -> Chunk:
    if (decay := batch.number("decay")) > 1:
        batch.refuse("decay", "must be at most 1")
    return Chunk(*_read_rows(batch, schema), schema.coding, decay=decay)


def write_sample(sample: Sample) -> Document:
    drawn = {"positions": sample.numbers, "priority": sample.priority}
    return _write_rows(sample) | drawn | {"threshold": float(sample.threshold)}


def read_sample(statistics: Record, schema: Schema) -> Sample:
    sample = statistics.child("sample", "X y weight positions priority threshold")
    X, y, weight = _read_rows(sample, schema)
    numbers = sample.array("positions", len(weight), kinds="i", at_least=0)
    priority = sample.array("priority", len(weight), at_least=0)
    threshold = sample.number("threshold")
    return Sample(X, y, weight, numbers, priority, threshold, schema.coding, any(weight != 1))
