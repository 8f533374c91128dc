"""Find, move and run the operations of upstream's transform dialect."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirTransformInterpreter import apply_named_sequence

from stepwell.errors import InputError, UnsupportedError
from stepwell.ir.written.kernels import operations_in

HOLDS_SEQUENCES = "transform.with_named_sequence"  # upstream requires it of a module that has named sequences
ENTRY_NAME = "stepwell.entry_name"  # on a module: the name that `main` had in its file, by which a script may match it


def script_operations(module: Any) -> list[Any]:
    """The transform operations at the top of a module, and at the top of the modules in it."""
    operations = []
    for op in operations_in(module.operation.regions[0].blocks[0]):
        operations += script_operations(op) if op.name == "builtin.module" else [op] * op.name.startswith("transform.")
    return operations


def take_script(module: ir.Module) -> ir.Module | None:
    """Move a module's script, if it has one, to a module of its own."""
    if not (operations := script_operations(module)):
        return None
    names = [op.attributes["sym_name"].value for op in operations if "sym_name" in op.attributes]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"the script has more than one sequence that is named @{repeated[0]}")
    script = ir.Module.create()
    script.operation.attributes[HOLDS_SEQUENCES] = ir.UnitAttr.get()
    for op in operations:
        script.body.append(op)
    for op in operations_in(module.body):
        if op.name == "builtin.module" and not len(op.regions[0].blocks[0].operations):
            op.erase()
    if HOLDS_SEQUENCES in module.operation.attributes:
        del module.operation.attributes[HOLDS_SEQUENCES]
    return script


def put_script(module: ir.Module, script: ir.Module) -> None:
    """Put a copy of what `take_script` returned at the end of a module."""
    script.operation.clone(ip=ir.InsertionPoint(module.body))


def run_sequence(payload: Any, body: str) -> None:
    """Run transform operations of our own on an operation, which they know as `%root`. `!op` is a handle's type."""
    script = ir.Module.parse(f"""
        !op = !transform.any_op
        module attributes {{{HOLDS_SEQUENCES}}} {{
          transform.named_sequence @run(%root: !op {{transform.consumed}}) {{ {body}\n transform.yield }}
        }}""")
    try:
        apply_named_sequence(payload.operation, script.body.operations[0].operation, script.operation)
    except ValueError as error:
        raise UnsupportedError(f"upstream's patterns cannot lower this: {error}") from None


def apply_patterns(func: Any, *rounds: Sequence[str]) -> None:
    """Apply upstream's patterns, each round until nothing changes. A name is as after `transform.apply_patterns.`."""
    lists = ("\n".join(f"transform.apply_patterns.{name}" for name in names) for names in rounds)
    run_sequence(func, "\n".join(f"transform.apply_patterns to %root {{ {patterns} }} : !op" for patterns in lists))
