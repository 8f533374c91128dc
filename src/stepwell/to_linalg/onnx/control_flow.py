"""`If`, `Loop` and `Scan`."""

from collections.abc import Sequence
from typing import Any

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, compare
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder import control
from stepwell.to_linalg.builder.constants import expect, folded, resolve
from stepwell.to_linalg.builder.control import Body
from stepwell.to_linalg.builder.op import Array, Op, as_index, scalar, word
from stepwell.to_linalg.onnx.arguments import most, single
from stepwell.to_linalg.onnx.gathering import axis_of
from stepwell.to_linalg.onnx.lowering import Node, in_iteration, lowers, takes_sequences, tensors
from stepwell.to_linalg.onnx.reshaping import transpose
from stepwell.to_linalg.onnx.sequences import stack
from stepwell.to_linalg.ops.reductions import around
from stepwell.to_linalg.ops.scatter import scatter

MOST_UNROLLED = 256  # iterations of a loop that can only be compiled as that many copies of its body


def _number(op: Op, value: Expr) -> Array:
    return op.map((), lambda _: value)


def _constant(op: Op, x: Array, name: str) -> int | None:
    (value,) = folded(op, [single(op, x, name)])
    return value if isinstance(value, int) else None


def _of_tensors(body: Body) -> Body:
    return lambda op, *arguments: tensors(op, body(op, *arguments))


@lowers("If")
def if_(op: Node, flag: Array, *, then_branch: Body, else_branch: Body) -> Sequence[Array]:
    if (known := _constant(op, flag, "its condition")) is not None:
        return (then_branch if known else else_branch)(op)
    return control.branch(op, flag, _of_tensors(then_branch), _of_tensors(else_branch))


def _iterate(
    op: Op,
    count: Size,
    start: Sequence[Array],
    step: Body,
    rows: Sequence[Array],
    backward: Sequence[int] = (),
    limit: Expr | None = None,
) -> list[Array]:
    """Run `step(op, iteration, *state)`. It gives the next state and then arrays like `rows`, which are stacked.

    With a `limit`, which stands in for `count` as the number of iterations, the other rows are left 0.
    """
    tables = [op.map((count, *row.shape), lambda _: scalar(0, row.dtype), row.dtype) for row in rows]
    end = word(count) if limit is None else limit

    def body(op: Op, iteration: Array, *values: Array) -> list[Array]:
        results, number = list(step(op, iteration, *values[: len(start)])), iteration.at(())
        for place, table in enumerate(values[len(start) :], len(start)):
            is_backward = bool(backward and backward[place - len(start)])
            where = _number(op, end - 1 - number if is_backward else number).reshape((1, 1, 1))
            row = results[place].reshape([1, 1, poly.product(table.shape[1:])])
            results[place] = scatter(op, around(table, 0), where, row, None).reshape(table.shape)
        return [_number(op, number + 1), *results]

    def test(op: Op, iteration: Array, *values: Array) -> list[Array]:
        return [_number(op, compare("lt", iteration.at(()), end))]

    return control.loop(op, [_number(op, word(0)), *start, *tables], test, body)[1:]


def _checked(op: Op, results: Sequence[Array], least: int) -> Sequence[Array]:
    if len(results) < least:
        raise op.invalid(f"has a body with {len(results)} outputs, and needs {least} or more")
    return results


@takes_sequences
@lowers("Loop")
def loop(op: Node, trips: Array | None = None, flag: Array | None = None, *start: Array, body: Body) -> list[Array]:
    if not trips and not flag:
        raise op.invalid("has neither a trip count nor a condition, so it never ends")
    limit = most(single(op, trips, "its trip count", "i64"), 0) if trips else word(2**63 - 1)
    begins = single(op, flag, "its condition") if flag else expr.const(1, "i1")

    def step(op: Op, iteration: Array, *state: Array) -> list[Array]:
        """Run the body once, and return the condition, the next state, and the rows.

        A loop that was given no condition ignores its body's.
        """
        true = _number(op, expr.const(1, "i1"))
        goes_on, *rest = _checked(op, body(in_iteration(op, iteration), iteration, true, *state), 1 + len(state))
        return [_number(op, single(op, tensors(op, [goes_on])[0], "its condition")) if flag else true, *rest]

    try:
        return _rolled(op, limit, begins, tensors(op, start), _of_tensors(step))
    except UnsupportedError:
        # Shapes that change, and sequences, are no obstacle if the iterations can be counted now.
        count, is_on = folded(op, [limit, begins])
        if not (isinstance(count, int) and 0 < count <= MOST_UNROLLED and is_on == 1):
            raise
        state, rows = list(start), []
        for iteration in range(count):
            goes_on, *results = step(op, _number(op, word(iteration)), *state)
            state, known = results[: len(start)], _constant(op, goes_on, "its condition")
            rows.append(tensors(op, results[len(start) :]))
            if known is None and iteration + 1 < count:
                raise
            if not known:
                break
        return [*state, *(stack(op, column, 0) for column in zip(*rows))]


