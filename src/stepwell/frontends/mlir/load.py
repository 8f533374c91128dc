"""Make a module that the pipeline takes from a file: find its entry point, its dialect and its inputs' names."""

from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.mlir.dumps import resume_dump
from stepwell.frontends.mlir.limits import check_limits
from stepwell.frontends.mlir.parse import parse
from stepwell.frontends.mlir.scalar_function import wrap_scalar_function
from stepwell.frontends.mlir.source import Source
from stepwell.frontends.model import example_shapes
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations, functions, name_of, position
from stepwell.ir.mlir.marks import DESCRIPTION, STAGE
from stepwell.ir.written.kernels import body_of, operations_in
from stepwell.ir.written.scripts import ENTRY_NAME, put_script, take_script
from stepwell.to_linalg.builder.entry import EXAMPLE, NAME, as_dict, mark_ports
from stepwell.to_linalg.builder.torch_types import tensor_type
from stepwell.to_linalg.linalg.convert import DIALECT
from stepwell.to_linalg.stablehlo.convert import DIALECTS

_SAVED_MODEL_NAME = "tf_saved_model.index_path"


def load_module(source: Source) -> ir.Module:
    module, operations = parse(source)
    if (script := take_script(module)) is None:
        return _prepared(source, module, operations)
    _lift_only_module(module)
    put_script(_prepared(source, module, all_operations(module)), script)
    return module


def _lift_only_module(module: ir.Module) -> None:
    """Move up the functions of a file that has them in one module, with its script in another beside that."""
    operations = operations_in(module.body)
    if [op.name for op in operations] == ["builtin.module"]:
        for op in operations_in(body_of(operations[0])):
            module.body.append(op)
        operations[0].erase()


def _prepared(source: Source, module: ir.Module, operations: list[Any]) -> ir.Module:
    callees = {name_of(func): func for func in functions(module)}
    marks = module.operation.attributes
    written = [op for op in module.body.operations if op.operation.name == "llvm.func"]
    if written and not callees and DESCRIPTION not in marks:
        main = _entry_point(source.name, module, {name_of(func): func for func in written})
        wrap_scalar_function(module, main)
    if STAGE in marks:
        resume_dump(source, module)
        return module
    main = _entry_point(source.name, module, callees)
    check_limits(main, callees, operations)
    if len(main.regions[0].blocks) != 1:
        raise UnsupportedError(f"{position(main.location)}: control flow must be in regions, not between blocks")
    _mark_ports(source, main)
    dialects = {op.name.partition(".")[0] for op in operations}
    if "!torch." in str(main.attributes["function_type"]):
        dialects.add("torch")
    if dialects.isdisjoint(DIALECTS):
        marks[DIALECT] = build.attribute(next((name for name in ("torch", "tosa") if name in dialects), "linalg"))
    return module


def _entry_point(name: str, module: ir.Module, callees: dict[str, Any]) -> Any:
    """Return the function `main`, or else the only public function, which is renamed to `main`."""
    defined = {key: func for key, func in callees.items() if len(func.regions[0].blocks)}
    if "main" in defined:
        return defined["main"]
    public = [key for key, func in defined.items() if _is_public(func)]
    if len(public) != 1 or "main" in callees:
        problem = f"has the public functions {', '.join(public)}" if public else "has no public function"
        raise InputError(f"{name} {problem}: it needs just one, or one that is named `main`")
    ir.SymbolTable.replace_all_symbol_uses(public[0], "main", module.operation)
    ir.SymbolTable.set_symbol_name(defined[public[0]], "main")
    module.operation.attributes[ENTRY_NAME] = build.attribute(public[0])
    callees["main"] = callees.pop(public[0])
    return callees["main"]


def _is_public(func: Any) -> bool:
    is_local = str(func.attributes.get("linkage")) in ("#llvm.linkage<internal>", "#llvm.linkage<private>")
    return not is_local and getattr(func.attributes.get("sym_visibility"), "value", "public") == "public"


def _names(ports: list[Any], default: str) -> list[str]:
    paths = (as_dict(marks).get(_SAVED_MODEL_NAME, ()) for marks in ports)
    stated = [
        marks[NAME].value if NAME in marks else "_".join(str(p.value) for p in path)
        for marks, path in zip(ports, paths)
    ]
    return [name if name and stated.count(name) == 1 else f"{default}_{number}" for number, name in enumerate(stated)]


def _mark_ports(source: Source, main: Any) -> None:
    type = main.attributes["function_type"].value
    results = list(main.attributes["res_attrs"]) if "res_attrs" in main.attributes else [{}] * len(type.results)
    names = _names(argument_attributes(main), "input")
    mark_ports(main, "arg_attrs", [{NAME: name} for name in names])
    mark_ports(main, "res_attrs", [{NAME: name} for name in _names(results, "output")])
    if source.shapes is not None:
        if isinstance(source.shapes, dict):
            examples: Any = {name: np.broadcast_to(0, shape) for name, shape in source.shapes.items()}
        else:
            examples = [np.broadcast_to(0, shape) for shape in source.shapes]
        shapes = example_shapes(examples, names)
        for name, input_type in zip(names, type.inputs):
            dims = (
                input_type.shape
                if isinstance(input_type, ir.RankedTensorType | ir.MemRefType)
                else (tensor_type(input_type) or ([], ""))[0]
            )
            if len(dims) != len(shapes[name]) or any(
                a not in (b, None, build.DYNAMIC) for a, b in zip(dims, shapes[name])
            ):
                raise InputError(f"the example of input {name!r} has shape {shapes[name]}, which is not a {input_type}")
        mark_ports(main, "arg_attrs", [{EXAMPLE: ir.DenseI64ArrayAttr.get(shapes[name])} for name in names])
