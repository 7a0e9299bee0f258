"""Whatever the caller passes as X, y or weights, checked and in a form that can be sliced."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from narwhals.stable.v2 import dependencies
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from gpuelm.backend import CPU, Backend, is_foreign, locate, to_numpy
from gpuelm.backend.devices import HOST, REAL, Home, unmasked, unwrapped
from gpuelm.data.column_types import KINDS, NUMBER, Types
from gpuelm.data.dates import UnreadableError
from gpuelm.data.encoding import encode_frame, numbers_in_text, refuse_change
from gpuelm.data.frames import Frame, has_plain_numbers
from gpuelm.data.source import Rows
from gpuelm.data.stored import is_on_disk, stored
from gpuelm.data.tally import is_missing_label
from gpuelm.data.targets import NO_TARGETS, Coding


@dataclass(frozen=True, eq=False)
class Table:
    """X as a 2-D array that is dense, CSR or on disk. Its values are not yet checked."""

    X: Any
    home: Home = HOST

    @property
    def output_dtype(self) -> str:
        return self.home.backend.dtype_of(self.X)


def is_dask(array: Any) -> bool:
    return hasattr(array, "__dask_graph__") and not hasattr(array, "coords")


def feature_names(X: Any) -> np.ndarray | None:
    """A DataFrame's column names, by scikit-learn's rules, without touching any estimator."""
    if isinstance(X, np.ndarray | list | tuple) or is_on_disk(X):
        return None
    holder = BaseEstimator()
    validate_data(holder, as_array(X), skip_check_array=True)
    return getattr(holder, "feature_names_in_", None)


def _require_numeric(frame: Frame) -> None:
    """Dates from polars and Arrow pass, as models of file format 1 read them as numbers."""
    for j, name in enumerate(frame.names):
        kind = frame.cells(j).kind
        if kind == "text" or (kind not in ("number", "empty") and frame.is_numpy_or_pandas):
            refuse_change(name, NUMBER, KINDS[kind])


def refuse_series(shape: tuple[Any, ...]) -> None:
    if len(shape) == 3:
        raise ValueError(
            f"Expected a 2D array, but X has the shape {shape}. If it holds time series, use "
            "SequenceELMClassifier, SequenceELMRegressor or SequenceLayer. Or else reshape it."
        )


def _check_shape(X: Any, is_real: bool = True) -> None:
    refuse_series(X.shape)
    if len(X.shape) != 2:
        raise ValueError(
            f"Expected a 2D array, but X has the shape {X.shape}. Reshape your data to "
            "(n_samples, n_features)."
        )
    if 0 in X.shape:
        raise ValueError(f"X has the shape {X.shape}, but needs at least 1 row and 1 column.")
    if not is_real:
        raise ValueError(f"X must hold real numbers, but its dtype is {X.dtype}.")


def _is_lazy(X: Any) -> bool:
    """Whether X is a table whose rows are yet to be computed or read, other than Dask's."""
    if hasattr(X, "iloc") or hasattr(X, "dtype") or is_dask(X):
        return False
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        return True
    is_reader = type(X).__module__.startswith(("pyarrow", "pandas"))  # or a dataset or a scanner
    return is_reader and any(hasattr(X, method) for method in ("to_table", "read_all", "read"))


def _refuse_lazy(values: Any, name: str) -> None:
    if _is_lazy(values):
        raise ValueError(
            f"{name} is a {type(values).__name__}, which is lazy. Collect it first, with a method "
            "such as collect(), df(), to_table() or read(). If it does not fit in memory, read it "
            "with Dask."
        )


def as_array(X: Any) -> Any:
    """A list or a masked array as a plain array, an Arrow batch as a table, else ``unwrapped``."""
    if type(X) is np.ndarray:
        return X
    _refuse_lazy(X, "X")
    if (pyarrow := dependencies.get_pyarrow()) and isinstance(X, pyarrow.RecordBatch):
        return pyarrow.table(X)
    if dependencies.is_narwhals_dataframe(X):
        X = X.to_native()
    is_list = isinstance(X, list | tuple)
    if type(X[0] if is_list and X else X) is dict:
        raise ValueError("X holds a dict, which is no table. Pass pandas.DataFrame(X).")
    return _from_list(X) if is_list else unmasked(unwrapped(X))


