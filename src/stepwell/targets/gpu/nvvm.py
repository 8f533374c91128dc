"""Lower the operations of a thread's code to the nvvm dialect."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value, parse_attribute
from stepwell.targets.gpu.code import AWAIT_COPIES, COMMIT_COPIES, COPY_ASYNC, EXP2, SHUFFLE
from stepwell.targets.gpu.contraction import multipliers
from stepwell.targets.gpu.description import LINE_BYTES
from stepwell.targets.gpu.to_llvm import Lowered, coordinate, plain

_SWIZZLE_128 = 1 << 62


def _i32(number: int) -> Any:
    return parse_attribute(f"{number} : i32")


def _struct(values: Sequence[Value]) -> str:
    return f"!llvm.struct<({', '.join(str(value.type) for value in values)})>"


def _fields(struct: Value, op: Any) -> list[Value]:
    return [
        build.value("llvm.extractvalue", [struct], result.type, position=ir.DenseI64ArrayAttr.get([number]))
        for number, result in enumerate(op.results)
    ]


def _shuffle(op: Any, operands: list[Value]) -> Sequence[Value]:
    everyone, distance, last = (build.constant(n, "i32") for n in (-1, op.attributes["distance"].value, 31))
    kind = parse_attribute("#nvvm<shfl_kind bfly>")
    return [build.value("nvvm.shfl.sync", [everyone, *operands, distance, last], "i32", kind=kind)]


def _copy(op: Any, operands: list[Value]) -> Sequence[Value]:
    (*places, reads), size = operands, op.attributes["bytes"].value
    length = build.value("arith.select", [reads, build.constant(size, "i32"), build.constant(0, "i32")], "i32")
    cache = parse_attribute(f"#nvvm<load_cache_modifier {'cg' if size == 16 else 'ca'}>")  # only 16 bytes can skip L1
    build.operation("nvvm.cp.async.shared.global", [*places, length], size=_i32(size), modifier=cache)
    return []


def _await_copies(op: Any, operands: list[Value]) -> Sequence[Value]:
    return plain("nvvm.cp.async.wait.group", n=_i32(op.attributes["pending"].value))(op, operands)


def _load_matrices(op: Any, operands: list[Value]) -> Sequence[Value]:
    attributes = {
        "num": _i32(4),
        "layout": parse_attribute(f"#nvvm.mma_layout<{'col' if op.attributes['transposed'].value else 'row'}>"),
        "shape": parse_attribute("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
        "eltType": parse_attribute("#nvvm.ld_st_matrix_elt_type<b16>"),
    }
    return _fields(build.value("nvvm.ldmatrix", operands, _struct(op.results), **attributes), op)


def _mma(op: Any, operands: list[Value]) -> Sequence[Value]:
    element = op.attributes["element"].value
    if element == "f16":
        operands[:6] = [build.value("llvm.bitcast", [word], "vector<2xf16>") for word in operands[:6]]
    attributes = {
        "shape": parse_attribute("#nvvm.shape<m = 16, n = 8, k = 16>"),
        "layoutA": parse_attribute("#nvvm.mma_layout<row>"),
        "layoutB": parse_attribute("#nvvm.mma_layout<col>"),
        "multiplicandAPtxType": parse_attribute(f"#nvvm.mma_type<{element}>"),
        "multiplicandBPtxType": parse_attribute(f"#nvvm.mma_type<{element}>"),
        "operandSegmentSizes": build.segments(4, 2, 4),
    }
    return _fields(build.value("nvvm.mma.sync", operands, _struct(op.results), **attributes), op)


def _on_totals(op: Any, text: str, totals: Sequence[Value], others: Sequence[Value] = ()) -> Sequence[Value]:
    """Emit inline PTX that updates the totals' registers in place, for which LLVM has no intrinsic."""
    inputs = ["l" if str(other.type) == "i64" else "r" for other in others]
    constraints = ["=f"] * len(totals) + inputs + [*map(str, range(len(totals))), "~{memory}"]
    attributes = {"asm_string": text, "constraints": ",".join(constraints), "has_side_effects": ir.UnitAttr.get()}
    return _fields(build.value("llvm.inline_asm", [*others, *totals], _struct(totals), **attributes), op)


