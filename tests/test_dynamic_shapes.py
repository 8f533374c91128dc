import copy
import math

import pytest
import torch
from helpers import assert_same, strict
from torch import nn, sym_int
from torch.export import Dim

import stepwell

SIZES = {
    "polynomial": lambda n: 2 * n * n - n + 3,
    "power": lambda n: n**3 % 50 + 2,
    "exponent": lambda n: 2 ** (n % 5) + 1,
    "modulo": lambda n: n % 4 + (-n) % 3 + 100 % n + 2,
    "quotient": lambda n: n // 3 + 100 // n + (3 - n) // 2 + n,
    "ceiling": lambda n: math.ceil(n / 3) + -(-n // 4) + math.ceil(50 / n),
    "extrema": lambda n: torch.sym_min(n, 9) + torch.sym_max(n - 8, 2) + abs(n - 9),
    "binary_scale": lambda n: sym_int(n * 1.5) + math.floor(n / 2.0 + 0.5),
    "decimal_scale": lambda n: sym_int(n * 0.7) + math.ceil(n * 1.1),
    "rounding": lambda n: round(n / 2) + 2,
    "root": lambda n: sym_int(torch.sym_sqrt(n)) + 2,
}
NUMBERS = {
    "roots": lambda n: torch.sym_sqrt(n) + n**-0.5 + 0.9**n,
    "extrema": lambda n: torch.sym_min(n / 7, 4.0) + torch.sym_max(n * 0.3, 4.0) + abs(3.5 - n / 2),
    "comparison": lambda n: n / 3 > 4.5,
    "truncation": lambda n: sym_int((9 - n) / 2),
    "bits": lambda n: (n & 3) + (n >> 1) + (n << 2),
}


def from_sizes(x):
    sizes = {name: torch.arange(size(x.shape[0])) * x[0] for name, size in SIZES.items()}
    return sizes, {name: x * number(x.shape[0]) for name, number in NUMBERS.items()}


@pytest.mark.parametrize("entry", ["torch.compile", "stepwell.compile"])
def test_expressions_of_sizes(entry):
    example = torch.randn(12)
    if entry == "torch.compile":
        compiled = strict(from_sizes, dynamic=True)
        compiled(example)
    else:
        compiled = stepwell.compile(from_sizes, (example,), dynamic_shapes=({0: Dim.DYNAMIC},))
    with torch.compiler.set_stance("fail_on_recompile"):
        # In floating point, 0.7 * 90 is less than 63, and 1.1 * 170 is more than 187.
        for x in map(torch.randn, (5, 9, 10, 31, 90, 170)):
            assert_same(compiled(x), from_sizes(x))


def test_computed_size_in_a_branch_beside_a_measured_one():
    def function(x):
        part = torch.cond(x.sum() > 0, lambda x: x[: sym_int(0.7 * x.shape[0])].sum(), lambda x: x.max(), (x,))
        return x[x > 0] * part, sym_int(1.1 * x.shape[0])

    program = stepwell.compile(function, (torch.randn(12),), dynamic_shapes=({0: Dim.DYNAMIC},))
    for x in (torch.randn(90) + 1, torch.randn(7) - 1):
        assert_same(program(x), function(x))


def test_size_beyond_64_bits_is_refused():
    program = stepwell.compile(lambda x: x + 2 ** x.shape[0], (torch.ones(5),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_same(program(torch.zeros(40)), torch.full((40,), 2.0**40))
    with pytest.raises(stepwell.InputError, match="out of range"):
        program(torch.ones(70))


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 0.7), ("bilinear", 0.7)])
def test_interpolation_by_a_scale_factor(mode, scale):
    model = nn.Upsample(scale_factor=scale, mode=mode)
    program = stepwell.compile(model, (torch.randn(1, 2, 9, 12),), dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))
    for shape in ((10, 7), (3, 90)):
        x = torch.randn(1, 2, *shape)
        assert_same(program(x), model(x))


def test_square_image_from_a_sequence():
    def function(x):
        side = int(len(x) ** 0.5)
        return x.view(side, side).T.cumsum(0)

    compiled = strict(function, dynamic=True)
    for x in map(torch.randn, (16, 49, 9)):
        assert_same(compiled(x), function(x))


@pytest.mark.parametrize("how", ["dynamic", "automatic", "marked"])
@torch.no_grad()
def test_sizes_open_under_torch_compile(how):
    model = nn.Sequential(nn.Linear(9, 17), nn.Softmax(1))
    compiled, example = strict(model, dynamic=how == "dynamic" or None), torch.randn(3, 5, 9)
    if how == "automatic":
        compiled(torch.randn(2, 4, 9))
    if how == "marked":
        torch._dynamo.mark_dynamic(example, [0, 1])
    compiled(example)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(2, 2, 9), torch.randn(7, 33, 9)):
            assert_same(compiled(x), model(x))
    x = torch.randn(1, 6, 9)  # Dynamo traces a size of 1 apart
    assert_same(compiled(x), model(x))


@pytest.mark.parametrize(
    "dims", [{0: Dim("a"), 1: Dim("b")}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, [Dim("c", min=1, max=8), Dim("d") + 1, None]]
)
@torch.no_grad()
def test_size_of_one_as_example_and_in_a_call(dims):
    model = nn.Sequential(nn.Linear(9, 17), nn.Softmax(1), nn.Flatten(0, 1))
    program = stepwell.compile(model, (torch.randn(1, 1, 9),), dynamic_shapes=(dims,))
    for shape in ((1, 1), (1, 5), (5, 1), (3, 4)):
        x = torch.randn(*shape, 9)
        assert_same(program(x), model(x))


