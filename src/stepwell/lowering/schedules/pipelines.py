"""The families of kernels that hold a producer with its consumer. Their fields are a few of their product's."""

import math
from collections.abc import Sequence
from functools import cached_property

from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.pipelines import FedWindow
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.fed_window import FedWindowSchedule, Ring
from stepwell.lowering.emit.register_tiles import RegisterSchedule
from stepwell.lowering.emit.rows import RowSchedule, split_rows
from stepwell.lowering.emit.vector_math import with_vector_math
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.lowering.schedules.register_tiles import MOST_BLOCK, MOST_OPEN_BLOCK, RegisterFamily

MOST_REPEATED = 1 / 16  # the share of a product's lines that bands may compute twice, where they meet
_OWN = ("rows", "unroll", "multiplier", "separate_epilogue", "prefetch")


class _Inner:
    """A register-tiled nest within one line of a kernel, which one thread computes as a single block."""

    def __init__(self, nest: Nest, core: Core) -> None:
        self._family = RegisterFamily(nest.coalesced(), core)
        whole = dict.fromkeys(("block_rows", "block_columns"), MOST_OPEN_BLOCK)
        self._defaults = self._family.choose() | whole | dict.fromkeys(("piece_rows", "piece_columns"), MOST_BLOCK)

    def choose(self) -> dict[str, Field]:
        return {name: self._defaults[name] for name in _OWN}

    def schedule(self, fields: Fields) -> RegisterSchedule:
        with fields.fixing(**{name: value for name, value in self._defaults.items() if name not in _OWN}):
            return self._family.schedule(fields)


class FedWindowFamily:
    name = "fed-window"

    def __init__(self, fed: FedWindow, core: Core) -> None:
        self._fed, self._core = fed, core
        self._ring = Ring.of(fed, self._channels())
        self._product, self._window = (_Inner(nest, core) for nest in (self._ring.product, self._ring.window))

    def _channels(self) -> int:
        """The channels of one group: the fewest that are whole panels of all the weights and divide the rest."""
        fed, count = self._fed, poly.estimate(self._fed.load.shape[-1])
        column = poly.loop(fed.window.parallel - 1)
        widths = [idioms.panel_of(load, column) for nest in (fed.product, fed.window) for load in nest.loads]
        least = math.lcm(self._core.lanes("f32"), *filter(None, widths))
        has_panels = any(idioms.panel_of(load, column) for load in fed.product.loads)
        return least if has_panels and count % least == 0 else count

    def choose(self) -> dict[str, Field]:
        down, lines = self._fed.down, poly.estimate(self._fed.window.shape[-3])
        pairs = int(lines * down.stride * MOST_REPEATED) // max(1, down.reach - down.stride) // 2
        return self._product.choose() | {"band": math.ceil(lines / (2 * max(1, pairs)))}

    def schedule(self, fields: Fields) -> FedWindowSchedule:
        band = min(fields.integer("band", 1, MOST_BLOCK), poly.estimate(self._fed.window.shape[-3]))
        window = self._window.schedule(Fields(self.name, {}, self._window.choose()))
        return FedWindowSchedule(
            self._fed, self._ring, self._product.schedule(fields), window, band, self._core.lanes("f32")
        )


class WinogradFamily:
    """A row of tiles goes through the transform of the inputs, the product, and the transform of the results."""

    name = "winograd"

    def __init__(self, nests: Sequence[Nest], rows: Size, outputs: set[Tensor], core: Core) -> None:
        with_math = [nest if nest.update else with_vector_math(nest, core) for nest in nests]
        self._rows, self._core = split_rows(with_math, rows, outputs), core

    @cached_property
    def _product(self) -> _Inner:
        return _Inner(self._rows.product_row(), self._core)

    def choose(self) -> dict[str, Field]:
        return self._product.choose()

    def schedule(self, fields: Fields) -> RowSchedule:
        return RowSchedule(self._rows, self._core, self._core.least_tile_work, self._product.schedule(fields))
