"""The table of every operation of the `stepwell` dialect, and the check of a module's operations against it.

MLIR's Python bindings cannot declare these operations, so to MLIR they are unregistered and any spelling is valid.
On tensors an operation takes sizes, then inputs, and then one destination for each result. On buffers it has no
results.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.loops.expr import byte_width
from stepwell.ir.loops.function import DISTINCT, DOTS, IN_PLACE, PART
from stepwell.ir.mlir.context import functions, name_of, source_line
from stepwell.ir.mlir.forms import Definition, Form, Kind, Slot, exactly, integer_among, tensor, text_among

_MAX_QUOTED_CHARACTERS = 300  # of a faulty operation's text, in the error

# Kinds of types.
_INDEX, _I1, _I32, _F32 = map(exactly, ("index", "i1", "i32", "f32"))
_MEMREF = Kind("a memref", lambda type: isinstance(type, ir.MemRefType))
_LINES, _I64_LINES = tensor(rank=3), tensor("i64", 3)  # [outer, length, inner]: the work goes along the middle
_INTEGER_LINES = Kind(
    "a tensor of integers of rank 3", lambda type: _LINES.holds(type) and isinstance(type.element_type, ir.IntegerType)
)
_TORCH_TENSOR = Kind("a !torch.vtensor", lambda type: str(type).startswith("!torch.vtensor"))
_TORCH_NUMBER = exactly("!torch.int", "!torch.bool", "!torch.float", "!torch.number")
_WORD = Kind("i16 or i32, or a vector of either", lambda type: _element(type) in ("i16", "i32"))
_DOT_SUM = Kind("i32 or f32, or a vector of either", lambda type: _element(type) in ("i32", "f32"))
_FRAGMENT, _FOUR_SUMS = exactly("vector<4xf16>", "vector<4xbf16>"), exactly("vector<4xf32>")

# Kinds of attributes.
_ANY = Kind("anything", lambda _: True)
_TEXT = Kind("a string", lambda value: isinstance(value, ir.StringAttr))
_FLAG = Kind("true or false", lambda value: isinstance(value, ir.BoolAttr))
_COUNT = Kind("an integer from 0", lambda value: isinstance(value, ir.IntegerAttr) and value.value >= 0)
_LENGTH = Kind("an integer from 1", lambda value: _COUNT.holds(value) and value.value >= 1)
_FUNCTION = Kind("a function's name, such as @kernel_0", lambda value: isinstance(value, ir.FlatSymbolRefAttr))
_LOOP_SIZES = Kind(
    'a string of loop sizes, such as "4x?x8"',
    lambda value: _TEXT.holds(value) and all(size in ("", "?") or size.isdecimal() for size in value.value.split("x")),
)


def _element(type: Any) -> str:
    return str(type.element_type if isinstance(type, ir.VectorType) else type)


def _dims(value: Any) -> list[int | None]:
    """A tensor's dimensions, with None for an open one."""
    return [size if size >= 0 else None for size in value.type.shape]


def _agree(*sizes: int | None) -> bool:
    """Whether dimensions may all be equal, as an open one may be to any other."""
    return len(set(sizes) - {None}) <= 1


def _fits(size: int | None, room: int | None) -> bool:
    """Whether one dimension may be no longer than another."""
    return size is None or room is None or size <= room


def _function_around(op: Any) -> Any:
    while op.parent is not None and "function_type" not in op.attributes:
        op = op.parent
    return op


# The rules, each of which says what is wrong with an operation or returns None.


def _results_match_destinations(op: Any) -> str | None:
    destinations = list(op.operands)[max(len(op.operands) - len(op.results), 0) :]
    if [value.type for value in destinations] != [value.type for value in op.results]:
        return "its last operands are its destinations, and must have the types of its results"
    return None


def _result_matches_input(op: Any) -> str | None:
    source, result = op.operands[0], op.results[0]
    if source.type.element_type != result.type.element_type or not all(map(_agree, _dims(source), _dims(result))):
        return f"its result must have the shape and the element type of its first operand, {source.type}"
    return None


def _combiner_suits_elements(op: Any) -> str | None:
    name, element = op.attributes["combiner"].value, op.results[0].type.element_type
    if name and not (name.startswith(("arith.", "math.")) and op.context.is_registered_operation(name)):
        return f'its `combiner` must name an arith operation, such as "arith.addf", or be empty, not "{name}"'
    if name.startswith("arith.") and name.endswith("f") != isinstance(element, ir.FloatType):
        return f"its `combiner`, {name}, does not take {element}"
    return None


