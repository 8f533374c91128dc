"""Every family of kernels on awkward shapes, against eager PyTorch on the CPU. Each case is traced once."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_same, compile_here
from torch import nn
from torch.export import Dim

import stepwell
from stepwell.targets import find_target

rand = torch.randn
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Each(nn.Module):
    """Several layers side by side, each on an input of its own."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs)]


def products(dtype):
    """Each operand along and across the depth, in vectors and misaligned; batches, remainders, and a long sum."""

    def run(a, b, c, d, e, f, g):
        return a @ b, (a @ a.T).relu() + 1, b.T @ b, b.T @ a.T, c @ d, c[:, 1:] @ d[1:], e @ e.mT, f @ f.T, g @ g.T

    shapes = (67, 136), (136, 72), (33, 19), (19, 65), (3, 5, 17, 24), (5, 8200), (130, 8)
    return run, tuple(rand(shape).to(dtype) for shape in shapes)


def layers(dtype):
    model = Each(
        nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 24, 3, padding=1)),
        nn.Sequential(nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 3, 1, 2, 2, groups=16), nn.Conv2d(16, 10, 2, groups=2)),
        nn.Sequential(nn.Linear(40, 67), nn.GELU()),
        nn.Linear(200, 7),
    )
    inputs = rand(2, 3, 19, 23), rand(1, 8, 9, 8), rand(2, 9, 40), rand(1, 200)
    return model.to(dtype), tuple(x.to(dtype) for x in inputs)


for _dtype in (torch.float32, torch.float16, torch.bfloat16):
    CASES[f"products_{str(_dtype)[6:]}"] = functools.partial(products, _dtype)
for _dtype in (torch.float32, torch.float16):
    CASES[f"layers_{str(_dtype)[6:]}"] = functools.partial(layers, _dtype)


@case
def other_products():
    def run(a, b, c):
        return a @ a.T, b @ b.T, F.conv1d(F.pad(c, (2, 2), value=1.5), c.permute(2, 1, 0)[:9].contiguous())

    return run, (rand(9, 21).double(), torch.randint(-99, 99, (17, 13), dtype=torch.int32), rand(3, 5, 13))


@case
def rows():
    def run(a, b, c, d):
        norms = F.layer_norm(a, (384,)), F.layer_norm(c.half(), (5, 7)), b.log_softmax(1), c.softmax(-1)
        return *norms, b.sum(), b.double().mean(1), d.amax(1), d.sum(1), (d > 0).all(1), d.to(torch.int8).amin(1)

    return run, (rand(5, 384), rand(3, 4099), rand(11, 5, 7), torch.randint(-(2**40), 2**40, (3, 130)))


@case
def columns():
    def run(a, b):
        return a.sum(0), a.amax(0), a.argmax(0), a.argmin(1), b.mean((0, 2)), b.softmax(0), F.avg_pool1d(b, 3, 2, 1)

    return run, (rand(301, 12), rand(37, 5, 9))


@case
def elementwise():
    def run(a, b, i, empty, one):
        moved = (
            a.T * 2,
            torch.cat([a, b], 1),
            F.pad(a, (1, 2, 3, 0)),
            a[1:, 1:] + b[:-1, :1],
            a[i],
            a.gather(0, i[:, None]),
        )
        small = a > 0, (a * 99).to(torch.int8) * 3, (a.abs() * 50).to(torch.uint8) // 7, a.bfloat16(), (a * 1e-5).half()
        return *moved, *small, i * 2**33 // -5, torch.arange(0, 10**12, 10**11), empty.sum(0), empty + 1, one.exp()

    return run, (rand(13, 12), rand(13, 5), torch.tensor([12, 0, 3]), rand(0, 3), rand(()))


@case
def what_drivers_get_wrong():
    def run(x, i):
        widened = i.long() < 3, i.long().clamp(min=-1), x[i], torch.where(torch.arange(10) < 5, x, 0)
        return *widened, (x + 1e7) - 1e7, x * 1e30 * 1e30 * 1e-30, x * 0, x - x, (x.double() * 1e11).floor()

    return run, (torch.cat([rand(9), torch.tensor([torch.inf])]), torch.tensor([3, -4, 0, 2], dtype=torch.int32))


@case
def many_operands():
    return lambda *xs: (torch.cat(xs), sum(xs)), tuple(rand(3, 5) for _ in range(11))


