"""Go on from the text of one of our own stages."""

from typing import Any

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.frontends.mlir.source import Source
from stepwell.ir.loops.function import CONSTANTS, MEASURE, PORTS
from stepwell.ir.loops.rewriting import hosts, layers
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir import build, marks
from stepwell.ir.mlir.context import all_operations, name_of
from stepwell.ir.mlir.marks import mark
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.entry import as_dict
from stepwell.to_linalg.builder.torch_types import tensor_type
from stepwell.to_linalg.linalg.convert import DIALECT
from stepwell.to_linalg.linalg.lowering import dtype_of
from stepwell.to_linalg.torch.convert import MEASURED

_WEIGHT = "stepwell.weight"


def resume_dump(source: Source, module: ir.Module) -> None:
    """Prepare a dump to be compiled onward, by naming its inputs and outputs.

    Before the weights are laid out, those that neither the dump nor a file beside it holds become its last inputs.
    """
    stage, step, attributes = mark(module, marks.STAGE), mark(module, marks.PASS), module.operation.attributes
    if stage not in ("input", "linalg", "kernels") or marks.DESCRIPTION in attributes:
        return
    by_name = {name_of(func): func for func in hosts(module)}
    if "main" not in by_name:
        raise InputError(f"{source.name} is a dump of stage `{stage}`, but has no function `main`")
    arguments = [as_dict(argument) for argument in argument_attributes(by_name["main"])]
    weights = [argument for argument in arguments if _WEIGHT in argument]
    missing = weights[: len(weights) - len(attributes.get(CONSTANTS, ()))]
    if missing and not source.has_weights and stage != "kernels" and not step and marks.WEIGHTS not in attributes:
        if layers(module):
            raise InputError(f"{source.name} is the dump of a generator's step, which needs its weights beside it")
        for argument in missing:
            del argument[_WEIGHT]
        by_name["main"].attributes["arg_attrs"] = build.attribute(arguments)
    _number(by_name["main"])


def number_ports(module: ir.Module) -> None:
    """Name the inputs and outputs of a graph from PyTorch, whose signature is otherwise not in its IR."""
    for func in hosts(module):
        if "!torch." in str(func.attributes["function_type"]) and DIALECT not in module.operation.attributes:
            _number(func)


def _number(main: Any) -> None:
    """Keep the ports that `main` states, and give numbered ones to the rest."""
    ports = {kind: list(items) for kind, items in as_dict(main.attributes.get(PORTS, ())).items()}
    measured = {operand for op in all_operations(main) if op.name == MEASURE for operand in op.operands}
    arguments = list(zip(main.regions[0].blocks[0].arguments, argument_attributes(main)))
    symbols = [value for value, own_marks in arguments if "stepwell.range" in own_marks and MEASURED not in own_marks]
    inputs = [
        value.type for value, own_marks in arguments if "stepwell.range" not in own_marks and _WEIGHT not in own_marks
    ]
    numbered: dict[str, list[Any]] = {"symbols": [f"s{n}" for n, value in enumerate(symbols) if value not in measured]}
    for kind, types in (("input", inputs), ("output", main.attributes["function_type"].value.results)):
        stated = [*ports.get(f"{kind}s", ()), *[None] * len(types)]
        numbered[f"{kind}s"] = [_port(f"{kind}_{n}", type, port) for n, (type, port) in enumerate(zip(types, stated))]
    numbered["symbols"][: len(ports.get("symbols", ()))] = ports.get("symbols", ())
    main.attributes[PORTS] = build.attribute(numbered)


def _port(name: str, type: Any, stated: Any) -> dict[str, str]:
    """Name one input or output. Its stated dtype, which knows of signs, is kept unless the type was edited."""
    parsed = tensor_type(type)
    dtype = parsed[1] if parsed else dtype_of(type) or ""
    fitting = [
        spelling for key, spelling in dtypes.NAMES.items() if dtype and dtypes.storage(key) == dtypes.storage(dtype)
    ]
    keeps = stated is not None and stated["dtype"].value in fitting
    return {
        "name": name if stated is None else stated["name"].value,
        "dtype": stated["dtype"].value if keeps else dtypes.NAMES.get(dtype, ""),
    }
