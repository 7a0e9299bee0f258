"""``save`` and ``load``: between an estimator and a path."""

import os
import stat
from typing import Any

from gpuelm.backend.devices import check_device
from gpuelm.files.atomic import replace_file
from gpuelm.files.container import pack, unpack
from gpuelm.files.document import read_estimator, write_estimator
from gpuelm.files.errors import ModelFileError


def _name(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be text or a pathlib.Path, not {type(path).__name__}.")
    return os.fsdecode(path)


def save(estimator: Any, path: str | os.PathLike[str], training_state: bool) -> None:
    name = _name(path)
    try:
        document = write_estimator(estimator, training_state)
        read_estimator(document, "auto")  # what would not load must not replace the old file
        write = pack(document)
    except ModelFileError as error:
        raise ModelFileError(f"Cannot save this model: {error}.") from None
    replace_file(name, write)


def load(path: str | os.PathLike[str], *, device: str = "auto") -> Any:
    """Return the estimator that ``model.save(path)`` wrote, in this release or an earlier one.

    The file holds only arrays and JSON, and no code runs. `device` becomes the estimator's
    ``device`` parameter, wherever it was trained; ``device_`` still records the fit.

    Raises
    ------
    ModelFileError
        If the file is truncated, altered, inconsistent, of a newer format or not a model file.
    OSError
        If it cannot be opened or read.
    """
    name, device = _name(path), check_device(device)
    try:
        mode = os.stat(name).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a pipe could block
            raise ModelFileError("it is not a regular file")
        with open(name, "rb") as file:
            return read_estimator(unpack(file), device)
    except ModelFileError as error:
        raise ModelFileError(f"Cannot load {name!r}: {error}.") from None
