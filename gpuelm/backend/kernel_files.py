"""Where the kernels' sources and libraries lie."""

from pathlib import Path


def folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for candidate in (package / "kernels", package.parent / "kernels"):
        if (candidate / "common.cuh").is_file():
            return candidate
    raise FileNotFoundError(f"The kernels' sources are missing from {package}. Reinstall gpuelm.")
