"""A compiled library of CPU kernels, declared as in ``kernels/cpu/kernels.h``.

ctypes releases the GIL for each call.
"""

import ctypes
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path

ACTIVATIONS = "sigmoid", "tanh", "relu", "sine", "rbf", "laplacian", "cauchy"
FLOAT64_ACTIVATIONS = "sigmoid", "tanh", "rbf"
STRIP, RUN_WORDS = 24, 256


def _fields(pointers: str, integers: str) -> list[tuple[str, type]]:
    typed = (pointers, c_void_p), (integers, c_int64)
    return [(name, kind) for names, kind in typed for name in names.split()]


class Nodes(ctypes.Structure):
    _fields_ = _fields("panels", "n_inputs size activation")


class Block(ctypes.Structure):
    _fields_ = (
        ("nodes", Nodes),
        *_fields("z shift stored root", "n_rows z_stride n_stored stored_stride"),
    )


class Packed(ctypes.Structure):
    _fields_ = _fields("integers units errors sums", "n_words width bits")


FILTER_FLOATS = "taps thresholds mix scale"
FILTER_INTEGERS = "channels dilations differences are_padded"


class Filters(ctypes.Structure):
    _fields_ = _fields(f"{FILTER_FLOATS} {FILTER_INTEGERS}", "n_channels size")


_NODES, _BLOCK, _PACKED, _FILTERS = map(ctypes.POINTER, (Nodes, Block, Packed, Filters))
_ARRAY, _COUNT = c_void_p, c_int64
_ARGUMENTS: dict[str, list[type]] = {
    "panel_width": [],
    "supports": [c_char_p],
    "features": [_BLOCK, _ARRAY, _COUNT],
    "activate": [_COUNT, _ARRAY, _COUNT, _COUNT, _COUNT, _ARRAY, _ARRAY, _COUNT],
    "activate_doubles": [_COUNT, _ARRAY, _COUNT, _COUNT, _COUNT, _ARRAY, _ARRAY, _COUNT],
    "predict": [_NODES, _ARRAY, _COUNT, _ARRAY, _COUNT, _ARRAY],
    "sweep": [_BLOCK, _ARRAY, _COUNT, _ARRAY, _COUNT, _ARRAY, _COUNT, _ARRAY, _ARRAY],
    "sketch": [_BLOCK, _ARRAY, _ARRAY, _ARRAY, _COUNT, _ARRAY],
    "pack": [_BLOCK, _PACKED, _COUNT, _COUNT, _ARRAY],
    "gram": [_PACKED, _COUNT, _COUNT, _ARRAY, _COUNT],
    "convolve": [_FILTERS, _COUNT, _COUNT, _ARRAY, _COUNT, _COUNT, *[_ARRAY] * 3, _COUNT, _ARRAY],
}


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = c_int64 if name in ("panel_width", "supports") else None
    return library
