"""The public API, pinned in public_api.txt. A line there may be added to, but never broken."""

import dataclasses
import inspect
from pathlib import Path

import gpuelm

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(cls):
    """Our own public methods and attributes, without what scikit-learn adds."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gpuelm")]
    for name in sorted({name for base in ours for name in vars(base)}):
        if not name.startswith("_") and not name.endswith("_request"):
            member = getattr(cls, name)
            yield name + ("" if isinstance(member, property) else signature(member))


def describe(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from describe(value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{path} is a {value.__base__.__name__}"
        else:
            yield path + signature(value)
            if inspect.isclass(value):
                yield from (f"    {member}" for member in members(value))


def test_names_and_signatures():
    assert list(describe(gpuelm)) == PINNED.read_text("utf-8").splitlines()


def test_results_are_frozen_with_these_fields():
    for result, names in (
        (gpuelm.linalg.bidiagonalize([[1]], [1], 1), "U B V"),
        (gpuelm.linalg.lanczos_lstsq([[1]], [1]), "solution n_iter converged residual_norm"),
        (gpuelm.linalg.sketch_lstsq([[1]], [1]), "solution n_iter converged residual_norm"),
    ):
        assert [field.name for field in dataclasses.fields(result)] == names.split()
        assert result.__dataclass_params__.frozen
