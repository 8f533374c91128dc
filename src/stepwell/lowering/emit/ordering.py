"""The loops that put i64 keys in stable ascending order, or find some places of that order.

Each works on keys viewed as `[outer, length, inner]`, and gives positions along the middle dimension.
"""

from collections.abc import Callable, Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import Opaque
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.code import Code

# A round of selection counts keys into 2**bits buckets. The upper limit keeps the buckets in L1, and the lower one
# bounds the number of rounds.
FEWEST_BITS, MOST_BITS = 4, 11
FEW_KEYS = 4  # selection leaves this many candidates to the sort
_LESS, _AT_MOST, _EQUAL = 2, 3, 0  # the predicates of `arith.cmpi`, for signed numbers


def _binary(name: str, a: Value, b: Value) -> Value:
    return build.value(f"arith.{name}", [a, b], a.type)


def _compare(predicate: int, a: Value, b: Value) -> Value:
    return build.value("arith.cmpi", [a, b], "i1", predicate=predicate)


def _one_if(flag: Value) -> Value:
    return build.value("arith.extui", [flag], "i64")


def _bit_length(code: Code, word: Value) -> Size:
    return code.variable(code.index(64 - code.as_index(build.value("math.ctlz", [word], "i64"))), 0, 64)


class _MergeSort:
    """A bottom-up merge sort of keys and their positions, between the two halves of its scratch."""

    def __init__(self, capacity: Size) -> None:
        self._capacity = capacity
        self._keys, self._order = self.scratch = tuple(Tensor("i64", (2, capacity)) for _ in range(2))

    def put(self, code: Code, place: Size, key: Value, position: Value) -> None:
        code.write(self._keys, place, key)
        code.write(self._order, place, position)

    def run(self, code: Code, count: Size) -> Callable[[Size], Value]:
        """Sort what was put in the first `count` places, and return how to read the position that has a rank."""
        rounds = _bit_length(code, code.word(poly.maximum(count - 1, 0)))
        code.repeat(0, rounds, lambda number: self._merge_runs(code, count, number))
        done = code.name(rounds % 2 * self._capacity)
        return lambda rank: code.read(self._order, done + rank)

    def _merge_runs(self, code: Code, count: Size, number: Size) -> None:
        width = code.variable(_binary("shli", code.index(1), code.index(number)), 1)
        old, new = (code.name((number + half) % 2 * self._capacity) for half in (0, 1))

        def merge(pair: Size) -> None:
            low = code.name(pair * 2 * width)
            middle, high = (code.name(poly.minimum(low + reach * width, count)) for reach in (1, 2))

            def step(position: Size, cursor: list[Value]) -> list[Value]:
                left = code.as_index(cursor[0])
                right = code.name(middle + position - left)
                a, b = (code.read(self._keys, old + poly.minimum(side, count - 1)) for side in (left, right))
                may_go = _binary("ori", _compare(_AT_MOST, a, b), code.less(high - 1, right))
                takes_left = _binary("andi", code.less(left, middle), may_go)
                taken = code.as_index(build.value("arith.select", [takes_left, cursor[0], code.word(right)], "i64"))
                self.put(code, new + position, *(code.read(tensor, old + taken) for tensor in self.scratch))
                return [_binary("addi", cursor[0], _one_if(takes_left))]

            code.scan(low, high, [code.word(low)], step)

        code.repeat(0, poly.ceil_div(count, 2 * width), merge)


class SortSchedule:
    def __init__(self, node: Opaque) -> None:
        (self._keys,), (self._result,) = node.operands, node.results
        outer, length, inner = self._keys.shape
        self._sort = _MergeSort(length)
        self.tiles, self.scratch = outer * inner, self._sort.scratch

    def describe(self) -> dict[str, int]:
        return {}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        _, length, inner = self._keys.shape

        def sort(tile: Size) -> None:
            outer, lane = map(code.name, poly.divide(tile, inner))

            def offset(position: Size) -> Size:
                return (outer * length + position) * inner + lane

            def begin(position: Size) -> None:
                self._sort.put(code, position, code.read(self._keys.tensor, offset(position)), code.word(position))

            code.repeat(0, length, begin)
            position_of = self._sort.run(code, length)
            code.repeat(0, length, lambda rank: code.write(self._result, offset(rank), position_of(rank)))

        code.repeat(first, last, sort)


