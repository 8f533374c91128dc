"""Complex tensors and Fourier transforms from PyTorch."""

import numpy as np
import pytest
import torch
from helpers import Function, assert_same, check, strict
from torch import fft
from torch.export import Dim

import stepwell
from stepwell.diagnostics.check import check as check_program
from stepwell.driver.compilation import compile_model
from stepwell.driver.workers.lowering import Settings
from stepwell.frontends.sources import import_model
from stepwell.options import Options


def noise(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def test_arithmetic():
    def function(a, b, x):
        sums = a + b, a - 2 * b, 1j - a, a * b, a * x, a / b, a / x, x / a, a * (2 - 3j), a**2, a**b, a.reciprocal()
        return *sums, a.abs(), a.angle(), a.conj() * b, a.conj().imag + 1, a.sgn(), a == b, torch.polar(x.abs(), x)

    check(function, noise(3, 19), noise(19), torch.randn(3, 1))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_functions(dtype):
    names = "exp expm1 log log1p log2 log10 sqrt rsqrt sin cos tan sinh cosh tanh sigmoid".split()
    check(lambda z: [getattr(torch, name)(z) for name in names], noise(37, dtype=dtype), levels=(2,))


def test_division_does_not_overflow():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j])
    torch.testing.assert_close(stepwell.compile(lambda a, b: a / b, (z, z))(z * 2, z), torch.full((2,), 2 + 0j))


def test_views_sums_and_products():
    def function(a, b, x):
        moved = a.mT[1:, ::2], torch.cat([a, x]), a.flip(0).roll(2, 1), a[torch.tensor([2, 0])], a.real, a.imag
        chosen = torch.where(x > 0, a, 1j), torch.nn.functional.pad(a, (1, 2)), a[x > 0], a.to(torch.complex128)
        return *moved, *chosen, a.sum(0), a.mean(), a.cumsum(1), a @ b, a.mH @ a, torch.view_as_real(a) * 2

    check(function, noise(3, 7), noise(7, 5), torch.randn(3, 7))


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(64.0), 1e4 ** -torch.linspace(0, 1, 20))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(-2)


def test_rotary_embedding():
    model, x = Rotary(), torch.randn(2, 9, 3, 40)
    program = check(model, x, dynamic_shapes=({1: Dim("length", max=64)},))
    assert_same(program(y := torch.randn(2, 33, 3, 40)), model(y))
    assert_same(strict(model)(x), model(x))


def test_complex_inputs_and_results_everywhere(tmp_path):
    def function(z):
        return (z * z.mT.conj()).mT

    z = noise(5, 5)
    program = stepwell.compile(function, (z,))
    assert str(program.signature) == "(z: complex64[5, 5]) -> complex64[5, 5]"
    assert_same(program(z.conj()), function(z.conj()))
    assert_same(strict(function)(z.conj()), function(z.conj()))
    program.save(tmp_path / "saved.stepwell")
    np.testing.assert_allclose(
        stepwell.load(tmp_path / "saved.stepwell")(z.numpy()), function(z), atol=1e-5, strict=True
    )
    with pytest.raises(stepwell.InputError, match=r"must have shape \(5, 5\)"):
        program(noise(5, 4))


def test_real_results_of_complex_arguments():
    def function(z):
        made = torch.ones_like(z), torch.ones_like(z, dtype=torch.float64), torch.zeros_like(z, dtype=torch.bool)
        return *made, z.bool(), z.new_full([2], 3, dtype=torch.int32)

    check(function, torch.tensor([0, 1j, 2]))


def test_branch_on_complex_tensors():
    def function(z):
        return torch.cond(z.real.sum() > 0, lambda z: z * 1j, lambda z: z.exp(), (z,))

    program = stepwell.compile(function, (z := noise(4),))
    assert_same((program(z), program(-z)), (function(z), function(-z)))


def test_what_is_not_lowered_is_refused():
    with pytest.raises(stepwell.UnsupportedError, match=r"aten\.cumprod on complex numbers"):
        stepwell.compile(lambda z: z.cumprod(0), (noise(3),))