def _rolled(op: Node, limit: Expr, begins: Expr, start: Sequence[Array], step: Body) -> list[Array]:
    def test(op: Op, iteration: Array, goes_on: Array, *state: Array) -> list[Array]:
        return [_number(op, goes_on.at(()) & compare("lt", iteration.at(()), limit))]

    def without_rows(op: Op, iteration: Array, goes_on: Array, *state: Array) -> list[Array]:
        return [_number(op, iteration.at(()) + 1), *step(op, iteration, *state)[: 1 + len(state)]]

    zero = _number(op, word(0))
    if op.outputs <= len(start):
        return control.loop(op, [zero, _number(op, begins), *start], test, without_rows)[2:]
    goes_on, *results = control.trial(op, step, [zero, *start])
    if folded(op, [goes_on.at(())]) == [1]:
        length = expr.select(begins, limit, 0)
    else:  # the rows need room before they are written, so a first run only counts them
        length = control.loop(op, [zero, _number(op, begins), *start], test, without_rows)[0].at(())
    (count,) = resolve(op, [length])
    return _iterate(op, count, start, lambda *arguments: step(*arguments)[1:], results[len(start) :])


@lowers("Scan")
def scan(
    op: Node,
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Array]:
    lengths, arrays = (inputs[0], inputs[1:]) if op.opset < 9 else (None, inputs)
    backward = directions or scan_input_directions or [0] * num_scan_inputs
    axes = scan_input_axes or [0] * num_scan_inputs
    if not 0 < num_scan_inputs == len(axes) == len(backward) <= len(arrays) or None in arrays:
        raise op.invalid(f"does not have the inputs, axes and directions for {num_scan_inputs} scan inputs")
    carried = len(arrays) - num_scan_inputs
    if {len(scan_output_axes), len(scan_output_directions)} - {0, op.outputs - carried}:
        raise op.invalid("does not have an axis and a direction for each scan output")

    def run(op: Op, *arrays: Array, limit: Expr | None = None) -> list[Array]:
        return _scan(op, arrays[:carried], arrays[carried:], axes, backward, body, scan_output_directions, limit)

    if op.opset >= 9:
        axes = [axis_of(op, x, axis) for x, axis in zip(arrays[carried:], axes)]
        results = run(op, *arrays)
        for number, axis in enumerate(scan_output_axes, carried):
            others, place = range(1, results[number].rank), op.axis(axis, results[number].rank)
            results[number] = transpose(op, results[number], perm=[*others[:place], 0, *others[place:]])
        return results

    # In opset 8 every input has a batch dimension first, and each of its sequences has a length of its own.
    def one(op: Op, *arrays: Array) -> list[Array]:
        if not lengths:
            return run(op, *arrays)
        length = arrays[-1].at((), "i64")
        fits = compare("le", length, word(arrays[carried].shape[0]), unsigned=True)
        expect(op, fits, "has a sequence whose length is out of range")
        return run(op, *arrays[:-1], limit=length)

    batched = [*arrays, lengths] if lengths else arrays
    if any(x.rank < 1 + (carried <= number < len(arrays)) for number, x in enumerate(batched)):
        raise op.invalid("has an input with no batch dimension")
    return _scan(op, [], batched, [0] * len(batched), [0] * len(batched), one)


def _scan(
    op: Op,
    start: Sequence[Array],
    sources: Sequence[Array],
    axes: Sequence[int],
    reads_backward: Sequence[int],
    body: Body,
    writes_backward: Sequence[int] = (),
    limit: Expr | None = None,
) -> list[Array]:
    count = op.same_size([x.shape[axis] for x, axis in zip(sources, axes)])

    def step(op: Op, iteration: Array, *state: Array) -> Sequence[Array]:
        def row(x: Array, axis: int, is_backward: int) -> Array:
            number = iteration.at(())
            position = as_index((word(count) if limit is None else limit) - 1 - number if is_backward else number)
            shape = x.shape[:axis] + x.shape[axis + 1 :]
            return op.map(shape, lambda index: x.at((*index[:axis], position, *index[axis:])), x.dtype)

        results = body(in_iteration(op, iteration), *state, *map(row, sources, axes, reads_backward))
        return _checked(op, tensors(op, results), len(state))

    rows = control.trial(op, step, [_number(op, word(0)), *start])[len(start) :]
    return _iterate(op, count, start, step, rows, writes_backward, limit)
