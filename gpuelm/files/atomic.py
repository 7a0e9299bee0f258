"""Replacing a file so that, whatever happens, its name holds either the old or the new bytes."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO


def replace_file(path: str, write: Callable[[BinaryIO], None]) -> None:
    """Have `write` fill a new file, flush that to the disk, and only then give it the name.

    A symbolic link is followed, and a file that is replaced passes on its permissions.
    """
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, "This is a folder. Name a file", target)
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(errno.EINVAL, "Only a regular file can be replaced", target)
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), target)
    try:
        # A file in a temporary folder follows the umask, which a temporary file does not.
        with tempfile.TemporaryDirectory(".tmp", ".gpuelm-", folder) as scratch:
            with open(os.path.join(scratch, "model"), "wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):  # there is no old file, or no permissions on this file system
                shutil.copymode(target, file.name)
            os.replace(file.name, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    # This makes the new name outlast a power cut. Not every system can flush a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
