"""Recognise attention: a contraction, any function of each score, a softmax in any spelling, and a contraction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Load, Tensor, is_op
from stepwell.ir.loops.function import Function, Generic, Node
from stepwell.ir.loops.nest import Nest, nests_of
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.reindex import Split, reshaped

# Placeholders in an `Attention`'s expressions: the weighted values, query times key, the top score, the weights' sum.
MIXED, DOT, PEAK, TOTAL = (Accumulator(number, "f32") for number in range(4))
LEAST_QUERIES = 12  # to lie along the lanes of a vector. With fewer, the features do.
LEAST_FEATURES = 8  # so that they fill enough lanes
_LEAST_OPERATIONS = 5  # two contractions, a maximum, a sum, and the weights that they give
_MOST_STEPS = 12  # the most operations between the two contractions
_MOST_PARTS = 100  # the most expressions in a score
_CASTS = ("arith.extf", "arith.truncf")


@dataclass(frozen=True)
class Attention:
    """A recognised attention, as expressions that a schedule can evaluate.

    Its loops are those of `nest`, the second contraction, whose last loop is over keys. One more follows, over
    features.
    """

    nest: Nest
    nodes: tuple[Generic, ...]  # all the operations that come before `nest`
    # The loops along which the keys and the values stay the same: the longest, or with few queries all of fixed size.
    row_loops: tuple[int, ...]
    has_few_queries: bool
    value_loop: int
    features: int
    query: Expr
    key: Expr
    value: Expr
    score: Expr  # a function of DOT
    shift: Expr  # what is subtracted before `exp`: a function of PEAK, the largest score
    result: Expr  # a function of MIXED and TOTAL: the sums over keys of `exp` times the value, and of `exp` alone
    statistics: Mapping[Expr, Load]  # where the operations keep each row's PEAK and TOTAL

    @property
    def query_loop(self) -> int | None:
        """The loop over the queries, unless they are few."""
        return None if self.has_few_queries else self.row_loops[0]

    @property
    def query_count(self) -> Size:
        return poly.product(self.nest.sizes[number] for number in self.row_loops)

    @property
    def batch_loops(self) -> list[int]:
        """The parallel loops that tell one head from another."""
        return [number for number in range(self.nest.parallel) if number not in (*self.row_loops, self.value_loop)]

    @property
    def is_in_bf16(self) -> bool:
        """Whether the queries, the keys and the values are all of that type, and are only widened."""
        operands = self.query, self.key, self.value
        return all(is_op(each, "arith.extf") and each.args[0].type == "bf16" for each in operands)

    @property
    def operations(self) -> list[Generic]:
        """All the operations of the attention, in an order in which they can run."""
        return [*self.nodes, *self.nest.sources]

    def needed_elsewhere(self, users: Mapping[Tensor, Sequence[Node]], returned: set[Tensor]) -> list[Tensor]:
        """The tensors between the two contractions that something outside the attention reads."""
        members, made = set(self.operations), (tensor for node in self.nodes for tensor in node.results)
        return [tensor for tensor in made if tensor in returned or not members.issuperset(users[tensor])]

    @staticmethod
    def in_kernel(kernel: Function) -> Attention | None:
        """The kernel as one attention, or None if it computes anything else."""
        producers = producers_in(kernel)
        last = nests_of(kernel)[-1] if len(kernel.nodes) >= _LEAST_OPERATIONS else None
        attention = Attention.of(last, producers) if isinstance(last, Nest) else None
        return attention if attention and len(attention.operations) == len(kernel.nodes) else None

    @staticmethod
    def of(nest: Nest, producers: Mapping[Tensor, Generic]) -> Attention | None:
        """The attention whose second contraction is `nest`, or None. `producers` gives each tensor's operation."""
        operands = idioms.factors(nest.update)
        if not operands or len(nest.sizes) != nest.parallel + 1 or not _is_sum(nest.update, nest.init):
            return None
        for side, weights in enumerate(operands):
            if weights.tensor not in producers:
                continue
            count = poly.product(size for n, size in enumerate(nest.sizes) if poly.loop(n) in weights.loops)
            for first in _contractions_before(weights.tensor, producers):
                chain = _chain(weights.tensor, first, producers, _MOST_STEPS) if first.results[0].count == count else {}
                reductions = [node for node in chain.values() if node.is_reduction]
                is_candidate = len(reductions) == 3 and any(map(is_maximum, reductions))
                if is_candidate and (attention := _match(nest, side, chain, first)):
                    return attention if len(attention.operations) >= _LEAST_OPERATIONS else None
        return None


def attentions_in(function: Function) -> Iterator[Attention]:
    producers = producers_in(function)
    if any(map(is_maximum, producers.values())):
        found = (Attention.of(nest, producers) for nest in nests_of(function) if isinstance(nest, Nest))
        yield from filter(None, found)


def producers_in(function: Function) -> dict[Tensor, Generic]:
    return {node.results[0]: node for node in function.nodes if isinstance(node, Generic) and len(node.results) == 1}


