"""Inline every call in `main`. Upstream's inliner leaves those that would put affine operations in another loop."""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir.context import all_operations, functions, name_of
from stepwell.ir.written.kernels import body_of, operations_in, run_on_function, unsupported
from stepwell.to_linalg.linalg.written.copier import Copier


def inline_calls(module: ir.Module, main: Any) -> None:
    """The front end has refused recursion."""
    callees = {name_of(func): func for func in functions(module)}
    while calls := [op for op in all_operations(main) if op.name == "func.call"]:
        for call in calls:
            callee = callees[call.attributes["callee"].value]
            if len(callee.regions[0].blocks) != 1:
                raise unsupported(call, "calls a function that has no body, or whose control flow is not in regions")
            if call.parent.name != "func.func":  # there the arguments may not be valid as affine symbols
                run_on_function(callee, "lower-affine")
            _inline(call, body_of(callee))


def _inline(call: Any, body: Any) -> None:
    copier = Copier()
    copier.define(body.arguments, call.operands)
    *operations, end = operations_in(body)
    with ir.InsertionPoint(call):
        for op in operations:
            copier.copy(op)
    for result, value in zip(call.results, end.operands):
        result.replace_all_uses_with(copier.value(value))
    call.erase()
