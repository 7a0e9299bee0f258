"""Restating a document of an earlier format in today's. What is malformed is left to the reader."""

from typing import Any

from gpuelm.files.container import ModelFileError


def migrated(document: Any, version: int) -> Any:
    if version == 1 and isinstance(document, dict):
        _from_format_1(document)
    return document


def _from_format_1(document: dict[str, Any]) -> None:
    if isinstance(solution := document.get("solution"), dict):
        if "tensor_cores" in solution:
            raise ModelFileError("solution.tensor_cores is no part of format 1")
        solution["tensor_cores"] = False
