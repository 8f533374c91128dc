"""Write an exported model as Python source that needs only PyTorch's operators.

The source is the reference and the eager peer on a machine that may lack the model's library, and whose PyTorch may be
too old to read an exported program's file.
"""

import math
import operator

import torch
from torch.fx import GraphModule, Node

aten, control = torch.ops.aten, torch.ops.higher_order
_PREAMBLE = '''"""One case of a GPU bundle, as PyTorch traced it. This file is generated."""

import operator

import torch

aten = torch.ops.aten


def cond(condition, then, otherwise, operands):
    return (then if condition else otherwise)(*operands)


def while_loop(condition, body, carried, others):
    while condition(*carried, *others):
        carried = body(*carried, *others)
    return carried


def define(device, floats):
    """Return the model, as a function of its weights and inputs. It computes in the type `floats`, if there is one."""
'''
_NAMES = {
    control.cond: "cond",
    control.while_loop: "while_loop",
    aten.view.default: "aten.reshape.default",  # the strides that let it be a view may differ on a GPU
}


def _is_assertion(node):
    return str(node.target).startswith(("aten._assert", "aten.sym_constrain"))


def _name(node):
    return f"{node.name}_"  # which cannot hide a name of the preamble's


def _expression(value):
    if isinstance(value, Node):
        return _name(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_expression, value))}]"
    if isinstance(value, torch.device):
        return "device"
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return f"floats or {value}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, bool | int | float | str | torch.dtype | torch.layout | torch.memory_format | None):
        return repr(value)
    raise ValueError(f"a bundle's reference cannot hold the argument {value!r}")


def _callee(target):
    if target in _NAMES:
        return _NAMES[target]
    if getattr(target, "namespace", None) == "aten":
        return str(target)
    if getattr(operator, target.__name__, None) is target:
        return f"operator.{target.__name__}"
    raise ValueError(f"a bundle's reference cannot call {target}, which is not one of ATen's operators")


def _arguments(node):
    """A call's arguments. Tracing forbids cuDNN, which would slow the eager peer, so it is allowed again."""
    values = list(node.args)
    for number, declared in enumerate(node.target._schema.arguments if hasattr(node.target, "_schema") else ()):
        if declared.name.startswith("cudnn_enable") and number < len(values):
            values[number] = True
    return ", ".join([*map(_expression, values), *(f"{name}={_expression(v)}" for name, v in node.kwargs.items())])


def _function(name, module: GraphModule, parameters):
    """The lines of a function that runs a graph. Each value is dropped after its last use, as a module's would be."""
    nodes = [node for node in module.graph.nodes if node.op != "placeholder" and not _is_assertion(node)]
    last_users = {used: node for node in nodes for used in node.all_input_nodes}
    body = []
    for node in nodes:
        if node.op == "get_attr":
            region = getattr(module, node.target)
            body += _function(_name(node), region, region.graph.find_nodes(op="placeholder"))
        elif node.op == "output":
            body.append(f"return {_expression(node.args[0])}")
        else:
            body.append(f"{_name(node)} = {_callee(node.target)}({_arguments(node)})")
            if dead := [_name(used) for used in node.all_input_nodes if last_users[used] is node]:
                body.append(f"del {', '.join(dead)}")
    return [f"def {name}({', '.join(map(_name, parameters))}):", *(f"    {line}" for line in body)]


def reference_source(module: GraphModule, parameters):
    """The source of a file whose `define` gives the graph as a function. It takes the placeholders in `parameters`."""
    lines = [*_function("forward", module, parameters), "return forward"]
    return "\n".join([_PREAMBLE, *(f"    {line}" for line in lines), ""])
