"""``save`` and ``load``: between an estimator and a path."""

import os
import stat
from collections.abc import Sequence
from typing import Any

from gpuelm.files.atomic import replace_file
from gpuelm.files.container import ModelFileError, pack, unpack
from gpuelm.files.document import read_estimator, write_estimator
from gpuelm.files.migrations import upgrade


def _name(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be text or a pathlib.Path, not {type(path).__name__}.")
    return os.fsdecode(path)


def save(estimator: Any, path: str | os.PathLike[str], training_state: bool) -> None:
    name = _name(path)
    try:
        document = write_estimator(estimator, training_state)
        # Read it back first: a model that would not load must not replace the old file.
        init = getattr(estimator, "init", None)
        read_estimator(document, [type(estimator), type(getattr(init, "estimator", init))], "auto")
        buffers = pack(document)
    except ModelFileError as error:
        raise ModelFileError(f"Cannot save this model: {error}.") from None
    replace_file(name, lambda file: file.writelines(buffers))


def load(path: str | os.PathLike[str], classes: Sequence[Any], device: str) -> Any:
    """The estimator in a file, as an instance of one of `classes`."""
    name = _name(path)
    try:
        mode = os.stat(name).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a pipe could block
            raise ModelFileError("it is not a regular file")
        with open(name, "rb") as file:
            document, version = unpack(file)
        upgrade(document, version)
        return read_estimator(document, classes, device)
    except ModelFileError as error:
        raise ModelFileError(f"Cannot load {name!r}: {error}.") from None
