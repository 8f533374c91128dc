import warnings

import pytest
import torch
from helpers import assert_same, strict
from torch import nn

from stepwell import InputError, UnsupportedError


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(72, 5)).eval()


@torch.no_grad()
def test_live_weights_see_any_edit():
    model, x = network(), torch.randn(2, 3, 5, 5)
    compiled = strict(model)
    for _ in range(2):
        assert_same(compiled(x), model(x))
        for parameter in model.parameters():
            parameter.data.mul_(1.5)


def test_frozen_weights_are_prepared_again_after_a_change():
    model, x = network(), torch.randn(2, 3, 5, 5)
    compiled = strict(model, freeze=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    def by_hand():
        model(x).sum().backward()
        model[0].weight.data -= model[0].weight.grad

    changes = [
        lambda: None,
        lambda: model[0].weight.detach().mul_(2),
        lambda: setattr(model[4].weight, "data", torch.randn(5, 72)),
        lambda: model.load_state_dict(network().state_dict()),
        by_hand,
        optimizer.step,
        lambda: (model.train()(x * 3), model.eval()),
    ]
    for change in changes:
        change()
        with torch.no_grad():
            assert_same(compiled(x), model(x))


@torch.no_grad()
def test_frozen_weights_are_kept_for_each_instance():
    first, second, x = network(), network(), torch.randn(2, 3, 5, 5)
    expected = {model: model(x) for model in (first, second)}
    compiled = {model: strict(model, freeze=True) for model in (first, second)}
    for _ in range(2):
        for model in (first, second):
            assert_same(compiled[model](x), expected[model])
            model[0].weight.data.zero_()  # unseen, which shows that nothing was prepared again


def test_freezing_under_inference_mode():
    with torch.inference_mode():
        model, x = network(), torch.randn(2, 3, 5, 5)
        compiled = strict(model, freeze=True)
        for _ in range(2):
            assert_same(compiled(x), model(x))
            model.load_state_dict(network().state_dict())


@pytest.mark.filterwarnings("ignore:Stepwell cannot compile")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + (-(len(x) // -n)) + len(x) % -n,
        lambda x, n: x + (n * 6364136223846793005 + 1) % 1000003,
        lambda x, n: torch.fft.rfft(x).conj().imag * 2,
    ],
)
def test_what_compiled_code_would_get_wrong_runs_in_pytorch(function):
    x = torch.randn(6)
    assert_same(torch.compile(function, backend="stepwell", dynamic=True)(x, 4), function(x, 4))


def mixed(x):
    y = torch.linalg.matrix_exp((x * 0.1).T)
    return torch.special.airy_ai(y.abs() + 2).T + y + x


def test_unsupported_operators_run_in_pytorch_with_one_warning():
    x = torch.randn(4, 4)
    compiled = torch.compile(mixed, backend="stepwell")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(compiled(x), mixed(x))
    (message,) = (str(warning.message) for warning in caught if "Stepwell" in str(warning.message))
    assert "linalg_matrix_exp at " in message
    assert "airy_ai" in message
    assert "test_backend.py" in message
    assert "aten.add" not in message


def test_strict_refuses():
    with pytest.raises(UnsupportedError, match="linalg_matrix_exp"):
        strict(mixed)(torch.randn(4, 4))


def test_unknown_option():
    with pytest.raises(InputError, match="unknown option 'frozen'"):
        strict(lambda x: x + 1, frozen=True)(torch.randn(4))


def test_views_strides_and_mutation_are_as_in_eager():
    def function(x, y):
        y[1:].mul_(2)
        z = x + 1
        return x[:, 1], z, z.permute(1, 0, 3, 2)[1:], y.sum()

    x, y = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.randn(4, 6)[:, ::2]
    twin = y.clone()
    actual, expected = strict(function)(x, y), function(x, twin)
    assert_same((actual, y), (expected, twin))
    assert [t.stride() for t in actual] == [t.stride() for t in expected]
    assert actual[0].data_ptr() == expected[0].data_ptr()
    assert actual[2]._base is actual[1]


@torch.no_grad()
def test_open_sizes_need_one_graph():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2), nn.Softmax(-1))
    compiled = strict(model, dynamic=True)
    compiled(torch.randn(2, 3, 12, 14))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((5, 3, 17, 31), (2, 3, 64, 9)):
            x = torch.randn(shape)
            assert_same(compiled(x), model(x))


def test_failed_check_is_the_built_in_exception():
    lookup = strict(torch.nn.functional.embedding)
    with pytest.raises(IndexError, match="out of range for size 5"):
        lookup(torch.tensor([1, 5]), torch.ones(5, 2))
    assert lookup(torch.tensor([1, 4]), torch.ones(5, 2)).sum() == 4
