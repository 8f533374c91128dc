"""The fields of a kernel that is tiled for the registers, and the values that each may have."""

from dataclasses import replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.register_tiles import RegisterSchedule
from stepwell.lowering.emit.strips import StripSchedule
from stepwell.lowering.emit.tile_reduction import words_per_step
from stepwell.lowering.emit.vector_math import with_vector_math
from stepwell.lowering.multipliers.matching import fitting_multipliers, product_in
from stepwell.lowering.multipliers.multiplier import Multiplier
from stepwell.lowering.schedules.choose_tiling import choose_tiling, is_box
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.lowering.schedules.tiling import Roles, Tiling

# These bound the code of one tile, and so the time that it takes to compile.
MOST_TILE_ROWS, MOST_TILE_VECTORS = 16, 16
MOST_BLOCK = 1 << 40
MOST_OPEN_BLOCK = 4096  # rows or columns of a block whose scratch would otherwise grow with an open size
MOST_LISTED = 20  # of the allowed values, in an error
_IN_MEMORY = "the multiplier leaves its sums in memory"


def checked_multiplier(fields: Fields, choices: dict[str, Multiplier | None]) -> Multiplier | None:
    return choices[fields.choice("multiplier", list(choices), "those take its operands, in its shape and its `lanes`")]


def checked_tile(
    fields: Fields, core: Core, multiplier: Multiplier | None, max_rows: int = MOST_TILE_ROWS, packed: int = 0
) -> tuple[int, int, int]:
    """The rows of a register tile, the lanes of each vector, and the vectors in each row.

    A row may always be as long as the core's default, and have the `packed` vectors of a panel of weights.
    """
    max_vectors = max(MOST_TILE_VECTORS, core.latency * core.issue, packed)
    if multiplier and multiplier.has_strips and multiplier.tile:
        max_vectors = multiplier.tile[1]
    reason = "" if max_rows == MOST_TILE_ROWS else "a tile cannot have more rows than the kernel gives it"
    height, lanes = fields.integer("rows", 1, max_rows, reason=reason), fields.lanes(core)
    reason = f"a row is from 1 to {max_vectors} vectors, and `lanes` is {lanes}"
    return height, lanes, fields.integer("columns", lanes, max_vectors * lanes, lanes, reason) // lanes


