import ast
from pathlib import Path

import pytest
from torch_mlir import ir

import stepwell.targets.npu
from stepwell.ir.mlir.context import building, load_dialects, run_passes
from stepwell.targets.npu.dialect import Npu

TILES = "{tile_m = 16, tile_n = 16, tile_k = 16}"
WINDOW = "{stride = [1, %s], padding = [0, 0], dilation = [1, 1], fill = 0, tiles = [1, 1, 1, 1, 1]}"
L1, L2, SUMS = "memref<1x4x4xf16, 1>", "memref<1x4x4xf16, 2>", "memref<1x4x4xf32, 1>"
IMAGES = ["memref<1x1x1x1xi8, 1>"] * 2 + ["memref<1x1x1x1xi32, 1>"]


def module(name, types, attributes="", result="()"):
    arguments = ", ".join(f"%a{n}: {type}" for n, type in enumerate(types))
    operands = ", ".join(f"%a{n}" for n in range(len(types)))
    operation = f'"npu.{name}"({operands}) {attributes} : ({", ".join(types)}) -> {result}'
    load_dialects([Npu])
    return ir.Module.parse(f"func.func @f({arguments}) {{ {operation} \n return }}")


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (("matmul", [SUMS, SUMS, SUMS], TILES), "multiplies f16 into f32 or i8 into i32"),
        (("matmul", [L2, L1, SUMS], TILES), "buffers in L1"),
        (("matmul", [L1, "memref<1x5x4xf16, 1>", SUMS], TILES), r"shapes \[batch, M, K\]"),
        (("matmul", [L1, L1, SUMS], TILES.replace("16}", "0}")), "tiles of at least 1"),
        (("matmul", [L1, L1, SUMS]), "tile_"),
        (("conv2d", IMAGES, WINDOW % 0), "2 numbers of at least 1 in `stride`"),
        (("activation", [L1, L1], '{kind = "tanh"}'), "has the kind 'tanh'"),
        (("activation", ["tensor<4xf16>"] * 2, '{kind = "relu"}'), "must return its destination"),
        (("memcpy", [L1, L1], "{tag = 0}"), "between two of DRAM, L1 and L2"),
        (("memcpy", [L2, SUMS], "{tag = 0}"), "cannot change the type"),
        (("alloc", [], "", "memref<4xf16>"), "in L1 or L2"),
        (("clear", ["memref<4xf64, 1>"]), "has no f64"),
    ],
)
def test_verifiers(operation, message):
    with building(), pytest.raises(ir.MLIRError, match=message):
        module(*operation)


@pytest.mark.parametrize(
    ("operation", "stays"),
    [
        (("activation", ["tensor<4xf16>"] * 2, '{kind = "relu"}', "tensor<4xf16>"), False),
        (("activation", [L1, L1], '{kind = "relu"}'), True),
        (("conv2d", IMAGES, WINDOW % 1), True),
        (("memcpy", [L2, L1], "{tag = 0}"), True),
        (("wait", [], "{tag = 0}"), True),
    ],
)
def test_effects_decide_what_is_dead(operation, stays):
    with building():
        run_passes(parsed := module(*operation), "canonicalize")
        assert ("npu." in str(parsed)) == stays


def test_it_uses_only_the_public_interface():
    trees = [ast.parse(path.read_text()) for path in Path(stepwell.targets.npu.__file__).parent.rglob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    ours = {name for node in imports if (name := getattr(node, "module", node.names[0].name)).startswith("stepwell")}
    assert ours and all(name.startswith(("stepwell.sdk.", "stepwell.targets.npu.")) for name in ours)
