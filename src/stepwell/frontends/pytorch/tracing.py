"""Trace a source with `torch.export`, down to the operators that have lowerings."""

import importlib
import types
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from stepwell.errors import CompileError, InputError, StepwellError, UnsupportedError
from stepwell.frontends.pytorch import key_values, nodes
from stepwell.frontends.pytorch.arguments import Examples, bind_examples, widen_examples
from stepwell.frontends.pytorch.decompositions import decomposition_table
from stepwell.frontends.pytorch.helper_lines import recording_helper_lines
from stepwell.frontends.pytorch.random_operators import SAMPLING
from stepwell.frontends.pytorch.support import describe
from stepwell.options import Options


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        if isinstance(function, types.FunctionType):  # export records the source lines of frames named `forward` only
            original, code = function, function.__code__.replace(co_name="forward")
            function = types.FunctionType(code, original.__globals__, None, original.__defaults__, original.__closure__)
            function.__kwdefaults__ = original.__kwdefaults__
            function.__dict__.update(original.__dict__)
        self.forward = (lambda *args: function(*args)) if isinstance(function, types.BuiltinFunctionType) else function


def trace(source: Any, example_inputs: Any, options: Options) -> tuple[ExportedProgram, list[str] | None]:
    """Export and decompose a source. Also return the names of its arguments, or None if it was exported already."""
    key_values.register()
    if isinstance(source, Path):
        source = load_exported(source)
    table = decomposition_table(SAMPLING | dict(options.decompositions or {}))  # after loading, which defines operators
    names = None
    if is_loaded := isinstance(source, ExportedProgram):
        if options.dynamic_shapes is not None:
            raise InputError("option 'dynamic_shapes' cannot change a program that is already exported")
    elif not callable(source):
        raise UnsupportedError(
            f"cannot compile a {type(source).__name__}: give a module, a function or an exported program"
        )
    elif example_inputs is None:
        raise InputError("example_inputs are needed to trace a module or a function")
    try:
        with warnings.catch_warnings(), _any_number_of_boxes():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals
            if not isinstance(source, ExportedProgram):
                source = getattr(source, "_orig_mod", source)
                module = source if isinstance(source, torch.nn.Module) else _Function(source)
                examples = bind_examples(module.forward, example_inputs)
                shapes = key_values.spread_shapes(examples, options.dynamic_shapes)
                examples = widen_examples(examples, shapes)
                source, names = _export(module, examples, shapes), examples.names
            _refuse_training(source)
            if is_loaded:
                _restore_guards(source)
            else:  # its symbols have recorded these, and the code that PyTorch writes fails on an argument's fields
                source._guards_code = []
            return _remove_effect_tokens(source.run_decompositions(table)), names
    except StepwellError:
        raise
    except Exception as error:
        if isinstance(error, torch._dynamo.exc.UserError) and "dynamic_shapes" in str(error):
            raise InputError(f"option 'dynamic_shapes' does not fit the model: {error}") from error
        raise CompileError(
            f"PyTorch cannot export this model: {type(error).__name__}: {error}\n"
            'torch.compile(model, backend="stepwell") takes models that cannot be traced whole.'
        ) from error


@contextmanager
def _any_number_of_boxes() -> Iterator[None]:
    """Trace torchvision's `nms` with no least number of results. By itself it promises two, and may keep fewer."""

    def fake(boxes: torch.Tensor, *others: Any) -> torch.Tensor:
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    with ExitStack() as stack:
        if hasattr(torch.ops.torchvision, "nms"):
            library = stack.enter_context(torch.library._scoped_library("torchvision", "FRAGMENT"))
            torch.library.register_fake("torchvision::nms", fake, lib=library)
        yield


def load_exported(path: Path) -> ExportedProgram:
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # defines the operators of a quantized program
    try:
        with path.open("rb") as file:  # as a stream, since PyTorch wants a lower-case extension
            return torch.export.load(file)
    except Exception as error:
        raise InputError(f"cannot read {path} as a program saved by torch.export.save: {error}") from error


def _restore_guards(program: ExportedProgram) -> None:
    """Record a saved program's conditions on shapes again, by running the code that tests them on symbolic inputs."""
    inputs = [nodes.value_of(node) for node in program.graph.find_nodes(op="placeholder")]
    inputs = [
        value for value, spec in zip(inputs, program.graph_signature.input_specs) if spec.kind == InputKind.USER_INPUT
    ]
    if program._guards_code:
        check = getattr(program.module(), "_guards_fn", None)
        if check is None:
            raise UnsupportedError(
                "this program's conditions on shapes cannot be read, since it was saved without example inputs"
            )
        check(*inputs)


def _export(module: torch.nn.Module, examples: Examples, dynamic_shapes: Any) -> ExportedProgram:
    for name, value in zip(examples.names, (*examples.args, *examples.kwargs.values())):
        for leaf in pytree.tree_leaves(value):
            if not isinstance(leaf, torch.Tensor | int | float | str | None):
                raise UnsupportedError(
                    f"input {name!r} holds a {type(leaf).__name__}; inputs are tensors, numbers, strings or None"
                )
    with torch.no_grad(), recording_helper_lines():
        return torch.export.export(module, examples.args, examples.kwargs, dynamic_shapes=dynamic_shapes, strict=False)


def _refuse_training(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        name = nodes.operator_name(node.target)
        if not isinstance(node.target, torch._ops.OpOverload) or not any(
            word in name for word in ("dropout", "batch_norm", "attention", "lstm", "gru", "rnn_")
        ):
            continue
        given = nodes.arguments(node)
        drops = given.get("train", True) and (given.get("p") or given.get("dropout_p") or given.get("dropout"))
        if drops or (given.get("training") and given.get("running_mean") is not None):
            what = describe(node, "dropout" if drops else "batch norm")
            raise UnsupportedError(
                f"{what} is in training mode: call eval() on the model first, or train it under torch.compile"
            )
