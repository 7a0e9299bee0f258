"""Every variant of the CPU kernels compiles cleanly, and passes check_kernels.c.

Variants for Arm run under qemu-user. Those that this x86 processor lacks run with SIMDe's portable
versions of their intrinsics, which tests their arithmetic and addressing, not their machine code.
"""

import platform
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuelm.backend import filters
from gpuelm.backend.cpu import library, variants
from tests.harness.tools import missing

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "kernels" / "cpu"
SETUP = runpy.run_path(str(ROOT / "setup.py"))
X86, ARM = {"baseline": "", **SETUP["VARIANTS"]["x86_64"]}, SETUP["VARIANTS"]["aarch64"]
STRICT = f"{SETUP['FLAGS']} -Wall -Wextra -Wshadow -Werror"
SANITIZERS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
ARM_COMPILERS = {"gcc": "aarch64-linux-gnu-gcc", "clang": "clang --target=aarch64-linux-gnu"}


def run(command):
    words = command.split()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("these builds are made on x86-64 Linux")
    if shutil.which(words[0]) is None:
        missing(f"{words[0]} is not installed")
    result = subprocess.run(words, cwd=FOLDER, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(command, folder):
    sources = " ".join(path.name for path in FOLDER.glob("*.c"))
    run(f"{command} -I. {sources} ../../tests/cpu/check_kernels.c -lm -o {folder}/check")
    return f"{folder}/check"


def assert_passes(command):
    assert re.fullmatch(r"\d{6,} checks, 0 failures\n", run(command))


def test_python_and_c_declare_the_same():
    header = (FOLDER / "kernels.h").read_text("utf-8")
    assert f"STRIP = {library.STRIP} " in header and f"RUN_WORDS = {library.RUN_WORDS} " in header
    assert ", ".join(library.ACTIVATIONS).upper() in (FOLDER / "activations.h").read_text("utf-8")
    sizes = ", ".join(
        f"{n} = {getattr(filters, n)}" for n in ("BANK", "TAPS", "THRESHOLDS", "MIXED")
    )
    assert sizes in header and sizes in (FOLDER.parent / "filters.cu").read_text("utf-8")
    assert set(variants.VARIANTS) == {*X86, *ARM}
    declared = {
        name: [] if listed == "void" else ["*" in part for part in listed.split(",")]
        for name, listed in re.findall(r"EXPORT \w+ (\w+)\((.*?)\);", header, re.S)
    }
    assert declared == {
        name: [kind is not library.c_int64 for kind in kinds]
        for name, kinds in library._ARGUMENTS.items()
    }


@pytest.mark.long
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("variant", X86)
def test_x86(variant, compiler, tmp_path):
    program = build(f"{compiler} {STRICT} {X86[variant]}", tmp_path)
    if variant in variants.runnable():
        assert_passes(program)


@pytest.mark.long
@pytest.mark.parametrize("variant", X86)
def test_x86_under_sanitizers(variant, tmp_path):
    flags = X86[variant]
    if variant not in variants.runnable():
        if not Path("/usr/include/simde").exists():
            missing("SIMDe is not installed")
        header = "#define SIMDE_ENABLE_NATIVE_ALIASES\n#include <simde/x86/avx512.h>\n"
        header += "#undef _mm512_madd_epi16\n"  # SIMDe 0.7.4 gives its alias four arguments
        header += "#define _mm512_madd_epi16 simde_mm512_madd_epi16\n"
        (tmp_path / "immintrin.h").write_text(header)
        macros = " ".join(flag for flag in flags.split() if flag.startswith("-D"))
        flags = f"{macros} -DSIMDE_NO_NATIVE -Wno-psabi -I{tmp_path}"
    assert_passes(build(f"gcc {SETUP['FLAGS']} {SANITIZERS} {flags}", tmp_path))


@pytest.mark.long
@pytest.mark.parametrize("compiler", ARM_COMPILERS)
@pytest.mark.parametrize("variant", ARM)
def test_arm(variant, compiler, tmp_path):
    program = build(f"{ARM_COMPILERS[compiler]} {STRICT} {ARM[variant]} -static", tmp_path)
    assert_passes(
        f"qemu-aarch64 -cpu {'neoverse-n1' if 'dot' in variant else 'cortex-a53'} {program}"
    )
