"""Model files. docs/model-files.md defines the format."""

from gpuelm.files.errors import ModelFileError
from gpuelm.files.storage import load, save

__all__ = ["ModelFileError", "load", "save"]
