"""Operators over runs and bins of elements: bags, experts, histograms and modes."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (registers its operator)
from helpers import assert_same, check

import stepwell


def test_embedding_bags():
    def function(table, indices, offsets):
        return [
            F.embedding_bag(indices, table, offsets, mode=mode, include_last_offset=last, padding_idx=3)
            for mode, last in (("sum", False), ("mean", True), ("max", False))
        ]

    table = torch.randn(6, 19)
    table[1, 0] = math.nan
    check(function, table, torch.tensor([1, 4, 3, 3, 0, 1, 5]), torch.tensor([0, 2, 2, 4, 7]))


def test_embedding_bag_checks_its_offsets():
    table, indices = torch.randn(6, 3), torch.arange(4)
    program = stepwell.compile(F.embedding_bag, (indices, table, torch.tensor([0, 2])))
    for offsets in ([1, 2], [0, 5]):
        with pytest.raises(RuntimeError, match="offset"):
            program(indices, table, torch.tensor(offsets))


@pytest.mark.parametrize("ends", [[0, 2, 2, 3], [5, 5, 32, 71], [0, 16, 17, 200]])
def test_grouped_product(ends):
    x, weights, ends = torch.randn(ends[-1] + 1, 24), torch.randn(4, 40, 24), torch.tensor(ends, dtype=torch.int32)
    check(lambda x, w, ends: torch.ops.transformers.grouped_mm_fallback(x, w.mT, ends), x, weights, ends)


def test_live_experts_are_copied_to_panels_only_if_their_columns_lie_apart():
    x, weights, ends = torch.randn(90, 70), torch.randn(3, 70, 70), torch.tensor([9, 9, 90], dtype=torch.int32)
    for view, is_copied in ((torch.clone, False), (lambda w: w.mT, True)):
        program = check(
            lambda x, w, ends: torch.ops.transformers.grouped_mm_fallback(x, view(w), ends),
            x,
            weights,
            ends,
            levels=(2,),
        )
        assert [fields["copy_panels"] for name, fields in program.schedules.items() if "contraction" in name] == [
            is_copied
        ]


def test_grouped_product_in_bfloat16():
    x, weights = torch.randn(33, 16).bfloat16(), torch.randn(3, 16, 24).bfloat16()
    check(
        lambda x, w, ends: torch._grouped_mm(x, w, ends),
        x,
        weights,
        torch.tensor([9, 9, 33], dtype=torch.int32),
        levels=(2,),
    )


@pytest.mark.parametrize("ends", [[0, 2, 2, 3], [5, 5, 32, 71], [0, 0, 0, 200], [0, 0, 0, 0]])
def test_the_gradients_of_a_grouped_product_keep_the_groups_apart(ends):
    x, gradient, weights = torch.randn(ends[-1] + 2, 24), torch.randn(ends[-1] + 2, 19), torch.randn(4, 24, 19)
    x[0, 1] = x[-1, 2] = gradient[0, 3] = math.nan
    backward = torch.ops.transformers.grouped_mm_fallback_backward
    check(lambda *operands: backward(*operands), x, weights, torch.tensor(ends, dtype=torch.int32), gradient)


def test_a_mixture_in_bfloat16_trains_with_no_fallback():
    def loss(x, weights, columns):
        ends = torch.tensor([8, 8, 40], dtype=torch.int32)
        return (
            torch._grouped_mm(x, weights, ends).square().sum() + torch._grouped_mm(weights, columns, ends).sin().sum()
        )

    shapes = (40, 16), (3, 16, 24), (24, 40)
    operands = [torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in shapes]
    compiled = torch.compile(loss, backend="stepwell", options={"strict": True})
    assert_same(*(torch.autograd.grad(function(*operands), operands) for function in (compiled, loss)))


def test_histograms_modes_and_running_sums_of_exponentials():
    def function(x, scores):
        counts = [x.histc(7, -2, 5), x.histc(10), (x * 0).histc(4)]
        return [*counts, x.mode(1), x.mode(0, keepdim=True), scores.logcumsumexp(1)]

    scores = torch.tensor([[-math.inf, -math.inf, -200, 0, 300], [1, math.inf, math.inf, math.nan, 2]])
    check(function, torch.randint(-3, 8, (5, 11)).float(), scores)


def test_grouped_product_of_no_rows():
    x, weights, ends = torch.randn(5, 8), torch.randn(2, 8, 8), torch.tensor([2, 5], dtype=torch.int32)
    shapes = ({0: torch.export.Dim("rows")}, None, None)
    program = check(
        lambda x, w, ends: torch.ops.transformers.grouped_mm_fallback(x, w, ends),
        x,
        weights,
        ends,
        levels=(2,),
        dynamic_shapes=shapes,
    )
    assert program(torch.empty(0, 8), weights, ends * 0).shape == (0, 8)


def test_grouped_products_with_open_sizes_take_no_groups_and_refuse_operands_that_disagree():
    def both(x, weights, ends, gradient):
        operators = torch.ops.transformers
        return operators.grouped_mm_fallback(x, weights, ends), *operators.grouped_mm_fallback_backward(
            x, weights, ends, gradient
        )

    def operands(rows, ends, gradient_rows):
        ends = torch.tensor(ends, dtype=torch.int32)
        return torch.randn(rows, 8), torch.randn(len(ends), 8, 5), ends, torch.randn(gradient_rows, 5)

    rows, groups, others = torch.export.dims("rows", "groups", "others")
    shapes = ({0: rows}, {0: groups}, {0: groups}, {0: others})
    program = check(both, *operands(9, [2, 2, 9], 9), levels=(2,), dynamic_shapes=shapes)
    for given in (operands(2, [], 2), operands(40, [], 40), operands(0, [0, 0], 0), operands(70, [1, 2, 3, 69], 70)):
        assert_same(program(*given), both(*given))
    with pytest.raises(stepwell.InputError, match="a size does not fit"):
        program(*operands(40, [3, 40], 4))
    with pytest.raises(stepwell.CompileError, match="4 rows in its gradient, where it needs 40"):
        stepwell.compile(both, operands(40, [3, 40], 4))


def test_a_mixture_with_open_rows_packs_its_experts_and_has_a_version_for_few_rows():
    weights = torch.randn(16, 70, 40)

    def mixture(x, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, ends)

    def routed(rows):
        experts = torch.randint(16, (rows,)).minimum(torch.randint(16, (rows,)))
        return torch.randn(rows, 40), experts.bincount(minlength=16).cumsum(0).int()

    program = check(mixture, *routed(9), levels=(2,), dynamic_shapes=({0: torch.export.Dim("rows")}, None))
    for rows in (1, 4, 5, 64, 65, 700, 2000):
        assert_same(program(*(given := routed(rows))), mixture(*given))
    assert program._artifact.main.kept == ()
    assert sorted(fields["rows"] == 1 for name, fields in program.schedules.items() if "contraction" in name) == [0, 1]
