"""Run the module's script, in upstream's transform dialect, and mark what it made to run as written.

A file of linalg is matched as it stands, in its own names. Any other source is first converted to linalg, and its
products and convolutions are given upstream's names where they have one.
"""

from collections.abc import Hashable
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirTransformInterpreter import apply_named_sequence

from stepwell.errors import InputError, UnsupportedError
from stepwell.ir.loops.function import AS_WRITTEN, MEASURE
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations, describe, entry_function, functions, name_of, position, to_bytecode
from stepwell.ir.mlir.marks import mark
from stepwell.ir.written.kernels import PARALLEL_LOOPS, body_of, integer_constant, is_memref, operations_in, producer_of
from stepwell.ir.written.operands import TRANSFERS, segments
from stepwell.ir.written.scripts import ENTRY_NAME, run_sequence, take_script
from stepwell.to_linalg.builder.entry import mark_ports
from stepwell.to_linalg.convert import convert_to_linalg
from stepwell.to_linalg.linalg.convert import ALIASES, DIALECT, convert_upstream
from stepwell.to_linalg.linalg.own_form import OWN_FORM
from stepwell.to_linalg.linalg.upstream import lower_with_upstream
from stepwell.to_linalg.linalg.written.accesses import COVERS
from stepwell.to_linalg.linalg.written.memrefs import as_tensor_type
from stepwell.to_linalg.linalg.written.outline import BY_VALUE

_ENTRY = "__transform_main"
_MATCHED = "stepwell.matched_"  # with a number, on the module while the script runs: that match found something
_TO_NAME = "stepwell.to_name"
_LOOPS = ("scf.for", "affine.for", *PARALLEL_LOOPS)
_MASKED = ("vector.mask", *TRANSFERS)
_SLICES = ("tensor.extract_slice", "memref.subview")
# Scripts make these only to move data, which our own schedules do as well.
_UNSCHEDULED = tuple(f"linalg.{name}" for name in ("fill", "copy", "transpose", "pack", "unpack", "yield", "index"))


def apply_transforms(module: ir.Module, rounds_factors: bool = False) -> None:
    if (script := take_script(module)) is None:
        return
    _take_to_linalg(module, rounds_factors)
    main = entry_function(module)
    signature = _tensor_signature(main)
    by_value = [{} if is_memref(value) else {BY_VALUE: ir.UnitAttr.get()} for value in body_of(main).arguments]
    before = set(map(_fingerprint, _schedulable(module)))
    had_masks, had_cut = bool(_masks(module)), _cut_softmaxes(module)
    _run(script, module)
    if not had_masks:  # upstream's vectorizer trusts that `vector_sizes` cover the open sizes, so each call checks that
        for mask in _masks(module):
            mask.attributes[COVERS] = ir.UnitAttr.get()
    if cut := _cut_softmaxes(module) - had_cut:
        raise InputError(
            f"{min(cut)}: the script tiles a `linalg.softmax` along the dimension that it normalizes, "
            "which would change its results: give that dimension a tile size of 0"
        )
    if (main := entry_function(module)) is None or _tensor_signature(main) != signature:
        raise InputError(
            "the script must leave the entry point a `func.func` with the same inputs and results: "
            "stop after bufferizing, since Stepwell does the rest of the lowering"
        )
    if len(main.regions[0].blocks) != 1:
        raise InputError("the script must leave control flow in regions, and not lower it to branches between blocks")
    if any(map(is_memref, body_of(main).arguments)):
        if mark(module, DIALECT) == OWN_FORM:
            raise UnsupportedError("a script may bufferize the boundaries of functions only in a file of linalg")
        mark_ports(main, "arg_attrs", by_value)
    for op in _schedulable(module):
        if _fingerprint(op) not in before:
            op.attributes[AS_WRITTEN] = ir.UnitAttr.get()


def _masks(module: ir.Module) -> list[Any]:
    """Each `vector.create_mask` that masks an operation or a transfer."""
    masks = (op for op in all_operations(module) if op.name == "vector.create_mask")
    return [mask for mask in masks if any(use.owner.operation.name in _MASKED for use in mask.result.uses)]


