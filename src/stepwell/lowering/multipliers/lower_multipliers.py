"""Lower each register tile's `vector.contract`s, with the loops that carry its totals, by the tile's multiplier.

%totals = scf.for iter_args(%t = %zeros) {      %accumulators = start(%zeros)
  scf.yield (vector.contract %a, %b, %t)        %accumulators = scf.for ... { step(%accumulators, %a, %b) }
}                                               %totals = finish(%accumulators)

The accumulators keep the instruction's own form through the whole loop. Lowering each contraction alone would convert
them in every step.
"""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, name_of
from stepwell.ir.mlir.vectors import stacked, unstacked
from stepwell.lowering.description import Core
from stepwell.lowering.multipliers.contracts import (
    CONTRACT,
    MULTIPLIER,
    contract_operands,
    contract_types,
    contract_words,
)
from stepwell.lowering.multipliers.fence import fence
from stepwell.lowering.multipliers.fma import FMA
from stepwell.lowering.multipliers.multiplier import Multiplier, Tile

_FOR, _YIELD = "scf.for", "scf.yield"
_BOUNDS = 3  # the operands of a loop that come before the values that it carries


def lower_multipliers(module: ir.Module, core: Core) -> None:
    """A contraction that names no multiplier, such as one from a script, is left to upstream's passes."""
    multipliers = (*core.multipliers, *FMA)  # FMA is always there, for a target that writes for a core of its own
    for func in kernels(module):
        contracts = [op for op in all_operations(func) if op.name == CONTRACT and MULTIPLIER in op.attributes]
        waiting = {op.result: _multiplier_of(op, multipliers, func) for op in contracts}
        while waiting:
            first = next(iter(waiting))
            with first.location:
                _Reduction(waiting, waiting[first], core).lower(first.owner.operation)


def _multiplier_of(op: Any, multipliers: Sequence[Multiplier], func: Any) -> Multiplier:
    name, types = getattr(op.attributes[MULTIPLIER], "value", ""), contract_types(op)
    words = contract_words(op) if types else 0
    for multiplier in multipliers if types else ():
        takes = multiplier.takes(types, op.result.type.shape[-1]) and multiplier.words(words) == words
        if multiplier.name == name and takes:
            return multiplier
    raise InputError(
        f"kernel {name_of(func)}: this target has no multiplier {name!r} that takes a "
        f"`{CONTRACT}` of this form; remove its `{MULTIPLIER}` to have it lowered as ordinary arithmetic"
    )


