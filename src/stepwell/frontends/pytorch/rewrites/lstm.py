"""One direction of one LSTM layer, unrolled over time. PyTorch traces it as an operator of oneDNN's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, rewrites, widened


@dataclass(frozen=True)
class _Step:
    old_state: Tensor
    old_cell: Tensor
    gates: tuple[Tensor, ...]  # input, forget, candidate, output
    cell: Tensor
    state: Tensor


def _unroll(x: Tensor, parameters: tuple[Tensor, ...], reverse: bool, has_biases: bool) -> dict[int, _Step]:
    """Compute the steps, and return them by their time, in the order of running. `x` is `[time, batch, features]`."""
    input_weight, state_weight, input_bias, state_bias, state, cell = parameters
    inputs, steps = F.linear(x, input_weight, input_bias + state_bias if has_biases else None), {}
    state, cell = state.flatten(0, -2), cell.flatten(0, -2)
    for time in range(x.shape[0])[:: -1 if reverse else 1]:
        i, f, g, o = (inputs[time] + F.linear(state, state_weight)).chunk(4, -1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        new_cell = f * cell + i * g
        steps[time] = _Step(state, cell, (i, f, g, o), new_cell, o * new_cell.tanh())
        state, cell = steps[time].state, new_cell
    return steps


def cell_gradients(
    gates: Sequence[Tensor], old_cell: Tensor, cell: Tensor, of_state: Tensor, of_cell: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of one step's gates before their activations, side by side, and of its old cell."""
    (i, f, g, o), squashed = gates, cell.tanh()
    of_cell = of_cell + of_state * o * (1 - squashed * squashed)
    slopes = (g * i * (1 - i), old_cell * f * (1 - f), i * (1 - g * g))
    return torch.cat([*(of_cell * slope for slope in slopes), of_state * squashed * o * (1 - o)], -1), of_cell * f


def _by_time(values: dict[int, Tensor]) -> Tensor:
    return torch.stack([values[time] for time in sorted(values)])


@rewrites(aten.mkldnn_rnn_layer.default)
@widened
def _layer(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Run the layer. The last result, oneDNN's workspace, is empty, since our gradient computes the steps again."""
    parameters, (reverse, _, _, _, _, has_biases, *_) = arguments[:6], arguments[6:]
    steps, shape = _unroll(x, parameters, reverse, has_biases), parameters[-1].shape
    *_, last = steps.values()
    states = _by_time({time: step.state for time, step in steps.items()})
    return states, last.state.view(shape), last.cell.view(shape), x.new_empty(0, dtype=torch.uint8)


@rewrites(aten.mkldnn_rnn_layer_backward.default)
@widened
def _layer_backward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    parameters, results, (reverse, _, _, _, has_biases, *_) = arguments[:6], arguments[6:9], arguments[12:]
    of_states, of_state, of_cell = (
        torch.zeros_like(result) if gradient is None else gradient for result, gradient in zip(results, arguments[9:12])
    )
    steps, of_gates = _unroll(x, parameters, reverse, has_biases), {}
    for time, step in reversed(steps.items()):
        of_state = of_state + of_states[time]
        of_gates[time], of_cell = cell_gradients(step.gates, step.old_cell, step.cell, of_state, of_cell)
        of_state = of_gates[time] @ parameters[1]
    rows = _by_time(of_gates).flatten(0, -2)
    old_states = _by_time({time: step.old_state for time, step in steps.items()})
    of_weights = (rows.T @ operand.flatten(0, 1) for operand in (x, old_states))
    return (rows @ parameters[0]).view(x.shape), *of_weights, rows.sum(0), rows.sum(0), of_state, of_cell
