"""Building an ONNX graph, operator by operator."""

from typing import Any

import numpy as np

_MOST_BYTES = 2**31 - 2**20  # of a protocol buffer, less room for the operators


class Graph:
    """Operators on values, which are named by text. An array or a number is a constant."""

    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.outputs: list[Any] = []
        self.inputs: list[Any] = []
        #: The rows as one float64 matrix, and those of its entries that must be finite.
        self.X = self.checked = "X"
        self._bytes = 0

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        result = f"/{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"/constant_{len(self.constants)}"
        self._bytes += array.nbytes
        if self._bytes > _MOST_BYTES:
            raise ValueError("This model's weights pass ONNX's limit of 2 GB. Use model.save.")
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def cast(self, value: str, source: str, target: str) -> str:
        return value if source == target else self("Cast", value, to=self.type(target))

    def join(self, values: list[str]) -> str:
        return values[0] if len(values) == 1 else self("Concat", *values, axis=1)

    def tensor(self, name: str, dtype: Any, *row: int) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self.type(dtype), ["N", *row])

    def output(self, name: str, value: str, dtype: Any, *row: int) -> None:
        """Publish a value of the shape (N, *row). With no `row`, it comes as (N,) or (N, 1)."""
        value = value if row else self("Reshape", value, np.array([-1], np.int64))
        self.nodes.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self.outputs.append(self.tensor(name, dtype, *row))
