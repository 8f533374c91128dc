"""The operators and the mixed devices that PyTorch hands over only for a GPU, against eager PyTorch on the CPU."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_same, strict
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

import stepwell
from stepwell.frontends.pytorch import decompositions
from stepwell.frontends.pytorch.segment import CompiledSegment

pytestmark = [pytest.mark.hardware, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]
TARGET = "rocm" if torch.version.hip else "cuda"
slow = pytest.mark.slow


def moved(tree, device):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), tree)


def with_gradients(call, model, inputs):
    """A call's results, the model's buffers after it, and the gradients of a fixed random sum of the results."""
    results, generator = pytree.tree_leaves(call(*inputs)), torch.Generator().manual_seed(1)
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    weights = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    gradients = torch.autograd.grad(results, leaves, weights) if torch.is_grad_enabled() else ()
    return moved([x.detach() for x in (*results, *model.buffers(), *gradients)], "cpu")


def check(model, *inputs, dynamic=None):
    """Compare `torch.compile` on the GPU, which may leave nothing to PyTorch, with eager on the CPU."""
    model = model if isinstance(model, nn.Module) else Function(model)
    twin = copy.deepcopy(model).cuda()
    actual = with_gradients(strict(twin, dynamic), twin, moved(inputs, "cuda"))
    assert_same(actual, with_gradients(model, model, inputs))


@torch.no_grad()
def check_whole(model, *inputs):
    program = stepwell.compile(copy.deepcopy(model).cuda(), moved(inputs, "cuda"), TARGET)
    assert_same(moved(program(*moved(inputs, "cuda")), "cpu"), model(*inputs))


def batch_norm():
    norm = nn.BatchNorm2d(5)
    for tensor in (norm.weight.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 1.5)
    return norm


def test_batch_norm_in_eval_mode():
    x = torch.randn(3, 5, 4, 7)
    check_whole(batch_norm().eval(), x)
    check(batch_norm().eval(), x.requires_grad_())


@slow
def test_batch_norm_returns_its_statistics():
    def run(x, mean, variance):
        return torch.ops.aten._native_batch_norm_legit_no_training(x, None, None, mean, variance, 0.1, 0.5)[1:]

    inputs = torch.randn(3, 5, 2), torch.randn(5), torch.rand(5)
    assert_same(moved(strict(run)(*moved(inputs, "cuda")), "cpu"), (inputs[1], (inputs[2] + 0.5).rsqrt()))


@slow
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("operator", [torch.cudnn_batch_norm, torch.miopen_batch_norm], ids=["cuDNN", "MIOpen"])
def test_the_batch_norms_of_the_vendors(operator, is_training, monkeypatch):
    if operator is torch.miopen_batch_norm:  # the table is made as for a build of PyTorch for ROCm
        with monkeypatch.context() as patches:
            patches.setattr(torch.version, "hip", "6.3")
            decompositions._built_in.__wrapped__()
    norm, x = batch_norm().train(is_training), torch.randn(3, 5, 4, 7, requires_grad=True)
    twin = copy.deepcopy(norm).cuda()

    def run(x):
        tensors = twin.weight, twin.bias, twin.running_mean, twin.running_var
        twin.num_batches_tracked.add_(int(is_training))
        return operator(x, *tensors, is_training, 0.1, 1e-5)[0]

    assert_same(with_gradients(strict(run), twin, [moved(x, "cuda")]), with_gradients(norm, norm, [x]))


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return pytree.tree_leaves(self.cell(x[1], self.cell(x[0])))[-1]


@pytest.mark.parametrize("kind", [nn.LSTMCell, pytest.param(nn.GRUCell, marks=slow)])
def test_recurrent_cells(kind):
    check(Unrolled(kind(7, 5)), torch.randn(2, 3, 7, requires_grad=True))


@slow
@pytest.mark.parametrize("cell", [nn.LSTMCell(7, 5), nn.GRUCell(7, 5, bias=False)], ids=["LSTM", "GRU"])
def test_recurrent_cells_with_an_open_batch_and_compiled_whole(cell):
    """PyTorch itself cannot trace an LSTM's cell that has no bias on a GPU."""
    x = torch.randn(2, 3, 7, requires_grad=True)
    check(Unrolled(cell), x, dynamic=True)
    check_whole(Unrolled(cell), x)


@slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_not_traced_as_cudnns(kind):
    model, x = kind(7, 5, bidirectional=True), torch.randn(2, 3, 7)
    check_whole(model.eval(), x)
    with torch._dynamo.config.patch(allow_rnn=True):
        check(model.train(), x)


