import itertools
import operator
import random

import pytest

from stepwell.ir.loops import poly
from stepwell.ir.mlir import affine
from stepwell.ir.mlir.context import building

A, B = poly.symbol(0, 0, 12), poly.symbol(1, 1, 7)
POINTS = list(itertools.product(range(13), range(1, 8)))


def random_size(choose, depth=3):
    """A size, and the same computation on integers."""
    if depth == 0:
        number = choose.randrange(-3, 9)
        return choose.choice([(A.poly, lambda a, b: a), (B.poly, lambda a, b: b), (number, lambda a, b: number)])
    (x, f), (y, g) = random_size(choose, depth - 1), random_size(choose, depth - 1)
    ours, theirs = choose.choice(
        [
            (operator.add,) * 2,
            (operator.sub,) * 2,
            (operator.mul,) * 2,
            (poly.minimum, min),
            (poly.maximum, max),
            (operator.floordiv,) * 2,
            (operator.mod,) * 2,
        ]
    )
    if ours in (operator.floordiv, operator.mod):
        number = choose.choice((2, 4, 6))
        y, g = choose.choice(
            [(number, lambda a, b: number), (B.poly, lambda a, b: b), (A.poly + 1, lambda a, b: a + 1)]
        )
    return ours(x, y), lambda a, b: theirs(f(a, b), g(a, b))


@pytest.mark.parametrize("seed", range(8))
def test_simplification_bounds_and_proofs_are_sound(seed):
    choose = random.Random(seed)
    for _ in range(25):
        (size, exact), (other, other_exact) = random_size(choose), random_size(choose, 2)
        (low, high), is_smaller = poly.interval(size), poly.at_most(size, other)
        with building():
            read_back = affine.from_map(affine.to_map([size], 0, 2), [A, B])[0]
        for a, b in choose.sample(POINTS, 20):
            assert poly.substitute(size, {A: a, B: b}) == poly.substitute(read_back, {A: a, B: b}) == exact(a, b)
            assert low <= exact(a, b) <= high
            assert not is_smaller or exact(a, b) <= other_exact(a, b)


def test_equal_sizes_are_equal():
    a, b = A.poly, B.poly
    assert (a + 1) * (b + 2) // (b + 2) == a + 1
    assert (16 * a + 8) // 16 == a
    assert (8 * a + 3) // 16 == a // 2
    assert poly.minimum(a, 512) == a
    assert a * b - b * a == 0
