"""Write a StableHLO program, and compute its results with NumPy on the way."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Array: TypeAlias = np.ndarray[Any, Any]

OPEN = 101  # a dimension of this size is written as `?`
_DTYPES = {"f32": "float32", "f16": "float16", "i32": "int32", "i8": "int8", "i1": "bool"}
_ELEMENTS = {dtype: element for element, dtype in _DTYPES.items()}
_UFUNCS: dict[str, Any] = {
    name: getattr(np, name) for name in "add subtract multiply divide maximum minimum sqrt tanh log abs".split()
} | {"exponential": np.exp}


@dataclass(frozen=True)
class Value:
    name: str
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def element(self) -> str:
        return _ELEMENTS[self.array.dtype.name]

    @property
    def type(self) -> str:
        return f"tensor<{''.join('?x' if size == OPEN else f'{size}x' for size in self.shape)}{self.element}>"

    @property
    def wide(self) -> Array:
        """The array in 64 bits, in which expected results are computed so that each is rounded only once."""
        return self.array.astype(np.float64 if self.array.dtype.kind == "f" else np.int64)


def _join(values: Sequence[Value], field: str) -> str:
    return ", ".join(getattr(value, field) for value in values)


def _parameters(values: Sequence[Value]) -> str:
    return ", ".join(f"{value.name}: {value.type}" for value in values)


def integers(**attributes: Sequence[int]) -> str:
    lists = {name: ", ".join(map(str, numbers)) for name, numbers in attributes.items()}
    return ", ".join(f"{name} = array<i64{text and ': '}{text}>" for name, text in lists.items())


def _windows(x: Array, size: Sequence[int], stride: int, padding: int, dilation: int, fill: float) -> Array:
    """The windows of an NCHW array. The dimensions are N, C, two for a window's place, and two within the window."""
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    view = sliding_window_view(padded, [(s - 1) * dilation + 1 for s in size], axis=(2, 3))
    return np.asarray(view[:, :, ::stride, ::stride, ::dilation, ::dilation])


