"""Take TOSA and the torch dialect to linalg with upstream's passes."""

from typing import Any

from torch_mlir import ir

from stepwell.errors import CompileError, UnsupportedError
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations, describe, entry_function, position, run_passes
from stepwell.to_linalg.builder.entry import EXAMPLE, mark_ports
from stepwell.to_linalg.linalg.tflite_operators import lower_tflite_operators

UNSIGNED = "stepwell.unsigned"  # on an argument or a result that upstream's passes make signless

_TOSA = (
    "tosa-infer-shapes",
    "tosa-optional-decompositions",
    "tosa-to-scf",
    "tosa-to-linalg-named",
    "tosa-to-linalg",
    "tosa-to-arith{include-apply-rescale=true}",
    "tosa-to-tensor",
)
_ONNX = "torch-onnx-to-torch-backend-pipeline"
_TORCH = "func.func(torch-match-quantized-custom-ops),torchdynamo-export-to-torch-backend-pipeline"


def lower_with_upstream(module: ir.Module, dialect: str) -> None:
    main = entry_function(module)
    if dialect == "tosa":
        lower_tflite_operators(module)
        _fix_dimensions(main)
        _run(module, f"func.func({','.join(_TOSA)})", "cse")  # which drops the shapes that are left unused
    elif dialect == "torch":
        type, unit = main.attributes["function_type"].value, ir.UnitAttr.get()
        for kind, types in (("arg_attrs", type.inputs), ("res_attrs", type.results)):
            mark_ports(main, kind, [{UNSIGNED: unit} if ",ui" in str(port) else {} for port in types])
        _run(module, _ONNX if "torch.onnx_meta.opset_version" in main.attributes else _TORCH)
        _refuse_shifts(module)
        _run(module, "torch-backend-to-linalg-on-tensors-backend-pipeline")


def _run(module: ir.Module, *passes: str) -> None:
    try:
        run_passes(module, *passes)
    except CompileError as error:
        raise UnsupportedError(f"upstream's passes cannot convert this: {describe(error.__context__)}") from None


def _refuse_shifts(module: ir.Module) -> None:
    """Refuse a pad that adds at one end what it cuts from the other, since upstream would drop it."""
    for op in all_operations(module):
        if op.name == "torch.aten.constant_pad_nd" and op.operands[0].type == op.result.type:
            amounts = [amount.owner.attributes.get("value") for amount in op.operands[1].owner.operands]
            if "?" not in str(op.result.type) and any(amount is None or amount.value for amount in amounts):
                raise UnsupportedError(f"{position(op.location)}: a pad that only shifts its operand is not supported")


def _fix_dimensions(main: Any) -> None:
    """Fix the inputs' shapes from the examples, since several of TOSA's conversions take only an open batch."""
    arguments = main.regions[0].blocks[0].arguments
    for argument, marks in zip(arguments, argument_attributes(main)):
        if EXAMPLE in marks and isinstance(argument.type, ir.RankedTensorType):
            fixed = build.shaped_type("tensor", list(marks[EXAMPLE]), str(argument.type.element_type))
            old = argument.type
            argument.set_type(fixed)
            with ir.InsertionPoint.at_block_begin(argument.owner), main.location:
                cast = build.operation("tensor.cast", [argument], [old])
            for use in list(argument.uses):
                if use.owner.operation != cast and not use.owner.operation.name.startswith("tosa."):
                    use.owner.operands[use.operand_number] = cast.result
    results = main.attributes["function_type"].value.results
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([a.type for a in arguments], results))
