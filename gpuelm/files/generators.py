"""NumPy's random generators, at the point in their sequence that they have reached."""

from typing import Any

import numpy as np

from gpuelm.files.container import ModelFileError
from gpuelm.files.record import Record

_ALGORITHMS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
# NumPy indexes its buffers by these without checking them.
_LAST_POSITIONS = {"pos": 624, "buffer_pos": 4}


def write_generator(generator: np.random.RandomState | np.random.Generator) -> dict[str, Any]:
    state: dict[str, Any]
    if isinstance(generator, np.random.RandomState):
        tag, state = "random_state", dict(generator.get_state(legacy=False))
    else:
        tag, state = "generator", dict(generator.bit_generator.state)
    if state["bit_generator"] not in _ALGORITHMS:
        raise ModelFileError(
            f"random_state uses {state['bit_generator']}, which a model file cannot store. Set it "
            f"to an integer, or use one of {', '.join(_ALGORITHMS)}"
        )
    return {tag: state}


def read_generator(state: Any) -> np.random.Generator:
    generator = np.random.Generator(_algorithm(state))
    _check_like(state, generator.bit_generator.state, "state")
    generator.bit_generator.state = state
    return generator


def read_random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_algorithm(state))
    _check_like(state, generator.get_state(legacy=False), "state")
    generator.set_state(state)
    return generator


def _algorithm(state: Any) -> Any:
    name = state.get("bit_generator") if isinstance(state, dict) else None
    if not isinstance(name, str) or name not in _ALGORITHMS:
        raise ModelFileError(f"the bit generator {name!r} is unknown")
    return _ALGORITHMS[name](0)


def _check_like(state: Any, example: Any, path: str) -> None:
    """Check that a state has the fields, types and shapes of a real one."""
    record = Record(state, path, " ".join(example))
    for name, value in example.items():
        if isinstance(value, dict):
            _check_like(record[name], value, record.path(name))
        elif isinstance(value, np.ndarray):
            record.array(name, *value.shape, kinds="u")
        elif type(record[name]) is not type(value):
            record.refuse(name, f"must be of type {type(value).__name__}")
        elif name in _LAST_POSITIONS and record.integer(name) > _LAST_POSITIONS[name]:
            record.refuse(name, "lies beyond the generator's buffer")