class Graph:
    def __init__(self, rows: int = OPEN) -> None:
        self.rows = rows  # the size that an open dimension has in this call
        self.inputs: list[Value] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def text(self, results: Sequence[Value]) -> str:
        head = f"func.func @main({_parameters(self.inputs)}) -> ({_join(results, 'type')}) {{"
        return "\n".join([head, *self._lines, f"return {_join(results, 'name')} : {_join(results, 'type')}", "}"])

    def value(self, array: Any, element: str) -> Value:
        return Value(f"%v{next(self._numbers)}", np.asarray(array).astype(_DTYPES[element], order="C"))

    def _random(self, shape: Sequence[int], element: str) -> Array:
        random = np.random.default_rng(next(self._numbers))
        return random.normal(size=shape) if element[0] == "f" else random.integers(-128, 128, shape)

    def given(self, array: Any, element: str) -> Value:
        self.inputs.append(self.value(array, element))
        return self.inputs[-1]

    def input(self, *shape: int, element: str = "f32") -> Value:
        return self.given(self._random(shape, element), element)

    def constant(self, array: Any, element: str) -> Value:
        value = self.value(array, element)
        self._lines.append(f'{value.name} = stablehlo.constant dense<"0x{value.array.tobytes().hex()}"> : {value.type}')
        return value

    def weight(self, *shape: int, element: str = "f32") -> Value:
        return self.constant(self._random(shape, element), element)

    def ops(
        self, name: str, operands: Sequence[Value], results: Sequence[Value], attributes: str, *regions: str
    ) -> None:
        bodies = f"({', '.join(regions)})" if regions else ""
        self._lines.append(
            f'{_join(results, "name")} = "stablehlo.{name}"({_join(operands, "name")}) '
            f"{bodies} {{{attributes}}} "
            f": ({_join(operands, 'type')}) -> ({_join(results, 'type')})"
        )

    def op(
        self,
        name: str,
        operands: Sequence[Value],
        expected: Any,
        attributes: str = "",
        *regions: str,
        element: str = "",
    ) -> Value:
        """Add an operation with one result, which has the first operand's element type unless another is given."""
        result = self.value(expected, element or operands[0].element)
        self.ops(name, operands, [result], attributes, *regions)
        return result

    def region(self, like: Sequence[Value], body: Callable[..., Sequence[Value]]) -> str:
        arguments = [self.value(value.array, value.element) for value in like]
        outer, self._lines = self._lines, []
        results = body(*arguments)
        lines, self._lines = self._lines, outer
        end = f"stablehlo.return {_join(results, 'name')} : {_join(results, 'type')}"
        return "\n".join([f"{{ ^entry({_parameters(arguments)}):", *lines, end, "}"])

    def combiner(self, name: str, element: str) -> str:
        return self.region([self.value(1, element)] * 2, lambda a, b: [self.map(name, a, b)])

    def map(self, name: str, x: Value, *others: Value | float) -> Value:
        """Add an elementwise operation, whose other operands are broadcast to the first one's last dimensions."""
        values = [other if isinstance(other, Value) else self.constant(other, x.element) for other in others]
        rank = len(x.shape)
        values = [self.broadcast(value, x.shape, range(rank - len(value.shape), rank)) for value in values]
        return self.op(name, [x, *values], _UFUNCS[name](x.wide, *(value.wide for value in values)))

    def less(self, a: Value, b: Value) -> Value:
        direction = "comparison_direction = #stablehlo<comparison_direction LT>"
        return self.op("compare", [a, b], a.array < b.array, direction, element="i1")

    def broadcast(self, x: Value, shape: Sequence[int], dims: Sequence[int]) -> Value:
        if len(dims) == len(shape):
            return x
        expected = np.broadcast_to(np.expand_dims(x.array, [d for d in range(len(shape)) if d not in dims]), shape)
        return self.op("broadcast_in_dim", [x], expected, integers(broadcast_dimensions=dims))

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("transpose", [x], x.array.transpose(order), integers(permutation=order))

    def _neutral(self, name: str, x: Value) -> Value:
        return self.constant({"add": 0, "maximum": -np.inf}[name], x.element)

    def reduce(self, name: str, x: Value, *dims: int) -> Value:
        start = self._neutral(name, x)
        expected = _UFUNCS[name].reduce(x.wide, dims, initial=start.wide)
        return self.op("reduce", [x, start], expected, integers(dimensions=dims), self.combiner(name, x.element))

    def matmul(self, a: Value, b: Value, element: str = "") -> Value:
        batch = list(range(len(a.shape) - 2))
        numbers = (
            f"dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = {batch}, "
            f"rhs_batching_dimensions = {batch}, lhs_contracting_dimensions = [{len(batch) + 1}], "
            f"rhs_contracting_dimensions = [{len(batch)}]>"
        )
        return self.op("dot_general", [a, b], a.wide @ b.wide, numbers, element=element)

    def conv(
        self, x: Value, w: Value, stride: int = 1, padding: int = 0, dilation: int = 1, element: str = ""
    ) -> Value:
        """Add a convolution of an NCHW image with OIHW filters, in as many groups as their channels imply."""
        groups, windows = x.shape[1] // w.shape[1], _windows(x.wide, w.shape[2:], stride, padding, dilation, 0)
        pairs = zip(np.split(windows, groups, axis=1), np.split(w.wide, groups))
        expected = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], axis=1)
        attributes = (
            "dimension_numbers = #stablehlo.conv<[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]>, batch_group_count = 1, "
            f"feature_group_count = {groups}, padding = dense<{padding}> : tensor<2x2xi64>, "
            + integers(window_strides=[stride] * 2, rhs_dilation=[dilation] * 2)
        )
        return self.op("convolution", [x, w], expected, attributes, element=element)

    def window(self, name: str, x: Value, expected: Array, padding: list[list[int]], **sizes: Sequence[int]) -> Value:
        attributes = f"padding = dense<{padding}> : tensor<{len(padding)}x2xi64>, {integers(**sizes)}"
        return self.op(
            "reduce_window", [x, self._neutral(name, x)], expected, attributes, self.combiner(name, x.element)
        )

    def pool(self, name: str, x: Value, size: int, stride: int, padding: int) -> Value:
        windows = _windows(x.wide, [size] * 2, stride, padding, 1, 0 if name == "add" else -np.inf)
        sizes = {"window_dimensions": (1, 1, size, size), "window_strides": (1, 1, stride, stride)}
        return self.window(name, x, _UFUNCS[name].reduce(windows, (4, 5)), [[0, 0]] * 2 + [[padding] * 2] * 2, **sizes)
