"""Make a self-contained StableHLO module: named arguments and results, and weights as constants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.export.code import Array, Code, constant, convert, emit, reinterpret, tensor_type
from stepwell.export.operations import drop_checks, write_body
from stepwell.export.own import embed_weights, is_stablehlo_alone
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import Function
from stepwell.ir.loops.poly import Atom
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import run_passes
from stepwell.ir.stage import Stage
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.signature import TensorSpec

STABLEHLO = "stablehlo"
_LEGAL = Stage(STABLEHLO, [], ("func", "stablehlo"))
_DECOMPOSE = "func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo)"


@dataclass(frozen=True)
class Interface:
    """The names, dtypes and weights of a model, which its IR does not hold."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    weights: Sequence[Bytes]


def stablehlo_text(module: ir.Module, interface: Interface) -> str:
    """Print a module as self-contained StableHLO. It must be in StableHLO already, or at the `linalg` stage."""
    if is_stablehlo_alone(module):
        embed_weights(module, interface.weights)
    else:
        module = _converted(read(hosts(module)[0]), interface)
    _LEGAL.check(module)
    return str(module.operation.get_asm(assume_verified=True))


def _converted(main: Function, interface: Interface) -> ir.Module:
    for spec in (*interface.inputs, *interface.outputs):
        if spec.dtype.startswith("complex"):
            raise UnsupportedError(f"cannot export the complex tensor {spec.name!r} as StableHLO; use its real view")
    drop_checks(main)
    code = Code(ir.Module.create())
    with ir.InsertionPoint(code.module.body):
        _write_main(code, main, interface)
    run_passes(code.module, _DECOMPOSE, "reconcile-unrealized-casts", "cse")
    return code.module


def _declared(type: str, spec: TensorSpec) -> str:
    return f"u{type}" if spec.dtype.startswith("uint") else type


def _marks(spec: TensorSpec) -> dict[str, Any]:
    dims = [size for size in spec.shape if isinstance(size, str)]
    return {"stepwell.name": spec.name, **({"stepwell.dims": dims} if dims else {})}


def _write_main(code: Code, main: Function, interface: Interface) -> None:
    inputs, weights = main.inputs[: len(interface.inputs)], main.inputs[len(interface.inputs) :]
    taken = [_declared(tensor.type, spec) for tensor, spec in zip(inputs, interface.inputs)]
    given = [_declared(view.tensor.type, spec) for view, spec in zip(main.outputs, interface.outputs, strict=True)]
    types = [tensor_type(tensor.shape, type) for tensor, type in zip(inputs, taken)]
    func = build.function(
        "main",
        types,
        [tensor_type(view.shape, type) for view, type in zip(main.outputs, given)],
        arg_attrs=list(map(_marks, interface.inputs)),
        res_attrs=[{"stepwell.name": spec.name} for spec in interface.outputs],
    )
    with build.block(func.regions[0], types) as values:
        for tensor, value, type in zip(inputs, values, taken):
            code.tensors[tensor] = reinterpret(Array(value, type, tensor.shape), tensor.type)
            _solve_symbols(code, Array(value, type, tensor.shape))
        for tensor, data in zip(weights, interface.weights, strict=True):
            code.tensors[tensor] = Array(
                constant(data, tensor_type(tensor.shape, tensor.type)), tensor.type, tensor.shape
            )
        results = map(reinterpret, write_body(code, main), given)
        build.operation("func.return", [result.value for result in results])


def _solve_symbols(code: Code, x: Array) -> None:
    """Compute the symbols in an input's shape, each from the first dimension that is `scale * symbol + offset`."""
    for dim, size in enumerate(x.shape):
        if len(poly.variables(size)) != 1 or (symbol := min(poly.variables(size))) in code.symbols:
            continue
        if isinstance(scale := poly.coefficient(size, symbol), int) and scale > 0:
            length = convert(emit("get_dimension_size", [x], "i32", (), dimension=dim), "i64")
            solved = (Atom.make("length", "value").poly - (size - symbol.poly * scale)) // scale
            code.symbols[symbol] = code.polynomial(solved, (), lambda _: length)
