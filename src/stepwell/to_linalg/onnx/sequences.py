"""Sequences whose length is known at compile time, which last only from one node to another."""

from collections.abc import Sequence

from stepwell.ir.loops.expr import Expr
from stepwell.to_linalg.builder.constants import folded, vector
from stepwell.to_linalg.builder.op import Array, word
from stepwell.to_linalg.onnx.arguments import listed, single
from stepwell.to_linalg.onnx.gathering import axis_of
from stepwell.to_linalg.onnx.lowering import Items, Node, lowers, takes_sequences
from stepwell.to_linalg.onnx.slicing import concatenate, pieces_of


def _arrays(op: Node, sequence: Items | Array) -> Sequence[Array]:
    if not isinstance(sequence, Items):
        raise op.invalid("takes a sequence")
    return sequence.arrays


def _position(op: Node, given: Array, count: int, last: int) -> int:
    (position,) = folded(op, [single(op, given, "position", "i64")])
    if not isinstance(position, int):
        raise op.unsupported("has a position in a sequence that is not known at compile time")
    if not -count <= position <= last:
        raise op.invalid(f"has position {position} in a sequence of {count}")
    return position + count * (position < 0)


@lowers("SequenceEmpty")
def empty(op: Node, *, dtype: int = 1) -> Items:
    return Items((), op.where)


@lowers("SequenceConstruct")
def construct(op: Node, *arrays: Array) -> Items:
    return Items(arrays, op.where)


@lowers("SplitToSequence")
def split(op: Node, x: Array, given: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    axis = axis_of(op, x, axis)
    lengths: list[Expr] = listed(op, given or [1], "split")
    if not given or not given.rank:
        size, (each,) = x.shape[axis], folded(op, lengths)
        if not (isinstance(size, int) and isinstance(each, int)):
            raise op.unsupported("makes a sequence whose length is not known at compile time")
        if each < 1:
            raise op.invalid(f"has parts of size {each}")
        lengths = [word(min(each, size - start)) for start in range(0, size, each)]
    pieces = pieces_of(op, x, axis, lengths)
    if not (given or keepdims):
        pieces = [piece.reshape(x.shape[:axis] + x.shape[axis + 1 :]) for piece in pieces]
    return Items(tuple(pieces), op.where)


@takes_sequences
@lowers("SequenceAt")
def at(op: Node, sequence: Items, position: Array) -> Array:
    arrays = _arrays(op, sequence)
    return arrays[_position(op, position, len(arrays), len(arrays) - 1)]


@takes_sequences
@lowers("SequenceInsert")
def insert(op: Node, sequence: Items, x: Array, position: Array | None = None) -> Items:
    arrays = _arrays(op, sequence)
    place = _position(op, position, len(arrays), len(arrays)) if position else len(arrays)
    return Items((*arrays[:place], x, *arrays[place:]), op.where)


@takes_sequences
@lowers("SequenceErase")
def erase(op: Node, sequence: Items, position: Array | None = None) -> Items:
    arrays = _arrays(op, sequence)
    place = _position(op, position or vector(op, [-1]), len(arrays), len(arrays) - 1)
    return Items((*arrays[:place], *arrays[place + 1 :]), op.where)


@takes_sequences
@lowers("SequenceLength")
def length(op: Node, sequence: Items) -> Array:
    return vector(op, [len(_arrays(op, sequence))]).reshape(())


@takes_sequences
@lowers("ConcatFromSequence")
def join(op: Node, sequence: Items, *, axis: int, new_axis: int = 0) -> Array:
    arrays = _arrays(op, sequence)
    if not arrays:
        raise op.invalid("joins an empty sequence")
    return stack(op, arrays, axis) if new_axis else concatenate(op, *arrays, axis=axis)


def stack(op: Node, arrays: Sequence[Array], axis: int) -> Array:
    axis = op.axis(axis, arrays[0].rank + 1)
    return concatenate(op, *(x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in arrays), axis=axis)


# These also take a plain tensor, or nothing at all.


@lowers("OptionalHasElement")
def has_element(op: Node, x: Array | None = None) -> Array:
    return vector(op, [x is not None], "i1").reshape(())


@lowers("OptionalGetElement")
def get_element(op: Node, x: Array) -> Array:
    return x