def as_table(X: Any) -> Any:
    """X as a ``Frame``, unless it is an array or a pandas frame of plain numbers."""
    if type(X) is np.ndarray and X.dtype.kind in "biuf":
        return X
    X = as_array(X)
    if isinstance(X, np.ndarray) and X.dtype.kind in "OSUTMm":
        _check_shape(X)
        return Frame(X)
    if dependencies.is_pandas_dataframe(X) and X.shape[1] and has_plain_numbers(X):
        return X
    return Frame(X) if isinstance(nw.from_native(X, pass_through=True), nw.DataFrame) else X


def check_table(X: Any, types: Types | None = None) -> Table:
    """Encode X by the column `types` of the fit. Without `types`, X must be numeric."""
    table = as_table(X)
    if not isinstance(table, Frame):
        if all(column.kind in ("category", "empty") for column in (types or {}).values()):
            return _check_array(table)
        # The fit saw text or dates. Numbers there are valid if NaN, or if the column is unused.
        table = Frame(table if hasattr(table, "columns") else dense_array(_check_array(table).X))
    if types is None:
        _require_numeric(table)
        return _check_array(encode_frame(table, {}) if table.is_numpy_or_pandas else X)
    _check_shape(table)
    return Table(encode_frame(table, types))


def _check_array(X: Any) -> Table:
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return Table(X)
    if is_on_disk(X):
        X = stored(X)
        _check_shape(X, X.dtype.kind in "biuf")
        return Table(X)
    if is_foreign(X):
        X, home = locate(X)
        _check_shape(X, home.backend.xp.isdtype(X.dtype, REAL))
        return Table(X, home)
    refuse_series(getattr(X, "shape", ()))
    X = check_array(X, accept_sparse="csr", ensure_all_finite=False, input_name="X")
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    elif X.dtype == object:
        X = X.astype(np.float64)
    return Table(X)


def dense_array(values: Any) -> np.ndarray:
    return np.asarray(host_array(values))


def _from_list(values: Any) -> np.ndarray:
    """NumPy turns the numbers in a list that holds any text into text. Keep each as it is."""
    if {np.ma.MaskedArray, type(np.ma.masked)} & set(map(type, values)):
        values = list(map(unmasked, values))
    array = np.asarray(values)
    if array.dtype.kind in "SU" and not all(
        isinstance(v, str | bytes) for v in np.array(values, object).flat
    ):
        return np.array(values, object)
    return array


def host_array(values: Any) -> Any:
    _refuse_lazy(values, "y, sample_weight or groups")
    if is_on_disk(values):
        return stored(values)
    if scipy.sparse.issparse(values):
        return values.toarray()
    return _from_list(values) if isinstance(values, list | tuple) else np.asarray(to_numpy(values))


def as_numbers(values: Any, name: str) -> Any:
    kind = np.dtype(values.dtype).kind
    if kind == "c":
        raise ValueError(f"Complex data not supported, but {name} is complex.")
    if kind in "biuf":
        return values
    advice = " For labels, use a classifier." if name == "y" else ""
    if kind in "Mm":
        raise ValueError(f"{name} must hold numbers, but holds {values.dtype}. Convert it.")
    if kind == "O" and not any(isinstance(value, str | bytes) for value in values.flat):
        with suppress(TypeError, ValueError):
            return values.astype(np.float64)
    if kind in "SUTO":
        try:
            with suppress(TypeError):  # entries that are lists
                return numbers_in_text(np.ravel(values).tolist()).reshape(values.shape)
        except UnreadableError as fault:
            raise ValueError(
                f"{name} must hold numbers, but holds {fault}. Convert it, for example with "
                f"pandas.to_numeric.{advice}"
            ) from None
    raise ValueError(f"{name} must hold numbers, and none may be missing.{advice}")


def check_row_count(name: str, count: int, n_rows: int) -> None:
    if count != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {n_rows} rows, but {name} has "
            f"{count}. Give one entry for each row."
        )


