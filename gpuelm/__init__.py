"""Fast extreme learning machines on NumPy and CUDA."""

__version__ = "0.1.0"
