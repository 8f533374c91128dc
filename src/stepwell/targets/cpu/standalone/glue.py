"""The functions that C calls. They do for one program what `runtime/cpu/executable.py` does for any."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from stepwell.runtime.arrays import ALIGNMENT, numpy_dtype
from stepwell.runtime.artifact import Entry
from stepwell.runtime.cpu import abi
from stepwell.runtime.signature import TensorSpec
from stepwell.targets.cpu.standalone.interface import Interface, Status
from stepwell.targets.cpu.standalone.words import Word, Words

UNCHECKED_OPEN = "stepwell_open"  # `guard.py` checks the processor, and then calls this
# The words of a model. The addresses of the source's weights come last, and then those of the prepared ones.
_FILE, _PREPARED, _TEAM, _THREADS, _MEMORY, _ROOM, _TABLES = range(7)
_SEAT_THREAD = 3
_ANSWERS = 3  # that a query gives before the dimensions
_PAGE = 4096
_LARGEST_SIZE = 2**40
_MASK_BYTES = 1024  # of an affinity mask, for the 8,192 processors that Linux can be built for
# Linux's numbers.
_CLOSE_ON_EXEC, _SEEK_END, _PROT_READ, _MAP_PRIVATE, _ONLINE_CORES = 0o2000000, 2, 1, 2, 84


def glue(interface: Interface) -> tuple[str, list[str]]:
    """Return the LLVM IR of the functions that C calls, and their names."""
    module = ir.Module()
    for write in (_error, _close, _open, _run, _shapes, _state):
        write(module, interface)
    return str(module), [f"{interface.prefix}_{name}" for name in ("error", "close", "open", "run", "shapes", "state")]


def _error(module: Any, interface: Interface) -> None:
    code = Words(module, f"{interface.prefix}_error", "pi")
    for status, message in interface.messages().items():
        with code.when(code.arguments[0], "==", status):
            code.finish(code.data(message.encode() + b"\0"))
    code.finish(code.data(b"unknown status\0"))


def _state(module: Any, interface: Interface) -> None:
    code = Words(module, f"{interface.prefix}_state", "ppi")
    for number, offset in enumerate(interface.file.state):
        with code.when(code.arguments[1], "==", number):
            code.finish(code.apply("add", code.load(code.arguments[0], _FILE), offset))
    code.finish(0)


def _seat(code: Words, team: Word, number: Word) -> Word:
    groups = code.apply("add", code.apply("mul", number, abi.SEAT_GROUPS), abi.HEADER_GROUPS)
    return code.at(team, code.apply("mul", groups, abi.GROUP_WORDS))


def _close(module: Any, interface: Interface) -> None:
    code = Words(module, f"{interface.prefix}_close", "vp")
    (model,) = code.arguments
    with code.when(model, "==", 0):
        code.finish()
    with code.when(team := code.load(model, _TEAM), "!=", 0):
        code.call("stepwell_dismiss", "vp", team)
        with code.counting(1, code.load(model, _THREADS)) as number:
            thread = code.load(_seat(code, team, number), _SEAT_THREAD)
            with code.when(thread, "!=", 0):
                code.call("pthread_join", "iwp", thread, 0)
    with code.when(file := code.load(model, _FILE), "!=", 0):
        code.call("munmap", "ipw", file, interface.file.size)
    for slot in (_PREPARED, _TEAM, _MEMORY):
        code.call("free", "vp", code.load(model, slot))
    code.call("free", "vp", model)
    code.finish()


def _allocate(code: Words, size: Word) -> Word:
    return code.call("aligned_alloc", "pww", _PAGE, code.aligned(code.apply("add", size, 1), _PAGE))


def _default_threads(code: Words) -> Word:
    """Emit the count for a caller who gives none: `OMP_NUM_THREADS`, or else the processors that affinity allows."""
    count, mask = code.stack(1), code.stack(_MASK_BYTES // 8)
    code.store(count, 0, code.call("sysconf", "wi", _ONLINE_CORES))
    with code.when(code.call("sched_getaffinity", "iiwp", 0, _MASK_BYTES, mask), "==", 0):
        code.store(count, 0, code.call("__sched_cpucount", "iwp", _MASK_BYTES, mask))  # what `CPU_COUNT` calls
    with code.when(text := code.call("getenv", "pp", code.data(b"OMP_NUM_THREADS\0")), "!=", 0):
        stated = code.call("atoi", "ip", text)
        code.store(count, 0, code.select(code.test(stated, ">", 0), stated, code.load(count)))
    return code.load(count)


def _open(module: Any, interface: Interface) -> None:
    code, file, prepare = Words(module, UNCHECKED_OPEN, "ipip"), interface.file, interface.prepare
    path, wanted, result = code.arguments
    *places, total = itertools.accumulate(
        (n + -n % ALIGNMENT for n in (prepare.output_bytes if prepare else ())), initial=0
    )
    model = code.call("calloc", "pww", _TABLES + len(file.weights) + len(interface.main.kept) + len(places), 8)

    def fail(status: Word) -> None:
        code.call(f"{interface.prefix}_close", "vp", model)
        code.finish(status)

    def require(a: Word, relation: str, b: Word, status: Status) -> None:
        with code.when(code.select(code.test(a, relation, b), 1, 0), "==", 0):
            fail(status)

    require(model, "!=", 0, Status.NO_MEMORY)
    require(descriptor := code.call("open", "ipi", path, _CLOSE_ON_EXEC), ">=", 0, Status.NO_FILE)
    size = code.call("lseek", "wiwi", descriptor, 0, _SEEK_END)
    mapped = code.call("mmap", "ppwiiiw", 0, file.size, _PROT_READ, _MAP_PRIVATE, descriptor, 0)
    code.call("close", "ii", descriptor)
    require(mapped, "!=", -1, Status.NO_FILE)
    code.store(model, _FILE, mapped)
    require(size, "==", file.size, Status.WRONG_WEIGHTS)
    end = code.apply("add", mapped, file.size - len(file.checksum))
    require(
        code.call("memcmp", "ippw", end, code.data(file.checksum), len(file.checksum)), "==", 0, Status.WRONG_WEIGHTS
    )

    threads = code.select(code.test(wanted, ">", 0), wanted, _default_threads(code))
    team_bytes = _seat(code, 0, threads)
    require(team := _allocate(code, team_bytes), "!=", 0, Status.NO_MEMORY)
    code.call("memset", "ppiw", team, 0, team_bytes)
    code.store(team, 0, threads, 0, 0, abi.FUTEX_CALLS[interface.requirements[0]])
    code.store(model, _TEAM, team, threads)
    with code.counting(1, threads) as number:
        code.store(seat := _seat(code, team, number), 1, team, number)
        thread, start = code.at(seat, _SEAT_THREAD), code.address("stepwell_help", "pp")
        with code.when(code.call("pthread_create", "ipppp", thread, 0, start, seat), "!=", 0):
            code.store(thread, 0, 0)  # the others take that seat's tiles

    require(prepared := _allocate(code, total), "!=", 0, Status.NO_MEMORY)
    code.store(model, _PREPARED, prepared)
    weights = [code.apply("add", mapped, offset) for offset in file.weights]
    results = [code.apply("add", prepared, place) for place in places]
    code.store(model, _TABLES, *weights, *(weights[number] for number in interface.main.kept), *results)
    if prepare:
        call = _Call(code, "prepare", prepare, [])
        call.reserve(model, 0, fail)
        call.run(code.at(model, _TABLES), results)
    code.store(result, 0, model)
    code.finish(Status.OK)


class _Call:
    """One call of a host function."""

    def __init__(self, code: Words, name: str, entry: Entry, sizes: Sequence[Word]) -> None:
        self._code, self._name, self._entry = code, name, entry
        self._ranks = entry.input_ranks + entry.output_ranks
        self._frame = code.stack(abi.ARGUMENTS + len(entry.symbols) + len(self._ranks))
        self._answers = code.stack(_ANSWERS + sum(self._ranks))
        code.store(self._frame, abi.TIMES, 0, 0, *sizes, *entry.symbols[len(sizes) :])
        self.query()

    def query(self) -> None:
        self._code.call(f"{self._name}_query", "vpp", self._code.at(self._frame, abi.ARGUMENTS), self._answers)

    def shape(self, tensor: int, spec: TensorSpec) -> list[Word]:
        """Load the shape of an input or an output, of which inputs are numbered first. A negative size reads as 0."""
        code, first = self._code, _ANSWERS + sum(self._ranks[:tensor])
        sizes = (code.load(self._answers, first + dim) for dim in spec.own_shape(tuple(range(self._ranks[tensor]))))
        return [code.select(code.test(size, ">", 0), size, 0) for size in sizes]

    def bytes(self, tensor: int, spec: TensorSpec) -> Word:
        return self._code.apply("mul", numpy_dtype(spec.dtype).itemsize, *self.shape(tensor, spec))

    def reserve(self, model: Word, extra: Word, fail: Callable[[Word], None]) -> Word:
        """Make room for `extra` bytes, the arena and the scratch, keeping what is there. Returns the first."""
        code = self._code
        tiles, scratch, arena = (code.load(self._answers, slot) for slot in range(_ANSWERS))
        scratch = code.aligned(scratch, abi.SCRATCH_ALIGNMENT)
        needed = code.apply("add", extra, arena, code.apply("mul", scratch, code.load(model, _THREADS)))
        with code.when(needed, ">", room := code.load(model, _ROOM)):
            old, new = code.load(model, _MEMORY), _allocate(code, needed)
            with code.when(new, "==", 0):
                fail(Status.NO_MEMORY)
            code.call("memcpy", "pppw", new, old, room)
            code.call("free", "vp", old)
            code.store(model, _MEMORY, new, needed)
        start = code.apply("add", memory := code.load(model, _MEMORY), extra)
        code.store(self._frame, abi.TEAM, code.select(code.test(tiles, ">", 1), code.load(model, _TEAM), 0))
        code.store(self._frame, abi.ARENA, start, code.apply("add", start, arena), scratch)
        return memory

    def run(self, weights: Word, tensors: Sequence[Word]) -> Word:
        code = self._code
        code.store(self._frame, abi.WEIGHTS, weights)
        code.store(self._frame, abi.ARGUMENTS + len(self._entry.symbols), *tensors)
        code.call(self._name, "vp", self._frame)
        return code.load(self._frame, abi.STATUS)


def _main_call(code: Words, interface: Interface, sizes: Sequence[Word]) -> _Call:
    for size, symbol in zip(sizes, interface.signature.symbols):
        for relation, bound in (("<", max(symbol.low, 0)), (">", min(symbol.high, _LARGEST_SIZE))):
            with code.when(size, relation, math.floor(bound)):
                code.finish(Status.BAD_SIZE)
    return _Call(code, "main", interface.main, sizes)


def _shapes(module: Any, interface: Interface) -> None:
    count, outputs = len(interface.signature.symbols), interface.foreseen()
    code = Words(module, f"{interface.prefix}_shapes", "i" + "w" * count + "p" * len(outputs))
    call = _main_call(code, interface, code.arguments[:count])
    for number, address in zip(outputs, code.arguments[count:]):
        code.store(
            address, 0, *call.shape(len(interface.signature.operands) + number, interface.signature.outputs[number])
        )
    code.finish(Status.OK)


def _run(module: Any, interface: Interface) -> None:
    signature, count = interface.signature, len(interface.inputs)
    pointers = count + sum(1 + interface.allocates(spec) for spec in signature.outputs)
    code = Words(module, f"{interface.prefix}_run", "ip" + "w" * len(signature.symbols) + "p" * pointers)
    rest = iter(code.arguments)
    model, sizes, inputs = next(rest), [next(rest) for _ in signature.symbols], [next(rest) for _ in range(count)]
    given = [(next(rest), next(rest) if interface.allocates(spec) else None) for spec in signature.outputs]
    for place, shape in given:
        if shape is not None:
            code.store(place, 0, 0)
    if signature.is_random:
        inputs.append(key := code.stack(1))
        with code.when(code.call("getentropy", "ipw", key, 8), "!=", 0):
            code.finish(Status.NO_RANDOM_KEY)
    call = _main_call(code, interface, sizes)
    # Unless it is written in place, an input's new value lies beside the arena until the call has succeeded.
    pairs = enumerate(signature.updated, len(signature.outputs))
    copied = [number for output, number in pairs if (output, number) not in interface.main.overwrites]
    lengths = [call.bytes(number, interface.inputs[number]) for number in copied]
    *starts, extra = itertools.accumulate(
        lengths, lambda start, length: code.aligned(code.apply("add", start, length), ALIGNMENT), initial=0
    )
    with code.forever():
        outputs = []
        for number, (spec, (place, shape)) in enumerate(zip(signature.outputs, given), len(inputs)):
            if shape is not None:
                size = code.apply("add", call.bytes(number, spec), 1)
                with code.when(memory := code.call("realloc", "ppw", code.load(place), size), "==", 0):
                    code.finish(Status.NO_MEMORY)
                code.store(place, 0, memory)
                code.store(shape, 0, *call.shape(number, spec))
            outputs.append(place if shape is None else memory)
        first = call.reserve(model, extra, code.finish)
        beside = {number: code.apply("add", first, start) for number, start in zip(copied, starts)}
        updates = [beside.get(number, inputs[number]) for number in signature.updated]
        status = call.run(code.at(model, _TABLES + len(interface.file.weights)), inputs + outputs + updates)
        with code.when(status, "==", 0):
            for number, length in zip(copied, lengths):
                code.call("memcpy", "pppw", inputs[number], beside[number], length)
            code.finish(Status.OK)
        measured = (
            code.select(code.test(status, "==", n), 1, 0) for n, s in enumerate(interface.main.stops, 1) if not s
        )
        with code.when(code.apply("or_", 0, *measured), "==", 0):
            code.finish(status)
        call.query()
