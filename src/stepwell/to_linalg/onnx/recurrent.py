"""Recurrent layers: one product for the inputs of all steps, and then a loop for each direction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.onnx.convolution import with_shape
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.ops.pointwise import sigmoid
from stepwell.to_linalg.ops.sampling import clamp
from stepwell.to_linalg.ops.scatter import scatter

Activation = Callable[[Expr], Expr]
# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (lambda x: select(compare("lt", x, 0), 0, x), ()),
    "tanh": (lambda x: apply("math.tanh", x), ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "leakyrelu": (lambda x, a: select(compare("lt", x, 0), a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: select(compare("gt", x, a), x, 0), (1,)),
    "scaledtanh": (lambda x, a, b: a * apply("math.tanh", b * x), (1, 1)),
    "hardsigmoid": (lambda x, a, b: select(dtypes.is_nan(x), x, clamp(a * x + b, 0, 1)), (0.2, 0.5)),
    "elu": (lambda x, a: select(compare("lt", x, 0), a * apply("math.expm1", x), x), (1,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: select(compare("gt", x, 0), x, 0) + apply("math.log1p", apply("math.exp", -abs(x))), ()),
}


@dataclass(frozen=True)
class _Step:
    """One step of one direction. An index is `[batch, hidden]`."""

    op: Node
    direction: int
    given: Callable[[Shape, int], Expr]  # the input's share of a gate, with its bias
    weight: Array  # `[direction, gate, hidden, hidden]`
    bias: Array | None  # `[direction, 2, gate, hidden]`
    functions: Sequence[Activation]
    clip: float | None

    def product(self, h: Array, gates: range) -> Callable[[Shape, int], Expr]:
        """The state's share of some gates, with its bias."""
        total = self.op.reduce(
            "sum",
            [h.shape[0], len(gates), h.shape[1]],
            h.shape[1:],
            h.dtype,
            lambda i, k: h.at([i[0], *k]) * self.weight.at([self.direction, gates[0] + i[1], i[2], *k], h.dtype),
        )

        def share(i: Shape, gate: int) -> Expr:
            weighted = total.at([i[0], gate - gates[0], i[1]])
            return weighted + self.bias.at([self.direction, 1, gate, i[1]], h.dtype) if self.bias else weighted

        return share

    def gate(self, function: int, i: Shape, gate: int, rest: Expr) -> Expr:
        x = self.given(i, gate) + rest
        if self.clip is not None:
            x = select(dtypes.is_nan(x), x, clamp(x, -self.clip, self.clip))
        return self.functions[function](x)


