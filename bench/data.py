"""The data sets of the benchmarks: files in ``GPUELM_DATA``, and scikit-learn's bundled sets.

docs/data.md says where to get the files.
"""

import csv
import gzip
import os
from pathlib import Path

import numpy as np
from sklearn import datasets

BUNDLED = {
    "iris": datasets.load_iris,
    "wine": datasets.load_wine,
    "breast_cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
    "diabetes_progression": datasets.load_diabetes,  # "diabetes" is the Pima file
}
REGRESSION = ("machine_cpu", "diabetes_progression", "boston", "abalone", "california", "protein")
CLASSIFICATION = (
    "iris",
    "wine",
    "breast_cancer",
    "diabetes",
    "digits",
    "segment",
    "mnist5k",
    "satimage",
    "letter",
    "shuttle",
)
NAMES = REGRESSION + CLASSIFICATION


class MissingDataError(FileNotFoundError):
    """A data set's file is not in the data folder."""


def data_folder():
    """Return the folder of the data files."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    return Path(os.environ.get("GPUELM_DATA") or default)


def load(name):
    """Return ``(X, y)`` as float64 arrays, with the rows in their published order.

    Text inputs are one-hot encoded. Classes become 0, 1, ... in the order of their sorted labels.
    Raises `MissingDataError` if the set's file is missing.
    """
    if name not in NAMES:
        raise ValueError(f"There is no data set {name!r}. The sets are {', '.join(NAMES)}.")
    if name in BUNDLED:
        X, y = BUNDLED[name](return_X_y=True)
    else:
        *inputs, y = _read_columns(data_folder() / f"{name}.csv.gz")
        X = np.column_stack([_encode(column) for column in inputs])
    if name in CLASSIFICATION:
        y = np.unique(y, return_inverse=True)[1]
    return np.ascontiguousarray(X, dtype=np.float64), np.array(y, dtype=np.float64)


def _read_columns(path):
    if not path.is_file():
        raise MissingDataError(
            f"{path} is missing. Set GPUELM_DATA to the folder that holds it; see docs/data.md."
        )
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        _header, *rows = csv.reader(file)
    return list(zip(*rows, strict=True))


def _encode(column):
    try:
        return np.array(column, dtype=np.float64)
    except ValueError:
        labels, codes = np.unique(column, return_inverse=True)
        return np.eye(len(labels))[codes]
