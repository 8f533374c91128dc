"""Choose the tiles of a reduction, from its indices and the processor's description."""

import math
from dataclasses import replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Size
from stepwell.ir.threads import MANY_THREADS
from stepwell.lowering.description import Core
from stepwell.lowering.emit.pieces import FINE_PER_PIECE
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import placeholder
from stepwell.lowering.multipliers.multiplier import Multiplier
from stepwell.lowering.schedules.fields import MOST_UNROLLED_STEPS
from stepwell.lowering.schedules.tiling import Roles, Tiling, taps

MOST_DEFAULT_ROWS = 8  # each row of a register tile takes an address register
LEAST_TILES_PER_FETCH = 16  # row tiles that share one fetch of a panel from L3, which then costs a few per cent
LEAST_TILES_PER_COPY = 64  # the same for a panel that is packed or unpacked to scratch
LEAST_ROWS_PER_FETCH = 48  # that must share each weight which comes from L3, for the product to hide the wait
ENOUGH_PIECES = 24  # so that the threads of a few cores end together
FEWEST_PIECES = 6  # enough, where each further piece would read the same weights from L3 or memory again
MOST_PADDED_VECTORS = 4  # in a tile of an attention, whose queries and scores must stay in L1 together
ENOUGH_FINE_PIECES = 512  # eight for each of 64 threads
# A block is planned for this many open rows or columns: most calls then need one, and no call has too few to share.
OPEN_EXTENT = 4 * poly.TYPICAL_SIZE
UNROLLED_UPDATES = 100  # in one loop body, so that the code stays in the decoded-instruction cache
MOST_DEFAULT_UNROLL = 9  # steps in one loop body: a 3x3 window fits whole
MOST_GUARDED_TAPS = 25  # up to 5x5, a depthwise window tests its bounds faster than its input is copied
UNROLLED_BLOCK = 256  # updates in the inner level of two, up to which its few steps are unrolled whole
LEAST_ROWS_TO_UNPACK = 16  # with so many rows, narrow weights are unpacked to scratch once, and not by each tile
INLINE_EPILOGUE = 28  # a longer epilogue would spill the tile, so it runs over the tile in scratch instead


def register_tile(
    core: Core, rows: Size, columns: Size, type: str, is_window: bool, pads_columns: bool = False
) -> tuple[int, int]:
    """The rows, and the vectors in a row, of the tile of accumulators that takes the fewest cycles in all.

    With `pads_columns`, a short last panel takes as long as a whole one.
    """
    lanes = core.lanes(type)
    row_count, needed = max(1, poly.estimate(rows)), max(1, math.ceil(poly.estimate(columns) / lanes))

    def cycles(height: int, vectors: int) -> float:
        loads = height * vectors / 2 + vectors if is_window else height + vectors  # neighbouring windows overlap
        return max(height * vectors / core.issue, loads / core.issue, core.latency + 0.5)

    def cost(tile: tuple[int, int]) -> tuple[float, ...]:
        height, vectors = tile
        count = math.ceil(row_count / height)
        full, rest = (math.ceil(needed / vectors), 0) if pads_columns else divmod(needed, vectors)
        total = count * (full * cycles(height, vectors) + (cycles(height, rest) if rest else 0))
        if isinstance(rows, int):
            total *= max(row_count / (count * height), (height - 1) / height)  # some tiles are one row shorter
        # Of those that are about equal, prefer one that reads little for what it computes, has no short last panel,
        # and comes in a number that many threads can share.
        tiles = count * math.ceil(needed / vectors)
        idle = -tiles % MANY_THREADS / tiles if tiles > MANY_THREADS // 2 and not is_window and not pads_columns else 0
        total *= 1 + 0.04 / height + 0.025 / vectors + 0.015 * idle + 0.01 * bool(rest)
        return total * (1 + 0.005 * bool(vectors * core.vector_bytes % core.line_bytes)), vectors

    # A window keeps a row of its weights in registers too. LLVM tries to keep them all, so wide ones spill.
    tiles = [
        (height, vectors)
        for height in range(1, min(MOST_DEFAULT_ROWS, row_count if isinstance(rows, int) else MOST_DEFAULT_ROWS) + 1)
        for vectors in range(1, min(needed, MOST_PADDED_VECTORS if pads_columns else core.latency * core.issue) + 1)
        if (height + (3 if is_window else 1)) * vectors + 1 <= core.registers
        if not is_window or vectors * core.vector_bytes <= 2 * core.line_bytes
    ]
    return min(tiles, key=cost, default=(1, 1))


