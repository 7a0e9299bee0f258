"""The NumPy backend."""

from gpuelm.backend.cpu.backend import CPU, CpuBackend