class _Mismatch(Exception):
    pass


def is_maximum(node: Generic) -> bool:
    return node.is_reduction and is_op(node.body[0], "arith.maximumf")


def _is_sum(update: tuple[Expr, ...], init: tuple[Expr, ...]) -> bool:
    return is_op(update[0], "arith.addf") and init[0] is expr.const(0, "f32") and bool(idioms.reduced_term(update))


def stored_operand(factor: Expr) -> Load | None:
    """The load in a factor that may be widened, and scaled by one number, as some spellings scale queries and keys."""
    if is_op(factor, "arith.mulf", "arith.divf") and not factor.args[1].loops:
        return idioms.plain_factor(factor.args[0])
    return idioms.plain_factor(factor.args[1] if is_op(factor, "arith.mulf") and not factor.args[0].loops else factor)


def _is_product(node: Generic) -> bool:
    if not node.is_reduction:
        return False
    term = idioms.reduced_term(node.body) if idioms.is_sum(node.body) else None
    loads = list(map(stored_operand, term.args)) if term and is_op(term, "arith.mulf") else []
    return bool(idioms.factors(node.body)) or (len(set(loads)) == 2 and all(load and load.loops for load in loads))


def _contractions_before(tensor: Tensor, producers: Mapping[Tensor, Generic]) -> list[Generic]:
    contractions, seen, layer = [], {tensor}, [tensor]
    for _ in range(_MOST_STEPS):
        nodes = [producers[tensor] for tensor in layer if tensor in producers]
        contractions += [node for node in nodes if _is_product(node)]
        layer = list(
            dict.fromkeys(t for node in nodes if node not in contractions for t in node.inputs if t not in seen)
        )
        seen.update(layer)
    return contractions


def _chain(tensor: Tensor, first: Generic, producers: Mapping[Tensor, Generic], steps: int) -> dict[Tensor, Generic]:
    """The operations on the ways from a contraction to a tensor, in an order in which they can run."""
    chain: dict[Tensor, Generic] = {}
    reaches: dict[Tensor, bool] = {}

    def visit(tensor: Tensor, steps: int) -> bool:
        if tensor not in reaches:
            node = producers.get(tensor)
            is_open = node is not None and steps > 0 and not _is_product(node)
            inputs = [visit(other, steps - 1) for other in node.inputs] if node and is_open else []
            reaches[tensor] = node is first or any(inputs)
            if node and reaches[tensor]:
                chain[tensor] = node
        return reaches[tensor]

    visit(tensor, steps)
    return chain


def _match(nest: Nest, side: int, chain: dict[Tensor, Generic], first: Generic) -> Attention | None:
    try:
        return _Matcher(nest, chain).match(side, first)
    except _Mismatch as mismatch:
        split = mismatch.args[0] if mismatch.args else None
    if isinstance(split, Split) and split.loop < nest.parallel:
        return _match(nest.with_split(split.loop, split.outer, split.inner), side, chain, first)
    return None


def _require(holds: object) -> None:
    if not holds:
        raise _Mismatch


