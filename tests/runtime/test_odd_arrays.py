"""Arrays whose pointer is not their values: each gives the right result or a clear error, wherever it comes in."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import assert_same, strict
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

import stepwell
from stepwell import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about the rarer kinds
X = torch.arange(35.0).reshape(5, 7) / 9


class Doubled(torch.Tensor):
    """Its values are twice what its memory holds."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        with torch._C._DisableTorchDispatch():
            args = pytree.tree_map_only(cls, lambda tensor: tensor.as_subclass(torch.Tensor) * 2, args)
            return function(*args, **kwargs or {})


def resized(size, tensor=X):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


def freed_view():
    view = torch.ones(6, 7)[1:]
    view.untyped_storage().resize_(0)
    return view


READABLE = {
    "zero": (lambda: torch._efficientzerotensor((5, 7)), X * 0),
    "view of zero": (lambda: torch._efficientzerotensor((6, 7))[1:], X * 0),
    "negative": (lambda: X.clone()._neg_view(), -X),
    "part of a conjugate": (lambda: torch.complex(X * 0, X).conj().imag, -X),
    "expanded": (lambda: torch.ones(()).expand(5, 7), X * 0 + 1),
}
UNREADABLE = {
    "freed": (lambda: resized(0), "needs 140 bytes of memory, but its storage has been resized to 0"),
    "too small": (lambda: resized(136), "resized to 136"),
    "too small, transposed": (lambda: resized(136, X.T.contiguous().T), "resized to 136"),
    "view of freed": (freed_view, "needs 168 bytes"),
    "meta": (lambda: X.to("meta"), "not one on meta"),
    "fake": (lambda: FakeTensorMode().from_tensor(X), "FakeTensor .* no memory"),
    "functional": (lambda: torch._to_functional_tensor(X), "no memory"),
    "wrapper": (lambda: TwoTensor(X, X), "TwoTensor .* no memory"),
    "masked": (lambda: torch.masked.masked_tensor(X, X > 1), "MaskedTensor .* no memory"),
    "sparse": (X.to_sparse, "not a torch.sparse_coo one"),
    "compressed": (X.to_sparse_csr, "not a torch.sparse_csr one"),
    "mkldnn": (X.to_mkldnn, "not a torch._mkldnn one"),
    "nested": (lambda: torch.nested.nested_tensor(list(X)), "not a nested one"),
    "jagged": (lambda: torch.nested.nested_tensor(list(X), layout=torch.jagged), "not a nested one"),
    "quantized": (lambda: torch.quantize_per_tensor(X, 0.1, 0, torch.qint8), "not qint8"),
    "lazy": (nn.UninitializedParameter, "not initialized"),
}


class Scale(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(X.clone(), requires_grad=False)
        torch.utils.swap_tensors(self.weight, torch.Tensor._make_subclass(nn.Parameter, weight))

    def forward(self, x):
        return x * self.weight + 1


def increment(x):
    return x.add_(1) * 2


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    stepwell.compile(lambda x: x + 1, (X,)).save(path := tmp_path_factory.mktemp("odd") / "m.stepwell")
    return stepwell.load(path)


@pytest.fixture(scope="module")
def updating():
    return stepwell.compile(increment, (X,))


def gradient_through(function, gradient, **options):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, gradient, **options)[0]


@pytest.mark.parametrize("kind", READABLE)
def test_a_readable_tensor_gives_its_values(program, kind):
    make, values = READABLE[kind]
    assert_same(program(make()), values + 1)
    assert_same(torch.compile(lambda x: x + 1, backend="stepwell")(make()), values + 1)
    assert_same(gradient_through(strict(lambda x: x * x), make()), 2 * X * values)
    assert_same(stepwell.compile(lambda x: x + 1, (make(),))(make()), values + 1)
    assert_same(stepwell.compile(Scale(make()), (X,))(X), X * values + 1)
    for freeze in (False, True):
        assert_same(torch.compile(Scale(make()), backend="stepwell", options={"freeze": freeze})(X), X * values + 1)


def test_a_subclass_is_asked_for_its_values(program):
    assert_same(program(torch.Tensor._make_subclass(Doubled, X)), 2 * X + 1)


def test_the_gradient_of_a_step_function_has_no_storage():
    x = X.clone().requires_grad_()
    strict(lambda x: x.exp())(x).sgn().sum().backward()
    assert_same(x.grad, X * 0)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_input_is_named(program, updating, kind):
    make, message = UNREADABLE[kind]
    for compiled in (program, updating):
        with pytest.raises(InputError, match=f"input 'x' .*{message}"):
            compiled(make())
    assert_same(program(X), X + 1)


@pytest.mark.parametrize("kind", ["freed", "too small", "view of freed", "fake", "wrapper"])
def test_an_unreadable_weight_is_named(kind):
    model = Scale(X)
    del model.weight
    model.register_buffer("weight", UNREADABLE[kind][0]())
    with pytest.raises(stepwell.StepwellError, match="weight"):
        stepwell.compile(model, (X,))


@pytest.mark.parametrize("freeze", [False, True])
def test_storage_that_is_freed_between_calls(freeze):
    model, x = Scale(X.clone()), X.clone()
    fast = strict(model, freeze=freeze)
    for tensor in (x, model.weight):
        assert_same(fast(x), X * X + 1)
        tensor.data = resized(0)
        with pytest.raises(InputError, match="resized to 0"):
            fast(x)
        tensor.data = X.clone()


def test_a_gradient_that_cannot_be_read():
    fast = strict(lambda x: x * x)
    with pytest.raises(InputError, match="resized to 136"):
        gradient_through(fast, resized(136))
    with pytest.raises(InputError, match="under vmap"):
        gradient_through(fast, torch.ones(3, 5, 7), is_grads_batched=True)


def test_updates_in_place(updating):
    for compiled in (updating, torch.compile(increment, backend="stepwell")):
        assert_same(compiled(negated := X.clone()._neg_view()), (1 - X) * 2)
        assert_same(negated.resolve_neg(), 1 - X)
    with pytest.raises(InputError, match="must be writable"):
        updating(torch._efficientzerotensor((5, 7)))
    updating(swapped := X.numpy().astype(X.numpy().dtype.newbyteorder()))
    np.testing.assert_array_equal(swapped, X + 1)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize, torch.func.jacrev, torch.func.jacfwd])
def test_a_program_under_a_transform(program, transform):
    x = torch.stack([X, X]) if transform is torch.vmap else X
    with pytest.raises(InputError, match="being transformed"):
        transform(lambda x: program(x))(x)


def test_real_inputs_while_results_would_be_fake(program):
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(InputError, match="while PyTorch is tracing"):
        program(X)


def test_other_frameworks_arrays(program):
    x = X.numpy()
    np.testing.assert_array_equal(program(np.ma.array(x, mask=False)), x + 1)
    with pytest.raises(InputError, match="'x' has masked elements"):
        program(np.ma.masked_greater(x, 1))
    (deleted := jnp.array(x)).delete()
    with pytest.raises(InputError, match="'x' is a JAX array that has been deleted"):
        program(deleted)
