"""What goes wrong with a device, and whether it is fatal."""

import os


class DeviceFallbackWarning(UserWarning):
    """Work that was meant for a GPU, or for one of its kernels, is done another way."""


class CudaUnavailableError(RuntimeError):
    """No GPU can be used. The message names the cause and the cure."""


def cuda_is_required() -> bool:
    return os.environ.get("GPUELM_REQUIRE_CUDA", "") not in ("", "0")
