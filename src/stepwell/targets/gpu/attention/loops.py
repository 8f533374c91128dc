"""What both schedules of attention share: its loops, the online softmax, and the storing of results."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from stepwell.ir.analysis.attention import MIXED, PEAK, TOTAL, Attention
from stepwell.ir.analysis.masks import finite_peak
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, select
from stepwell.ir.loops.poly import Atom, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import is_vector
from stepwell.lowering.emit import math_functions, vector_math
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer, placeholder
from stepwell.targets.gpu.code import EXP2, ThreadCode, lanes_of, pack
from stepwell.targets.gpu.units import Units

_NO_LANES = Lanes(poly.loop(99), 0, 1)  # along a loop that no expression has
FIRST, SECOND = placeholder("f32"), placeholder("f32")


@dataclass(frozen=True)
class AttentionLoops:
    attention: Attention
    heads: Units
    queries: Units
    keys: Units
    features: Units
    columns: Units  # of the values

    @staticmethod
    def of(attention: Attention) -> "AttentionLoops":
        nest = attention.nest
        return AttentionLoops(
            attention,
            heads=Units.of(nest, attention.batch_loops),
            queries=Units.of(nest, attention.row_loops),
            keys=Units.of(nest, [nest.parallel]),
            features=Units((poly.loop(nest.parallel + 1),), (attention.features,)),
            columns=Units.of(nest, [attention.value_loop]),
        )

    @property
    def key(self) -> Atom:
        return self.keys.loops[0]

    def query_at(self, code: ThreadCode, number: Size) -> dict[Atom, Size]:
        """The counters of a query. One beyond the last repeats the last."""
        return self.queries.counters(code, code.name(poly.minimum(number, self.queries.count - 1)))


def _binary(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: build.value(name, [a, b], a.type)


plus, times = _binary("arith.addf"), _binary("arith.mulf")
larger, larger_or_nan = _binary("arith.maxnumf"), _binary("arith.maximumf")


def evaluate(
    code: ThreadCode, value: Expr, counters: Mapping[Atom, Size] = {}, given: Mapping[Expr, Value] = {}
) -> Value:
    """The value of an expression at some counters. It is a vector if the values that are `given` are."""
    width = max((each.type.shape[0] for each in given.values() if is_vector(each)), default=1)
    return Vectorizer(code, given).vector(value, Point(dict(counters), replace(_NO_LANES, width=width)))


def weight(code: ThreadCode, score: Value, peak: Value) -> Value:
    """`exp(score - peak)`, for a score that is no larger than its peak. It is 0 if both are minus infinity."""
    difference, given = FIRST - finite_peak(SECOND), {FIRST: score, SECOND: peak}
    if not code.gpu.has_exp2:
        return evaluate(code, vector_math.exp_at_most_one(difference), {}, given)
    exponents = lanes_of(evaluate(code, difference * math.log2(math.e), {}, given))
    return pack([build.value(EXP2, [exponent], "f32") for exponent in exponents])


def store_results(
    code: ThreadCode,
    loops: AttentionLoops,
    counters: dict[Atom, Size],
    peak: Value,
    total: Value,
    sums: Iterable[tuple[Size, Value]],
) -> None:
    """Finish and store a thread's part of one query's results. `sums` has vectors, each with its first column."""
    attention, nest = loops.attention, loops.attention.nest
    correction, whole = corrected(code, attention, counters, peak, total)
    scale, given_total, mixed = (placeholder("f32") for _ in range(3))
    (result,) = expr.replace([attention.result], {MIXED: mixed * scale, TOTAL: given_total})
    values = expr.replace(nest.values, {MIXED: select(expr.before(0, loops.keys.count), result, 0)})
    stores = [replace(store, value=value) for store, value in zip(nest.stores, math_functions.expand(values))]
    for column, vector in sums:
        point = Point(counters, Lanes(loops.columns.loops[0], column, len(lanes_of(vector))))
        vectorizer = Vectorizer(code, {scale: correction, given_total: whole, mixed: vector})
        code.when_less(column, loops.columns.count, lambda: vectorizer.store(stores, [point]))


def corrected(
    code: ThreadCode, attention: Attention, counters: dict[Atom, Size], peak: Value, total: Value
) -> tuple[Value, Value]:
    """The factor from our weights to the source's, and the total of the source's.

    The source subtracts its own function of the peak. Where that is minus infinity, the factor makes its NaNs.
    """
    (factor,) = math_functions.expand([apply("math.exp", finite_peak(PEAK) - attention.shift)])
    correction = evaluate(code, factor, counters, {PEAK: peak})
    return correction, times(total, correction)