def _descriptor(pointer: Value, depth: int) -> Value:
    """The word by which `wgmma` finds a tile in shared memory.

    It holds the tile's address, and the distances between its panels and between its groups of eight lines, all over
    16.
    """
    address = build.value("llvm.ptrtoint", [pointer], "i64")
    address = build.value("arith.andi", [address, build.constant(0x3FFFF, "i64")], "i64")
    start = build.value("arith.shrui", [address, build.constant(4, "i64")], "i64")
    fields = _SWIZZLE_128 | (8 * LINE_BYTES // 16) << 32 | (depth * LINE_BYTES // 16) << 16
    return build.value("arith.ori", [start, build.constant(fields, "i64")], "i64")


def _wgmma(op: Any, operands: list[Value]) -> Sequence[Value]:
    count, depth, is_held = len(op.results), op.attributes["depth"].value, op.name == multipliers.HELD_WGMMA
    element = op.operands[4 if is_held else 0].type.element_type
    *lefts, right = operands[:-count]
    lefts = lefts if is_held else [_descriptor(lefts[0], depth)]
    left = _registers(count, len(lefts)) if is_held else f"${count}"
    sides = ("right",) if is_held else ("left", "right")
    flips = ", ".join(str(int(op.attributes[f"{side}_transposed"].value)) for side in sides)
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{element}.{element} "
        f"{_registers(0, count)}, {left}, ${count + len(lefts)}, 1, 1, 1, {flips};"
    )
    return _on_totals(op, text, operands[-count:], [*lefts, _descriptor(right, depth)])


def _registers(first: int, count: int) -> str:
    """Some of the operands of inline PTX, as a vector."""
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def _await_products(op: Any, operands: list[Value]) -> Sequence[Value]:
    pending = op.attributes["pending"].value
    if operands:  # the totals pass through the wait, so that nothing can read them sooner
        return _on_totals(op, f"wgmma.wait_group.sync.aligned {pending};", operands)
    return plain("nvvm.wgmma.wait.group.sync.aligned", group=pending)(op, operands)


def _publish(op: Any, operands: list[Value]) -> Sequence[Value]:
    kind, space = parse_attribute("#nvvm.proxy_kind<async.shared>"), parse_attribute("#nvvm.shared_space<cta>")
    return plain("nvvm.fence.proxy", kind=kind, space=space)(op, operands)


LOWERINGS: dict[str, Lowered] = {
    "gpu.thread_id": coordinate("nvvm.read.ptx.sreg.tid.x"),
    "gpu.block_id": coordinate("nvvm.read.ptx.sreg.ctaid.x"),
    "gpu.barrier": lambda op, operands: plain("nvvm.barrier", operandSegmentSizes=build.segments(0, 0))(op, operands),
    SHUFFLE: _shuffle,
    EXP2: lambda op, operands: [build.intrinsic("llvm.nvvm.ex2.approx.ftz", operands, op.result.type)],
    COPY_ASYNC: _copy,
    COMMIT_COPIES: plain("nvvm.cp.async.commit.group"),
    AWAIT_COPIES: _await_copies,
    multipliers.LOAD_MATRICES: _load_matrices,
    multipliers.MMA: _mma,
    multipliers.WGMMA: _wgmma,
    multipliers.HELD_WGMMA: _wgmma,
    multipliers.BEGIN_PRODUCTS: plain("nvvm.wgmma.fence.aligned"),
    multipliers.COMMIT_PRODUCTS: plain("nvvm.wgmma.commit.group.sync.aligned"),
    multipliers.AWAIT_PRODUCTS: _await_products,
    multipliers.PUBLISH: _publish,
}
