"""Give functions the interfaces that the CPU runtime calls, which `stepwell.runtime.cpu.abi` describes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.function import CHECK, IN_PLACE, LAUNCH, MEASURE
from stepwell.ir.loops.poly import Shape
from stepwell.ir.loops.reader import is_kernel
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.loops.sizes import Sizes, argument_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, functions, name_of
from stepwell.lowering.emit.kernel import write_query
from stepwell.lowering.memory.plan_memory import COPY, TEST
from stepwell.runtime.cpu import abi
from stepwell.targets.cpu.resumption import Resumption

POINTER = "!llvm.ptr"
_DYNAMIC_INDEX = -(2**31)


def apply_calling_convention(module: ir.Module, host: type["Host"], launchers: Mapping[str, str] = {}) -> None:
    """Make kernels take their arguments as words, and have the class `host` lower the host functions.

    `launchers` names, for an accelerator, the runtime's function `(frame, kernel, words, number)` that runs a kernel.
    """
    names = set(map(name_of, functions(module)))
    for func in list(filter(is_kernel, functions(module))):
        with func.location:
            if (query := f"{name_of(func)}_fine") not in names:
                with ir.InsertionPoint(func):
                    write_query(query, Sizes(func).symbols, [0])
            _unpack_kernel_arguments(func)
    host.lower_all(module, launchers)


def advance(pointer: Value, offset: int | Value, element: str = "i64") -> Value:
    fixed = isinstance(offset, int)
    return build.value(
        "llvm.getelementptr",
        [pointer] if fixed else [pointer, offset],
        pointer.type,
        rawConstantIndices=ir.DenseI32ArrayAttr.get([offset if fixed else _DYNAMIC_INDEX]),
        elem_type=ir.TypeAttr.get(build.parse_type(element)),
    )


def load_word(words: Value, slot: int, type: str) -> Value:
    value = build.value("llvm.load", [advance(words, slot)], "i64" if type == "index" else type)
    return build.value("arith.index_cast", [value], type) if type == "index" else value


def _word(value: Value) -> Value:
    return build.value("arith.index_cast", [value], "i64") if str(value.type) == "index" else value


def store_words(words: Value, values: Sequence[Value]) -> None:
    for slot, value in enumerate(values):
        build.operation("llvm.store", [_word(value), advance(words, slot)])


def _call(name: str, arguments: Sequence[Value], results: Sequence[Any]) -> list[Value]:
    return list(build.operation("func.call", arguments, results, callee=ir.FlatSymbolRefAttr.get(name)).results)


def memref_at(pointer: Value, type: Any, shape: Shape, indices: build.Indices) -> Value:
    arrays = f", array<{type.rank} x i64>" * 2 * (type.rank > 0)
    descriptor = build.value("llvm.mlir.poison", [], f"!llvm.struct<({pointer.type}, {pointer.type}, i64{arrays})>")
    fields: dict[tuple[int, ...], Value] = {(0,): pointer, (1,): pointer, (2,): _word(indices(0))}
    for number, sizes in ((3, shape), (4, poly.strides(shape))):
        fields.update(((number, dim), _word(indices(size))) for dim, size in enumerate(sizes))
    for position, value in fields.items():
        descriptor = build.value(
            "llvm.insertvalue", [descriptor, value], descriptor.type, position=ir.DenseI64ArrayAttr.get(position)
        )
    return build.value("builtin.unrealized_conversion_cast", [descriptor], type)


def _set_arguments(func: Any, old: int, results: Sequence[Any]) -> None:
    """Drop the first `old` arguments, which nothing uses any more."""
    body = func.regions[0].blocks[0]
    for number in reversed(range(old)):
        body.erase_argument(number)
    func.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([a.type for a in body.arguments], results))
    del func.attributes["arg_attrs"]


def _unpack_kernel_arguments(func: Any) -> None:
    body, sizes = func.regions[0].blocks[0], Sizes(func)
    old = list(zip(body.arguments, argument_attributes(func)))
    words, first, last, scratch = (
        body.add_argument(build.parse_type(t), func.location) for t in (POINTER, "index", "index", POINTER)
    )
    loaded: list[Value] = []
    indices = build.Indices(lambda atom: loaded[atom.number])
    with ir.InsertionPoint.at_block_begin(body):
        for argument, marks in old:
            if "stepwell.first" in marks or "stepwell.last" in marks:
                value = first if "stepwell.first" in marks else last
            elif "stepwell.scratch" in marks:
                value = memref_at(scratch, argument.type, (0,), indices)  # only ever viewed, so its size is not read
            else:
                is_symbol = "stepwell.range" in marks
                loaded.append(load_word(words, len(loaded), "index" if is_symbol else POINTER))
                value = (
                    loaded[-1]
                    if is_symbol
                    else memref_at(loaded[-1], argument.type, sizes.of_argument(argument), indices)
                )
            argument.replace_all_uses_with(value)
    _set_arguments(func, len(old), [])


class Linker:
    """Calls functions that may be compiled apart, declaring those that the module lacks."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._known = {name_of(func) for func in functions(module)}

    def declare(self, name: str, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if name not in self._known:
            self._known.add(name)
            with ir.InsertionPoint(self._module.body):
                build.function(name, inputs, results, sym_visibility="private")

    def call(self, name: str, arguments: Sequence[Value], results: Sequence[str]) -> list[Value]:
        types = [build.parse_type(result) for result in results]
        self.declare(name, [argument.type for argument in arguments], types)
        return _call(name, arguments, types)

    def kernel(self, name: str) -> Value:
        inputs = [build.parse_type(type) for type in (POINTER, "index", "index", POINTER)]
        self.declare(name, inputs, [])
        return build.value("func.constant", [], ir.FunctionType.get(inputs, []), value=ir.FlatSymbolRefAttr.get(name))

    def module(self) -> Any:
        return ir.InsertionPoint(self._module.body)


class Host:
    """Rewrites a host function to take a frame and to call the runtime. A device's target overrides the calls."""

    check, measure, copy, test = abi.CHECK, abi.MEASURE, abi.COPY, abi.TEST

    @classmethod
    def lower_all(cls, module: ir.Module, launchers: Mapping[str, str] = {}) -> None:
        linker = Linker(module)
        for func in hosts(module):
            with func.location:
                cls(func, linker, launchers).lower()

    def __init__(self, func: Any, linker: Linker, launchers: Mapping[str, str]) -> None:
        self._func, self._linker, self._launchers = func, linker, launchers
        self._name = name_of(func)
        self._body = func.regions[0].blocks[0]
        self._old = list(zip(self._body.arguments, argument_attributes(func)))
        self._launches = [op for op in all_operations(func) if op.name == LAUNCH]
        self._slots: dict[Value, tuple[bool, int]] = {}  # whether in the table of weights, and where

    def lower(self) -> None:
        self._write_query()
        self._frame = self._body.add_argument(build.parse_type(POINTER), self._func.location)
        counts = {False: abi.ARGUMENTS, True: 0}
        with ir.InsertionPoint.at_block_begin(self._body):
            for argument, marks in self._old:
                is_weight = "stepwell.weight" in marks
                self._slots[argument] = (
                    (False, abi.ARENA) if "stepwell.arena" in marks else (is_weight, counts[is_weight])
                )
                counts[is_weight] += 1
                if "stepwell.range" in marks:
                    symbol = load_word(self._frame, self._slots[argument][1], "index")
                    argument.replace_all_uses_with(symbol)
                    self._slots[symbol] = self._slots[argument]
            max_words = build.constant(max((len(op.operands) for op in self._launches), default=0), "i64")
            self._words = build.value(
                "llvm.alloca", [max_words], POINTER, elem_type=ir.TypeAttr.get(build.parse_type("i64"))
            )
        operations = [op for op in all_operations(self._func) if op.name.startswith(("stepwell.", "memref.view"))]
        launches = itertools.count()
        stops = {op: number for number, op in enumerate((op for op in operations if op.name in (CHECK, MEASURE)), 1)}
        resumption = Resumption(self._body, stops, lambda: load_word(self._frame, abi.STATUS, "i64"))
        for op in operations:
            with ir.InsertionPoint(op), op.location:
                if op.name == LAUNCH:
                    self._launch(op, next(launches))
                elif op.name == CHECK:
                    self._runtime(self.check, self._flag(op), build.constant(stops[op], "i64"))
                elif op.name == MEASURE:
                    *symbols, values = op.operands
                    numbers = (build.constant(n, "i64") for n in (self._slots[symbols[0]][1], len(symbols), stops[op]))
                    self._runtime(self.measure, self._address(values), *numbers)
                    resumption.passed(op)
                elif op.name == COPY:
                    self._copy(op)
                elif op.name == TEST:
                    op.result.replace_all_uses_with(resumption.condition(op, self._test(op)))
        for op in reversed(operations):
            op.erase()
        _set_arguments(self._func, len(self._old), [])

    def _runtime(self, name: str, *arguments: Value) -> None:
        self._linker.call(name, [self._frame, *arguments], [])

    def _copy(self, op: Any) -> None:
        size, places = op.operands[0], list(map(self._address, op.operands[1:]))
        if IN_PLACE in op.attributes:
            is_there = build.value("llvm.icmp", places, "i1", predicate=0)  # equal
            size = build.value("arith.select", [is_there, build.constant(0, "index"), size], "index")
        self._runtime(self.copy, size, *places)

    def _test(self, op: Any) -> Value:
        return self._linker.call(self.test, [self._frame, self._flag(op)], ["i1"])[0]

    def _flag(self, op: Any) -> Value:
        return build.value("llvm.load", [self._address(op.operands[0])], "i8")

    def _address(self, buffer: Value) -> Value:
        """Load a buffer's address where it is used, since hundreds of live pointers would be slow to compile."""
        if buffer not in self._slots:
            arena, offset, *_ = buffer.owner.operands
            return advance(self._address(arena), _word(offset), "i8")
        is_weight, slot = self._slots[buffer]
        return load_word(load_word(self._frame, abi.WEIGHTS, POINTER) if is_weight else self._frame, slot, POINTER)

    def _launch(self, op: Any, number: int) -> None:
        symbols = [operand for operand in op.operands if str(operand.type) == "index"]
        store_words(self._words, symbols + [self._address(operand) for operand in list(op.operands)[len(symbols) :]])
        kernel, count = op.attributes["kernel"].value, build.constant(number, "i64")
        if launcher := self._launcher(op):
            self._runtime(launcher, self._linker.kernel(kernel), self._words, count)
        else:
            self._start(op, symbols, count)

    def _launcher(self, op: Any) -> str | None:
        return self._launchers.get(getattr(op.attributes.get("device"), "value", "cpu"))

    def _start(self, op: Any, symbols: list[Value], number: Value) -> None:
        kernel = op.attributes["kernel"].value
        counts = [self._linker.call(f"{kernel}_{what}", symbols, ["index"])[0] for what in ("tiles", "fine")]
        self._runtime(abi.LAUNCH, self._linker.kernel(kernel), self._words, *counts, number)

    def _on_threads(self) -> list[Any]:
        """The launches that need the host's threads and scratch."""
        return [op for op in self._launches if not self._launcher(op)]

    def _write_query(self) -> None:
        """Write `<name>_query`, which gathers what the caller must know before the call."""
        sizes, pointer = Sizes(self._func), build.parse_type(POINTER)
        launched = {
            (op.attributes["kernel"].value, *(sizes(v) for v in op.operands if str(v.type) == "index")): None
            for op in self._on_threads()
        }
        (planned,) = (f for f in functions(self._func.operation.parent) if name_of(f) == f"{self._name}_sizes")
        with self._linker.module():
            query = build.function(f"{self._name}_query", [pointer, pointer], [])
        with build.block(query.regions[0], [pointer, pointer]) as (given, answers):
            symbols = [load_word(given, number, "index") for number in range(len(sizes.symbols))]
            indices = build.Indices(lambda atom: symbols[atom.number])
            maxima = {"tiles": indices(0), "scratch": indices(0)}
            for name, *arguments in launched:
                for asked, what in (("tiles", "tiles"), ("fine", "tiles"), ("scratch", "scratch")):
                    (size,) = self._linker.call(
                        f"{name}_{asked}", [indices(argument) for argument in arguments], ["index"]
                    )
                    maxima[what] = build.value("arith.maxsi", [maxima[what], size], "index")
            store_words(answers, [*maxima.values(), *_inlined(planned, symbols)])
            build.operation("func.return")


def _inlined(func: Any, arguments: Sequence[Value]) -> list[Value]:
    """Move the body of a function here, and return its results.

    A call would give them as one struct, whose long type LLVM's text repeats for each of hundreds of dimensions.
    """
    body = func.regions[0].blocks[0]
    for old, new in zip(body.arguments, arguments):
        old.replace_all_uses_with(new)
    *operations, end = body.operations
    for op in operations:
        ir.InsertionPoint.current.insert(op.detach_from_parent())
    results = list(end.operands)
    func.erase()
    return results
