"""Run a pass over the `Function` view of a module's functions."""

from collections.abc import Callable, Iterable
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.function import DEVICE, LAYER, Function
from stepwell.ir.loops.reader import is_kernel, read
from stepwell.ir.loops.writer import write
from stepwell.ir.mlir.context import functions, name_of


def hosts(module: ir.Module) -> list[Any]:
    return [func for func in functions(module) if name_of(func) in ("main", "prepare")]


def layers(module: ir.Module) -> list[Any]:
    return [func for func in functions(module) if LAYER in func.attributes]


def kernels(module: ir.Module, accelerator: str = "") -> list[Any]:
    """A module's kernels for the named accelerator, or with no name those that are for no accelerator."""
    every = (func for func in functions(module) if is_kernel(func))
    return [func for func in every if getattr(func.attributes.get(DEVICE), "value", "") == accelerator]


def replace_function(func: Any, views: Iterable[Function]) -> None:
    with ir.InsertionPoint(func), func.location:
        for function in views:
            write(function)
    func.erase()


def rewrite_hosts(module: ir.Module, change: Callable[[Function], None]) -> None:
    """Change each host function and each layer."""
    for func in (*hosts(module), *layers(module)):
        change(function := read(func))
        replace_function(func, [function])
