"""Scripts in upstream's transform dialect, against NumPy."""

import functools

import numpy as np
import pytest
import torch
from mlir_text import close, compile_text, floats, forall, kernels_of, match, matmul, script, tile
from torch_mlir import ir

import stepwell
from stepwell.driver.workers.opt import OptJob
from stepwell.driver.workers.pool import run_jobs
from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.mlir.source import Source
from stepwell.ir.mlir.context import building, to_bytecode

MATMUL, FUNCTION = match("linalg.matmul"), match("func.func", "%func")
VECTORIZE = (FUNCTION, "%new = transform.structured.vectorize_children_and_apply_patterns %func : (!op) -> !op")
MASKED = (
    MATMUL,
    forall([4, 8]),
    tile([0, 0, 2], "%piece"),
    "transform.structured.vectorize %tile vector_sizes [4, 8, 2] : !op",
)
BUFFERIZE = "%buffers = transform.bufferization.one_shot_bufferize %root {} : (!op) -> !op"
SCRIPTS = {
    "tile": (MATMUL, tile([4, 8, 2], extra="interchange = [2, 0, 1]")),
    "vectorize": (MATMUL, forall([4, 8]), tile([0, 0, 1], "%piece"), *VECTORIZE),
    "masked": MASKED,
    "threads": (MATMUL, "%t, %f = transform.structured.tile_using_forall %op num_threads [3, 2] : (!op) -> (!op, !op)"),
    "peel": (
        MATMUL,
        tile([4, 0, 0]),
        '%loop = transform.cast %tile_loops#0 : !op to !transform.op<"scf.for">',
        '%main, %rest = transform.loop.peel %loop : (!transform.op<"scf.for">) -> (!op, !op)',
        *VECTORIZE,
    ),
    "unroll": (MATMUL, tile([0, 0, 1]), "transform.loop.unroll %tile_loops#0 {factor = 2} : !op"),
    "pad": (
        MATMUL,
        tile([4, 8, 4]),
        "%padded, %pads, %copy = transform.structured.pad %tile pad_to_multiple_of [4, 8, 4] {padding_values = "
        "[0.0 : f32, 0.0 : f32, 0.0 : f32], padding_dimensions = [0, 1, 2]} : (!op) -> (!op, !op, !op)",
        *VECTORIZE,
    ),
    "pad-and-hoist": (
        MATMUL,
        tile([4, 8, 4]),
        "%padded, %pads, %copy = transform.structured.pad %tile {padding_values = [0.0 : f32, 0.0 : f32, 0.0 : f32], "
        'padding_dimensions = [0, 1, 2], nofold_flags = [1, 1, 0], copy_back_op = "none"} : (!op) -> (!op, !op, !op)',
        "%pad = transform.get_producer_of_operand %padded[1] : (!op) -> !op",
        "%hoisted = transform.structured.hoist_pad %pad by 2 loops : (!op) -> !op",
    ),
    "pack-and-vectorize": (
        match("linalg.matmul", "%whole"),
        "%op = transform.structured.pack %whole packed_sizes = [4, 8, 2] : (!op) -> !op",
        tile([1, 1, 1]),
        "transform.structured.vectorize %tile : !op",
    ),
    "pack": (MATMUL, "%packed = transform.structured.pack %op packed_sizes = [4, 8, 2] : (!op) -> !op"),
    "interchange": (
        MATMUL,
        "%generic = transform.structured.generalize %op : (!op) -> !op",
        "%moved = transform.structured.interchange %generic iterator_interchange = [0, 2, 1] : (!op) -> !op",
    ),
    "split-reduction": (
        MATMUL,
        "%fill, %part, %sum, %loop = transform.structured.tile_reduction_using_for %op by tile_sizes = [0, 0, 2]"
        " : (!op) -> (!op, !op, !op, !op)",
    ),
    "bufferize": (*MASKED, BUFFERIZE),
    "bufferize-boundaries": (MATMUL, forall([4, 8]), BUFFERIZE.replace("{}", "{bufferize_function_boundaries = true}")),
    "promote": (
        MATMUL,
        tile([4, 8, 2]),
        "%new = transform.structured.promote %tile {operands_to_promote = [0, 1, 2], use_alloca} : (!op) -> !op",
    ),
}
CASES = [
    *((name, "tensor", (13, 17, 5)) for name in SCRIPTS if name != "promote"),
    *((name, "tensor", "???") for name in ("tile", "masked", "threads", "peel", "pad", "pack", "bufferize")),
    *((name, "memref", (13, 17, 5)) for name in ("tile", "masked", "promote")),
    *((name, "memref", "???") for name in ("tile", "masked", "promote")),
    *(("vectorize", kind, (12, 16, 5)) for kind in ("tensor", "memref")),
]


