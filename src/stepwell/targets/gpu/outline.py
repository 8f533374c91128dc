"""Move the kernels into a `gpu.module`, which lists what the runtime must know of each."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import name_of
from stepwell.lowering.schedules.attribute import GRID
from stepwell.runtime.gpu.kernel import Kernel

_KERNELS = "stepwell.kernels"


def outline_kernels(module: ir.Module) -> None:
    funcs = kernels(module)
    if not funcs:
        return
    with ir.InsertionPoint(module.body):
        device = build.operation("gpu.module", [], [], 1, sym_name="kernels")
    device.attributes[_KERNELS] = build.attribute([func.attributes[GRID] for func in funcs])
    with build.block(device.regions[0]):
        for func in funcs:
            with func.location:
                kept = ("sym_name", "function_type", "arg_attrs")
                attributes = {name: func.attributes[name] for name in kept if name in func.attributes}
                kernel = build.operation("gpu.func", [], [], 1, kernel=ir.UnitAttr.get(), **attributes)
                move_body(func, kernel, "gpu.return")


def move_body(old: Any, new: Any, terminator: str) -> None:
    """Move a function's body into another function, give it a new terminator, and erase the old function."""
    body = old.regions[0].blocks[0]
    body.append_to(new.regions[0])
    body = new.regions[0].blocks[0]
    body.operations[len(body.operations) - 1].erase()
    with ir.InsertionPoint(body):
        build.operation(terminator)
    old.erase()


def device_module(module: ir.Module) -> Any | None:
    return next((op for op in module.body.operations if op.operation.name == "gpu.module"), None)


def device_functions(device: Any) -> list[tuple[Any, Kernel]]:
    funcs = [op for op in device.regions[0].blocks[0].operations if op.operation.name == "gpu.func"]
    named = {kernel.name: kernel for kernel in kernels_in(device)}
    return [(func, named[name_of(func)]) for func in funcs]


def kernels_in(device: Any) -> list[Kernel]:
    return [Kernel(**json.loads(text.value)) for text in device.attributes[_KERNELS]]


def set_kernels(device: Any, listed: Sequence[Kernel]) -> None:
    device.attributes[_KERNELS] = build.attribute([json.dumps(asdict(kernel)) for kernel in listed])