@pytest.mark.parametrize("by_name", [False, True])
def test_size_of_one_among_variadic_arguments(by_name):
    def function(x, *rest):
        return x + rest[0] * rest[1]

    dims = {0: Dim("n")}
    shapes = {"x": dims, "rest": (dims, dims)} if by_name else (dims, (dims, dims))
    program = stepwell.compile(function, tuple(torch.randn(3, 1)), dynamic_shapes=shapes)
    inputs = torch.randn(3, 5)
    assert_same(program(*inputs), function(*inputs))


def test_integer_arguments():
    def function(x, n, shift):
        return x[:n].repeat(n) * shift + shift // 3 + shift % n

    compiled, x = strict(function, dynamic=True), torch.randn(20)
    for n, shift in ((3, 5), (7, -8), (2, 2**40), (1, 0), (30, -1)):
        assert_same(compiled(x, n, shift), function(x, n, shift))


@pytest.mark.parametrize("dynamic", [None, True])
def test_float_arguments(dynamic):
    def function(x, a):
        return x * a + (1 - a) / len(x) + x / math.sqrt(a) + a**2

    compiled, x = strict(function, dynamic=dynamic), torch.randn(7)
    for number, a in enumerate((0.5, 0.1, 2.25, 1.3)):
        with torch.compiler.set_stance("default" if number < 2 else "fail_on_recompile"):
            assert_same(compiled(x, a), function(x, a))


def test_training_with_open_sizes():
    model = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    twin, compiled = copy.deepcopy(model), strict(model, dynamic=True)
    for stance, shape in (("default", (3, 5)), ("fail_on_recompile", (2, 19)), ("fail_on_recompile", (7, 2))):
        x = torch.randn(*shape, 16)
        with torch.compiler.set_stance(stance):
            for run in (compiled, twin):
                (run(x) * x).sum().backward()
    assert_same(*(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, twin)))


def test_few_rows_of_two_open_sizes_still_give_threads_blocks_to_share():
    model, x = nn.Linear(384, 384), torch.randn(1, 100, 384)
    program = stepwell.compile(model, (x,), dynamic_shapes=({0: Dim("batch"), 1: Dim("length")},))
    assert program._caller.plan([x])[1].sizes.most_tiles >= 12
    assert_same(program(x), model(x).detach())


def test_empty_input_is_not_read_at_a_clamped_position():
    def function(x, y):
        spread = x.slice_scatter(y, 0, 0, 2 * y.shape[0], 2)
        return spread, x.masked_scatter(torch.arange(9) < y.shape[0], y), torch.searchsorted(y, x), y.median()

    x, y = torch.randn(9), torch.tensor([-1.0, 0, 1])
    program = stepwell.compile(function, (x, y), dynamic_shapes=(None, {0: Dim("length", max=4)}))
    for case in (y, torch.empty(0)):
        assert_same(program(x, case), function(x, case))


def test_chunks_of_an_open_size():
    def function(x):
        return [part * 2 for part in x.chunk(2)]

    compiled = strict(function, dynamic=True)
    for x in (torch.randn(8, 3), torch.randn(7, 3)):
        assert_same(compiled(x), function(x))


def test_chunks_of_a_padded_length_have_a_fixed_size():
    def function(x):
        padded = torch.nn.functional.pad(x, (0, 0, 0, (8 - x.shape[0] % 8) % 8))
        chunks = padded.reshape(-1, 8, 20)
        chunks = chunks.reshape(chunks.shape[0], -1, 20)
        return (chunks @ chunks.mT).flatten(0, 1)[: x.shape[0]]

    program = stepwell.compile(function, (torch.randn(24, 20),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert all(launch.loops.count("?") <= 1 for launch in program._artifact.main.launches)
    for length in (17, 24, 41):
        assert_same(program(x := torch.randn(length, 20)), function(x))


def test_a_size_that_can_only_be_one_is_broadcast():
    def function(x, bias):
        return x + bias[max(0, len(bias) - x.shape[0]) :]

    program = stepwell.compile(
        function, (torch.randn(5, 3), bias := torch.randn(1, 3)), dynamic_shapes=({0: torch.export.Dim.AUTO}, None)
    )
    assert_same(program(x := torch.randn(9, 3), bias), x + bias)


def test_a_huge_window_is_cut_to_its_image():
    def function(x):
        return [
            pool(x, 2560, ceil_mode=True) for pool in (torch.nn.functional.avg_pool2d, torch.nn.functional.max_pool2d)
        ]

    sides = dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    program = stepwell.compile(function, (torch.randn(2, 19, 3, 4),), dynamic_shapes=(sides,))
    assert_same(program(x := torch.randn(2, 19, 7, 5)), function(x))
    assert program.memory(x).scratch < 1 << 20


def test_a_divisor_whose_terms_share_a_factor():
    def function(x):
        batch, length = x.shape
        return x + 1000 % (batch * length - batch * (length % 8) + 8 * batch)

    program = stepwell.compile(function, (torch.ones(2, 11),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    assert_same(program(x := torch.ones(3, 21)), function(x))