# One stage, two and three, a prime that is one product, and one that is a convolution, alone and as a factor.
@pytest.mark.parametrize("length", [1, 2, 7, 64, 251, 400, 257, 1042, 6000])
def test_every_kind_of_length(length):
    def function(z, x):
        return fft.fft(z), fft.ifft(z, norm="ortho"), fft.rfft(x), fft.irfft(z, length), fft.fft(x, norm="forward")

    check(function, noise(3, length), torch.randn(3, length), levels=(0, 2) if length in (7, 257) else (2,))


def test_other_dimensions_and_padding():
    def function(z, x):
        several = fft.fftn(z), fft.rfft2(x, dim=(2, 0)), fft.irfftn(z, (4, 9)), fft.hfft(z, dim=1), fft.ihfft(x, dim=0)
        return *several, fft.rfft(x, 100, 1), fft.fftshift(fft.fft(z, 3))

    check(function, noise(5, 6, 7, dtype=torch.complex128), torch.randn(5, 6, 7, dtype=torch.float64), levels=(2,))


def test_open_length():
    def function(z, x):
        return fft.ifft(z), fft.rfft(x)

    length = Dim("length")
    program = stepwell.compile(function, (noise(2, 9), torch.randn(3, 9)), dynamic_shapes=({1: length}, {1: length}))
    for size in (2, 31, 512, 513, 1024, 1025, 3001):
        inputs = noise(2, size), torch.randn(3, size)
        assert_same(program(*inputs), function(*inputs))


def test_a_long_transform_holds_no_large_matrix():
    program = check(fft.rfft, x := torch.randn(1 << 18), levels=(2,))
    assert program.memory(x).weights < 8 * x.nbytes


def test_mel_spectrogram_of_an_open_length():
    filters, window = torch.rand(80, 201), torch.hann_window(400)

    def spectrogram(sound):
        power = torch.stft(sound, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
        logarithm = (filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(logarithm, logarithm.max() - 8) + 4) / 4

    program = stepwell.compile(Function(spectrogram), (torch.randn(2, 4000),), dynamic_shapes=({1: Dim.DYNAMIC},))
    assert_same(program(sound := torch.randn(2, 7777)), spectrogram(sound))


def test_lower_precision_leaves_the_matrices_alone():
    check(fft.rfft, torch.randn(64, 400), levels=(2,), precision="int8")


def test_gradient_through_a_transform():
    def loss(x):
        return fft.irfft(fft.rfft(x) * 1j, 20).pow(2).sum() + fft.fft(x).abs().sum()

    x = torch.randn(3, 20, requires_grad=True)
    assert_same(torch.autograd.grad(strict(loss)(x), x), torch.autograd.grad(loss(x), x))


def test_checking_and_tuning_compare_both_parts():
    z = noise(64, 256)
    model, settings = import_model(lambda z: fft.fft(z), (z,), Options()), Settings("cpu", 2)
    assert check_program(model, settings, compile_model(model, settings), [z.numpy()], 1).agrees
    assert_same(stepwell.compile(lambda z: fft.fft(z), (z,), tune=1)(z), fft.fft(z))


@pytest.mark.vulkan
def test_on_a_gpu():
    check(lambda z, x: (fft.ifft(z * z), fft.rfft(x)), noise(3, 60), torch.randn(3, 400), levels=(2,), target="vulkan")


def test_a_dump_keeps_its_complex_ports(tmp_path):
    stepwell.compile(lambda z: z * 2j, (z := noise(5),), dump_dir=tmp_path)
    for dump in sorted(tmp_path.glob("*.mlir"))[:3]:
        assert_same(stepwell.compile(dump)(z), z * 2j)


def test_a_nan_times_zero_and_a_comparison_with_a_wider_type():
    z = torch.tensor([complex(torch.nan, 1), complex(torch.inf, 0), 0.1, 0.5])
    check(lambda z, x: ((z * 0).isnan(), z == x), z, torch.tensor([0, 0, 0.1, 0.5], dtype=torch.float64))