def attention_inputs(dtype, heads=(3, 3), lengths=(13, 21), features=(16, 16)):
    shapes = [(2, heads[n > 0], lengths[n > 0], features[n > 1]) for n in range(3)]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def attend(kernel, q, k, v, *bias, **options):
    with sdpa_kernel([getattr(SDPBackend, f"{kernel}_ATTENTION")] if q.is_cuda else [SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, *bias, **options)


@slow
def test_the_gradient_of_an_attentions_bias():
    bias = torch.randn(3, 13, 21, requires_grad=True)
    check(lambda *tensors: attend("EFFICIENT", *tensors), *attention_inputs(torch.float32, features=(8, 24)), bias)


@slow
@pytest.mark.parametrize("kernel", ["FLASH", "CUDNN"])
def test_grouped_heads(kernel):
    inputs = attention_inputs(torch.float16, heads=(6, 2), features=(20, 20) if kernel == "FLASH" else (64, 64))
    check(lambda *tensors: attend(kernel, *tensors, enable_gqa=True), *inputs)


@slow
def test_the_flash_kernels_causal_mask_ends_at_the_last_key():
    def run(q, k, v):
        if q.is_cuda:
            return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]
        return F.scaled_dot_product_attention(q, k, v, torch.ones(13, 21, dtype=torch.bool).tril(8))

    check(run, *attention_inputs(torch.float16))


@pytest.mark.parametrize("kernel", ["FLASH", *(pytest.param(name, marks=slow) for name in ("EFFICIENT", "CUDNN"))])
def test_attention_with_dropout_keeps_its_mask_for_the_gradients(kernel):
    """With the identity as its values, an attention returns its weights, which show the mask."""
    heads, seen = (2, 2) if kernel == "EFFICIENT" else (4, 2), torch.ones(32, 32).tril().bool()
    q, k, _ = attention_inputs(torch.float16, heads, (32, 32), (32, 32))
    inputs = q, k, torch.eye(32).half().repeat(2, 2, 1, 1).requires_grad_()
    options = {"is_causal": True, "dropout_p": 0.25, "enable_gqa": heads[0] > 2}
    fast = strict(lambda *tensors: attend(kernel, *tensors, **options), dynamic=kernel == "EFFICIENT")
    actual = with_gradients(fast, nn.Module(), moved(inputs, "cuda"))
    is_kept = actual[0] != 0

    def reference(q, k, v):
        k, v = (x.float().repeat_interleave(heads[0] // 2, 1) for x in (k, v))
        weights = (q.float() @ k.mT / 32**0.5).masked_fill(~seen, -torch.inf).softmax(-1)
        return (weights * is_kept / 0.75 @ v).half()

    assert_same(actual, with_gradients(reference, nn.Module(), inputs))
    assert 0.7 < is_kept[..., seen].float().mean() < 0.8
    assert not torch.equal(fast(*moved(inputs, "cuda")).cpu(), actual[0])


class WithHostTensors(nn.Module):
    """Its plain attributes stay on the CPU when the model moves."""

    def __init__(self):
        super().__init__()
        self.scale, self.positions = torch.tensor(1.5), torch.randn(60_000, 5)

    def forward(self, x):
        mask = torch.ones(600, 600).tril()[: len(x), :5].to(x.device)
        y = x[:, [4, 0, 0, 2, 1]] * self.scale + self.positions[: len(x)].to(x.device) * torch.tensor(0.5)
        return y * mask + torch.tensor([1, 2, 3, 4, 5], device=x.device) + x[torch.arange(len(x)).flip(0)]


def test_constants_and_scalars_on_the_cpu():
    check(WithHostTensors(), torch.randn(3, 5, requires_grad=True))
    check_whole(WithHostTensors(), torch.randn(3, 5))


def test_results_and_inputs_on_either_side():
    def run(x, host, number):
        total = (x.sin().cpu() * host).sum(0)
        return total, total.cuda().cos() * number, host + 1

    fast = strict(run)
    for number in np.float32([2, 3, 4, 5]):  # enough calls to be replayed
        x, host = torch.randn(3, 5, device="cuda"), torch.randn(5)
        assert_same(fast(x, host, number), run(x, host, number))


@slow
def test_a_large_table_on_the_cpu_is_read_there():
    def run(x, table, rows):
        return x.cos() + F.embedding(rows, table).cuda()

    inputs = torch.randn(3, 5, device="cuda"), torch.randn(60_000, 5), torch.tensor([7, 0, 59_999])
    with pytest.warns(UserWarning, match="embedding of a large tensor on device cpu"):
        assert_same(torch.compile(run, backend="stepwell")(*inputs), run(*inputs))


def test_a_result_that_is_asked_for_in_pinned_memory_is_made_by_pytorch():
    def returned(x):
        return x.cos(), torch.ones(4, pin_memory=True)[1:]

    def passed_on(x):
        return x + torch.ones(3, pin_memory=True).to(x.device, non_blocking=True)

    x = torch.randn(3, device="cuda")
    with pytest.warns(UserWarning, match="ones in pinned memory"):
        results = torch.compile(returned, backend="stepwell")(x)
    assert results[1].is_pinned() and not results[1].clone().is_pinned()
    assert_same(results, returned(x))
    with pytest.raises(stepwell.UnsupportedError, match="in pinned memory"):
        stepwell.compile(returned, (x,), TARGET)
    check(passed_on, torch.randn(3, requires_grad=True))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, (3,)) for name in ("arange", "eye", "hann_window")),
        *((name, (0, 1, 3)) for name in ("linspace", "logspace")),
        *((name, (3, 3)) for name in ("tril_indices", "triu_indices")),
    ],
)
@pytest.mark.filterwarnings("ignore:Stepwell cannot compile")  # at some of these, Dynamo itself ends the graph
def test_a_decomposition_does_not_lose_pinned_memory(name, arguments):
    def run(x):
        return x.cos(), getattr(torch, name)(*arguments, pin_memory=True)

    x = torch.randn(3, device="cuda")
    results = torch.compile(run, backend="stepwell")(x)
    assert results[1].is_pinned()
    assert_same(results, run(x))