def group_numbers(groups: Any, n_rows: int) -> np.ndarray:
    """Number the groups in a fixed random order, which does not depend on their labels."""
    labels = dense_array(groups.compute() if is_dask(groups) else groups)
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(f"groups must have one label for each row, not the shape {labels.shape}.")
    labels = labels.ravel()
    check_row_count("groups", len(labels), n_rows)
    if labels.dtype == object:  # may be unsortable, so replace each label by its first row
        first_row: dict[Any, int] = {}
        labels = np.array([first_row.setdefault(label, i) for i, label in enumerate(labels)])
        has_missing = any(map(is_missing_label, first_row))
    else:
        has_missing = bool((labels != labels).any())
    if has_missing:
        raise ValueError("groups has missing labels. Give each such row a label of its own.")
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    appearance_rank = first.argsort().argsort()
    return np.random.default_rng(0).permutation(len(first))[appearance_rank][codes]


def _locate_with_X(values: Any, home: Backend) -> tuple[Any, bool]:
    """The values, and whether they are real numbers on the device of X, where they may stay."""
    values = unwrapped(values)
    if home is CPU or not is_foreign(values):
        return values, False
    values, location = locate(values)
    return values, location.backend is home and home.xp.isdtype(values.dtype, REAL)


def _check_targets(y: Any, classify: bool, home: Backend) -> tuple[Any, Coding, bool]:
    """y, its coding without the classes, and whether it stays on the device of X."""
    y, on_device = _locate_with_X(y, home)
    if not on_device or (classify and y.shape[1:] == (1,)):
        y, on_device = host_array(y), False
    if len(y.shape) not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y must have the shape (n_samples,) or (n_samples, K), not {y.shape}.")
    if classify and y.shape[1:] == (1,):
        y = column_or_1d(np.asarray(y), warn=True)
    if classify and len(y.shape) == 1:
        if not on_device and np.dtype(y.dtype).kind == "c":
            as_numbers(y, "y")  # raises
        return y, Coding("classes"), on_device
    coding = Coding("multilabel" if classify else "regression", y.shape[1:])
    return y if on_device else as_numbers(y, "y"), coding, on_device


def _is_framed(values: Any) -> bool:
    if hasattr(values, "iloc") or hasattr(values, "to_frame"):  # pandas, cuDF and Dask
        return True
    wrapped = nw.from_native(values, pass_through=True, allow_series=True)
    return isinstance(wrapped, nw.DataFrame | nw.Series)


def are_columns_of_a_table(X: Any, y: Any) -> bool:
    """Whether both come from data frames, in which a gap in y marks a row that has no target.

    In an array, NaN more likely comes from failed arithmetic.
    """
    return all(map(_is_framed, (X, y)))


def _without_blank_targets(rows: Rows) -> Rows:
    """Give the weight 0 to the rows whose y has a gap."""
    is_blank = np.isnan(rows.y).reshape(rows.n_rows, -1).any(axis=1)
    if not is_blank.any():
        return rows
    y = np.where(np.isnan(rows.y), 0.0, rows.y)
    weight = ~is_blank * (1.0 if rows.weight is None else np.asarray(rows.weight))
    return replace(rows, y=y, weight=weight, n_blank=int(is_blank.sum()))


def check_rows(
    X: Any, y: Any, weight: Any, classify: bool, types: Types | None, skips_blanks: bool = False
) -> Rows:
    """Check the shapes and types of training data. The classes are not known yet.

    y and the weights end up together: on the device of X if y was there, or else on the host.
    """
    table = check_table(X, types)
    n_rows, home = table.X.shape[0], table.home.backend
    coding, on_device = NO_TARGETS, False
    if y is not None:
        y, coding, on_device = _check_targets(y, classify, home)
    if weight is not None:
        weight, weight_on_device = _locate_with_X(weight, home)
        if not (on_device and weight_on_device and weight.ndim):
            weight = as_numbers(host_array(weight), "sample_weight")
            weight = np.broadcast_to(weight, n_rows) if weight.shape == () else weight
            weight = home.upload(np.asarray(weight)) if on_device else weight
        shape = weight.shape
        if len(shape) != 1:
            raise ValueError(f"sample_weight must have one dimension, not the shape {shape}.")
    for name, values in ("y", y), ("sample_weight", weight):
        if values is not None:
            check_row_count(name, values.shape[0], n_rows)
    rows = Rows(table.X, y, weight, coding, home)
    return _without_blank_targets(rows) if skips_blanks else rows
