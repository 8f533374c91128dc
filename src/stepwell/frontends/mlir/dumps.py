"""Go on from the text of one of our own stages."""

from typing import Any

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.frontends.builder import dtypes
from stepwell.frontends.builder.entry import as_dict
from stepwell.frontends.linalg_dialect.lowering import dtype_of
from stepwell.frontends.torch_dialect.convert import MEASURED, tensor_type
from stepwell.ir import build
from stepwell.ir.context import all_operations
from stepwell.ir.function import CONSTANTS, MEASURE, PORTS
from stepwell.ir.sizes import argument_attributes

_STAGES = ("input", "linalg", "kernels")  # what the runtime must know of a program is read from the last
_WEIGHT = "stepwell.weight"


def resume_dump(name: str, module: ir.Module, callees: dict[str, Any]) -> None:
    """Weights that the dump does not hold become its last inputs."""
    marks = module.operation.attributes
    stage = getattr(marks["stepwell.stage"], "value", None)
    if stage not in _STAGES or "main" not in callees:
        raise InputError(f"{name} is a dump of stage `{stage}`; the dumps that compile are {', '.join(_STAGES)}")
    main, held = callees["main"], len(marks[CONSTANTS]) if CONSTANTS in marks else 0
    arguments = [as_dict(its) for its in argument_attributes(callees.get("prepare", main))]
    weights = [its for its in arguments if _WEIGHT in its]
    missing = weights[: len(weights) - held]
    if missing and stage == "kernels":
        raise InputError(
            f"{name} lacks {len(missing)} of its weights, which are laid out for the kernels by then: "
            "compile the dump of stage `linalg`, which takes them as inputs"
        )
    if missing:
        for its in missing:
            del its[_WEIGHT]
        main.attributes["arg_attrs"] = build.attribute(arguments)
    main.attributes[PORTS] = build.attribute(_ports(main))


def _ports(main: Any) -> dict[str, Any]:
    """The ports that `main` states, and then numbered ones for the rest."""
    ports = {kind: list(items) for kind, items in as_dict(main.attributes.get(PORTS, ())).items()}
    measured = {operand for op in all_operations(main) if op.name == MEASURE for operand in op.operands}
    arguments = list(zip(main.regions[0].blocks[0].arguments, argument_attributes(main)))
    symbols = [value for value, its in arguments if "stepwell.range" in its and MEASURED not in its]
    inputs = [value.type for value, its in arguments if "stepwell.range" not in its and _WEIGHT not in its]
    numbered: dict[str, list[Any]] = {"symbols": [f"s{n}" for n, value in enumerate(symbols) if value not in measured]}
    for kind, types in (("input", inputs), ("output", main.attributes["function_type"].value.results)):
        numbered[f"{kind}s"] = [{"name": f"{kind}_{n}", "dtype": _dtype(type)} for n, type in enumerate(types)]
    return {kind: ports.get(kind, []) + items[len(ports.get(kind, [])) :] for kind, items in numbered.items()}


def _dtype(type: Any) -> str:
    parsed = tensor_type(type)
    return dtypes.NAMES.get(parsed[1] if parsed else dtype_of(type) or "", "")
