"""The kernels of a stable sort. `graph/many_blocks/merge_sorts.py` says how they work together.

Two sorted runs are merged by merge path: a search finds how many of the first so many results come from the left run,
so each block, and in it each thread, can merge its own stretch of the results alone.
"""

from collections.abc import Callable

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import Opaque
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.vectorizer import all_of
from stepwell.targets.gpu.code import ThreadCode
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.expansions.expansion import (
    AT_MOST,
    GREATER,
    LESS,
    Expansion,
    compare,
    first_where,
    select,
    select_index,
)

KEY_BYTES, LABEL_BYTES, CUT_BYTES = 8, 4, 16  # of shared memory: for each key, for its label, and for a merge's cuts
LAST_KEY = 2**63 - 1  # fills a run up, and stays behind equal keys since the sort is stable


class CountingSort(Expansion):
    """A thread counts the keys that go before its own. That is quadratic in the length, so it suits short lines."""

    @property
    def blocks(self) -> Size:
        return poly.ceil_div(self.source.count, self.threads)

    def emit(self, code: ThreadCode) -> None:
        def place(outer: Size, position: Size, lane: Size) -> None:
            own = code.read(self.source, self.offset(outer, position, lane))

            def count(start: Size, stop: Size, rank: list[Value], predicate: int) -> list[Value]:
                def step(other: Size, rank: list[Value]) -> list[Value]:
                    is_before = compare(predicate, code.read(self.source, self.offset(outer, other, lane)), own)
                    return [code.index(code.variable(rank[0]) + select_index(code, is_before, 1, 0))]

                return code.fold(start, stop, rank, step)

            (rank,) = count(position + 1, self.length, count(0, position, [code.index(0)], AT_MOST), LESS)
            code.write(self.result, self.offset(outer, code.variable(rank), lane), code.word(position))

        self.for_each(code, (self.outer, self.length, self.inner), place)


def _taken_from_left(
    code: ThreadCode, key: Callable[[Size], Value], runs: tuple[Size, Size, Size], count: Size, most: float
) -> Size:
    """How many of the first `count` keys of a merge come from the left run, which wins ties and has `most` at most.

    `runs` are where the left run starts, where the right one does, and where that ends.
    """
    start, middle, end = runs
    low, high = poly.maximum(count - (end - middle), 0), poly.minimum(count, middle - start)
    return first_where(code, low, high, most, lambda n: compare(GREATER, key(start + n), key(middle + count - 1 - n)))


class _Tile:
    """The keys that a block holds in shared memory, each with a label that moves with it."""

    def __init__(self, code: ThreadCode, size: int) -> None:
        self._code, self.size, self.items = code, size, size // code.threads
        self._keys, self._labels = code.share("i64", size), code.share("i32", size, size * KEY_BYTES)
        self.first = code.thread * self.items  # of the slots whose keys this thread sorts

    def each_slot(self, body: Callable[[Size], None]) -> None:
        """Share out the slots, so that neighbouring threads take neighbouring ones."""
        self._code.repeat(
            0, self.items, lambda turn: body(self._code.name(turn * self._code.threads + self._code.thread))
        )

    def key(self, slot: Size) -> Value:
        return self._code.read(self._keys, slot)

    def label(self, slot: Size) -> Size:
        return self._code.as_index(self._code.read(self._labels, slot))

    def put(self, slot: Size, key: Value, label: Size) -> None:
        self._code.write(self._keys, slot, key)
        self._code.write(self._labels, slot, build.value("arith.index_cast", [self._code.index(label)], "i32"))

    def sort_own(self) -> None:
        """Sort each thread's own slots in its registers, by exchanges of neighbours, which keep equal keys in order."""
        code = self._code
        code.barrier()
        pairs = [(self.key(self.first + n), code.read(self._labels, self.first + n)) for n in range(self.items)]
        for turn in range(self.items):
            for n in range(turn % 2, self.items - 1, 2):
                (key, label), (next_key, next_label) = pairs[n : n + 2]
                swaps = compare(GREATER, key, next_key)
                pairs[n] = select(swaps, next_key, key), select(swaps, next_label, label)
                pairs[n + 1] = select(swaps, key, next_key), select(swaps, label, next_label)
        self._write_own(pairs)

    def merge(self, start: Size, middle: Size, end: Size) -> None:
        """Fill this thread's slots from the merge of the two runs that hold them. Every thread must come here."""
        code = self._code
        done = code.name(poly.minimum(self.first, end) - start)
        taken = _taken_from_left(code, self.key, (start, middle, end), done, self.size)
        left, right, pairs = code.name(start + taken), code.name(middle + done - taken), []
        for _ in range(self.items):
            slots = [code.name(poly.minimum(slot, self.size - 1)) for slot in (left, right)]
            keys = [self.key(slot) for slot in slots]
            is_first = build.value("arith.andi", [code.less(left, middle), compare(AT_MOST, *keys)], "i1")
            is_left = select(code.less(right, end), is_first, code.constant(1, "i1"))
            pairs.append((select(is_left, *keys), code.read(self._labels, select_index(code, is_left, *slots))))
            left, right = select_index(code, is_left, left + 1, left), select_index(code, is_left, right, right + 1)
        code.barrier()
        self._write_own(pairs)

    def _write_own(self, pairs: list[tuple[Value, Value]]) -> None:
        for n, (key, label) in enumerate(pairs):
            self._code.write(self._keys, self.first + n, key)
            self._code.write(self._labels, self.first + n, label)
        self._code.barrier()


