"""Import a whole model for `stepwell.compile`."""

import math
import operator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from stepwell.errors import CompileError, StepwellError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.frontends.pytorch import key_values, nodes, support, symbolic
from stepwell.frontends.pytorch.arguments import describe_parameters
from stepwell.frontends.pytorch.computed_sizes import ComputedSizes
from stepwell.frontends.pytorch.importer import Port, Ranges, Subgraph, import_graph, ranges_in
from stepwell.frontends.pytorch.layers import ENTER_LAYER, cut_layers
from stepwell.frontends.pytorch.results import describe_results
from stepwell.frontends.pytorch.tracing import trace
from stepwell.ir.loops.function import WRITES_EARLY
from stepwell.options import Options
from stepwell.runtime.signature import Signature, Symbol, TensorSpec

_DEQUANTIZE = "quantized_decomposed.dequantize_per_channel.default"


def import_model(source: Any, example_inputs: Any, options: Options) -> Model:
    program, names = trace(source, example_inputs, options)
    try:
        return import_exported(program, names, options)
    except StepwellError:
        raise
    except Exception as error:  # PyTorch runs the model's own classes to put its arguments and results together
        raise CompileError(f"the exported model cannot be imported: {type(error).__name__}: {error}") from error


def import_exported(
    program: ExportedProgram, names: list[str] | None, options: Options, writes_early: bool = False
) -> Model:
    """Import what `trace` gives. With `writes_early`, a call that fails may leave its updated inputs half written."""
    placeholders = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
    results = list(zip(program.graph.output_node().args[0], program.graph_signature.output_specs))
    given = [node for node, spec in placeholders.items() if spec.kind == InputKind.USER_INPUT]
    inputs = [node for node in given if isinstance(nodes.value_of(node), torch.Tensor)]
    returned = [result for result, spec in results if spec.kind == OutputKind.USER_OUTPUT]

    by_name = {spec.target or spec.arg.name: node for node, spec in placeholders.items()}
    updates = {
        by_name[spec.target]: result for result, spec in results if spec.target and spec.kind != OutputKind.USER_OUTPUT
    }
    # A static cache comes back as it was passed in, since to return a new one would copy it in every step.
    in_cache = key_values.in_static_cache(program.call_spec.out_spec)
    if len(in_cache) != len(returned):
        raise UnsupportedError("the model returns a tensor subclass that wraps other tensors, as an input or weight is")
    new_values = {new: number for number, (old, new) in enumerate(updates.items()) if old in inputs}
    same = {n: new_values[result] for n, result in enumerate(returned) if in_cache[n] and result in new_values}
    made = [
        n for n, result in enumerate(returned) if isinstance(nodes.value_of(result), torch.Tensor) and n not in same
    ]
    outputs = [returned[n] for n in made]
    numbers = {n: number for number, n in enumerate(made)} | {n: len(made) + number for n, number in same.items()}
    values = {**program.state_dict, **program.constants}
    if objects := [type(value).__name__ for value in values.values() if not isinstance(value, torch.Tensor)]:
        raise UnsupportedError(f"the model holds a {objects[0]}, and only tensors can be compiled in")
    _drop_zero_points({n: values[spec.target] for n, spec in placeholders.items() if spec.target and n not in updates})
    stored = {
        node: values[spec.target]
        for node, spec in placeholders.items()
        if spec.target and (node.users or node in updates)
    }
    state = [node for node in stored if node in updates]
    weights, tied = _untie({node: value for node, value in stored.items() if node not in updates})

    args, kwargs = pytree.tree_unflatten(
        [_example(node, placeholders[node]) for node in given], program.call_spec.in_spec
    )
    names = names or _argument_names(program, len(args), list(kwargs))
    parameters, tensor_names = describe_parameters(names, [*args, *kwargs.values()])
    symbols = _symbols(program, inputs, options.dynamic_shapes)
    body, measured = _body(program, symbols)
    if not {*symbols, *measured}.issuperset(nodes.symbols_in([nodes.value_of(result) for result in returned])):
        raise UnsupportedError("the model returns a Python float that it reads from a tensor; return the tensor")
    for node, name in (*zip(inputs, tensor_names), *((node, placeholders[node].target) for node in stored)):
        if reason := support.tensor_obstacle(nodes.value_of(node)):
            raise UnsupportedError(f"Stepwell cannot compile a model that works {reason}, as {name!r} is")

    conditions = _conditions(inputs, symbols, tensor_names)
    computed = ComputedSizes(symbols, body, (condition for condition, _ in conditions))
    leaves, sizes = [nodes.value_of(result) for result in returned], [*symbols, *computed.ranges, *measured]
    structure, assemble = describe_results(leaves, numbers, program.call_spec.out_spec, sizes)
    signature = Signature(
        parameters,
        structure,
        tuple(map(_spec, tensor_names, inputs)),
        tuple(_spec(f"output_{number}", node) for number, node in enumerate(outputs)),
        tuple(symbols.values()),
        computed.sizes,
        tuple(_spec(placeholders[node].target, node) for node in state),
        tuple((inputs + state).index(node) for node in updates),
        assemble,
        is_random=any(map(support.is_random, body)),
    )
    ranges = {key: (symbol.low, symbol.high) for key, symbol in symbols.items()} | computed.ranges
    entering, fixed, leaving = (
        list(map(Port, part)) for part in (inputs + state, weights, [*outputs, *updates.values()])
    )
    pairs = list(enumerate(signature.updated, len(outputs)))
    layers, in_layers = cut_layers(program.graph, {*weights, *tied}, symbols)
    body = [node for node in body if node not in in_layers]
    main = Subgraph(entering, fixed, body, leaving, tied, conditions, pairs, [WRITES_EARLY] * writes_early)
    bytecode = import_graph(ranges, measured, {"main": main, **layers}, names_layers=True)
    return Model(
        bytecode,
        [nodes.as_bytes(stored[node], placeholders[node].target) for node in weights],
        [nodes.as_bytes(stored[node], placeholders[node].target) for node in state],
        signature,
        is_whole=True,
        weight_names=tuple(repr(placeholders[node].target) for node in weights),
    )


