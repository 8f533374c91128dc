"""One operator of PyTorch's OpInfo database, on one dtype, against eager PyTorch."""

import contextlib
import functools
import warnings

import torch
from torch.utils import _pytree as pytree

import stepwell
from conformance.outcomes import ERROR, NOT_APPLICABLE, NOT_CAPTURED, PASS, UNSUPPORTED, WRONG, first_line

# Relative to each value, and to the largest in its tensor, since sums may be reordered.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
TOLERANCES |= {dtype.to_complex(): TOLERANCES[dtype] for dtype in (torch.float64, torch.float32, torch.float16)}
ORDER_TIES_FREELY = ("argsort", "kthvalue", "median", "nanmedian", "sort", "topk")


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def _is_random(op):
    draws = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    return draws or op.has_nondeterministic_output or "empty" in op.name


def _spread(samples, count):
    return [samples[number * len(samples) // count] for number in range(count)] if len(samples) > count else samples


class _Samples(torch.nn.Module):
    """Several samples as one program, since tracing and compiling cost about as much for one as for all."""

    def __init__(self, op, samples):
        super().__init__()
        self.op, self.samples = op, samples
        self.leaves, self.structure = pytree.tree_flatten([((s.input, *s.args), s.kwargs) for s in samples])
        self.inputs = [leaf.detach() for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return [pytree.tree_leaves(self.op(*a, **k)) for a, k in pytree.tree_unflatten(leaves, self.structure)]

    def fresh_inputs(self):
        return tuple(tensor.clone() for tensor in self.inputs)


def _assert_close(got, want):
    if not isinstance(want, torch.Tensor):
        assert got == want, f"{got} != {want}"
        return
    finite, tolerance = want[want.isfinite()], TOLERANCES.get(want.dtype, 0)
    scale = max(finite.abs().max().item(), 1) if tolerance and finite.numel() else 0
    torch.testing.assert_close(torch.as_tensor(got), want, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True)


def _picks_equal_values(sample, got, want):
    """Whether two tensors of positions differ only in the order of ties, which PyTorch leaves open."""
    x = sample.input
    if sample.kwargs.get("stable") or got.shape != want.shape or want.dtype != torch.int64:
        return False
    for dim in range(x.ndim):
        ours, theirs = (index if index.ndim == x.ndim else index.unsqueeze(dim) for index in (got, want))
        with contextlib.suppress(RuntimeError, IndexError):
            if (
                torch.equal(x.gather(dim, ours), x.gather(dim, theirs))
                and (ours.sort(dim).values.diff(dim=dim) != 0).all()
            ):
                return True
    return False


def _compare(model, actual, expected):
    for number, (sample, ours, theirs) in enumerate(zip(model.samples, actual, expected, strict=True)):
        for position, (got, want) in enumerate(zip(ours, theirs, strict=True)):
            try:
                _assert_close(got, want)
            except AssertionError:
                if model.op.name in ORDER_TIES_FREELY and _picks_equal_values(sample, got, want):
                    continue
                if getattr(want, "dtype", None) not in (torch.float16, torch.bfloat16):
                    raise
                # Some of eager's kernels round at every step. Then the same operator in f32 is the reference.
                wide = [x.float() if x.dtype == want.dtype else x for x in model.fresh_inputs()]
                _assert_close(got, model(*wide)[number][position].to(want.dtype))


def run(name, dtype_name, count, opt_level, target="cpu"):
    """Return the outcome, and a line of detail."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    op, dtype = database()[name], getattr(torch, dtype_name)
    if dtype not in op.supported_dtypes("cpu") or _is_random(op):
        return NOT_APPLICABLE, ""
    try:
        model = _Samples(op, _spread(list(op.sample_inputs("cpu", dtype)), count))
        expected = model(*model.fresh_inputs())
        exported = torch.export.export(model, model.fresh_inputs())
    except Exception as error:
        return NOT_CAPTURED, first_line(error)
    try:
        actual = stepwell.compile(exported, target=target, opt_level=opt_level, threads=1)(*model.fresh_inputs())
    except stepwell.UnsupportedError as error:
        return UNSUPPORTED, first_line(error)
    except Exception as error:
        return ERROR, f"{type(error).__name__}: {error}"
    try:
        _compare(model, actual, expected)
    except AssertionError as error:
        return WRONG, " ".join(str(error).split())
    return PASS, ""


def run_on_one_thread(*arguments):
    torch.set_num_threads(1)
    return run(*arguments)
