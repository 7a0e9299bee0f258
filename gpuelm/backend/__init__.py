"""Devices and the few hot operations that each of them tunes. Private."""

from gpuelm.backend.cpu import CPU
from gpuelm.backend.devices import Resources, choose_backend, is_foreign, locate, move, to_numpy
from gpuelm.backend.nodes import Activation, FusedBlock, NodeArrays, Rescaling
from gpuelm.backend.portable import Array, Backend
