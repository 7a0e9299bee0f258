"""Today's public API is that of public_api.txt, so that nothing becomes public by accident."""

import dataclasses
import inspect
from pathlib import Path

import gpuelm
from tests.releases.describe import members

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from describe(value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{path} is a {value.__base__.__name__}"
        else:
            yield path + signature(value)
            for member in members(value) if inspect.isclass(value) else ():
                item = getattr(value, member)
                yield f"    {member}" + ("" if isinstance(item, property) else signature(item))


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