def _updates_fit(op: Any) -> str | None:
    base, positions, updates, *_ = op.operands
    (outer, _, inner), (own_outer, count, own_inner) = _dims(base), _dims(positions)
    if not (own_outer == 1 or _fits(outer, own_outer)) or not (own_inner == 1 or _fits(own_inner, inner)):
        return "the first and the last dimension of its positions must each be 1, or that of its base"
    if updates.type.element_type != base.type.element_type:
        return "its updates must have the element type of its base"
    if not all(map(_fits, (outer, count, inner if own_inner == 1 else own_inner), _dims(updates))):
        return "its updates must have one row for each position, and otherwise the shape of its base"
    return None


def _totals_fit(first: int) -> Callable[[Any], str | None]:
    """The rule for an operation whose operands from a given one on, up to its destination, are totals of parts."""

    def rule(op: Any) -> str | None:
        totals = list(op.operands)[first:-1]
        if bool(totals) != (PART in op.attributes):
            return f"it takes the attribute `{PART}` if it has totals, and only then"
        if any(value.type.element_type != op.results[0].type.element_type for value in totals):
            return "its totals must have the element type of its result"
        return None

    return rule


def _order_fits(op: Any) -> str | None:
    _, positions, _, *others, _ = op.operands
    if others and (
        str(others[0].type.element_type) != "i64" or not all(map(_agree, _dims(others[0]), _dims(positions)))
    ):
        return "its order must be of i64, and have the shape of its positions"
    return None


def _runs_fit(op: Any) -> str | None:
    (_, length, _), (planes, _, own_length) = _dims(op.operands[0]), _dims(op.results[0])
    if planes not in (1, 4) or not _agree(length, own_length):
        return "its result must have 1 or 4 planes of lines that are as long as those of its keys"
    return None


def _has_two_halves(op: Any) -> str | None:
    runs, result = op.operands[1], op.results[0]
    return (
        None if runs.type == result.type and _dims(runs)[0] == 4 else "its runs and its result must have 4 equal planes"
    )


def _ranks_fit(op: Any) -> str | None:
    (lines, length, inner), *ranks, (result_lines, count, result_inner) = map(_dims, op.operands)
    if not _agree(lines, result_lines) or not _agree(inner, result_inner, 1):
        return "its keys and its result must have the same first dimension, and a last dimension of 1"
    if ranks and not (all(map(_agree, ranks[0], (lines, 1, 1))) and _agree(count, 1)):
        return "with ranks, it takes one for each line of keys, and gives one position for each"
    if not _fits(count, length):
        return f"it cannot give {count} positions of {length} keys"
    return None


def _words_fit(op: Any) -> str | None:
    parts, words = (math.prod(size or 0 for size in _dims(value)) for value in op.operands)
    if parts and 4 * words > parts * byte_width(str(op.operands[0].type.element_type)):
        return "its result is larger than the memory that it views"
    return None


def _dot_types_fit(op: Any) -> str | None:
    left = op.attributes["left"].value
    if _element(op.operands[0].type) != "i32" or _element(op.results[0].type) != DOTS[left][1]:
        return f"with {left} parts on the left, its first operand must be i32 and its result {DOTS[left][1]}"
    return None


def _measures_symbols(op: Any) -> str | None:
    *symbols, values = op.operands
    if not all(isinstance(symbol, ir.BlockArgument) for symbol in symbols):
        return "its symbols must be arguments of the function"
    if isinstance(values.type, ir.RankedTensorType) and _dims(values) != [len(symbols)]:
        return f"its values must be a tensor<{len(symbols)}xi64>, with one for each symbol"
    return None


def _sizes_cover_open_dims(op: Any) -> str | None:
    count = str(op.operands[0].type).count("?")
    return (
        None if len(op.operands) == 1 + count else f"it needs a size for each of its tensor's {count} open dimensions"
    )


def _entry_has_argument(op: Any) -> str | None:
    number = op.attributes["number"].value
    for func in functions(_function_around(op).parent or op):
        if name_of(func) == "main":
            types = func.attributes["function_type"].value.inputs
            is_there = number < len(types) and types[number] == op.results[0].type
            return None if is_there else f"`main` has no argument {number} of type {op.results[0].type}"
    return None


def _prefetches_an_argument(op: Any) -> str | None:
    number, arguments = op.attributes["argument"].value, _function_around(op).regions[0].blocks[0].arguments
    if number >= len(arguments) or not isinstance(arguments[number].type, ir.ShapedType):
        return f"its `argument` must be the number of one of its function's tensors, not {number}"
    return None


def _one_offset_for_each_value(op: Any) -> str | None:
    values, offsets, destination = op.operands
    if _dims(values) != _dims(offsets) or values.type.element_type != destination.type.element_type:
        return "its values must have the shape of its offsets, and the element type of its destination"
    return None


def _writing(inputs: list[Slot], result: Kind, *rules: Any) -> Form:
    """The form of an operation on tensors that has one result, and so takes one destination."""
    return Form([*inputs, Slot("destination", result)], [Slot("result", result)], [_results_match_destinations, *rules])


