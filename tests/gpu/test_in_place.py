"""PyTorch's tensors on a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, strict
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepwell

pytestmark = [pytest.mark.hardware, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]
TARGET = "rocm" if torch.version.hip else "cuda"


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_tensors_select_the_target_and_are_used_on_the_current_stream():
    def model(x, w):
        return ((x @ w).softmax(-1) @ w).relu() + 1

    fast, w = strict(model), torch.randn(64, 64, device="cuda")
    source, x = torch.randn(33, 64, device="cuda"), torch.zeros(33, 64, device="cuda")
    fast(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in range(4):
            torch.cuda._sleep(10**7)  # on any other stream, the kernels would run before the copy
            x.copy_(source * scale)
            assert_same(fast(x, w), model(x, w))


def test_a_misaligned_view_and_an_index_out_of_range():
    fast, x = strict(lambda x, i: x[i] + x.sum()), torch.randn(65, device="cuda")[1:]
    index = torch.tensor([3, 63], device="cuda")
    for _ in range(3):
        assert_same(fast(x, index), x[index] + x.sum())
    with pytest.raises(IndexError):
        fast(x, index.add_(1))


@pytest.mark.slow
def test_training_matches_eager():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(288, 5)).cuda()
    twin, x, labels = copy.deepcopy(model), torch.randn(6, 3, 8, 8, device="cuda"), torch.arange(6, device="cuda") % 5
    with torch.backends.cudnn.flags(enabled=False):  # which the fake GPU cannot run
        F.cross_entropy(model(x), labels).backward()
    F.cross_entropy(strict(twin)(x), labels).backward()
    assert_same(
        [layer.weight.grad for layer in twin if hasattr(layer, "weight")],
        [layer.weight.grad for layer in model if hasattr(layer, "weight")],
    )
    assert_same(twin[1].running_var, model[1].running_var)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_of_pytorchs_attention_kernels(kernel):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(2, 37, -1)

    inputs = [torch.randn(2, 3, 37, 64, device="cuda").half().requires_grad_() for _ in range(3)]
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        results = [strict(attend)(*inputs)]
    results.append(attend(*(x.cpu() for x in inputs)).cuda())
    assert_same(*([result, *torch.autograd.grad(result.sum(), inputs)] for result in results))


@pytest.mark.slow
def test_a_program_takes_tensors_from_either_side_and_frozen_weights_are_prepared():
    model, x = nn.Sequential(nn.Linear(9, 70), nn.ReLU(), nn.Linear(70, 3)).cuda(), torch.randn(5, 9, device="cuda")
    program = stepwell.compile(model, (x,), target=TARGET)
    with torch.no_grad():
        assert_same([program(x), program(x.cpu()), strict(model, freeze=True)(x)], [model(x), model(x).cpu(), model(x)])
        assert_same(stepwell.compile(model, (x,))(x.cpu()), model(x).cpu())
        fast = strict(lambda x: x[x > 0] * 2)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            assert_same(fast(x), x[x > 0] * 2)