class _Matcher:
    def __init__(self, nest: Nest, chain: dict[Tensor, Generic]) -> None:
        self._nest, self._chain = nest, chain
        self._key, self._feature = poly.loop(nest.parallel), poly.loop(nest.parallel + 1)

    def _expanded(self, root: Expr) -> Expr:
        """An expression in the second contraction's loops, with all of the chain inlined but its reductions."""

        def rule(part: Expr) -> Expr:
            if not isinstance(part, Load) or part.tensor not in self._chain:
                return part
            node = self._chain[part.tensor]
            moved = reshaped(part, node.shape, self._nest.sizes)
            if not isinstance(moved, Load) or moved.padding or moved.args:
                raise _Mismatch(moved)
            if node.is_reduction:
                return moved
            return self._expanded(expr.substitute(node.body, poly.bind_loops(moved.index))[0])

        return expr.rewrite([root], rule)[0]

    def _term(self, load: Load, loop: poly.Atom) -> Expr:
        node = self._chain[load.tensor]
        term = idioms.reduced_term(node.body)
        _require(term and len(node.sizes) == node.parallel + 1)
        _require(loop == self._feature or (node.sizes[-1] == self._nest.sizes[-1] and loop not in load.loops))
        assert term
        return self._expanded(expr.substitute([term], poly.bind_loops([*load.index, loop.poly]))[0])

    def match(self, side: int, first: Generic) -> Attention:
        nest, key, term = self._nest, self._key, idioms.reduced_term(self._nest.update)
        assert term
        weight, value = self._expanded(term.args[side]), term.args[1 - side]
        reduced = [load for load in expr.loads([weight]) if load.tensor in self._chain]
        _require(len(reduced) == len({load.tensor for load in reduced}) == 3)
        named = {self._role(self._chain[load.tensor], first): load for load in reduced}
        _require(named.keys() == {DOT, PEAK, TOTAL})
        score, power = self._term(named[PEAK], key), self._term(named[TOTAL], key)
        _require(is_op(_uncast(power), "math.exp"))
        (exponent,) = _uncast(power).args
        _require(is_op(_uncast(exponent), "arith.subf") and _uncast(_uncast(exponent).args[0]) is _uncast(score))
        shift = _uncast(exponent).args[1]
        result = _scaled(expr.replace([weight], {_uncast(power): MIXED})[0])
        score, shift, result = expr.replace(
            [score, shift, result], {load: role for role, load in named.items() if role}
        )
        _require(len(expr.walk([score])) <= _MOST_PARTS)
        _require(_roles(score) == {DOT} and _roles(shift) == {PEAK} and _roles(result) == {MIXED, TOTAL})
        _require(key not in shift.loops | result.loops and shift.type == "f32")

        product = self._term(named[DOT], self._feature)
        query, keys = product.args if key in product.args[1].loops else product.args[::-1]
        parallel = list(map(poly.loop, range(nest.parallel)))
        rows = [loop for loop in parallel if loop not in keys.loops | value.loops and loop in query.loops]
        columns = [loop for loop in parallel if loop not in weight.loops]
        _require(len(columns) == 1 and key not in query.loops)
        features = first.sizes[-1]
        _require(isinstance(features, int) and isinstance(nest.sizes[columns[0].number], int))
        longest = max(rows, key=lambda loop: _likely_length(nest.sizes[loop.number], loop), default=None)
        is_few = longest is None or poly.estimate(nest.sizes[longest.number]) < LEAST_QUERIES
        if is_few:
            _require(poly.estimate(features) >= LEAST_FEATURES and keys.type == "f32" and columns[0] in value.loops)
            _require(_lies_along(keys, self._feature) and _lies_along(value, columns[0]))
        row_loops = [n for n, loop in enumerate(parallel) if loop in rows and isinstance(nest.sizes[n], int)]
        _require(not any(load.tensor in self._chain for load in expr.loads([value, *nest.values])))
        score = expr.as_float(score)
        row_loops = row_loops if is_few or longest is None else [longest.number]
        statistics: dict[Expr, Load] = {role: named[role] for role in (PEAK, TOTAL)}
        nodes = tuple(self._chain.values())
        return Attention(
            nest,
            nodes,
            tuple(row_loops),
            is_few,
            columns[0].number,
            poly.estimate(features),
            query,
            keys,
            value,
            score,
            shift,
            result,
            statistics,
        )

    def _role(self, node: Generic, first: Generic) -> Expr | None:
        if _is_sum(node.body, node.init):
            return DOT if node is first else TOTAL
        return PEAK if is_maximum(node) and node.init[0] is expr.const(-float("inf"), "f32") else None


def _likely_length(size: Size, loop: poly.Atom) -> tuple[int, int]:
    """Orders loops by their lengths. Of two open ones that may be long, the outer is taken for a batch."""
    estimate = poly.estimate(size)
    if isinstance(size, int) or estimate < LEAST_QUERIES:
        return estimate, -loop.number
    return poly.TYPICAL_SIZE, loop.number


def _lies_along(operand: Expr, loop: poly.Atom) -> bool:
    load = stored_operand(operand)
    return load is not None and not load.padding and load.stride(loop) == 1


def _uncast(value: Expr) -> Expr:
    return _uncast(value.args[0]) if is_op(value, *_CASTS) else value


def _roles(value: Expr) -> set[Expr]:
    return {part for part in expr.walk([value]) if isinstance(part, Accumulator)}


def _scaled(weight: Expr) -> Expr:
    """Rewrite a softmax's weight as MIXED times a factor of its row, in f32 and with no rounding.

    In that form the sum over keys can stand in for MIXED. Any other weight is a mismatch.
    """
    weight = _uncast(weight)
    if weight is MIXED:
        return weight
    if is_op(weight, "arith.mulf", "arith.divf"):
        a, b = weight.args if weight.args[0].accumulates or is_op(weight, "arith.divf") else weight.args[::-1]
        _require(not b.accumulates)
        b = expr.as_float(b)
        return _scaled(a) * b if is_op(weight, "arith.mulf") else _scaled(a) / b
    _require(is_op(weight, "arith.select") and isinstance(weight.args[1], Const) and weight.args[1].value == 0)
    condition, kept = weight.args[0], _scaled(weight.args[2])
    # A test for NaN, which all of a row's weights are, or none. So it can be made of their sum.
    if condition.accumulates:
        _require(
            isinstance(condition, Apply) and condition.name == "arith.cmpf" and expr.relation_of(condition)[0] == "ne"
        )
        _require(all(_scaled(arg) is kept for arg in condition.args))
        (whole,) = expr.replace([kept], {MIXED: TOTAL})
        condition = expr.compare("ne", whole, whole)
    return expr.select(condition, 0, kept)
