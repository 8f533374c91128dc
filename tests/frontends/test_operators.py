"""PyTorch's semantics, on both paths."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check

import stepwell

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor([NAN, -INF, -7.5, -2.0, -0.5, -0.0, 0.0, 0.5, 1.0, 2.5, 3.0, INF])


def test_unary_operators_on_special_values():
    names = "abs neg sign ceil floor round trunc sqrt rsqrt reciprocal exp expm1 log log1p sin tan asinh"
    names += " sigmoid relu isnan isinf"
    check(
        lambda x: (
            [getattr(torch, name)(x) for name in names.split()] + [x.clamp(-1, 1), x**3.0, x**1.5, F.silu(x), F.elu(x)]
        ),
        SPECIAL,
    )


def test_binary_operators_on_special_values():
    names = "add mul div maximum minimum remainder fmod floor_divide pow atan2 copysign eq ne lt ge logical_xor"
    check(lambda a, b: [getattr(torch, name)(a, b) for name in names.split()], SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_round_and_keep_their_sign(dtype):
    info = torch.iinfo(dtype)
    a, b = torch.tensor([info.min, -7, 0, 7, 200, info.max]).to(dtype)[:, None], torch.tensor([-2, 1, 3, 9]).to(dtype)

    def function(a, b):
        arithmetic = [
            (a * 2).long(),
            a - b.int(),
            a // b,
            a % b,
            a.fmod(b),
            a / b,
            a**2,
            a.abs(),
            a.float(),
            a >> 1,
            a << b,
        ]
        return [*arithmetic, a < b, a.maximum(b), a.amax(), a.argmin(), a.sum(), a.cumsum(0), a @ b[None]]

    check(function, a, b)


def test_booleans():
    a, b = torch.rand(5, 19) > 0.5, torch.rand(19) > 0.5
    check(
        lambda a, b: [
            a + b,
            a * b,
            ~a,
            a > b,
            a.max(),
            a.min(),
            a.any(0),
            a.all(1),
            a.sum(),
            torch.where(a, b, 2.5),
            a.T.clone(),
        ],
        a,
        b,
    )


def test_numbers_given_for_tensors():
    x, n = torch.randn(5), torch.arange(5, dtype=torch.int32)
    check(
        lambda x, n: [
            2 - x,
            x.add(n, alpha=3),
            n / 2,
            n * 1.5,
            n + True,
            n == 2.5,
            2**n,
            x.double() * 0.1,
            x * torch.tensor(2.0).double(),
        ],
        x,
        n,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_floats(dtype):
    x, w = torch.randn(9, 35, dtype=dtype), torch.randn(21, 35, dtype=dtype)

    def function(x):
        return [
            F.linear(x, w).relu(),
            x.softmax(-1),
            x.erf(),
            (x * 9).int(),
            x.float(),
            torch.where(x > 0.1, x, 2),
            F.pad(x.T, (1, 2)),
            F.avg_pool1d(x, 3, padding=1),
            x.div(x.flip(0), rounding_mode="trunc"),
        ]

    check(function, x)


def test_reductions_of_nan_and_infinity():
    x = torch.tensor([[1.0, NAN, 4.0, NAN], [-INF] * 4, [2.0, 5.0, 5.0, INF]])
    check(
        lambda x: [
            x.argmax(),
            x.max(1),
            x.min(1),
            x.amax(1),
            x.amin(0),
            x.sum(1),
            x.softmax(1),
            F.max_pool2d(x[None], 2, 1, 1, return_indices=True),
        ],
        x,
    )


def test_softmax_of_huge_scores():
    check(lambda x: (x * -1.7e14).softmax(-1), torch.randn(10, 10))


def test_rank_zero_and_empty():
    check(
        lambda x, e: [
            x.sum(),
            x.softmax(0),
            x.argmax(),
            x[None],
            e.sum(0),
            e.mean(),
            e.prod(),
            e[:, 1:] * 2,
            torch.cat([e, x.expand(1, 3)]),
            F.pad(e, (0, 0, 1, 1)),
        ],
        torch.tensor(2.0),
        torch.empty(0, 3),
    )


def test_statistics_and_norms():
    x, w, b = torch.randn(3, 6, 5, 7) + 100, torch.randn(6), torch.randn(6)
    check(
        lambda x: [
            *torch.var_mean(x, (0, 2)),
            x.std(1, correction=0),
            F.group_norm(x - 100, 2, w, b),
            F.rms_norm(x, (7,)),
            F.normalize(x),
        ],
        x,
    )


@pytest.mark.parametrize("heads", [4, 2])
def test_attention(heads):
    q, k, v, mask = (
        torch.randn(2, 4, 7, 8),
        torch.randn(2, heads, 11, 8),
        torch.randn(2, heads, 11, 8),
        torch.rand(2, 1, 7, 11) > 0.3,
    )
    mask[0, 0, 3] = False
    attend = F.scaled_dot_product_attention
    check(
        lambda q, k, v, mask: [
            attend(q, k, v, mask, enable_gqa=True),
            attend(q, k, v, is_causal=True, scale=0.3, enable_gqa=True),
        ],
        q,
        k,
        v,
        mask,
    )


def test_views_and_updates():
    def function(x):
        y = x.clone()
        y[:, 1:] = x[:, :-1]
        y[1::2, 0] = 7
        return [
            y,
            x.diagonal(1, 0, 2),
            x.unfold(2, 3, 2),
            x.repeat(2, 1, 1, 2),
            x.triu(),
            (x + 1).mT.as_strided((3, 2), (5, 2), 4),
            *x.chunk(3, -1),
        ]

    check(function, torch.randn(4, 5, 7))


def test_gathers_and_resampling():
    def function(x, i):
        return [
            x[i],
            x[:, i, i - 3],
            x[i, :, i[0]],
            x.gather(2, i[None]),
            F.interpolate(x[None], (1, 9), mode="bilinear"),
            F.pad(x, (2, 1), "reflect"),
        ]

    check(function, torch.randn(4, 5, 7), torch.randint(4, (2, 3)))


def test_scatters():
    def function(x, i, rows):
        y = x.clone()
        y[:, i[0]] = rows[:, :3]
        y[x > 1] = 9
        reductions = [
            x.scatter_reduce(0, i, rows, how, include_self=how == "prod") for how in ("sum", "prod", "mean", "amax")
        ]
        return [
            y,
            x.index_add(0, i[:, 0], rows[:2]),
            x.scatter(1, i, 2.5),
            x.T.index_put((i, i), rows[:2, :3], True),
            *reductions,
        ]

    check(function, torch.randn(4, 19), torch.tensor([[3, 0, 1], [3, 2, 1]]), torch.randn(4, 19))


def test_large_scatter_is_shared_among_threads():
    check(
        lambda x, i, rows: x.index_add(0, i, rows),
        torch.randn(3001, 130),
        torch.randint(3001, (999,)),
        torch.randn(999, 130),
    )


@pytest.mark.parametrize("length", [1, 2, 37, 1024])
def test_sorting(length):
    def function(x, ties):
        ordered = x.sort().values
        selections = [
            x.topk((length + 1) // 2),
            x.T.kthvalue(1, 0),
            x.median(1),
            x.cummax(1),
            torch.searchsorted(ordered, -x),
        ]
        return [*selections, ties.sort(stable=True, descending=True), ties.nanmedian(), ties.median()]

    check(function, torch.randn(3, length), SPECIAL[torch.randint(len(SPECIAL), (2, length))])


def test_transposed_convolution():
    def function(x, w):
        return F.conv_transpose2d(x, w, stride=2, padding=1, groups=2), F.conv_transpose2d(
            x, w, None, (1, 3), (3, 0), (0, 2), 1, 2
        )

    check(function, torch.randn(2, 4, 5, 7), torch.randn(4, 9, 3, 3))


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda i: F.embedding(i, torch.ones(5, 2)), -2, IndexError),
        (lambda i: torch.arange(5)[i], 2**40, IndexError),
        (lambda i: torch.zeros(5).index_put((i,), torch.ones(2)), 5, IndexError),
        (lambda i: torch.zeros(5).index_add_(0, i, torch.ones(2), alpha=2), -1, IndexError),
        (lambda i: torch.zeros(2, 5).index_copy(-1, i, torch.ones(2, 2)), -1, IndexError),
        (lambda i: 7 % i, 0, RuntimeError),
    ],
)
def test_failed_check_raises_as_pytorch_does(function, bad, error, level):
    program = stepwell.compile(function, (torch.tensor([1, 2]),), opt_level=level)
    with pytest.raises(error) as raised:
        program(torch.tensor([1, bad]))
    assert isinstance(raised.value, stepwell.StepwellError)
    assert torch.equal(program(torch.tensor([3, 4])), function(torch.tensor([3, 4])))


def test_update_of_an_input_from_an_overlapping_part_of_itself():
    def function(x):
        x[1:] = x[:-1].clone()
        x[:, :-2] += x[:, 2:].clone()
        return x.sum(0)

    x = torch.randn(37, 41)
    ours, theirs = x.clone(), x.clone()
    assert_same([stepwell.compile(function, (x,))(ours), ours], [function(theirs), theirs])


def test_integer_beyond_int64_is_named():
    with pytest.raises(stepwell.UnsupportedError, match=f"aten.mul.Tensor with the integer {2**63}"):
        stepwell.compile(lambda x: x * 2**63, (torch.randn(3),))
