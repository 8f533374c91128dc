"""Spread the scan of a few long lines over many blocks, in linear work.

%y = scan(%x)        %totals[p] = sum over k of %x[2048 p + k]
                     %running = scan(%totals)
                     %y = scan(%x, %running) {part = 2048}

The last scan takes each part by itself, from the running total of the parts before it.
"""

from dataclasses import replace

from stepwell.graph.many_blocks.parts import IDLE, longest, planned_lines, totals_of_parts
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import PART, SCAN, Function, Node, Opaque, View

BLOCK_THREADS = 128
MOST_SIDE_BY_SIDE = 32  # lines that lie next to each other in memory and share a block
THREAD_SHARE, LEAST_PART = 16, 256  # elements of a part: for each of its threads, and in all
LEAST_PARTS = 4  # fewer do not pay for two more launches


def split_scans(function: Function, threads: int) -> None:
    function.nodes = [
        new
        for node in function.nodes
        for new in (split_scan(node, threads) if isinstance(node, Opaque) and node.name == SCAN else [node])
    ]


def split_scan(scan: Opaque, threads: int) -> list[Node]:
    """The operations that compute a scan on about as many threads. That is the scan alone if it is to stay."""
    terms = scan.operands[0]
    outer, length, inner = terms.shape
    sharers = BLOCK_THREADS // max(1, min(poly.estimate(inner), MOST_SIDE_BY_SIDE))
    part = max(LEAST_PART, sharers * THREAD_SHARE)
    is_idle = IDLE * planned_lines(outer * inner, length) * sharers <= threads
    if not is_idle or longest(length) < LEAST_PARTS * part or 0 in terms.shape or PART in scan.attributes:
        return [scan]
    if not (totals := totals_of_parts(scan, terms.shape, terms.at, part)):
        return [scan]
    running = Tensor(terms.tensor.type, totals.results[0].shape)
    of_totals = replace(scan, operands=(View(totals.results[0], running.shape),), results=(running,))
    last = replace(scan, operands=(terms, View(running, running.shape)), attributes=scan.attributes | {PART: part})
    # The totals are a share of the work, so they need only that share of the device.
    return [totals, *split_scan(of_totals, threads if isinstance(length, int) else threads // part), last]
