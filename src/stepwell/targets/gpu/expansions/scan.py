"""The kernel of a scan, in which a group of threads takes a line, or one part of a line."""

import itertools

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import PART, Opaque
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.vectorizer import ANYWHERE, Vectorizer
from stepwell.targets.gpu.code import ThreadCode
from stepwell.targets.gpu.description import Gpu, power_of_two_above, power_of_two_below
from stepwell.targets.gpu.expansions.expansion import Expansion, select

ITEMS = 8  # neighbouring elements that a thread takes in a round, beside which joining the threads' totals costs little
NEIGHBOURS = 32  # threads that should read neighbouring memory


class Scan(Expansion):
    """The group goes along its line in rounds.

    In each, a thread scans a few elements by itself, and the group then scans the threads' totals by doubling.
    """

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        super().__init__(node, gpu)
        if self.neutral is None:
            raise UnsupportedError(f"a scan by `{node.attributes['combiner'].value}` has no schedule for a GPU")
        self._part = node.attributes[PART].value if PART in node.attributes else 0
        self._longest = poly.minimum(self.length, self._part) if self._part else self.length
        self._shape = (self.outer, poly.ceil_div(self.length, self._part) if self._part else 1, self.inner)
        side_by_side = min(NEIGHBOURS, power_of_two_above(poly.estimate(self.inner)))
        # An open length is taken to be long, unless there may be many lines, which would then each hold a block.
        planned = (
            poly.interval(self._longest)[1] if poly.at_most(self.outer, NEIGHBOURS) else poly.estimate(self._longest)
        )
        useful = power_of_two_above(-(-int(min(planned, self.threads * ITEMS)) // ITEMS))
        idle = power_of_two_below(gpu.threads // max(1, poly.estimate(poly.product(self._shape))))
        self._group = min(useful, max(idle, NEIGHBOURS // side_by_side), self.threads // side_by_side)
        self._lines = self.threads // self._group  # of a block
        self._stride = 1 if side_by_side == 1 else self._lines  # between the threads of a group
        self.blocks = poly.ceil_div(poly.product(self._shape), self._lines)

    def emit(self, code: ThreadCode) -> None:
        own, member = (
            poly.divide(code.thread, self._group) if self._stride == 1 else poly.divide(code.thread, self._stride)[::-1]
        )
        number, count = code.name(code.block * self._lines + own), poly.product(self._shape)
        # Threads beyond the last line repeat it, since all must reach the barriers.
        outer, part, lane = map(code.name, poly.delinearize(code.name(poly.minimum(number, count - 1)), self._shape))
        start = part * self._part
        stop = code.name(poly.minimum(start + self._longest, self.length))
        assert self.neutral is not None
        neutral, member = Vectorizer(code).vector(self.neutral, ANYWHERE), code.name(member)
        board = code.share(self.result.type, 2 * self.threads) if self._group > 1 else None

        def term(position: Size) -> Value:
            value = code.read(self.source, self.offset(outer, code.name(poly.minimum(position, stop - 1)), lane))
            return select(code.less(position, stop), value, neutral)

        def round(turn: Size, carried: list[Value]) -> list[Value]:
            first = code.name(start + (turn * self._group + member) * ITEMS)
            terms = [term(first + n) for n in range(ITEMS)]
            totals = list(itertools.accumulate(terms, lambda a, b: self.combined(code, a, b)))
            before, whole = carried[0], totals[-1]
            if board:
                earlier, whole = self._across_group(code, board, member, whole, neutral)
                before = self.combined(code, before, earlier)
            for n, total in enumerate(totals):
                place, value = self.offset(outer, first + n, lane), self.combined(code, before, total)
                code.when_less(first + n, stop, lambda: code.write(self.result, place, value))
            return [self.combined(code, carried[0], whole)]

        def of_earlier_parts() -> list[Value]:
            running = self.node.operands[1]
            return [code.read(running.tensor, poly.linearize((outer, part - 1, lane), running.shape))]

        carried = code.choose(code.less(0, part), of_earlier_parts, lambda: [neutral]) if self._part else [neutral]
        code.fold(0, poly.ceil_div(self._longest, self._group * ITEMS), carried, round)

    def _across_group(
        self, code: ThreadCode, board: Tensor, member: Size, total: Value, neutral: Value
    ) -> tuple[Value, Value]:
        """Return the total of the group's threads before this one, and the total of them all."""

        def earlier(side: Size, distance: int) -> Value:
            other = code.read(board, side + code.thread - poly.minimum(member, distance) * self._stride)
            return select(code.less(member, distance), neutral, other)

        # The steps take turns at the two sides of the board, so each needs only one barrier.
        steps = self._group.bit_length() - 1
        for step in range(steps + 1):
            side = step % 2 * self.threads
            code.write(board, side + code.thread, total)
            code.barrier()
            if step < steps:
                total = self.combined(code, earlier(side, 1 << step), total)
        before = earlier(side, 1)
        whole = code.read(board, side + code.thread + (self._group - 1 - member) * self._stride)
        code.barrier()
        return before, whole