@torch.no_grad()
def test_an_input_is_updated_where_it_lies(monkeypatch):
    def run(cache, row, position):
        cache.index_copy_(0, position, row)
        return cache.sum(0)

    overwritten, find = [], CompiledSegment._in_place
    monkeypatch.setattr(CompiledSegment, "_in_place", lambda *args: overwritten.extend(find(*args)) or find(*args))
    cache, row, position = torch.randn(9, 5), torch.randn(1, 5), torch.tensor([4])
    inputs = moved((cache, row, position), "cuda")
    assert_same([strict(run)(*inputs).cpu(), inputs[0].cpu()], [run(cache, row, position), cache])
    assert [tensor.data_ptr() for _, tensor in overwritten] == [inputs[0].data_ptr()]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)), requires_grad=True)


def half(*shape):
    return noise(*shape, dtype=torch.float16)


def products_in_f32(a, b, c):
    if not a.is_cuda:
        return (a[0].float() @ b[0].float()), a.float() @ b.float(), 2 * c + 3 * a[0].float() @ b[0].float()
    wide = {"out_dtype": torch.float32}
    return torch.mm(a[0], b[0], **wide), torch.bmm(a, b, **wide), torch.addmm(c, a[0], b[0], beta=2, alpha=3, **wide)


# On a GPU each of these is another operator, or one whose further results have other shapes or types.
OTHERS = {
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=True), noise(2, 3, 5, 4), noise(2, 3, 7, 2)),
    "embedding_bag": (
        lambda table, rows, starts: [F.embedding_bag(rows, table, starts, mode=how) for how in ("sum", "mean", "max")],
        noise(9, 5),
        torch.tensor([3, 0, 8, 3, 1]),
        torch.tensor([0, 2, 2]),
    ),
    "log_sigmoid": (lambda x: F.logsigmoid(x), noise(3, 5)),
    "norms": (
        lambda x, w: (F.layer_norm(x, (6,), w), F.rms_norm(x, (6,), w), F.group_norm(x, 2), F.instance_norm(x)),
        half(3, 4, 6),
        half(6),
    ),
    "softmax_to_f32": (lambda x: (x.softmax(1, torch.float32), x.log_softmax(0, torch.float32)), half(3, 5)),
}


@slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_operators(name):
    check(*OTHERS[name])


@slow
@torch.no_grad()
def test_products_of_halves_in_f32():
    check(products_in_f32, half(2, 5, 16), half(2, 16, 7), noise(7))


def test_a_histogram_of_integers():
    """A mixture of experts counts its tokens so."""

    def run(x):
        return [torch.histc(x, *bins) for bins in ((7, 0, 6), (4, -2, 5), (3,))]

    x = torch.randint(-3, 9, (5, 13), dtype=torch.int32)
    assert_same(moved(strict(run)(x.cuda()), "cpu"), [counts.int() for counts in run(x.double())])


@slow
def test_an_optimizer_whose_counts_are_on_the_cpu():
    model = nn.Linear(5, 3)
    twin = copy.deepcopy(model).cuda()
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in (model, twin)]
    steps = optimizers[0].step, torch.compile(optimizers[1].step, backend="stepwell", options={"strict": True})
    for _ in range(3):
        for ours, theirs in zip(twin.parameters(), model.parameters()):
            theirs.grad = torch.randn_like(theirs)
            ours.grad = theirs.grad.cuda()
        for step in steps:
            step()
    assert_same(moved(list(twin.parameters()), "cpu"), list(model.parameters()))
