"""Builds the CPU kernels, once for each instruction set. All else is in pyproject.toml.

They are plain C libraries, which gpuelm loads with ctypes. One that does not compile is left out.
"""

import platform
from pathlib import Path

from setuptools import Extension, setup

FLAGS = "-std=gnu11 -O3 -g0 -ffp-contract=fast -fno-math-errno -fvisibility=hidden"
_AVX2, _AVX512 = "-DAVX2 -mavx2 -mfma", "-DAVX512 -mavx512bw -mavx512dq -mfma"
#: Each processor family's variants besides the baseline, with their own flags.
VARIANTS = {
    "x86_64": {
        "avx2": _AVX2,
        "avx2_vnni": f"{_AVX2} -DDOT8 -mavxvnni",
        "avx512": _AVX512,
        "avx512_vnni": f"{_AVX512} -DDOT8 -mavx512vnni",
    },
    "aarch64": {"neon": "-DNEON", "neon_dot": "-DNEON -DDOT8 -march=armv8.2-a+dotprod"},
}


def library(variant: str, flags: str) -> Extension:
    folder = Path("kernels/cpu")
    return Extension(
        f"gpuelm.kernels.cpu.{variant}",
        sources=sorted(map(str, folder.glob("*.c"))),
        depends=sorted(map(str, folder.glob("*.h"))),
        libraries=["m"],
        extra_compile_args=f"{FLAGS} {flags}".split(),
        optional=True,
        py_limited_api=True,
    )


if __name__ == "__main__":
    family = platform.machine().replace("arm64", "aarch64")
    variants = {"baseline": "", **VARIANTS.get(family, {})}
    setup(
        ext_modules=[library(variant, flags) for variant, flags in variants.items()],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
