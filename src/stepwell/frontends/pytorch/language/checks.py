"""Check in eager PyTorch that a model goes on from a cache as it should, and that its trace does what it does."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from stepwell.errors import UnsupportedError
from stepwell.frontends.pytorch.language.step import InFloat32, Step
from stepwell.frontends.pytorch.layers import LayerInterpreter

LONG_CHUNK = 24  # the tokens in the longest step that is checked
POSITIONS = LONG_CHUNK + 3  # in a cache for these checks


def _some_ids(vocabulary: int, count: int) -> list[int]:
    return [number * (vocabulary - 1) // (count + 1) for number in range(1, count + 1)]


def _differ(logits: Tensor, expected: Tensor, share: float) -> bool:
    finite = expected.isfinite()
    return bool(finite.any() and not (logits - expected)[finite].abs().max() <= share * expected[finite].abs().max())


def require_state_in_cache(new_step: Callable[[], Step], vocabulary: int, chunk: int) -> None:
    """Check that the cache carries all that tokens leave for the next ones, even while another cache is in use."""
    own, other, ids = new_step(), new_step(), _some_ids(vocabulary, 2 + min(chunk, 2))
    own.read(ids[:2], 0)
    other.read(ids[:1], 0)
    stepped = own.read(ids[2:], 2)
    with InFloat32(own.model):
        whole = own.model(input_ids=torch.tensor([ids]), use_cache=False)[0][0, -1:].float()
    if _differ(stepped, whole, 1e-3):
        raise UnsupportedError(
            f"{type(own.model).__name__} gives other logits from a cache than from all of its tokens at once: "
            "it is not causal, or it keeps state outside the cache"
        )


class TracedStep:
    """A step's exported graph, which runs in eager PyTorch. It must be made before its layers are cut out."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._graph = program, copy.deepcopy(program.graph)

    def require_same(self, new_step: Callable[[], Step], vocabulary: int, chunk: int, context: int) -> None:
        """Compare it with the model. Tracing takes each size for at least 2, and misses a branch on the first token."""
        for counts in ((1, 1), (2, 1, LONG_CHUNK)) if chunk > 1 else ((1, 1, 1),):
            step, position = new_step(), 0
            state: list[Tensor] = []
            for count in counts:
                if position + count > context:
                    break
                ids = _some_ids(vocabulary, count)
                expected = step.read(ids, position)
                state = state or [torch.zeros_like(tensor) for tensor in step.cache.tensors().values()]
                # A key that is all but halfway may round the other way in a narrow cache.
                share = 1e-3 if step.cache.dtype == torch.float32 else 2e-2
                if _differ(self._read(ids, step.lengths_at(position), state), expected, share):
                    raise UnsupportedError(
                        f"the trace of {type(step.model).__name__} differs from the model for {count} tokens at "
                        f"position {position}: its Python code depends on those numbers"
                    )
                position += count

    def _read(self, ids: list[int], lengths: list[int], state: list[Tensor]) -> Tensor:
        program, signature = self._program, self._program.graph_signature
        past = (torch.zeros(length, dtype=torch.int8) for length in lengths)
        given, stored = iter([torch.tensor([ids]), torch.tensor([len(ids) - 1]), *past, *state]), program.state_dict
        inputs: dict[str, Any] = {
            spec.arg.name: next(given)
            if spec.kind == InputKind.USER_INPUT
            else stored.get(str(spec.target), program.constants.get(str(spec.target)))
            for spec in signature.input_specs
        }
        results = list(
            zip(signature.output_specs, LayerInterpreter(program.graph_module, self._graph).run(*inputs.values()))
        )
        for spec, result in results:
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                inputs[str(spec.target)].copy_(result)
        logits: Tensor = next(result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT)
        return logits
