"""The elementwise parts of `nn.LSTMCell` and `nn.GRUCell`, which on a GPU are one operator each.

Each also returns a workspace, which holds what its gradient needs in the layout that PyTorch's kernels give it.
"""

from typing import Any

import torch
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.lstm import cell_gradients
from stepwell.frontends.pytorch.rewrites.registry import aten, rewrites, rewrites_with_shapes, widened


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@rewrites(aten._thnn_fused_lstm_cell.default)
@widened
def _lstm(
    from_input: Tensor,
    from_state: Tensor,
    old_cell: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_state, state_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = (f * old_cell + i * g).contiguous()
    return (o * cell.tanh()).contiguous(), cell, torch.cat([i, f, g, o], 1)


@rewrites(aten._thnn_fused_lstm_cell_backward_impl.default)
def _lstm_backward(of_state: Tensor | None, of_cell: Tensor | None, old_cell: Tensor, *rest: Any) -> Any:
    if of_state is None and of_cell is None:
        return None, None, None
    given = (torch.zeros_like(old_cell) if gradient is None else gradient for gradient in (of_state, of_cell))
    return _lstm_gradients(*given, old_cell, *rest)


@widened
def _lstm_gradients(
    of_state: Tensor, of_cell: Tensor, old_cell: Tensor, cell: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    of_gates, of_old_cell = cell_gradients(workspace.chunk(4, 1), old_cell, cell, of_state, of_cell)
    return of_gates, of_old_cell.contiguous(), of_gates.sum(0) if has_bias else None


@rewrites_with_shapes(aten._thnn_fused_gru_cell.default)
@widened
def _gru(
    from_input: Tensor,
    from_state: Tensor,
    old_state: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, 1)
    state_reset, state_update, state_new = _biased(from_state, state_bias).chunk(3, 1)
    reset, update = (input_reset + state_reset).sigmoid(), (input_update + state_update).sigmoid()
    new = (input_new + reset * state_new).tanh()
    return (new + update * (old_state - new)).contiguous(), torch.cat([reset, update, new, old_state, state_new], 1)


@rewrites_with_shapes(aten._thnn_fused_gru_cell_backward.default)
@widened
def _gru_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, new, old_state, state_new = workspace.chunk(5, 1)
    of_new = gradient * (1 - update) * (1 - new * new)
    of_reset, of_update = of_new * state_new * reset * (1 - reset), gradient * (old_state - new) * update * (1 - update)
    of_gates = [torch.cat([of_reset, of_update, last], 1) for last in (of_new, of_new * reset)]
    return *of_gates, (gradient * update).contiguous(), *(part.sum(0) if has_bias else None for part in of_gates)
