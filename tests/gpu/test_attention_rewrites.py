"""PyTorch's kernels for attention on a GPU are rewritten by their schemas. The rewrites run on the CPU too."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same

from stepwell.frontends.pytorch.decompositions import decomposition_table


def call(operator, values, on=None):
    """Returns the results by name. With no device they are the rewrite's."""
    schema = operator._schema
    given = {a.name: values.get(a.name, a.default_value) for a in schema.arguments}
    given = {name: value.to(on) if on and torch.is_tensor(value) else value for name, value in given.items()}
    keywords = {a.name: given.pop(a.name) for a in schema.arguments if a.kwarg_only}
    results = (operator if on else decomposition_table(None)[operator])(*given.values(), **keywords)
    return dict(zip((result.name or number for number, result in enumerate(schema.returns)), results, strict=True))


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_values_and_layouts(kernel):
    forward, backward = (
        getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention{end}").default for end in ("", "_backward")
    )
    q, k, v, gradient = (torch.randn(2, 37, 3, 8).transpose(1, 2).requires_grad_() for _ in range(4))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    values = {
        "query": q,
        "key": k,
        "value": v,
        "is_causal": True,
        "scale": 0.3,
        "dropout_p": 0.0,
        "compute_log_sumexp": True,
    }
    with torch.no_grad():
        results, theirs = call(forward, values), call(forward, values, "meta")
        (output, log_sum, *_), (its_output, its_log_sum, *_) = results.values(), theirs.values()
        assert (output.stride(), log_sum.shape) == (its_output.stride(), its_log_sum.shape)
        values |= {"grad_out": gradient, "grad_out_": gradient, "out": output, "logsumexp": log_sum}
        gradients = list(call(backward, values | {"grad_input_mask": [True] * 3 + [False]}).values())
    assert_same([output, *gradients[:3]], [expected, *torch.autograd.grad(expected, (q, k, v), gradient)])