@case
def expansions():
    def run(a, b, i):
        scattered = b.index_add(0, i, b[:4]), b.half().index_put((i[:3],), b[1].half()), b.scatter(0, i[:3, None], 2.0)
        return a.cumsum(1), b.cumprod(0), (a > 0).cumsum(1), a.round().sort(stable=True)[1], b.topk(2, 0)[0], *scattered

    return run, (rand(3, 517), rand(7, 5), torch.tensor([6, 0, 2, 0]))


@case
def open_sizes():
    def run(a, b):
        return (a @ b).softmax(1), a.half() @ b.half(), F.layer_norm(a.T, a.shape[:1]), a.sum(0), a.cumsum(0), a.T + 1

    m, k, n = Dim("m"), Dim("k"), Dim("n")
    others = [(rand(m, k), rand(k, n)) for m, k, n in ((1, 1, 1), (131, 67, 3))]
    return run, (rand(5, 7), rand(7, 9)), ({0: m, 1: k}, {0: k, 1: n}), *others


@functools.cache
def traced(name):
    torch.manual_seed(0)
    model, inputs, *rest = CASES[name]()
    model = (model if isinstance(model, nn.Module) else Function(model)).eval()
    exported = torch.export.export(model, inputs, dynamic_shapes=rest[0] if rest else None)
    with torch.no_grad():
        return exported, [(given, model(*given)) for given in (inputs, *rest[1:])]


SLOW = ("products_bfloat16", "layers_float16")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES])
def test_kernels_match_eager(name, target):
    exported, calls = traced(name)
    program = stepwell.compile(exported, target=target)
    for inputs, expected in calls:
        assert_same(program(*inputs), expected)


@pytest.mark.emulated("cuda:sm_90", "cuda:sm_90a", "rocm:gfx90a")
def test_large_tiles(target, monkeypatch):
    """A device with one multiprocessor, and only its best matrix instruction, takes them for small products too."""
    small = find_target(target)
    small.gpu = replace(small.gpu, multiprocessors=1, matrix=small.gpu.matrix[-1:])
    compile_here(monkeypatch)
    monkeypatch.setattr("stepwell.driver.workers.lowering.find_target", lambda name: small)

    def run(a, b, c, image, filters):
        return a @ b, b.T @ a.T, a[1:] @ a.T, c @ c.T, a.float() @ b.float(), F.conv2d(image, filters, padding=1)

    shapes = (120, 392), (392, 248), (9, 8200), (1, 9, 11, 13), (60, 9, 3, 3)
    inputs = tuple(rand(shape).to(torch.bfloat16 if len(shape) == 4 else torch.float16) for shape in shapes)
    assert_same(stepwell.compile(run, inputs, target=target)(*inputs), run(*inputs))


@pytest.mark.emulated("rocm:gfx90a")
def test_the_plain_path(target):
    exported, [(inputs, expected)] = traced("layers_float32")
    assert_same(stepwell.compile(exported, target=target, opt_level=0)(*inputs), expected)


UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc".split()
)
UNARY += ["floor", "ceil", "round", "trunc"]


@pytest.mark.emulated("cuda:sm_80")
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=["f32", "f64"]
)
def test_math_functions(dtype, target):
    special = torch.tensor([0, 1, 2, 0.5, 3, 10, 1000, torch.pi, 1e22, 1e-30, torch.inf, torch.nan], dtype=dtype)
    sizes = torch.cat([special, torch.rand(300, dtype=dtype) * 2, torch.logspace(-20, 30, 99), torch.rand(99) * 80])
    x = torch.cat([sizes, -sizes])
    a, b = torch.cat([torch.cartesian_prod(*[torch.cat([special, -special])] * 2), rand(300, 2).to(dtype) * 9]).T

    def run(x, a, b):
        return [getattr(torch, name)(x) for name in UNARY] + [a**b, a.atan2(b), a.fmod(b), a.maximum(b)]

    actual = stepwell.compile(run, (x, a, b), target=target)(x, a, b)
    limits = torch.finfo(dtype)
    for name, got, want in zip(
        [*UNARY, "pow", "atan2", "fmod", "maximum"], actual, run(x.double(), a.double(), b.double())
    ):
        units = 256 if name == "pow" and dtype == torch.float64 else 8
        torch.testing.assert_close(
            got,
            want.to(dtype),
            rtol=units * limits.eps,
            atol=limits.tiny,
            equal_nan=True,
            msg=lambda text: f"{name}: {text}",
        )