def _place(name: str) -> list[Slot]:
    """The two operands that give a place in a GPU's memory."""
    return [Slot(name, _MEMREF), Slot(f"offset in {name}", _INDEX)]


_SIZES, _SYMBOLS = Slot("sizes", _INDEX, 0, None), Slot("symbols", _INDEX, 1, None)
_TOTALS = Slot("totals", _F32, 0, None)

OPERATIONS: dict[str, Definition] = {
    # At `input`.
    "stepwell.bind_shape": Definition(  # gives the open dimensions of a tensor
        Form([Slot("tensor", _TORCH_TENSOR), Slot("sizes", _TORCH_NUMBER, 0, None)], rules=[_sizes_cover_open_dims])
    ),
    "stepwell.bind_size": Definition(  # says that a number which was read from a tensor is a given size
        Form([Slot("number", _TORCH_NUMBER), Slot("size", _TORCH_NUMBER)])
    ),
    "stepwell.argument": Definition(  # stands, in any function, for an argument of `main`
        Form(results=[Slot("argument", tensor())], rules=[_entry_has_argument]), required={"number": _COUNT}
    ),
    # What linalg cannot say, from `linalg` or `kernels` until a kernel's loops are written.
    "stepwell.scan": Definition(  # running totals
        _writing(
            [Slot("terms", _LINES), Slot("totals", _LINES, 0)],  # on a GPU: the running totals of the whole parts
            _LINES,
            _result_matches_input,
            _combiner_suits_elements,
            _totals_fit(1),
        ),
        required={"combiner": _TEXT},
        optional={PART: _LENGTH},
    ),
    "stepwell.scatter": Definition(  # a copy of the base, with the rows at some positions replaced or combined
        _writing(
            [
                Slot("base", _LINES),
                Slot("positions", _INTEGER_LINES),
                Slot("updates", _LINES),
                Slot("order", _I64_LINES, 0),  # on a GPU: the stable order of the positions
                Slot(
                    "totals", _LINES, 0, None
                ),  # of the whole parts of the updates in that order, and of those in turn
            ],
            _LINES,
            _result_matches_input,
            _updates_fit,
            _combiner_suits_elements,
            _order_fits,
            _totals_fit(4),
        ),
        required={"combiner": _TEXT},
        optional={IN_PLACE: _ANY, DISTINCT: _ANY, PART: _LENGTH},
    ),
    "stepwell.sort": Definition(  # the positions that put the keys in stable ascending order
        _writing([Slot("keys", _I64_LINES)], _I64_LINES, _result_matches_input)
    ),
    "stepwell.sort_runs": Definition(  # on a GPU: the positions and the keys of each run of keys, sorted by itself
        _writing([Slot("keys", _I64_LINES)], _I64_LINES, _runs_fit), required={"run": _LENGTH}
    ),
    "stepwell.merge": Definition(  # on a GPU: merges the pairs of runs in one half of that result into the other
        _writing([Slot("keys beyond the first run", _INDEX), Slot("runs", _I64_LINES)], _I64_LINES, _has_two_halves),
        required={"run": _LENGTH, "half": integer_among(0, 1), IN_PLACE: _ANY},
    ),
    "stepwell.rank": Definition(  # the first few of those positions, or the one that has a given rank
        _writing([Slot("keys", _I64_LINES), Slot("ranks", _I64_LINES, 0)], _I64_LINES, _ranks_fit)
    ),
    "stepwell.dot": Definition(  # in a linalg body: the sum of the products of the narrow parts of two words
        Form([Slot("left", _WORD), Slot("right", _WORD)], [Slot("sum", _DOT_SUM)], [_dot_types_fit]),
        required={"left": text_among(*DOTS)},
        optional={"right": text_among("u8")},
    ),
    # In host functions.
    "stepwell.launch": Definition(  # runs a kernel
        Form(
            [_SIZES, Slot("inputs and destinations", tensor(), 0, None)],
            [Slot("outputs", tensor(), 0, None)],
            [_results_match_destinations],
        ),
        on_buffers=Form([_SIZES, Slot("buffers", _MEMREF, 0, None)]),
        required={"kernel": _FUNCTION},
        optional={"device": _TEXT, "loops": _LOOP_SIZES, IN_PLACE: _ANY},
        takes_other_attributes=True,
    ),
    "stepwell.call": Definition(  # until `inline-layers`: runs a function that stands for several equal layers
        Form(
            [Slot("inputs and destinations", tensor(), 0, None)],
            [Slot("outputs", tensor(), 0, None)],
            [_results_match_destinations],
        ),
        required={"callee": _FUNCTION},
    ),
    "stepwell.check": Definition(  # fails the call unless a condition holds
        Form([Slot("condition", tensor("i1", 0))]),
        on_buffers=Form([Slot("condition", _MEMREF)]),
        required={"error": _TEXT, "message": _TEXT},
    ),
    "stepwell.measure": Definition(  # gives their values to symbols that depend on data
        Form([_SYMBOLS, Slot("values", tensor("i64"))], rules=[_measures_symbols]),
        on_buffers=Form([_SYMBOLS, Slot("values", _MEMREF)], rules=[_measures_symbols]),
    ),
    "stepwell.words": Definition(  # the same memory, as i32
        _writing([Slot("parts", tensor())], tensor("i32"), _words_fit)
    ),
    "stepwell.test": Definition(  # from `buffers` on: reads the condition of a branch or a loop
        Form([Slot("condition", _MEMREF)], [Slot("result", _I1)])
    ),
    "stepwell.copy": Definition(  # from `buffers` on: copies a value of a loop, or an operand that is still needed
        Form([Slot("bytes", _INDEX), Slot("source", _MEMREF), Slot("destination", _MEMREF)]), optional={IN_PLACE: _ANY}
    ),
    # In a CPU's kernels.
    "stepwell.store": Definition(  # at `tiles`: writes each value at its offset in a flat tensor
        _writing(
            [Slot("values", tensor()), Slot("offsets", tensor("index"))], tensor(rank=1), _one_offset_for_each_value
        )
    ),
    "stepwell.prefetch": Definition(  # at `tiles` and `vector`: a hint, which bufferization must not take for a read
        Form([Slot("offset", _INDEX)], rules=[_prefetches_an_argument]),
        required={"argument": _COUNT, "level": integer_among(1, 2, 3, 4)},
    ),
    # In a GPU's kernels. `targets/gpu/code.py` and `targets/gpu/contraction/multipliers.py` say what each does.
    "stepwell.shuffle": Definition(Form([Slot("value", _I32)], [Slot("result", _I32)]), required={"distance": _COUNT}),
    "stepwell.copy_async": Definition(
        Form([*_place("destination"), *_place("source"), Slot("reads", _I1)]),
        required={"bytes": integer_among(4, 8, 16)},
    ),
    "stepwell.commit_copies": Definition(),
    "stepwell.await_copies": Definition(required={"pending": _COUNT}),
    "stepwell.load_matrices": Definition(
        Form(_place("source"), [Slot("matrices", _I32, 4, 4)]), required={"transposed": _FLAG}
    ),
    "stepwell.mma": Definition(
        Form(
            [Slot("left", _I32, 4, 4), Slot("right", _I32, 2, 2), Slot("totals", _F32, 4, 4)],
            [Slot("totals", _F32, 4, 4)],
        ),
        required={"element": text_among("f16", "bf16")},
    ),
    "stepwell.mfma": Definition(
        Form(
            [Slot("left", _FRAGMENT), Slot("right", _FRAGMENT), Slot("totals", _FOUR_SUMS)],
            [Slot("totals", _FOUR_SUMS)],
        )
    ),
    "stepwell.wgmma": Definition(
        Form([*_place("left"), *_place("right"), _TOTALS], [_TOTALS], [_results_match_destinations]),
        required={"left_transposed": _FLAG, "right_transposed": _FLAG, "depth": _COUNT},
    ),
    "stepwell.held_wgmma": Definition(  # the same, with the left operand in registers
        Form([Slot("left", _I32, 4, 4), *_place("right"), _TOTALS], [_TOTALS], [_results_match_destinations]),
        required={"right_transposed": _FLAG, "depth": _COUNT},
    ),
    "stepwell.exp2": Definition(Form([Slot("exponent", _F32)], [Slot("power", _F32)])),
    "stepwell.begin_products": Definition(),
    "stepwell.commit_products": Definition(),
    "stepwell.await_products": Definition(
        Form([_TOTALS], [_TOTALS], [_results_match_destinations]), required={"pending": _COUNT}
    ),
    "stepwell.publish": Definition(),
}


def check_operations(operations: Iterable[Any], when: str) -> None:
    """Raise a `CompileError` for the first `stepwell.*` operation that is unknown or malformed.

    `when` goes into the message, as in "at stage `kernels`".
    """
    for op in operations:
        if (name := op.name).startswith("stepwell.") and (fault := _fault(name, op)):
            function = _function_around(op).attributes.get("sym_name")
            where = f", in function `{function.value}`" if function else ""
            where += f", from {line}" if (line := source_line(op.location)) else ""
            text = op.get_asm(assume_verified=True)[:_MAX_QUOTED_CHARACTERS].strip()
            raise CompileError(f"`{name}` is not valid {when}{where}: {fault}\n  {text}")


def _fault(name: str, op: Any) -> str | None:
    if name not in OPERATIONS:
        known = ", ".join(sorted(other.removeprefix("stepwell.") for other in OPERATIONS))
        return f"there is no such operation; the `stepwell` dialect has {known}"
    return OPERATIONS[name].fault(op)
