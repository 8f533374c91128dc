"""Describing a way to multiply a register tile, and finding the one that takes a product."""

from stepwell.ir.analysis.dots import Operands
from stepwell.lowering.multipliers.dot_products import DotProduct
from stepwell.lowering.multipliers.matching import best_multiplier
from stepwell.lowering.multipliers.multiplier import Multiplier, Tile, broadcast

__all__ = ["DotProduct", "Multiplier", "Operands", "Tile", "best_multiplier", "broadcast"]
