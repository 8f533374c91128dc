"""Cut the `kernels` stage into modules that are compiled side by side, and cached, one by one."""

import hashlib
import math
from typing import Any, NamedTuple

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops.function import LAUNCH, WHILE
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.mlir.context import all_operations, functions, is_within, name_of, to_bytecode
from stepwell.ir.mlir.marks import STAGE

MOST_INLINED_ITERATIONS = 64  # of a kernel's loops: past that, the time that its call takes no longer shows


class Part(NamedTuple):
    key: bytes  # a hash of its IR without locations
    bytecode: bytes
    names: dict[str, str]  # for each kernel in it, the name that it had, and the one that it has now


def split(module: ir.Module) -> list[Part]:
    """Cut a module into parts. Each kernel is renamed after its hash, so its code is the same in any model."""
    host, names, groups = hosts(module), {}, {}
    for func in functions(module):
        if func not in host:
            old = name_of(func)
            func.attributes["sym_name"] = ir.StringAttr.get(family := old.rpartition("_")[0] or old)
            names[old] = f"{family}_{(key := _hash([func])).hex()[:24]}"
            func.attributes["sym_name"] = ir.StringAttr.get(names[old])
            groups[key] = [func]
    inlined = set()
    for op in (op for func in host for op in all_operations(func) if op.name == LAUNCH):
        name = op.attributes["kernel"].value
        if name not in names:
            raise InputError(f"a `{LAUNCH}` names the kernel {name}, but the file has no such function")
        op.attributes["kernel"] = ir.FlatSymbolRefAttr.get(names[name])
        if _is_worth_inlining(op):
            inlined.add(names[name])
    for key, (func,) in list(groups.items()):
        if name_of(func) in inlined:
            host += groups.pop(key)
    parts = []
    for key, group in {_hash(host): host, **groups}.items():
        part = ir.Module.create()
        part.operation.attributes[STAGE] = module.operation.attributes[STAGE]
        own = {name_of(func) for func in group}
        for func in group:
            part.body.append(func)
        parts.append(Part(key, to_bytecode(part), {old: new for old, new in names.items() if new in own}))
    return parts


def _is_worth_inlining(launch: Any) -> bool:
    """Whether a loop launches a tiny kernel on the CPU, which is then compiled together with the host functions."""
    sizes = getattr(launch.attributes.get("loops"), "value", "?").split("x")
    is_tiny = "?" not in sizes and math.prod(int(size or 1) for size in sizes) <= MOST_INLINED_ITERATIONS
    return is_tiny and getattr(launch.attributes.get("device"), "value", "cpu") == "cpu" and is_within(launch, WHILE)


def _hash(group: list[Any]) -> bytes:
    text = "".join(func.get_asm(use_local_scope=True, assume_verified=True) for func in group)
    return hashlib.sha256(text.encode()).digest()