def _cut_softmaxes(module: ir.Module) -> set[str]:
    """Where a softmax is given a piece of each row. Upstream tiles it so, and then normalizes each piece alone."""
    places = set()
    for op in (op for op in all_operations(module) if op.name == "linalg.softmax"):
        piece, dim = op.operands[0], op.attributes["dimension"].value
        while (view := producer_of(piece)) is not None and view.name in _SLICES:
            dynamic = map(integer_constant, segments(view)[1])
            offsets = [next(dynamic) if n == build.DYNAMIC else n for n in view.attributes["static_offsets"]]
            if len(offsets) == op.operands[0].type.rank and offsets[dim] != 0:
                places.add(position(op.location))
            piece = view.operands[0]
    return places


def _take_to_linalg(module: ir.Module, rounds_factors: bool) -> None:
    dialect, attributes = mark(module, DIALECT), module.operation.attributes
    if dialect in ("", OWN_FORM):
        if not dialect:
            convert_to_linalg(module, rounds_factors)
        if any(op.name == MEASURE for op in all_operations(module)):
            raise UnsupportedError("a script cannot be applied to a model that has sizes which depend on data")
        _name_products(module)
        attributes[DIALECT] = build.attribute(OWN_FORM)
        return
    if dialect != "linalg":
        lower_with_upstream(module, dialect)
        attributes[DIALECT] = build.attribute("linalg")
    # Tiled loops no longer say which open dimensions must be equal, so that is found first.
    if not all(getattr(value.type, "has_static_shape", True) for value in body_of(entry_function(module)).arguments):
        attributes[ALIASES] = build.attribute(convert_upstream(ir.Module.parse(to_bytecode(module))))


def _name_products(module: ir.Module) -> None:
    """Only reductions on one type of floats get names, since upstream does not keep every kind of cast apart."""
    for op in all_operations(module):
        is_reduction = op.name == "linalg.generic" and "reduction" in str(op.attributes["iterator_types"])
        if is_reduction and [part.name for part in operations_in(body_of(op))[:-1]] == ["arith.mulf", "arith.addf"]:
            op.attributes[_TO_NAME] = ir.UnitAttr.get()
    run_sequence(
        module,
        f"""%all = transform.structured.match attributes {{{_TO_NAME}}} in %root : (!op) -> !op
        transform.foreach %all : !op {{ ^bb0(%one: !op):
          transform.sequence %one : !op failures(suppress) {{ ^bb0(%generic: !op):
            %named = transform.structured.specialize %generic : (!op) -> !op
          }}
        }}""",
    )
    for op in all_operations(module):
        if _TO_NAME in op.attributes:
            del op.attributes[_TO_NAME]


def _tensor_signature(func: Any) -> list[list[Any]]:
    signature = func.attributes["function_type"].value
    return [list(map(as_tensor_type, types)) for types in (signature.inputs, signature.results)]


def _schedulable(module: ir.Module) -> list[Any]:
    """The loops, and the linalg operations that compute."""
    operations = all_operations(module)
    return [op for op in operations if op.name in _LOOPS or _computes(op)]


def _computes(op: Any) -> bool:
    return op.name.startswith("linalg.") and op.name not in _UNSCHEDULED


def _fingerprint(op: Any) -> Hashable:
    """What stays the same unless a script has scheduled an operation. Bufferizing or renaming does not change it."""
    attributes = tuple(
        str(op.attributes[name]) for name in ("indexing_maps", "iterator_types") if name in op.attributes
    )
    shapes = tuple(tuple(getattr(value.type, "shape", ())) for value in op.operands) if op.name not in _LOOPS else ()
    inner = [part.name for part in all_operations(op) if part.name in _LOOPS or part.name.startswith("linalg.")]
    return str(op.location), attributes, shapes, tuple(inner)


