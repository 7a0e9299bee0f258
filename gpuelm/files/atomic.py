"""Replacing a file so that, whatever happens, its name holds either the old or the new bytes."""

import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

Writer = Callable[[BinaryIO], None]


def replace_file(path: str, write: Writer) -> None:
    """Have `write` fill a new file, flush that to the disk, and only then give it the name.

    A symbolic link is followed, and a file that is replaced passes on its permissions.
    """
    target = os.path.realpath(path)
    folder, mode = os.path.dirname(target), _old_mode(target)
    draft = os.path.join(folder, f".gpuelm-{secrets.token_hex(8)}.tmp")
    try:
        if not _write_unnamed(draft, write, mode):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            with open(os.open(draft, flags, 0o666 if mode is None else 0o600), "wb") as file:
                _fill(file, write, mode)
        os.replace(draft, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.filename == draft:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    # This makes the new name outlast a power cut. Not every system can flush a folder.
    with suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


def _old_mode(target: str) -> int | None:
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "This is a folder. Name a file", target)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Only a regular file can be replaced", target)
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), target)
    return stat.S_IMODE(mode)


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _fill(file: BinaryIO, write: Writer, mode: int | None) -> None:
    if mode is not None and hasattr(os, "fchmod"):
        with suppress(OSError):  # some file systems have no permissions
            os.fchmod(file.fileno(), mode)
    write(file)
    file.flush()
    os.fsync(file.fileno())


def _write_unnamed(draft: str, write: Writer, mode: int | None) -> bool:
    """Write a file that is named `draft` only once whole, so a killed process leaves nothing.

    Returns False where the system has no such files.
    """
    folder, name = os.path.split(draft)
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        return False
    with open(descriptor, "wb") as file:
        _fill(file, write, mode)
        try:
            with _opened(folder) as parent:
                os.link(f"/proc/self/fd/{descriptor}", name, dst_dir_fd=parent)
        except OSError:
            return False
    return True