class RegisterFamily:
    """Contractions, windows, and any other reduction whose columns lie along memory."""

    name = "register-tiles"

    def __init__(self, nest: Nest, core: Core) -> None:
        self._nest, self._core, self._roles = nest, core, Roles.of(nest)
        product = product_in(nest.update, [*map(poly.loop, self._roles.rows)], poly.loop(nest.parallel - 1))
        self._operands = product.types if product else None

    def _multipliers(self, lanes: int) -> dict[str, Multiplier | None]:
        nest, roles = self._nest, self._roles
        choices = fitting_multipliers(self._core, self._operands, lanes, roles.product_shape(nest))
        takes_strips = roles.shared is not None and not nest.outer_level and bool(roles.rows)
        return {name: each for name, each in choices.items() if takes_strips or not (each and each.has_strips)}

    def choose(self) -> dict[str, Field]:
        expanded = with_vector_math(self._nest, self._core)
        fastest = next(iter(self._multipliers(self._core.lanes(self._nest.update[0].type)).values()))
        tiling = choose_tiling(expanded, Roles.of(expanded), self._core, fastest)
        max_rows, max_columns = self._largest_block(tiling, tiling.passes)
        return {
            "rows": tiling.height,
            "columns": tiling.width,
            "lanes": tiling.lanes,
            "block_rows": min(tiling.height * tiling.row_block, max_rows),
            "block_columns": min(tiling.width * tiling.column_block, max_columns),
            "piece_rows": tiling.height * tiling.piece[0],
            "piece_columns": tiling.width * tiling.piece[1],
            "columns_outermost": tiling.columns_outermost,
            "passes": tiling.passes,
            "unroll": tiling.unroll,
            "multiplier": tiling.multiplier_name,
            "copy_window": tiling.window is not None,
            "copy_panels": tiling.panel is not None,
            "separate_epilogue": tiling.separate_epilogue,
            "prefetch": tiling.prefetch,
        }

    def schedule(self, fields: Fields) -> RegisterSchedule:
        nest, roles = self._nest, self._roles
        multiplier = checked_multiplier(fields, self._multipliers(fields.lanes(self._core)))
        period = roles.period_for(multiplier)
        max_rows = min(MOST_TILE_ROWS, max(1, period)) if isinstance(period, int) else MOST_TILE_ROWS
        packed_columns = roles.panel and idioms.panel_of(roles.panel, poly.loop(nest.parallel - 1))
        packed_vectors = (packed_columns or 0) // self._core.lanes(nest.update[0].type)
        tiling = Tiling.of(
            nest, roles, *checked_tile(fields, self._core, multiplier, max_rows, packed_vectors), multiplier
        )
        passes = (
            fields.integer("passes", 1, 1, reason=_IN_MEMORY) if tiling.has_strips else self._checked_passes(fields)
        )
        can_copy_window = roles.window is not None and is_box(roles.window, nest)
        copies_window = fields.flag("copy_window", can_copy_window, "no operand slides over a box of its tensor")
        if not words_per_step(multiplier, nest.sizes[nest.parallel :]) and can_copy_window:
            copies_window = fields.choice(
                "copy_window", [True], "only in a copy does the multiplier find enough words in a row"
            )
        copies_panels = fields.flag("copy_panels", roles.can_copy_panels, "no operand holds the columns of a product")
        if tiling.has_strips:
            is_separate = fields.choice("separate_epilogue", [True], _IN_MEMORY)
        else:
            is_separate = fields.flag("separate_epilogue", len(nest.update) == 1, "there are several totals")
        panels = poly.ceil_div(nest.sizes[nest.parallel - 1], tiling.width)
        block_rows, block_columns = (
            fields.integer(name, 1, largest)
            for name, largest in zip(("block_rows", "block_columns"), self._largest_block(tiling, passes))
        )
        row_block = _whole_tiles(block_rows, tiling.height, tiling.row_tiles)
        column_block = _whole_tiles(block_columns, tiling.width, panels)
        piece_rows, piece_columns = (fields.integer(name, 1, MOST_BLOCK) for name in ("piece_rows", "piece_columns"))
        tiling = replace(
            tiling,
            row_block=row_block,
            column_block=column_block,
            piece=(
                _whole_tiles(piece_rows, tiling.height, row_block),
                _whole_tiles(piece_columns, tiling.width, column_block),
            ),
            columns_outermost=fields.flag("columns_outermost"),
            deep=roles.deepest if passes > 1 else None,
            passes=passes,
            window=roles.window if copies_window else None,
            panel=roles.unpacked or roles.panel if copies_panels else None,
            separate_epilogue=is_separate,
            prefetch=fields.flag("prefetch"),
            unroll=fields.unroll(tiling.height * tiling.vectors * (2 if tiling.has_strips else 1)),
        )
        return (StripSchedule if tiling.has_strips else RegisterSchedule)(nest, tiling, self._core)

    def _largest_block(self, tiling: Tiling, passes: int) -> tuple[int, int]:
        """The limits of `block_rows` and `block_columns`. Scratch holds a block's columns, and with passes its rows."""
        has_open_rows = passes > 1 and not isinstance(tiling.row_tiles, int)
        has_open_columns = not isinstance(self._nest.sizes[self._nest.parallel - 1], int)
        return MOST_OPEN_BLOCK if has_open_rows else MOST_BLOCK, MOST_OPEN_BLOCK if has_open_columns else MOST_BLOCK

    def _checked_passes(self, fields: Fields) -> int:
        nest, deepest = self._nest, self._roles.deepest
        depth = 1 if deepest is None else nest.sizes[deepest]
        if not idioms.is_sum(nest.update) or nest.outer_level or not isinstance(depth, int) or depth < 2:
            return fields.integer("passes", 1, 1, reason="only a plain sum of a fixed depth can be cut into passes")
        passes = fields.integer("passes", 1, depth, reason=f"they divide a depth of {depth}")
        if depth % passes:
            divisors = [count for count in range(1, min(depth, 1 << 16) + 1) if depth % count == 0]
            listed = ", ".join(map(str, divisors[:MOST_LISTED])) + ", ..." * (len(divisors) > MOST_LISTED)
            raise fields.refusal("passes", f"a divisor of the depth, {depth} ({listed})")
        return passes


def _whole_tiles(block_size: int, tile_size: int, tiles: Size) -> int:
    """How many of the `tiles` a block has one way: as many whole ones as fit, and at least one."""
    return max(1, min(block_size // tile_size, tiles if isinstance(tiles, int) else MOST_BLOCK))