def _run(script: ir.Module, module: ir.Module) -> None:
    _refuse_negative_tiles(script)
    entry, matches = _entry_point(script), _watch_matches(script)
    offered = sorted({op.name for op in all_operations(module) if op.name.startswith("linalg.")} - {"linalg.yield"})
    before, name, failure = _operations_as_text(module), mark(module, ENTRY_NAME) or "main", ""
    _rename(module, "main", name)
    try:
        apply_named_sequence(module.operation, entry, script.operation)
    except ValueError as error:
        failure = str(error).partition("Diagnostic message ")[2].strip() or str(error)
    _rename(module, name, "main")
    attributes = module.operation.attributes
    successes = [number for number in matches if f"{_MATCHED}{number}" in attributes]
    for number in successes:
        del attributes[f"{_MATCHED}{number}"]
    has = f"the source has {', '.join(offered) or 'no linalg operation'}"
    if matches and not successes and not (failure and min(matches) > 0):
        first = matches[min(matches)]
        wanted = ", ".join(f"`{name.value}`" for name in first.attributes.get("ops", ())) or "this"
        raise InputError(f"{position(first.location)}: the script matches nothing: it looks for {wanted}, and {has}")
    if failure:
        raise InputError(f"the script failed: {failure[:1500]}")
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise InputError(f"the script left IR that is not valid: {describe(error)}") from None
    if _operations_as_text(module) == before:
        raise InputError(f"{position(entry.location)}: the script changes nothing, so it matches nothing; {has}")


def _entry_point(script: ir.Module) -> Any:
    """`@__transform_main`, or else the script's only operation."""
    operations = operations_in(script.body)
    named = [op for op in operations if getattr(op.attributes.get("sym_name"), "value", "") == _ENTRY]
    entries = named or operations
    if len(entries) != 1 or not len(entries[0].regions) or not len(entries[0].regions[0].blocks):
        raise InputError(f"{position(operations[0].location)}: the script needs one sequence that is named @{_ENTRY}")
    if len(body_of(entries[0]).arguments) != 1:
        raise InputError(f"{position(entries[0].location)}: the script's entry point must take one handle, the module")
    return entries[0]


def _refuse_negative_tiles(script: ir.Module) -> None:
    """Upstream would make loops that never end, or that never run."""
    for op in all_operations(script):
        for name in ("static_sizes", "static_tile_sizes", "static_num_threads"):
            if any(build.DYNAMIC < size < 0 for size in op.attributes.get(name, ())):
                raise InputError(f"{position(op.location)}: a tile's size, or a number of threads, is negative")


def _watch_matches(script: ir.Module) -> dict[int, Any]:
    """Make the matches that say what a script is for leave a mark on the module if they find anything.

    Those are the matches of linalg operations, or failing that of anything but functions. Each is returned under its
    number among all the script's matches.
    """
    matches = dict(enumerate(op for op in all_operations(script) if op.name == "transform.structured.match"))
    wanted = {n: str(op.attributes.get("ops", op.attributes.get("interface", ""))) for n, op in matches.items()}
    of_linalg = [number for number, names in wanted.items() if "linalg." in names]
    watched = of_linalg or [number for number, names in wanted.items() if "func.func" not in names]
    unit = ir.UnitAttr.get()
    for number in watched:
        with ir.InsertionPoint.after(matches[number]), matches[number].location:
            options = {"op_name": "builtin.module", "deduplicate": unit, "allow_empty_results": unit}
            root = build.value(
                "transform.get_parent_op", [matches[number].operation.result], "!transform.any_op", **options
            )
            build.operation("transform.annotate", [root], name=f"{_MATCHED}{number}")
    return {number: matches[number] for number in watched}


def _operations_as_text(module: ir.Module) -> list[str]:
    options = {"use_local_scope": True, "assume_verified": True, "large_elements_limit": 16}
    return [op.get_asm(**options) for op in module.body.operations]


def _rename(module: ir.Module, old: str, new: str) -> None:
    for func in functions(module) if old != new else ():
        if name_of(func) == old:
            func.attributes["sym_name"] = ir.StringAttr.get(new)