def _drop_zero_points(weights: dict[Node, Any]) -> None:
    """Leave out each channel's zero points where they are all 0, which spares a product of integers a second sum."""
    for node, value in weights.items():
        for user in list(node.users):
            is_zero_points = str(user.target) == _DEQUANTIZE and user.args[2:3] == (node,)
            if is_zero_points and not value.any():
                user.update_arg(2, None)


def _example(node: Node, spec: Any) -> Any:
    value = nodes.value_of(node)
    if isinstance(value, nodes.SYMBOLIC):
        raise UnsupportedError(
            f"input {node.name!r} is a dynamic number; pass it as a tensor, or take it from a tensor's shape"
        )
    return value if isinstance(value, torch.Tensor) else spec.arg.value


def _argument_names(program: ExportedProgram, positional: int, keywords: list[str]) -> list[str]:
    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    return [
        *(recorded[:positional] if len(recorded) >= positional else (f"args_{n}" for n in range(positional))),
        *keywords,
    ]


def _untie(stored: dict[Node, torch.Tensor]) -> tuple[list[Node], dict[Node, Node]]:
    """Return the distinct weights, and the one that each other is tied to.

    Export lists a tied weight under each of its names.
    """
    first: dict[Any, Node] = {}
    owners = {
        node: first.setdefault((t.data_ptr(), t.dtype, t.shape, t.stride()), node)
        for node, t in stored.items()
        if not support.tensor_obstacle(t)
    }
    return list(first.values()), {node: owner for node, owner in owners.items() if owner is not node}


def _spec(name: str, node: Node) -> TensorSpec:
    tensor = nodes.value_of(node)
    shape = tuple(
        size if isinstance(size, int) else int(e) if (e := size.node.expr).is_Integer else str(e)
        for size in tensor.shape
    )
    return TensorSpec(name, str(tensor.dtype).removeprefix("torch."), shape)


def _symbols(program: ExportedProgram, inputs: list[Node], dynamic_shapes: Any) -> dict[Any, Symbol]:
    stated = {getattr(leaf, "min", None) for leaf in pytree.tree_leaves(dynamic_shapes)}
    symbols: dict[Any, Symbol] = {}
    for number, node in enumerate(inputs):
        for dim, size in enumerate(nodes.value_of(node).shape):
            expr = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
            if len(expr.free_symbols) != 1 or (key := next(iter(expr.free_symbols))) in symbols:
                continue
            offset, scale = expr.subs(key, 0), expr.coeff(key)
            if scale.is_Integer and scale > 0 and expr == scale * key + offset:
                low, high = symbolic.bounds(program.range_constraints.get(key) or size.node.shape_env.bound_sympy(key))
                # Tracing records a size as at least 2 unless told otherwise. What relies on that is checked on entry.
                low = 0 if low == 2 and 2 not in stated and offset >= 0 else max(low, 0)
                symbols[key] = Symbol(
                    str(key), low, high if high < 2**62 else math.inf, number, dim, int(scale), int(offset)
                )
    return symbols


def _conditions(inputs: list[Node], symbols: dict[Any, Symbol], names: list[str]) -> list[tuple[Any, str]]:
    """The conditions that tracing assumed of the open sizes, such as which way a branch goes, each with its message."""
    if not symbols:
        return []
    first = next(iter(symbols.values()))
    shape_env = nodes.value_of(inputs[first.input]).shape[first.dim].node.shape_env
    # Retracing a saved program asks whether sizes are 0 or 1, for the sake of strides, which mean nothing here.
    usual = {key: ValueRanges(2, int_oo) for key in symbols}
    conditions = []
    for guard in dict.fromkeys(shape_env.replace(guard.expr) for guard in shape_env.guards):
        if guard.free_symbols <= symbols.keys() and bound_sympy(guard, usual).lower is not sympy.true:
            legend = ", ".join(
                f"{key} from dimension {symbols[key].dim} of {names[symbols[key].input]!r}"
                for key in sorted(guard.free_symbols, key=str)
            )
            try:
                conditions.append(
                    (
                        symbolic.translate_expression(guard, bool, shape_env),
                        f"the model was traced for {guard}, with {legend}",
                    )
                )
            except NotImplementedError:
                raise UnsupportedError(
                    f"the model was traced for {guard}, which cannot be checked; fix the size of {legend}"
                ) from None
    return conditions


def _body(program: ExportedProgram, symbols: dict[Any, Symbol]) -> tuple[list[Node], Ranges]:
    """The nodes to compile, and the ranges of the integers that they compute from data."""
    body, known, obstacles = list(filter(support.does_work, program.graph.nodes)), set(symbols), {}
    for node in body:
        if node.target not in (operator.getitem, ENTER_LAYER) and (obstacle := support.obstacle(node, known)):
            obstacles[node] = obstacle
        known.update(nodes.symbols_in(nodes.value_of(node)))
    if obstacles:
        raise support.refuse(obstacles, 'use torch.compile(model, backend="stepwell"), which runs it in PyTorch')
    return body, {symbol: bounds for symbol, bounds in ranges_in(body).items() if symbol not in symbols}
