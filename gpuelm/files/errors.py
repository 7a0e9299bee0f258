"""The error that a bad model file gives."""


class ModelFileError(ValueError):
    """A file is not a model that this release can load, or a model cannot be put in a file."""