class _OnRuns(Expansion):
    """The base of the kernels whose result is `[plane, line, position]`: each half's positions, and then its keys."""

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        super().__init__(node, gpu)
        self.planes, self.lines, self.length = self.result.shape
        self.size: int = node.attributes["run"].value
        if self.size % self.threads or self.size * (KEY_BYTES + LABEL_BYTES) + CUT_BYTES > gpu.shared_bytes:
            raise UnsupportedError(
                f"runs of {self.size} keys do not suit {self.threads} threads with {gpu.shared_bytes} bytes to share"
            )
        self.tiles = poly.ceil_div(self.length, self.size)  # of a line

    def position_at(self, half: int, line: Size, rank: Size) -> Size:
        return (half * self.lines + line) * self.length + rank

    def key_at(self, half: int, line: Size, rank: Size) -> Size:
        return self.position_at(2 + half, line, rank)


class SortRuns(_OnRuns):
    """A block sorts one run of a long line, or several short lines, by merging ever longer runs in shared memory."""

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        super().__init__(node, gpu)
        items = self.size // self.threads
        self._room = poly.minimum(poly.maximum(poly.ceil_div(self.length, items), 1), self.threads) * items  # of a run
        self._runs = self.size // self._room  # of a block
        self.blocks = poly.ceil_div(self.lines * self.tiles, self._runs)

    def emit(self, code: ThreadCode) -> None:
        tile, room, runs = _Tile(code, self.size), code.name(self._room), code.name(self._runs)

        def if_used(slot: Size, then: Callable[[Size, Size, Size], None]) -> None:
            """If a slot stands for a key, give its line, the start of its run, and its place in that."""
            own, place = map(code.name, poly.divide(slot, room))
            line, number = map(code.name, poly.divide(code.name(code.block * runs + own), self.tiles))
            start = number * self.size
            tests = [code.less(own, runs), code.less(line, self.lines), code.less(start + place, self.length)]
            code.when(all_of(tests), lambda: then(line, start, place))

        def load(slot: Size) -> None:
            def read(line: Size, start: Size, place: Size) -> None:
                outer, lane = poly.divide(line, self.inner)
                tile.put(slot, code.read(self.source, self.offset(outer, start + place, lane)), place)

            tile.put(slot, code.constant(LAST_KEY, "i64"), 0)
            if_used(slot, read)

        def store(slot: Size) -> None:
            def write(line: Size, start: Size, place: Size) -> None:
                code.write(self.result, self.position_at(0, line, start + place), code.word(start + tile.label(slot)))
                if self.planes != 1:
                    code.write(self.result, self.key_at(0, line, start + place), tile.key(slot))

            if_used(slot, write)

        tile.each_slot(load)
        tile.sort_own()
        self._merge_all(code, tile, room)
        tile.each_slot(store)

    def _merge_all(self, code: ThreadCode, tile: _Tile, room: Size) -> None:
        """Merge the threads' keys in pairs, until each stretch of `room` slots is sorted."""
        place = code.name(tile.first % room)
        stop = code.name(poly.minimum(tile.first - place + room, tile.size))

        def merge(_: Size, carried: list[Value]) -> list[Value]:
            width = code.variable(carried[0], tile.items, tile.size)
            start = code.name(tile.first - place % (2 * width))
            tile.merge(start, *(code.name(poly.minimum(start + n * width, stop)) for n in (1, 2)))
            return [code.index(2 * width)]

        widths = (tile.items << n for n in range((self.threads - 1).bit_length()))
        merges = sum(poly.minimum(poly.maximum(room - width, 0), 1) for width in widths)
        code.fold(0, merges, [code.index(tile.items)], merge)


class Merge(_OnRuns):
    """A block finds the keys of two runs that make up its stretch of their merge, and merges them in shared memory."""

    @property
    def blocks(self) -> Size:
        return self.lines * self.tiles * poly.minimum(self.node.sizes[0], 1)

    def emit(self, code: ThreadCode) -> None:
        half, tile = self.node.attributes["half"].value, _Tile(code, self.size)
        cuts = code.share("i64", 2, self.size * (KEY_BYTES + LABEL_BYTES))
        run = self.length - self.node.sizes[0]
        run = run if isinstance(run, int) else code.variable(code.index(run), self.size, poly.interval(self.length)[1])
        line, number = map(code.name, poly.divide(code.block, self.tiles))
        first = number * self.size
        # No sum here exceeds the length, which may be all that an index holds.
        start = code.name(first // run // 2 * 2 * run)
        middle = code.name(start + poly.minimum(run, self.length - start))
        end = code.name(middle + poly.minimum(run, self.length - middle))
        count = code.name(poly.minimum(self.size, end - first))

        def key(rank: Size) -> Value:
            return code.read(self.result, self.key_at(half, line, rank))

        def cut() -> None:
            done = code.name(first - start + code.thread * count)
            taken = _taken_from_left(code, key, (start, middle, end), done, poly.interval(run)[1])
            code.write(cuts, code.thread, code.word(taken))

        code.when_less(code.thread, 2, cut)
        code.barrier()
        before, after = (code.as_index(code.read(cuts, n)) for n in (0, 1))
        from_left = code.variable(code.index(after - before), 0, self.size)

        def source(slot: Size) -> Size:
            """The rank, before this merge, of the key that is loaded into a slot."""
            is_left = code.less(slot, from_left)
            return select_index(code, is_left, start + before + slot, middle + first - start - after + slot)

        def store(slot: Size) -> None:
            position = code.read(self.result, self.position_at(half, line, source(tile.label(slot))))
            code.write(self.result, self.position_at(1 - half, line, first + slot), position)
            code.write(self.result, self.key_at(1 - half, line, first + slot), tile.key(slot))

        tile.each_slot(lambda slot: code.when_less(slot, count, lambda: tile.put(slot, key(source(slot)), slot)))
        code.barrier()
        tile.merge(0, from_left, count)
        tile.each_slot(lambda slot: code.when_less(slot, count, lambda: store(slot)))