class _Reduction:
    """One tile's totals, followed from where they start, through contractions and loops, to where they are used."""

    def __init__(self, waiting: dict[Value, Multiplier], multiplier: Multiplier, core: Core) -> None:
        """`waiting` has the results of the contractions that are still to be lowered."""
        self._waiting, self._multiplier, self._core = waiting, multiplier, core

    def lower(self, first: Any) -> None:
        user, number = first, 2
        while isinstance(totals := user.operands[number], ir.BlockArgument):
            loop, position = totals.owner.owner.operation, _BOUNDS + totals.arg_number - 1
            if not self._continues(loop, position):
                break
            user, number = loop, position
        rows, vectors, _ = totals.type.shape
        with ir.InsertionPoint(user):
            accumulators = self._multiplier.start(_regrouped(unstacked(totals), [vectors] * rows))
        totals, accumulators = self._advance(user, number, accumulators)
        totals, accumulators = self._follow(totals, accumulators)
        with ir.InsertionPoint.after(totals.owner):
            finished = _flattened(self._multiplier.finish(accumulators))
            _replace_totals(totals, finished, vectors)

    def _continues(self, user: Any, number: int) -> bool:
        """Whether an operation only adds to the totals that are its operand `number`, with this multiplier."""
        if user.name == CONTRACT:
            return number == 2 and self._waiting.get(user.result) == self._multiplier
        if user.name != _FOR or number < _BOUNDS:
            return False
        totals = user.regions[0].blocks[0].arguments[number - _BOUNDS + 1]
        while (use := _only_use(totals)) and self._continues(*use):
            totals = _result_for(*use)
        return use is not None and use[0].name == _YIELD and use[0].parent == user and use[1] == number - _BOUNDS

    def _follow(self, totals: Value, accumulators: Tile) -> tuple[Value, Tile]:
        while (use := _only_use(totals)) and use[0].block == _block_of(totals) and self._continues(*use):
            totals, accumulators = self._advance(*use, accumulators)
        return totals, accumulators

    def _advance(self, user: Any, number: int, accumulators: Tile) -> tuple[Value, Tile]:
        """Lower a contraction or a loop. Its old result stands for the totals until their next user is lowered."""
        if user.name == _FOR:
            return self._advance_loop(user, number - _BOUNDS, accumulators)
        del self._waiting[user.result]
        with ir.InsertionPoint(user):
            accumulators = self._multiplier.step(accumulators, *contract_operands(user))
            fence(_flattened(accumulators), self._core)
            return _replace_with_placeholder(user), accumulators

    def _advance_loop(self, loop: Any, position: int, accumulators: Tile) -> tuple[Value, Tile]:
        """Make a loop carry the accumulators in the place of the totals, which are its value `position`."""
        body, lengths = loop.regions[0].blocks[0], [len(row) for row in accumulators]
        initial = _flattened(accumulators)
        carried = [body.add_argument(value.type, loop.location) for value in initial]
        totals, updated = self._follow(body.arguments[1 + position], _regrouped(carried, lengths))
        old_yield = body.operations[len(body.operations) - 1]
        with ir.InsertionPoint(old_yield):
            build.operation(_YIELD, [*_without(old_yield.operands, position), *_flattened(updated)])
        old_yield.erase()
        body.erase_argument(1 + position)
        with ir.InsertionPoint(loop):
            operands = [*_without(loop.operands, _BOUNDS + position), *initial]
            new = build.operation(_FOR, operands, [value.type for value in operands[_BOUNDS:]], 1)
            body.append_to(new.regions[0])
            for old, result in zip(_without(loop.results, position), new.results):
                old.replace_all_uses_with(result)
            totals = _replace_with_placeholder(loop, position)
        return totals, _regrouped(list(new.results)[-len(initial) :], lengths)


def _replace_with_placeholder(op: Any, position: int = 0) -> Value:
    """Erase an operation, and return a value that has the uses of one of its results."""
    placeholder = build.value("ub.poison", [], op.results[position].type)
    op.results[position].replace_all_uses_with(placeholder)
    op.erase()
    return placeholder


def _replace_totals(totals: Value, rows: list[Value], vectors: int) -> None:
    """Give the users of the totals the finished vectors. Most of them only take one of those out."""
    for user in [use.owner.operation for use in totals.uses]:
        if user.name == "vector.extract" and len(user.operands) == 1 and user.result.type == rows[0].type:
            row, vector = user.attributes["static_position"]
            user.result.replace_all_uses_with(rows[row * vectors + vector])
            user.erase()
    if list(totals.uses):
        totals.replace_all_uses_with(stacked(rows, totals.type.shape[:2]))


def _only_use(value: Value) -> tuple[Any, int] | None:
    uses = list(value.uses)
    return (uses[0].owner.operation, uses[0].operand_number) if len(uses) == 1 else None


def _result_for(user: Any, number: int) -> Value:
    """The totals after a contraction or a loop that takes them as its operand `number`."""
    return user.results[number - _BOUNDS if user.name == _FOR else 0]


def _block_of(value: Value) -> Any:
    return value.owner if isinstance(value, ir.BlockArgument) else value.owner.operation.block


def _without(values: Any, position: int) -> list[Value]:
    return [value for number, value in enumerate(values) if number != position]


def _flattened(tile: Tile) -> list[Value]:
    return [vector for row in tile for vector in row]


def _regrouped(vectors: Sequence[Value], lengths: Sequence[int]) -> Tile:
    rest = iter(vectors)
    return [[next(rest) for _ in range(length)] for length in lengths]