@pytest.fixture
def compiled(tmp_path):
    return functools.partial(compile_text, tmp_path, threads=2)


def assert_multiplies(program, m=13, n=17, k=5):
    a, b, c = floats(m, k), floats(k, n), floats(m, n)
    old, result = c.copy(), program(a, b, c)
    close(c if program.signature.updated else result, old + a @ b)
    assert program.signature.updated or (c == old).all()
    assert "written" in kernels_of(program, a, b, c)


@pytest.mark.parametrize(("name", "kind", "sizes"), CASES, ids=str)
def test_a_scheduled_matmul_is_right(compiled, name, kind, sizes):
    program = compiled(matmul(*sizes, kind), script(*SCRIPTS[name]))
    assert bool(program.signature.updated) == (kind == "memref")
    for shape in [(13, 17, 5), (8, 16, 4), (1, 1, 1)] if sizes == "???" else [sizes]:
        assert_multiplies(program, *shape)
    with pytest.raises(InputError, match="must have shape"):
        program(floats(13, 5), floats(6, 17), floats(13, 17))


LAYER = """
#id = affine_map<(i, j) -> (i, j)>
func.func private @layer(%a: tensor<16x5xf32>, %b: tensor<5x16xf32>) -> tensor<16x16xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<16x16xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<16x16xf32>) -> tensor<16x16xf32>
  %product = linalg.matmul ins(%a, %b : tensor<16x5xf32>, tensor<5x16xf32>) outs(%zeros : tensor<16x16xf32>)
    -> tensor<16x16xf32>
  %relu = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel", "parallel"]}
    ins(%product : tensor<16x16xf32>) outs(%empty : tensor<16x16xf32>) {
  ^bb0(%x: f32, %unused: f32):
    %y = arith.maximumf %x, %zero : f32
    linalg.yield %y : f32
  } -> tensor<16x16xf32>
  return %relu : tensor<16x16xf32>
}
func.func @main(%a: tensor<16x5xf32>, %b: tensor<5x16xf32>, %v: tensor<16xf32>) -> tensor<16xf32> {
  %0 = call @layer(%a, %b) : (tensor<16x5xf32>, tensor<5x16xf32>) -> tensor<16x16xf32>
  %1 = linalg.matvec ins(%0, %v : tensor<16x16xf32>, tensor<16xf32>) outs(%v : tensor<16xf32>) -> tensor<16xf32>
  return %1 : tensor<16xf32>
}
"""
FUSE = script(
    match("linalg.generic"),
    forall([4, 8]),
    match("linalg.matmul", "%product"),
    match("linalg.fill", "%fill"),
    "%a, %loop = transform.structured.fuse_into_containing_op %product into %forall : (!op, !op) -> (!op, !op)",
    "%b, %same = transform.structured.fuse_into_containing_op %fill into %loop : (!op, !op) -> (!op, !op)",
)


@pytest.mark.parametrize("opt_level", [0, 2])
def test_what_a_script_in_the_file_leaves_alone_keeps_our_schedule(compiled, opt_level):
    program, a, b, v = compiled(LAYER + FUSE, opt_level=opt_level), floats(16, 5), floats(5, 16), floats(16)
    close(program(a, b, v), v + np.maximum(a @ b, 0) @ v)
    families = kernels_of(program, a, b, v)
    assert families.count("written") == 1
    assert {"contraction", "reduction"} & set(families)


def test_a_convolution_and_a_batch_of_products(compiled):
    x, w, y, z = "tensor<1x7x9x3xf32>", "tensor<3x3x3x7xf32>", "tensor<1x5x7x7xf32>", "tensor<5x7x7xf32>"
    text = f"""func.func @main(%x: {x}, %w: {w}, %y: {y}) -> {z} {{
      %0 = linalg.conv_2d_nhwc_hwcf ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
      %1 = tensor.collapse_shape %0 [[0, 1], [2], [3]] : {y} into {z}
      %2 = linalg.batch_matmul ins(%1, %1 : {z}, {z}) outs(%1 : {z}) -> {z}
      return %2 : {z}
    }}"""
    lines = [match("linalg.conv_2d_nhwc_hwcf"), forall([0, 1, 0, 0]), tile([0, 0, 0, 0, 1], "%piece", "%row")]
    lines += ["%flat = transform.structured.decompose %row : (!op) -> !op"]
    lines += [match("linalg.batch_matmul", "%batch"), tile([1, 0, 0, 1], "%batch"), *VECTORIZE]
    x, w, y = floats(1, 7, 9, 3), floats(3, 3, 3, 7), floats(1, 5, 7, 7)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    z = (y + np.einsum("nhwcij,ijcf->nhwf", windows, w))[0]
    close(compiled(text, script(*lines))(x, w, y), z + z @ z)


