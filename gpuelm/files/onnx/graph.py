"""Building an ONNX graph, operator by operator."""

from typing import Any

import numpy as np

_MOST_BYTES = 2**31 - 2**20  # protobuf's size limit, less room for the operators


class Graph:
    """``graph(operator, *inputs)`` adds a node and returns the name of its result.

    An input is the name of an earlier result, or an array or number, which becomes a constant.
    """

    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.outputs: list[Any] = []
        self.inputs: list[Any] = []
        #: The input as one float64 matrix, and the same with 0 for each NaN that is allowed.
        self.X = self.must_be_finite = "X"
        self._bytes = 0

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        result = f"/{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def constant(self, value: Any) -> str:
        """Store an array. Pass the name to each node that uses it, so that it is stored once."""
        array = np.asarray(value)
        name = f"/constant_{len(self.constants)}"
        self._bytes += array.nbytes
        if self._bytes > _MOST_BYTES:
            raise ValueError("This model's weights pass ONNX's limit of 2 GB. Use model.save.")
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def cast(self, value: str, source: str, target: str) -> str:
        return value if source == target else self("Cast", value, to=self.type(target))

    def fill_nan(self, value: str, fill: Any) -> str:
        return self("Where", self("IsNaN", value), fill, value)

    def search(self, table: np.ndarray, x: str) -> str:
        """``np.searchsorted(table, x, side="right")`` by bisection, or 0 for NaN."""
        entries, end = self.constant(np.r_[-np.inf, table]), np.int64(len(table))
        position: Any = np.int64(0)
        for power in reversed(range(len(table).bit_length())):
            further = self("Min", self("Add", position, np.int64(2**power)), end)
            is_passed = self("GreaterOrEqual", x, self("Gather", entries, further))
            position = self("Where", is_passed, further, position)
        return position if len(table) else self.constant(position)

    def sorted(self, matrix: str, width: int) -> str:
        """Each row in ascending order."""
        values = self("TopK", matrix, np.array([width], np.int64), largest=0)
        self.nodes[-1].output.append(f"{values}_positions")
        return values

    def join(self, values: list[str]) -> str:
        return values[0] if len(values) == 1 else self("Concat", *values, axis=1)

    def tensor(self, name: str, dtype: Any, *row_shape: int) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self.type(dtype), ["N", *row_shape])

    def output(self, name: str, value: str, dtype: Any, *row_shape: int) -> None:
        """Declare an output (N, *row_shape). Without `row_shape`, `value` is flattened to (N,)."""
        value = value if row_shape else self("Reshape", value, np.array([-1], np.int64))
        self.nodes.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self.outputs.append(self.tensor(name, dtype, *row_shape))