def _functions(op: Node, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """The activation functions that some names stand for. Each takes the next alpha and beta, if it has any."""
    sources = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise op.unsupported(f"has the activation {name!r}, which is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        arguments = list(map(next, sources, defaults))
        return lambda x: function(x, *arguments)

    return list(map(bound, names))


def _run(
    op: Node,
    cell: Callable[..., Sequence[Array]],
    gates: int,
    defaults: list[str],
    operands: Sequence[Any],
    initial: Sequence[Array | None],
    attributes: dict[str, Any],
) -> list[Array]:
    x, w, r, bias, lengths = operands
    direction, batch_first = attributes.pop("direction", "forward"), attributes.pop("layout", 0)
    if direction not in ("forward", "reverse", "bidirectional") or (x.rank, r.rank) != (3, 3):
        raise op.invalid("has an unknown direction, or an input or a weight whose rank is not 3")
    ways, dtype, clip = 1 + (direction == "bidirectional"), dtypes.widened(x.dtype), attributes.pop("clip", None)
    names, hidden = attributes.pop("activations", defaults * ways), attributes.pop("hidden_size", r.shape[2])
    functions = _functions(op, names, attributes.pop("activation_alpha", ()), attributes.pop("activation_beta", ()))
    if len(functions) < len(defaults) * ways:
        raise op.invalid(f"has {len(functions)} activations, where it needs {len(defaults) * ways}")
    if unknown := set(attributes) - {"output_sequence"}:
        raise op.unsupported(f"has attributes that are not supported: {', '.join(sorted(unknown))}")

    def swapped(items: Sequence[Any]) -> tuple[Any, ...]:
        return (items[1], items[0], *items[2:]) if batch_first else tuple(items)

    steps, batch, width = swapped(x.shape)
    w = with_shape(op, "its W", w, (ways, gates * hidden, width))
    r = with_shape(op, "its R", r, (ways, gates * hidden, hidden)).reshape([ways, gates, hidden, hidden])
    bias = bias and with_shape(op, "its B", bias, (ways, 2 * gates * hidden)).reshape([ways, 2, gates, hidden])
    initial = [h and with_shape(op, "an initial state", h, swapped((ways, batch, hidden))) for h in initial]
    ends = lengths and with_shape(op, "its sequence_lens", lengths, (batch,))

    def length(i: Shape) -> Expr:
        return ends.at(i[:1], "i64") if ends else scalar(steps, "i64")

    if ends:
        message = "a sequence's length is out of range"
        op.check(
            [batch], lambda i: compare("le", length(i), scalar(steps, "i64"), unsigned=True), "InputError", message
        )

    def one_way(way: int) -> list[Array]:
        """The output of every step, and the last states."""
        inputs = op.reduce(
            "sum",
            [steps, batch, gates * hidden],
            [width],
            dtype,
            lambda i, k: x.at(swapped([*i[:2], *k]), dtype) * w.at([way, i[2], *k], dtype),
        )

        def step(inner: Node, count: Array, outputs: Array, *state: Array) -> list[Array]:
            now = scalar(steps - 1, "i64") - count.at(()) if way or direction == "reverse" else count.at(())

            def given(i: Shape, gate: int) -> Expr:
                element = inputs.at([apply("arith.index_cast", now, type="index"), i[0], gate * hidden + i[1]])
                return element + bias.at([way, 0, gate, i[1]], dtype) if bias else element

            def unless_ended(new: Array, old: Array | None) -> Array:
                if not ends:
                    return new
                return inner.map(
                    new.shape, lambda i: select(compare("lt", now, length(i)), new.at(i), old.at(i) if old else 0)
                )

            new = cell(_Step(inner, way, given, r, bias, functions[way * len(defaults) :], clip), *state)
            row = unless_ended(new[0], None).reshape([1, 1, batch * hidden])
            outputs = scatter(inner, outputs, inner.map([1, 1, 1], lambda _: now), row, None)
            return [inner.map((), lambda _: count.at(()) + 1), outputs, *map(unless_ended, new, state)]

        def first(h: Array | None) -> Array:
            return op.map([batch, hidden], lambda i: h.at(swapped([way, *i]), dtype) if h else scalar(0, dtype))

        def test(inner: Node, count: Array, *state: Array) -> list[Array]:
            return [inner.map((), lambda _: compare("lt", count.at(()), scalar(steps, "i64")))]

        start = [op.map((), lambda _: scalar(0, "i64")), op.map([1, steps, batch * hidden], lambda _: scalar(0, dtype))]
        _, outputs, *last = control.loop(op, [*start, *map(first, initial)], test, step)
        return [outputs.reshape([steps, batch, hidden]), *last]

    outputs, *states = zip(*map(one_way, range(ways)))

    def output(index: Shape) -> Expr:
        step, way, n, unit = (*index[1:3], index[0], index[3]) if batch_first else index
        return control.pick(way, [y.at([step, n, unit]) for y in outputs])

    def last(arrays: Sequence[Array]) -> Array:
        def value(index: Shape) -> Expr:
            way, *i = swapped(index)
            element = control.pick(way, [h.at(i) for h in arrays])
            return select(compare("gt", length(tuple(i)), 0), element, 0) if ends else element

        return op.giving((swapped((ways, batch, hidden)), x.dtype)).result(value)

    shape = (batch, steps, ways, hidden) if batch_first else (steps, ways, batch, hidden)
    return [op.giving((shape, x.dtype)).result(output), *map(last, states)]


@lowers("RNN")
def simple(
    op: Node,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    **attributes: Any,
) -> list[Array]:
    def cell(step: _Step, h: Array) -> list[Array]:
        share = step.product(h, range(1))
        return [step.op.map(h.shape, lambda i: step.gate(0, i, 0, share(i, 0)))]

    return _run(op, cell, 1, ["tanh"], (x, w, r, bias, lengths), [h], attributes)


@lowers("GRU")
def gated(
    op: Node,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Array]:
    def cell(step: _Step, h: Array) -> list[Array]:
        share = step.product(h, range(3 if linear_before_reset else 2))
        reset = step.op.map(h.shape, lambda i: step.gate(0, i, 1, share(i, 1)))
        after = (
            None
            if linear_before_reset
            else step.product(step.op.map(h.shape, lambda i: reset.at(i) * h.at(i)), range(2, 3))
        )

        def value(i: Shape) -> Expr:
            update = step.gate(0, i, 0, share(i, 0))
            fresh = step.gate(1, i, 2, after(i, 2) if after else reset.at(i) * share(i, 2))
            return (1 - update) * fresh + update * h.at(i)

        return [step.op.map(h.shape, value)]

    return _run(op, cell, 3, ["sigmoid", "tanh"], (x, w, r, bias, lengths), [h], attributes)


@lowers("LSTM")
def long_short_term(
    op: Node,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    **attributes: Any,
) -> list[Array]:
    return run_lstm(op, (x, w, r, bias, lengths), [h, c], peepholes, attributes)


def run_lstm(
    op: Node,
    operands: Sequence[Any],
    initial: Sequence[Array | None],
    peepholes: Array | None,
    attributes: dict[str, Any],
    as_factor: Callable[[Node, Array], Array] = lambda op, h: h,
) -> list[Array]:
    """`operands` are the input, both weights, the bias and the lengths. A product reads the state `as_factor`."""
    input_forget = attributes.pop("input_forget", 0)

    def cell(step: _Step, h: Array, c: Array) -> list[Array]:
        share, hidden = step.product(as_factor(step.op, h), range(4)), h.shape[1]
        holes = peepholes and with_shape(step.op, "its P", peepholes, (step.weight.shape[0], 3 * hidden))

        def gate(i: Shape, number: int, seen: Array) -> Expr:
            """The value of a gate. Number 0 is the input gate, 1 the output gate, and 2 the forget gate."""
            rest = share(i, number)
            if holes:
                rest += holes.at([step.direction, number * hidden + i[1]], h.dtype) * seen.at(i)
            return step.gate(0, i, number, rest)

        def memory(i: Shape) -> Expr:
            forget = 1 - gate(i, 0, c) if input_forget else gate(i, 2, c)
            return forget * c.at(i) + gate(i, 0, c) * step.gate(1, i, 3, share(i, 3))

        new = step.op.map(c.shape, memory)
        return [step.op.map(h.shape, lambda i: gate(i, 1, new) * step.functions[2](new.at(i))), new]

    return _run(op, cell, 4, ["sigmoid", "tanh", "tanh"], operands, initial, attributes)