def choose_tiling(nest: Nest, roles: Roles, core: Core, multiplier: Multiplier | None) -> Tiling:
    """The default tiles of a nest. Its vector math must be expanded, since the length of its body counts."""
    column, columns, type = poly.loop(nest.parallel - 1), nest.sizes[nest.parallel - 1], nest.update[0].type
    window, panel, period, lanes = roles.window, roles.panel, roles.period_for(multiplier), core.lanes(type)
    height, vectors = register_tile(core, period, columns, type, roles.is_window)
    is_unpacked_once = (
        bool(roles.unpacked and panel and not panel.args) and poly.estimate(period) >= LEAST_ROWS_TO_UNPACK
    )
    update = (
        expr.replace(nest.update, {roles.unpacked: placeholder(roles.unpacked.type)}) if roles.unpacked else nest.update
    )
    if packed := panel and idioms.panel_of(panel, column):
        vectors = max(1, packed // lanes)
        # Unpacking in the loop keeps each vector's codes and parameters in registers, and a mask.
        held = (
            0
            if is_unpacked_once or not roles.unpacked or idioms.plain_factor(roles.unpacked)
            else len(expr.loads([roles.unpacked]))
        )
        height = max(1, min(height, (core.registers - 1 - bool(held)) // vectors - 1 - held))
    if len(update) > 1 or len(expr.walk(update)) > 16:
        height, vectors = 1, vectors if packed else 1  # its body needs the registers
    if multiplier and multiplier.tile:
        height, vectors = _tile_for(multiplier.tile, multiplier.has_strips, vectors if packed else None, core)
    if isinstance(period, int) and period:
        height = math.ceil(period / math.ceil(period / height))
        height += height % 2 if multiplier and multiplier.tile and not multiplier.has_strips and height < period else 0
    tiling = Tiling.of(nest, roles, height, lanes, vectors, multiplier)

    if window and _is_worth_copying(window, nest, roles) and is_box(window, nest):
        tiling = replace(tiling, window=window)
    if panel and not packed and roles.can_copy_panels and _is_worth_packing(panel, nest, tiling, core):
        tiling = replace(tiling, panel=panel)
    if is_unpacked_once:
        tiling = replace(tiling, panel=roles.unpacked)
    if roles.shared and roles.deepest is not None and not nest.outer_level and not tiling.has_strips:
        tiling = _with_passes(tiling, nest, core, roles.deepest)
    operations = max(1, len(expr.walk([fused(each, core.has_fma) for each in update])) // 4)
    unroll = max(1, min(MOST_DEFAULT_UNROLL, UNROLLED_UPDATES // (height * vectors * operations)))
    block_steps = poly.estimate(poly.product(nest.sizes[nest.first_inner_loop :]))
    if nest.outer_level and block_steps <= MOST_UNROLLED_STEPS and block_steps * height * vectors <= UNROLLED_BLOCK:
        unroll = max(1, block_steps)
    if multiplier and multiplier.tile:
        unroll = 1  # its steps are long already
    is_long = len(nest.update) == 1 and len(expr.walk(nest.values)) > INLINE_EPILOGUE and height > 1
    return replace(
        _with_blocks(tiling, nest, core, panel, window),
        separate_epilogue=is_long or tiling.has_strips,
        unroll=unroll,
    )


def _tile_for(best: tuple[int, int], has_strips: bool, packed_vectors: int | None, core: Core) -> tuple[int, int]:
    """The tile that is nearest to a multiplier's `best`, for weights that may be packed for another."""
    height, vectors = best
    if has_strips or packed_vectors is None:
        return height, min(vectors, packed_vectors or vectors)
    return max(1, min(height, (core.registers - 1) // packed_vectors - 2)), packed_vectors


def _with_passes(tiling: Tiling, nest: Nest, core: Core, deep: int) -> Tiling:
    """Cut a deep contraction, so that a tile's rows stay in L1 while several panels pass them."""
    depth = poly.product(nest.sizes[nest.parallel :])
    max_depth = core.l1_bytes * 3 // 4 // (tiling.height * expr.byte_width(nest.update[0].type))
    if not idioms.is_sum(nest.update) or not isinstance(depth, int):  # the passes' results are added
        return tiling
    if depth <= max_depth or poly.estimate(tiling.row_tiles) <= 2:
        return tiling
    fewest, size = math.ceil(depth / max_depth), poly.estimate(nest.sizes[deep])
    passes = next((count for count in range(fewest, 4 * fewest) if size % count == 0), 1)
    return replace(tiling, deep=deep, passes=passes) if passes > 1 else tiling


def is_box(load: Load, nest: Nest) -> bool:
    """Whether a block of iterations reads a box of the tensor, which starts where its first iteration reads."""
    bounds = [poly.extent(index, nest.sizes) for index in load.index]
    return all(pair is not None and pair[0] == poly.split_constant(index)[0] for pair, index in zip(bounds, load.index))


def _is_worth_copying(window: Load, nest: Nest, roles: Roles) -> bool:
    """A small pool or depthwise window uses each element so few times that testing its bounds is cheaper."""
    stride = window.stride(poly.loop(nest.parallel - 1))
    is_small = roles.is_window and stride == 1 and taps(window, nest) <= MOST_GUARDED_TAPS
    return stride not in (0, 1) or (window.padding is not None and not is_small)


def _is_worth_packing(load: Load, nest: Nest, tiling: Tiling, core: Core) -> bool:
    if load.padding or load.stride(poly.loop(nest.parallel - 1)) != 1:
        return poly.estimate(tiling.row_tiles) > 1 or load.stride(poly.loop(len(nest.sizes) - 1)) == 1
    if load.args:
        return False  # each block has a matrix of its own, and reads it too seldom to pay for a copy
    # Rows that are far apart fall into few cache sets, and defeat the prefetchers.
    reach = sum(
        idioms.spacing(load, poly.loop(n)) * poly.estimate(nest.sizes[n]) for n in range(nest.parallel, len(nest.sizes))
    )
    return poly.estimate(tiling.row_tiles) > 2 and reach * expr.byte_width(load.type) > core.l1_bytes


def _row_bytes(tiling: Tiling, nest: Nest, window: Load | None, column_block: int) -> int:
    """Roughly how much more of the input a block reads for one more row."""
    depth = max(1, poly.estimate(poly.product(nest.sizes[nest.parallel :])))
    row_bytes = depth * expr.byte_width(nest.update[0].type)
    if not window:
        return row_bytes
    for number in tiling.rows:  # neighbouring windows overlap in all but their strides
        row_bytes *= max(poly.estimate(poly.coefficient(index, poly.loop(number)) or 1) for index in window.index)
    columns = column_block * tiling.width if poly.loop(nest.parallel - 1) in window.loops else 1
    return row_bytes // taps(window, nest) * columns


def _with_blocks(tiling: Tiling, nest: Nest, core: Core, panel: Load | None, window: Load | None) -> Tiling:
    """Start from the largest block that the caches hold, and shrink it until there are enough to share."""
    size = expr.byte_width(nest.update[0].type)
    depth = max(1, poly.estimate(poly.product(nest.sizes[nest.parallel :])))

    def planned(count: Size, open_count: int) -> int:
        """The count to plan for, which is `open_count` where it is open and has no smaller bound."""
        is_estimated = window or isinstance(count, int)
        return max(1, poly.estimate(count) if is_estimated else int(min(open_count, poly.interval(count)[1])))

    row_tiles = planned(tiling.row_tiles, OPEN_EXTENT // tiling.height)
    panels = math.ceil(planned(nest.sizes[nest.parallel - 1], OPEN_EXTENT) / tiling.width)
    outer = math.prod(planned(nest.sizes[number], 1) for number in tiling.outer)
    column = poly.loop(nest.parallel - 1)

    # A block's panels stay in L2, beside those of the next block as they are prefetched and the rows that stream by.
    panel_budget, panel_bytes = core.l2_bytes * 3 // 8, depth * tiling.width * size
    column_block = even_block(panels, panel_budget // (panel_bytes // tiling.passes) if panel else panels)
    # A panel over the budget leaves L2 before the next block of rows reads it, so many rows must share each fetch.
    is_fetched_again = tiling.shared is not None and panel_bytes > panel_budget
    row_bytes = _row_bytes(tiling, nest, window, column_block)
    # Rows are read again for each block of columns: from L2 if they are copied, and otherwise from L3.
    budget = core.l2_bytes // 3 if tiling.window else core.l2_bytes * 8
    max_rows = budget // max(1, row_bytes * tiling.height)
    if tiling.passes > 1:  # partial sums wait in L2
        max_rows = min(max_rows, core.l2_bytes // 4 // (tiling.height * column_block * tiling.width * size))
    row_block = even_block(row_tiles, max(max_rows, LEAST_TILES_PER_COPY) if tiling.panel else max_rows)

    # A block of a window that is copied is made of whole lines.
    by_lines = tiling.window and len(tiling.rows) > 1 and tiling.row_tiles != tiling.per_period
    lines = max(1, poly.estimate(tiling.per_period)) if by_lines else 1
    tile_work = tiling.tile_work(nest)
    while (pieces := outer * math.ceil(row_tiles / row_block) * math.ceil(panels / column_block)) < ENOUGH_PIECES:
        if row_block * column_block * tile_work < 4 * core.least_tile_work:
            break
        # Threads then share the smaller operand, and each reads its own part of the larger.
        by_columns = tiling.panel or (panel and row_block * tiling.height * row_bytes < panels * panel_bytes)
        has_own_weights = bool(tiling.shared) and by_columns and pieces > 1 and isinstance(tiling.row_tiles, int)
        needs_many_rows = tiling.panel or has_own_weights or (is_fetched_again and pieces >= FEWEST_PIECES)
        least_rows = LEAST_TILES_PER_COPY if tiling.panel else LEAST_TILES_PER_FETCH
        if column_block > 1 and ((by_columns and column not in (window.loops if window else ())) or row_block <= lines):
            column_block = even_block(panels, math.ceil(column_block / 2))
        elif row_block > lines and not (needs_many_rows and row_block <= least_rows):
            row_block = even_block(row_tiles, math.ceil(row_block / 2))
        else:
            break
    if tiling.has_strips and row_block % 2 and row_block < row_tiles:
        row_block += lines if lines % 2 else 0  # so that no strip is left without a second
    # With few rows in a block, L3 could not deliver the weights again for each, so a thread keeps to its own panels.
    is_heavy = panels * panel_bytes > max(2 * panel_budget, row_tiles * tiling.height * row_bytes)
    is_short = row_block < row_tiles and row_block * tiling.height < LEAST_ROWS_PER_FETCH
    is_fixed_product = tiling.shared is not None and isinstance(tiling.row_tiles, int)
    row_block = max(lines, row_block // lines * lines)
    # A fine piece is as wide as leaves enough of them, unless each thread would then copy more panels.
    least_tiles = math.ceil(core.least_tile_work / FINE_PER_PIECE / tile_work)
    widest = 1 if tiling.panel else outer * row_tiles * panels // ENOUGH_FINE_PIECES
    widths = [count for count in range(1, column_block + 1) if panels % count == 0]
    piece_columns = max(count for count in widths if count <= max(widest, math.ceil(least_tiles / row_block)))
    return replace(
        tiling,
        row_block=row_block,
        column_block=column_block,
        piece=(min(row_block, math.ceil(least_tiles / piece_columns)), piece_columns),
        columns_outermost=is_fixed_product and is_heavy and is_short and column_block < panels,
    )


def even_block(count: int, max_size: int) -> int:
    """The size of the fewest blocks, as equal as can be, that have at most `max_size` each."""
    return math.ceil(count / math.ceil(count / max(1, max_size)))