class RankSchedule:
    """A radix selection, which takes linear time for any keys. `inner` is 1.

    Each round divides the range of the candidates into buckets, and keeps those in the bucket that holds the wanted
    rank. The keys of lower buckets are accepted, if all the first ranks are wanted. What is left is then sorted.
    Candidates stay in the order of their positions throughout, which is what settles ties.
    """

    def __init__(self, node: Opaque) -> None:
        self._keys, *self._ranks = (view.tensor for view in node.operands)
        self._result, (self.tiles, self._length, _) = node.results[0], node.operands[0].shape
        self._count = self._result.shape[1]
        self._sort = _MergeSort(self._count + FEW_KEYS)
        # A position is written before it is known whether it stays, so each list has room for one more.
        self._candidates, self._accepted = (Tensor("i64", (size + 1,)) for size in (self._length, self._count))
        self._buckets = Tensor("i64", (1 << MOST_BITS,))
        # How many candidates there are, the wanted rank among them, and how many keys are accepted.
        self._state = Tensor("i64", (3,))
        self.scratch = (*self._sort.scratch, self._candidates, self._accepted, self._buckets, self._state)

    def describe(self) -> dict[str, int]:
        return {}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        def lines() -> None:
            code.repeat(first, last, lambda line: self._select(code, line))

        code.when_less(0, poly.minimum(self._count, self._length), lines)

    def _load_state(self, code: Code) -> list[Size]:
        return [code.as_index(code.read(self._state, number)) for number in range(3)]

    def _store_state(self, code: Code, values: Sequence[Value]) -> None:
        for number, value in enumerate(values):
            code.write(self._state, number, value)

    def _select(self, code: Code, line: Size) -> None:
        def key_at(position: Value) -> Value:
            return code.read(self._keys, line * self._length + code.as_index(position))

        def candidate(number: Size) -> Value:
            return code.read(self._candidates, number)

        def later_round(_: Size) -> None:
            state = self._load_state(code)
            code.when_less(FEW_KEYS, state[0], lambda: self._round(code, key_at, candidate, *state))

        wanted = code.as_index(code.read(self._ranks[0], line), -(2**63)) if self._ranks else self._count - 1
        wanted = code.name(poly.maximum(poly.minimum(wanted, self._length - 1), 0))
        self._round(code, key_at, code.word, self._length, wanted, 0)
        # After these the candidates are few or all equal, and one more round settles the latter.
        is_open = code.less(FEW_KEYS, self._load_state(code)[0])
        code.when(is_open, lambda: code.repeat(0, 64 // FEWEST_BITS, later_round))

        count, rank, accepted = self._load_state(code)

        def put(place: Size, position: Value) -> None:
            self._sort.put(code, place, key_at(position), position)

        code.repeat(0, accepted, lambda number: put(number, code.read(self._accepted, number)))
        code.repeat(0, count, lambda number: put(accepted + number, candidate(number)))
        position_of, skipped = self._sort.run(code, code.name(accepted + count)), rank if self._ranks else 0
        code.repeat(
            0, self._count, lambda n: code.write(self._result, line * self._count + n, position_of(skipped + n))
        )

    def _round(
        self,
        code: Code,
        key_at: Callable[[Value], Value],
        candidate: Callable[[Size], Value],
        count: Size,
        rank: Size,
        accepted: Size,
    ) -> None:
        """Narrow the candidates down. `candidate` reads the position of one, and `key_at` the key at a position."""

        def widen(number: Size, bounds: list[Value]) -> list[Value]:
            key = key_at(candidate(number))
            return [_binary("minsi", bounds[0], key), _binary("maxsi", bounds[1], key)]

        low, high = code.fold(0, count, [code.constant(n, "i64") for n in (2**63 - 1, -(2**63))], widen)

        def settle_ties() -> None:
            if not self._ranks:
                code.repeat(0, rank, lambda number: code.write(self._accepted, accepted + number, candidate(number)))
            code.write(self._candidates, 0, candidate(rank))
            self._store_state(code, [code.word(n) for n in (1, 0, 0 if self._ranks else accepted + rank)])

        def split() -> None:
            span = _binary("subi", high, low)  # unsigned
            bits = poly.minimum(poly.maximum(_bit_length(code, code.word(count)), FEWEST_BITS), MOST_BITS)
            shift = code.word(poly.maximum(_bit_length(code, span) - bits, 0))

            def bucket_of(position: Value) -> Value:
                return _binary("shrui", _binary("subi", key_at(position), low), shift)

            buckets = code.as_index(_binary("shrui", span, shift)) + 1
            chosen, below = self._find_bucket(code, buckets, count, lambda n: bucket_of(candidate(n)), rank)

            def keep(number: Size, ends: list[Value]) -> list[Value]:
                position = candidate(number)
                bucket, ends = bucket_of(position), list(ends)
                lists = [(self._candidates, _EQUAL), *([] if self._ranks else [(self._accepted, _LESS)])]
                for place, (tensor, predicate) in enumerate(lists):
                    code.write(tensor, code.as_index(ends[place]), position)
                    ends[place] = _binary("addi", ends[place], _one_if(_compare(predicate, bucket, chosen)))
                return ends

            kept, taken = code.scan(0, count, [code.word(0), code.word(accepted)], keep)
            self._store_state(code, [kept, _binary("subi", code.word(rank), below), taken])

        code.when(_compare(_EQUAL, low, high), settle_ties, split)

    def _find_bucket(
        self, code: Code, buckets: Size, count: Size, bucket_of: Callable[[Size], Value], rank: Size
    ) -> list[Value]:
        """The bucket that holds a rank, and how many of the `count` candidates are in lower ones."""
        zero, one = code.word(0), code.word(1)

        def tally(number: Size) -> None:
            bucket = code.as_index(bucket_of(number))
            code.write(self._buckets, bucket, _binary("addi", code.read(self._buckets, bucket), one))

        def passed(bucket: Size, totals: list[Value]) -> list[Value]:
            chosen, below, total = totals
            total = _binary("addi", total, code.read(self._buckets, bucket))
            is_lower = _compare(_AT_MOST, total, code.word(rank))
            below = build.value("arith.select", [is_lower, total, below], "i64")
            return [_binary("addi", chosen, _one_if(is_lower)), below, total]

        code.repeat(0, buckets, lambda bucket: code.write(self._buckets, bucket, zero))
        code.repeat(0, count, tally)
        return code.fold(0, buckets, [zero] * 3, passed)[:2]