def test_what_a_script_vectorized_whole_gets_our_schedule_or_is_refused(compiled):
    lines = (MATMUL, tile([4, 8, 1]), match("linalg.matvec", "%last"), tile([8, 8], "%last", "%rows"), *VECTORIZE)
    program, a, b, v = compiled(LAYER.replace("16", "48"), script(*lines)), floats(48, 5), floats(5, 48), floats(48)
    close(program(a, b, v), v + np.maximum(a @ b, 0) @ v)
    assert sorted(kernels_of(program, a, b, v)) == ["elementwise", "elementwise", "written", "written"]
    with pytest.raises(UnsupportedError, match="tile it before vectorizing"):
        compiled(matmul(64, 64, 64), script(*VECTORIZE))


def test_a_call_is_refused_if_the_script_s_vectors_do_not_cover_it(compiled):
    text = script(MATMUL, "transform.structured.vectorize %op vector_sizes [4, 8, 2] : !op")
    assert_multiplies(program := compiled(matmul(*"???"), text), 3, 8, 2)
    with pytest.raises(InputError, match="does not fit"):
        assert_multiplies(program, 5, 8, 2)


@pytest.mark.parametrize("patterns", ["canonicalization", "vector.lower_masked_transfers"])
def test_vectors_that_are_smaller_than_their_tile_are_refused(compiled, patterns):
    text = """!t = tensor<13xf32>
    func.func @main(%x: !t) -> !t {
      %0 = linalg.add ins(%x, %x : !t, !t) outs(%x : !t) -> !t
      return %0 : !t
    }"""
    lines = [match("linalg.add"), tile([8]), "transform.structured.vectorize %tile vector_sizes [4] : !op", FUNCTION]
    lines += [f"transform.apply_patterns to %func {{ transform.apply_patterns.{patterns} }} : !op"]
    with pytest.raises(InputError, match=r"m.mlir:3.*`vector_sizes` are smaller"):
        compiled(text, script(*lines))


@pytest.mark.parametrize("sizes", ["?x?", "13x7"])
def test_a_softmax_is_tiled_only_into_whole_rows(compiled, sizes):
    text = f"""!t = tensor<{sizes}xf32>
    func.func @main(%x: !t) -> !t {{
      %0 = linalg.softmax dimension(1) ins(%x : !t) outs(%x : !t) -> !t
      return %0 : !t
    }}"""
    softmax, x = match("linalg.softmax"), floats(13, 7)
    close(compiled(text, script(softmax, forall([4, 0])))(x), np.exp(x) / np.exp(x).sum(1, keepdims=True))
    for lines in ([tile([4, 4])], [forall([0, 4]), tile([4, 0], "%piece")]):
        with pytest.raises(InputError, match=r"m.mlir:3.*along the dimension that it normalizes"):
            compiled(text, script(softmax, *lines))


@pytest.mark.parametrize("kind", ["tensor", "memref"])
@pytest.mark.parametrize(
    "inner",
    ["", "%t, %f = transform.structured.tile_using_forall %piece tile_sizes [4, 0, 2] : (!op) -> (!op, !op)"],
    ids=["alone", "nested"],
)
def test_threads_never_share_a_sum(compiled, tmp_path, kind, inner):
    assert_multiplies(compiled(matmul(13, 17, 63, kind), script(MATMUL, forall([0, 0, 4]), inner)), k=63)
    text = str(stepwell.lower(tmp_path / "m.mlir", to="buffers", transform=tmp_path / "script.mlir"))
    assert "arith.constant 1 : index" in text.partition("@written_0_tiles")[2].partition("}")[0]


@pytest.mark.parametrize("kind", ["tensor", "memref"])
@pytest.mark.parametrize("name", ["masked", "vectorize"])
def test_tiles_that_share_no_sum_go_to_the_threads(compiled, tmp_path, name, kind):
    compiled(matmul(12, 16, 5, kind), script(*SCRIPTS[name]))
    text = str(stepwell.lower(tmp_path / "m.mlir", to="buffers", transform=tmp_path / "script.mlir"))
    assert "arith.constant 6 : index" in text.partition("@written_0_tiles")[2].partition("}")[0]


def test_a_loop_may_pass_its_tensors_on_in_another_order(compiled):
    text = """!t = tensor<4xf32>
    func.func @main(%a: !t, %b: !t) -> !t {
      %r:2 = affine.for %i = 0 to 3 iter_args(%x = %a, %y = %b) -> (!t, !t) {
        %empty = tensor.empty() : !t
        %sum = linalg.add ins(%x, %y : !t, !t) outs(%empty : !t) -> !t
        affine.yield %y, %sum : !t, !t
      }
      return %r#1 : !t
    }"""
    a, b = floats(4), floats(4)
    close(compiled(text, script(match("linalg.add"), tile([2])))(a, b), 2 * a + 3 * b)


