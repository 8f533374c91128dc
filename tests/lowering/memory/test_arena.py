import itertools
import random

import pytest

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor, bytes_of
from stepwell.ir.loops.function import LAUNCH, Function, Opaque, View
from stepwell.lowering.memory.arena import largest_live_set, plan_arena
from stepwell.lowering.memory.lifetimes import Lifetimes

N = poly.symbol(0)


@pytest.mark.parametrize("seed", range(10))
def test_live_tensors_never_overlap_at_any_size(seed):
    choose, tensors, function = random.Random(seed), [], Function("main")
    for _ in range(25):
        operands = tuple(View(t, t.shape) for t in choose.sample(tensors[-4:], min(2, len(tensors))))
        tensors.append(Tensor("f32", (choose.choice([96, N.poly]), choose.choice([64, 96, 256, N.poly]))))
        function.nodes.append(Opaque(LAUNCH, operands, (tensors[-1],)))
    lifetimes = Lifetimes(function)
    (offsets, total), spans = plan_arena(lifetimes).offsets(), lifetimes.spans
    assert poly.estimate(total) <= 1.3 * largest_live_set(lifetimes)
    for size in (0, 1, 96, 1000):
        place = {t: [poly.substitute(s, {N: size}) for s in (offsets[t], offsets[t] + bytes_of(t))] for t in tensors}
        assert max(end for _, end in place.values()) <= poly.substitute(total, {N: size})
        for a, b in itertools.combinations(tensors, 2):
            assert spans[a].last < spans[b].first or place[a][1] <= place[b][0] or place[b][1] <= place[a][0]
