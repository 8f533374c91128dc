"""Write the operations of one step as a kernel, in the form that `ir/written/kernels.py` gives."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from stepwell.errors import InvalidModelError
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import AS_WRITTEN
from stepwell.ir.loops.reader import KERNEL
from stepwell.ir.loops.sizes import shape_attributes, symbol_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, position
from stepwell.ir.written.kernels import DIALECTS, body_of, integer_constant, is_memref, producer_of, unsupported
from stepwell.ir.written.operands import destination_of, segments
from stepwell.to_linalg.linalg.lowering import dtype_of
from stepwell.to_linalg.linalg.written.copier import Copier
from stepwell.to_linalg.linalg.written.huge_vectors import refuse_huge_vectors
from stepwell.to_linalg.linalg.written.memrefs import as_tensor_type, is_written
from stepwell.to_linalg.linalg.written.partition import Step

_REFUSED = {
    "cf.assert": "cannot stop a kernel that runs as written: move it out of the loop",
    "vector.print": "is not supported, since a compiled program prints nothing: return the value",
    "math.ipowi": "is not supported in a kernel that runs as written: multiply in a loop",
    "memref.generic_atomic_rmw": "is not supported: use `memref.atomic_rmw`",
    "vector.vscale": "is not supported: vectors must have a fixed length",
    **dict.fromkeys(
        ("memref.realloc", "bufferization.clone", "bufferization.dealloc"),
        "is not supported, since Stepwell plans the memory itself: use `memref.alloc` and `memref.copy`",
    ),
}


@dataclass(frozen=True)
class WrittenKernel:
    """What a launch of the kernel takes and gives, as values of the original `main`."""

    starts: list[Value]  # what each of the first outputs starts as
    inputs: list[Value]
    outputs: list[Value]  # results of the step, and buffers that it writes


def write_kernel(module: ir.Module, name: str, step: Step, needed: Collection[Value]) -> WrittenKernel | None:
    """Append the kernel to the module, unless it writes no buffer and gives none of the `needed` values."""
    _check_operations(step)
    results = [result for op in step.operations for result in op.results if result in needed]
    with ir.InsertionPoint(module.body):
        func = build.function(name, [], [], **{KERNEL: ir.UnitAttr.get(), AS_WRITTEN: ir.UnitAttr.get()})
    with build.block(func.regions[0]):
        copier, given = Copier(), {value: _add_argument(func, value) for value in step.needs}
        copier.values = {value: _unpacked(argument, value) for value, argument in given.items()}
        for op in step.operations:
            copier.copy(op)
        updated = {value: argument for value, argument in given.items() if is_memref(value) and is_written(argument)}
        starts, outputs, returned = list(updated), dict(updated), dict(updated)
        chains = {_first_update(result, step.operations.__contains__): result for result in results}
        for use, result in chains.items():  # of the results that lie on one chain, only the last is made in place
            if use and isinstance(result.type, ir.RankedTensorType) and _is_from_host(use[0].operands[use[1]], step):
                starts.append(use[0].operands[use[1]])
                outputs[result] = _start_from_argument(func, copier.values[result])
                returned[result] = copier.values[result]
        for result in (result for result in results if result not in outputs):
            value, outputs[result] = copier.values[result], _add_argument(func, result)
            is_tensor = isinstance(value.type, ir.RankedTensorType)
            returned[result] = (
                value if is_tensor else build.value("tensor.insert", [value, outputs[result]], outputs[result].type)
            )
        build.operation("func.return", list(returned.values()))
    if not outputs:
        func.erase()
        return None
    inputs = {value: argument for value, argument in given.items() if value not in updated and list(argument.uses)}
    _set_signature(func, len(starts), list(inputs.values()), list(outputs.values()))
    return WrittenKernel(starts, list(inputs), list(outputs))


def _check_operations(step: Step) -> None:
    for op in (part for outer in step.operations for part in all_operations(outer)):
        if op.name in _REFUSED or op.name.partition(".")[0] not in DIALECTS:
            raise unsupported(op, _REFUSED.get(op.name, "is not supported in a kernel that runs as written"))
        if any(isinstance(result.type, ir.VectorType) and result.type.scalable for result in op.results):
            raise unsupported(op, _REFUSED["vector.vscale"])
        for element in (getattr(result.type, "element_type", result.type) for result in op.results):
            if isinstance(element, ir.FloatType) and dtype_of(element) is None:
                raise unsupported(op, f"has the type {element}, which is not supported")
        if any(stride <= 0 for stride in _constant_steps(op)):
            raise InvalidModelError(f"{position(op.location)}: the step of a loop, or a tile's size, is not positive")
        refuse_huge_vectors(op)
        if any(len(region.blocks) > 1 for region in op.regions):
            raise unsupported(op, "has several blocks, but control flow must be in regions")


def _constant_steps(op: Any) -> list[int]:
    """The steps of a loop that are known now. The list is empty for any other operation."""
    if op.name == "scf.forall":
        return [step for step in op.attributes["staticStep"] if step != build.DYNAMIC]
    steps = segments(op)[2] if op.name == "scf.parallel" else [op.operands[2]] if op.name == "scf.for" else []
    return [step for step in map(integer_constant, steps) if step is not None]


def _add_argument(func: Any, value: Value) -> Value:
    """A new argument for a value: a row-major memref, a tensor, or for a number a tensor of no dimensions."""
    type = value.type
    if dtype_of(as_tensor_type(type)) is None:
        raise unsupported(producer_of(value) or func, f"gives a {type}, which cannot be passed to a kernel")
    if is_memref(value):
        type = ir.MemRefType.get(type.shape, type.element_type)
    elif not isinstance(type, ir.RankedTensorType):
        type = ir.RankedTensorType.get([], type)
    return body_of(func).add_argument(type, ir.Location.current)


def _unpacked(argument: Value, original: Value) -> Value:
    """An argument as the type that the original operations expect."""
    if argument.type == original.type:
        return argument
    if not is_memref(argument):
        return build.value("tensor.extract", [argument], original.type)
    if original.type.memory_space is not None:
        type = ir.MemRefType.get(argument.type.shape, argument.type.element_type, None, original.type.memory_space)
        argument = build.value("memref.memory_space_cast", [argument], type)
    return build.value("memref.cast", [argument], original.type)


def _first_update(value: Value, is_inside: Callable[[Any], bool]) -> tuple[Any, int] | None:
    """Follow a chain of updates back for as long as `is_inside` holds of its operations, and give its first use."""
    use = None
    while (op := producer_of(value)) is not None and is_inside(op) and (earlier := destination_of(value)):
        use, value = earlier, earlier[0].operands[earlier[1]]
    return use


def _is_from_host(start: Value, step: Step) -> bool:
    """Whether the host can give a tensor. It makes an empty one, whose zeros then hold in the kernel too."""
    op = producer_of(start)
    return start in step.needs or (op is not None and op.name == "tensor.empty" and not _depends_on(op, step))


def _depends_on(op: Any, step: Step) -> bool:
    producers = [op]
    for part in producers:
        producers += [p for p in map(producer_of, part.operands) if p is not None and p not in producers]
    return any(part in step.operations for part in producers)


def _start_from_argument(func: Any, result: Value) -> Value:
    """Make the chain of updates that leads to a result start from a new argument, and return that."""
    use = _first_update(result, lambda _: True)
    assert use, "the original has such a chain"
    use[0].operands[use[1]] = argument = _add_argument(func, result)
    return argument


def _set_signature(func: Any, updated: int, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Replace the arguments by those of a kernel, in their order. The first `updated` outputs have old values."""
    body, unit, index = body_of(func), ir.UnitAttr.get(), build.parse_type("index")
    old_count = len(body.arguments)
    types = [value.type for value in (*outputs[:updated], *inputs, *outputs)]
    symbols = [poly.symbol(n) for n in range(sum(type.shape.count(build.DYNAMIC) for type in types))]
    marks: list[dict[str, Any]] = [*map(symbol_attributes, symbols), {"stepwell.first": unit}, {"stepwell.last": unit}]
    open_sizes = iter(symbols)
    for number, type in enumerate(types):
        shape = tuple(size if size >= 0 else next(open_sizes).poly for size in type.shape)
        role = {"stepwell.output": unit} if number >= len(types) - len(outputs) else {"bufferization.writable": False}
        marks.append(shape_attributes(shape, len(symbols)) | role)
    types = [index] * (len(symbols) + 2) + types
    arguments = [body.add_argument(type, func.location) for type in types]
    for old, new in zip(reversed([*inputs, *outputs]), reversed(arguments)):
        old.replace_all_uses_with(new)
    for number in reversed(range(old_count)):
        body.erase_argument(number)
    signature = ir.FunctionType.get(types, types[len(types) - len(outputs) :])
    func.attributes["function_type"] = ir.TypeAttr.get(signature)
    func.attributes["arg_attrs"] = build.attribute(marks)