def test_every_dump_compiles_onward(compiled, tmp_path):
    compiled(matmul("?", 17, 5, "memref"), script(*MASKED), dump_dir=tmp_path / "dumps", dump="changes")
    stages = sorted(path for path in (tmp_path / "dumps").glob("?-*.mlir") if "_" not in path.stem)
    assert len(stages) == 7
    for path in [*stages, tmp_path / "dumps/0.01-apply-transforms.mlir"]:
        assert_multiplies(stepwell.compile(path))


@pytest.mark.parametrize("name", ["tile", "masked"])
def test_the_output_of_upstream_s_tiling_compiles(compiled, name):
    source = Source("both.mlir", None, (matmul(13, 17, 5) + script(*SCRIPTS[name])).encode())
    (text,) = run_jobs([OptJob(source, ("transform-interpreter",), "cpu", 2, False)])
    assert_multiplies(compiled(text.partition("  module attributes")[0] + "}"))


@pytest.mark.parametrize("is_open", [False, True])
def test_a_script_matches_the_products_of_a_model(tmp_path, is_open):
    model = torch.nn.Sequential(torch.nn.Linear(5, 17), torch.nn.Softmax(-1), torch.nn.Linear(17, 3)).eval()
    (tmp_path / "script.mlir").write_text(script(*MASKED))
    shapes = ({0: torch.export.Dim("rows")},) if is_open else None
    program = stepwell.compile(model, (torch.randn(13, 5),), dynamic_shapes=shapes, transform=tmp_path / "script.mlir")
    x = torch.randn(6 if is_open else 13, 5)
    close(program(x).numpy(), model(x).detach().numpy())
    assert kernels_of(program, x).count("written") == 2


def test_the_script_is_read_as_saved_and_keys_the_cache(tmp_path):
    (tmp_path / "m.mlir").write_text(matmul(13, 17, 5))
    path, loops = tmp_path / "script.mlir", []
    for rows in (4, 7):
        path.write_bytes(script(MATMUL, tile([rows, 0, 0])).replace("\n", "\r\n").encode("utf-8-sig"))
        program = stepwell.compile(tmp_path / "m.mlir", transform=str(path))
        loops.append(program.profile(floats(13, 5), floats(5, 17), floats(13, 17)).kernels[0].launch.loops)
    with building():
        (tmp_path / "script.mlirbc").write_bytes(to_bytecode(ir.Module.parse(script(*MASKED))))
    assert_multiplies(stepwell.compile(tmp_path / "m.mlir", transform=tmp_path / "script.mlirbc"))
    assert loops == ["4", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            script(match("linalg.matvec"), tile([4, 0]), *VECTORIZE),
            r"script.mlir:3:\d+: .*nothing.*matvec.*has linalg.matmul",
        ),
        (script(MATMUL), "matches nothing"),
        (script(MATMUL, tile([1, 1, 1, 1])), "the script failed.*too many tiles"),
        (script(MATMUL, tile([4, 0, 0]), tile([2, 0, 0], result="%again")), "the script failed"),
        (script(MATMUL, "transform.structured.tile %op"), r"script.mlir:4:\d+"),
        (script(MATMUL, tile([-4, 0, 0])), "is negative"),
        (matmul(1, 1, 1), "holds no script"),
        (script(MATMUL, tile([4, 0, 0])) * 2, "more than one sequence that is named @__transform_main"),
    ],
    ids=["no match", "no change", "fails", "consumed", "malformed", "negative", "no script", "twice"],
)
def test_a_bad_script_is_an_error(compiled, text, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        compiled(matmul(13, 17, 5), text)


def test_a_script_is_never_ignored(compiled, tmp_path):
    with pytest.raises(InputError, match="holds a script already"):
        compiled(LAYER + FUSE, FUSE)
    with pytest.raises(InputError, match="StableHLO"):
        stepwell.lower(tmp_path / "m.mlir", to="stablehlo")
    with pytest.raises(InputError, match=r"'transform' must be left out under torch\.compile"):
        torch.compile(torch.relu, backend="stepwell", options={"transform": "tile.mlir"})(torch.ones(2))
    compiled(matmul(13, 17, 5), dump_dir=tmp_path / "dumps")
    (path := tmp_path / "script.mlir").write_text(script(*MASKED))
    assert_multiplies(stepwell.compile(tmp_path / "dumps/1-linalg.mlir", transform=path))
    with pytest.raises(InputError, match="past the point where a script applies"):
        stepwell.compile(tmp_path / "dumps/2-kernels.mlir", transform=path)
