"""The kit's programs. Sizes leave remainders, and those of the narrow products are enough for an accelerator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from stepwell.diagnostics.kit.graph import OPEN, Graph, Value, integers


@dataclass(frozen=True)
class Case:
    build: Callable[[Graph], Sequence[Value]]
    rows: tuple[int, ...] = (OPEN,)  # the sizes that the open dimension takes, in one call each
    opt_level: int = 2
    threads: int = 1  # each call gets this many, and this many calls run at once
    is_reloaded: bool = False
    is_listed: bool = False  # whether each stage is printed too


def _elementwise(g: Graph) -> list[Value]:
    x, y = g.input(7, 37), g.input(7, 37)
    mixed = g.map("add", g.map("exponential", x), g.map("log", g.map("add", g.map("abs", y), 1)))
    less = g.less(x, y)
    return [g.map("tanh", g.map("multiply", x, y)), mixed, less]


def _integers(g: Graph) -> list[Value]:
    x, y = g.input(5, 19, element="i32"), g.input(19, element="i32")
    total = g.map("maximum", g.map("multiply", x, y), -1000)
    return [total, g.op("convert", [total], total.array, element="f32")]


def _views(g: Graph) -> list[Value]:
    x = g.map("add", g.input(3, 13, 21), g.broadcast(g.input(13), (3, 13, 21), [1]))
    y = g.input(6, 11)
    bounds = integers(start_indices=(1, 0), limit_indices=(5, 11), strides=(2, 1))
    part = g.op("slice", [y], y.array[1:5:2], bounds)
    return [g.transpose(x, 2, 0, 1), g.op("concatenate", [y, part], np.vstack([y.array, part.array]), "dimension = 0")]


def _reductions(g: Graph) -> list[Value]:
    x = g.input(5, 13, 67)
    return [g.reduce("add", x, 2), g.reduce("maximum", x, 1), g.reduce("add", g.map("abs", x), 0, 1, 2)]


def _rows(g: Graph, name: str, x: Value) -> Value:
    return g.broadcast(g.reduce(name, x, 1), x.shape, [0])


def _softmax(g: Graph) -> list[Value]:
    x = g.input(11, 53)
    powers = g.map("exponential", g.map("subtract", x, _rows(g, "maximum", x)))
    return [g.map("divide", powers, _rows(g, "add", powers))]


def _layer_norm(g: Graph) -> list[Value]:
    x = g.input(11, 53)
    x = g.map("subtract", x, g.map("divide", _rows(g, "add", x), 53))
    variance = g.map("divide", _rows(g, "add", g.map("multiply", x, x)), 53)
    return [g.map("multiply", g.map("divide", x, g.map("sqrt", g.map("add", variance, 1e-5))), g.input(53))]


def _matmul(g: Graph, *sizes: int, element: str = "f32", result: str = "") -> list[Value]:
    *batch, m, k, n = sizes
    return [g.matmul(g.input(*batch, m, k, element=element), g.input(*batch, k, n, element=element), result)]


def _layer(g: Graph, m: int = 37, k: int = 83, n: int = 45, element: str = "f32", result: str = "") -> list[Value]:
    """Build a product with weights, a bias and a ReLU."""
    product = g.matmul(g.input(m, k, element=element), g.weight(k, n, element=element), result)
    return [g.map("maximum", g.map("add", product, g.weight(n, element=product.element)), 0)]


def _conv(g: Graph, channels: int = 17, element: str = "f32", result: str = "", **window: int) -> list[Value]:
    x, w = g.input(2, 17, 13, 11, element=element), g.input(34, channels, 3, 3, element=element)
    return [g.conv(x, w, element=result, **window)]


def _conv_layer(g: Graph, element: str, result: str) -> list[Value]:
    x = g.conv(g.input(1, 19, 9, 10, element=element), g.weight(21, 19, 3, 3, element=element), 1, 1, 1, result)
    return [g.map("maximum", g.map("add", x, g.broadcast(g.weight(21, element=x.element), x.shape, [1])), 0)]


def _pooling(g: Graph) -> list[Value]:
    x = g.input(2, 5, 13, 11)
    return [g.pool("maximum", x, 3, 2, 1), g.pool("add", x, 2, 2, 0)]


def _gather(g: Graph) -> list[Value]:
    table, rows = g.input(23, 19), g.given([[22], [0], [7], [7], [13]], "i32")
    numbers = "offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1"
    attributes = f"dimension_numbers = #stablehlo.gather<{numbers}>, {integers(slice_sizes=(1, 19))}"
    return [g.op("gather", [table, rows], table.array[rows.array[:, 0]], attributes)]


def _scatter(g: Graph) -> list[Value]:
    table, rows, updates = g.input(23, 19), g.given([[22], [0], [7], [7], [13]], "i32"), g.input(5, 19)
    np.add.at(expected := table.wide, rows.array[:, 0], updates.wide)
    attributes = (
        "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0], index_vector_dim = 1>"
    )
    return [g.op("scatter", [table, rows, updates], expected, attributes, g.combiner("add", "f32"))]


def _scan(g: Graph) -> list[Value]:
    x = g.input(5, 41)
    return [g.window("add", x, x.wide.cumsum(1), [[0, 0], [40, 0]], window_dimensions=(1, 41))]


def _sort(g: Graph) -> list[Value]:
    x, order = g.input(5, 41), g.region([g.value(0, "f32")] * 2, lambda a, b: [g.less(a, b)])
    return [g.op("sort", [x], np.sort(x.array), "dimension = 1, is_stable = true", order)]


def _branches(g: Graph) -> list[Value]:
    x = g.input(5, 19)

    def branch(is_taken: bool) -> Value:
        arms = g.region([], lambda: [g.map("tanh", x)]), g.region([], lambda: [g.map("abs", x)])
        return g.op(
            "if", [g.given(is_taken, "i1")], (np.tanh if is_taken else np.abs)(x.wide), "", *arms, element="f32"
        )

    return [branch(True), branch(False)]


def _loop(g: Graph) -> list[Value]:
    x, w, count = g.input(5, 19), g.map("divide", g.input(19, 19), 8), g.given(3, "i32")
    state, expected = [g.constant(0, "i32"), x], x.wide
    for _ in range(3):
        expected = np.tanh(expected @ w.wide)
    test = g.region(state, lambda i, x: [g.less(i, count)])
    body = g.region(state, lambda i, x: [g.map("add", i, 1), g.map("tanh", g.matmul(x, w))])
    results = [g.value(3, "i32"), g.value(expected, "f32")]
    g.ops("while", state, results, "", test, body)
    return results


def _every_family(g: Graph, m: int, k: int, n: int) -> list[Value]:
    x = g.input(m, k)
    return [g.map("tanh", x), g.reduce("add", x, 1), g.matmul(x, g.input(k, n))]


def _open(g: Graph, element: str) -> list[Value]:
    x = g.matmul(g.input(g.rows, 35, element=element), g.weight(35, 21, element=element))
    return [g.map("abs", x), g.reduce("maximum", x, 0)]


def _network(g: Graph) -> list[Value]:
    """Build products of two element types, with other work between them."""
    (x,) = _layer(g, element="f16", result="f32")
    return [g.matmul(g.map("divide", x, g.map("add", _rows(g, "add", x), 1)), g.weight(45, 10))]


_F16, _INT8 = {"element": "f16", "result": "f16"}, {"element": "i8", "result": "i32"}
CASES = {
    "every stage": Case(_network, is_listed=True),
    "elementwise": Case(_elementwise),
    "integers": Case(_integers),
    "broadcasts, transposes and slices": Case(_views),
    "reductions": Case(_reductions),
    "softmax": Case(_softmax),
    "layer norm": Case(_layer_norm),
    "matmul": Case(lambda g: _matmul(g, 37, 83, 45)),
    "batched matmul": Case(lambda g: _matmul(g, 3, 17, 35, 19)),
    "convolution": Case(partial(_conv, stride=2, padding=1)),
    "dilated convolution": Case(partial(_conv, padding=2, dilation=2)),
    "depthwise convolution": Case(lambda g: _conv(g, channels=1, padding=1)),
    "pooling": Case(_pooling),
    "gather": Case(_gather),
    "scatter": Case(_scatter),
    "scan": Case(_scan),
    "sort": Case(_sort),
    "branches": Case(_branches),
    "loop": Case(_loop),
    "f16 matmul": Case(lambda g: _matmul(g, 131, 275, 141, **_F16)),
    "f16 batched matmul": Case(lambda g: _matmul(g, 3, 17, 35, 19, **_F16)),
    "f16 matmul, bias and ReLU": Case(lambda g: _layer(g, 37, 83, 45, **_F16)),
    "f16 convolution, bias and ReLU": Case(lambda g: _conv_layer(g, **_F16)),
    "int8 matmul": Case(lambda g: _matmul(g, 131, 275, 141, **_INT8)),
    "int8 matmul, bias and ReLU": Case(lambda g: _layer(g, 37, 83, 45, **_INT8)),
    "int8 convolution": Case(lambda g: _conv(g, 17, "i8", "i32", stride=2, padding=2, dilation=2)),
    "no rows": Case(lambda g: _every_family(g, 0, 17, 19)),
    "no terms": Case(lambda g: _every_family(g, 17, 0, 19)),
    "one element": Case(lambda g: _every_family(g, 1, 1, 1)),
    "large weights": Case(lambda g: _layer(g, 3, 521, 263)),
    "open sizes": Case(partial(_open, element="f32"), rows=(37, 1, 0, 150)),
    "f16 open sizes": Case(partial(_open, element="f16"), rows=(37, 1, 0, 150)),
    "opt_level 0": Case(_network, opt_level=0),
    "several threads": Case(lambda g: [*_layer(g, 131, 83, 141, **_F16), *_every_family(g, 307, 211, 97)], threads=3),
    "save and load": Case(_network, is_reloaded=True),
}
