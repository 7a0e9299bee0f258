"""The kernels' source text, and the instances of them that the launchers may ask for."""

import re

from gpuelm.backend.kernel_files import folder

C_TYPES = {"float32": "float", "float64": "double"}
#: How many columns of A a thread of ``sweep`` can hold.
SWEEP_COLUMNS = (8, 16)

_ACTIVATIONS = "SIGMOID", "RBF", "TANH", "RELU", "SINE", "LAPLACIAN", "CAUCHY"  # as in nodes.cuh
_PLAIN = [f"<{c}>" for c in C_TYPES.values()]
_BY_ACTIVATION = [f"<{c}, {name}>" for c in C_TYPES.values() for name in _ACTIVATIONS]
_HALF = [f"<{name}>" for name in _ACTIVATIONS[:-2]]  # the last two are whitened in float32 first
_BY_PACK = ["<float, 1>", "<float, 4>", "<double, 1>", "<double, 2>"]
_BY_PAIR = [f"<{out}, {source}>" for out in C_TYPES.values() for source in C_TYPES.values()]
_KERNELS = {
    "map_columns": ("columns.cu", _BY_PAIR),
    "code_columns": ("columns.cu", _PLAIN),
    "measure_columns": ("columns.cu", _PLAIN),
    "features": ("features.cu", _BY_ACTIVATION),
    "activate": ("features.cu", _BY_ACTIVATION),
    "half_features": ("half.cu", _HALF),
    "half_activate": ("half.cu", _HALF),
    "predict": ("predict.cu", _BY_ACTIVATION),
    "sweep": ("lanczos.cu", [f"<{c}, {n}>" for c in C_TYPES.values() for n in SWEEP_COLUMNS]),
    "next_direction": ("lanczos.cu", [""]),
    "sum_parts": ("reduce.cu", [""]),
    "project": ("orthogonalize.cu", _BY_PACK),
    "subtract": ("orthogonalize.cu", _BY_PACK),
    "normalize": ("orthogonalize.cu", _PLAIN),
    "greville_update": ("greville.cu", _PLAIN),
    "sketch": ("sketch.cu", _PLAIN),
    "convolve": ("filters.cu", [""]),
}
#: The file of every instance, by its C++ name, such as ``"features<float, RBF>"``.
INSTANCES = {name + form: file for name, (file, forms) in _KERNELS.items() for form in forms}


def source(file: str) -> str:
    """The text of a file, with its headers pasted in."""
    text = (folder() / file).read_text(encoding="utf-8")
    text = re.sub(r'^#include "(.+)"$', lambda match: source(match[1]), text, flags=re.MULTILINE)
    # CuPy writes sources out in the locale's encoding. Only comments hold anything but ASCII.
    return text.encode("ascii", "ignore").decode()


def program(instance: str) -> tuple[str, str]:
    """The code of one instance, and the name of its ``extern "C"`` entry point.

    CuPy finds a template's instance only by a name expression, and before 14.1 it then ignores its
    disk cache. So the template's parameters are declared as aliases and constants in its place.
    """
    kernel, _, arguments = instance.removesuffix(">").partition("<")
    text, entry = source(INSTANCES[instance]), f"gpuelm_{kernel}"
    heading = re.search(rf"^(?:template <(.+)>\n)?(__global__ void.*\n){kernel}\(", text, re.M)
    assert heading, f"The heading of {kernel} is not laid out as docs/kernels.md says."
    parameters = heading[1] or ""
    declarations = ""
    for parameter, argument in zip(parameters.split(", "), arguments.split(", "), strict=True):
        if parameter.startswith("typename "):
            declarations += f"using {parameter.removeprefix('typename ')} = {argument};\n"
        elif parameter:
            declarations += f"constexpr {parameter} = {argument};\n"
    code = text.replace(heading[0], f'{declarations}extern "C" {heading[2]}{entry}(')
    return f"// {instance}\n{code}", entry
