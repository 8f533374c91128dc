"""Files that are written by hand, with memrefs, loops and vectors, against NumPy."""

import functools

import numpy as np
import pytest
import torch
from mlir_text import close, compile_text, floats, kernels_of, matmul

import stepwell
from stepwell.errors import InputError, InvalidModelError, UnsupportedError


@pytest.fixture
def compiled(tmp_path):
    return functools.partial(compile_text, tmp_path)


def loop_nest(outer, m="?", n="?", k="?"):
    a, b, c = (f"memref<{rows}x{columns}xf32>" for rows, columns in ((m, k), (k, n), (m, n)))
    dialect = "affine" if outer.startswith("affine") else "memref"
    inner = "affine.for %k = 0 to %K" if dialect == "affine" else "scf.for %k = %c0 to %K step %c1"
    return f"""func.func @matmul(%a: {a}, %b: {b}, %c: {c}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %M = memref.dim %a, %c0 : {a}
      %K = memref.dim %a, %c1 : {a}
      %N = memref.dim %b, %c1 : {b}
      {outer} {{
        {inner} {{
          %x = {dialect}.load %a[%i, %k] : {a}
          %y = {dialect}.load %b[%k, %j] : {b}
          %z = {dialect}.load %c[%i, %j] : {c}
          %p = arith.mulf %x, %y : f32
          %s = arith.addf %z, %p : f32
          {dialect}.store %s, %c[%i, %j] : {c}
        }}
      }}{"}" * outer.count("{")}
      return
    }}"""


LOOPS = {
    "affine.for": "affine.for %i = 0 to %M { affine.for %j = 0 to %N",
    "scf.for": "scf.for %i = %c0 to %M step %c1 { scf.for %j = %c0 to %N step %c1",
    "affine.parallel": "affine.parallel (%i, %j) = (0, 0) to (symbol(%M), symbol(%N))",
    "scf.parallel": "scf.parallel (%i, %j) = (%c0, %c0) to (%M, %N) step (%c1, %c1)",
    "scf.forall": "scf.forall (%i, %j) in (%M, %N)",
}


def assert_accumulates(program, m=13, n=17, k=5):
    a, b, c = floats(m, k), floats(k, n), floats(m, n)
    expected = c + a @ b
    assert program(a, b, c) == ()
    close(c, expected)


@pytest.mark.parametrize("opt_level", [0, 2])
@pytest.mark.parametrize("sizes", [(13, 17, 5), "???"])
def test_a_matmul_on_memrefs_gets_our_schedule(compiled, sizes, opt_level):
    program = compiled(matmul(*sizes, kind="memref"), opt_level=opt_level)
    assert_accumulates(program)
    assert "written" not in kernels_of(program, floats(13, 5), floats(5, 17), floats(13, 17))


@pytest.mark.parametrize("outer", LOOPS)
def test_loop_nests_take_any_shapes_that_fit(compiled, outer):
    program = compiled(loop_nest(LOOPS[outer]), threads=2)
    for sizes in [(13, 17, 5), (1, 1, 1), (0, 3, 2), (3, 2, 0)]:
        assert_accumulates(program, *sizes)
    for shapes in [((3, 5), (4, 2), (3, 2)), ((3, 4), (4, 2), (2, 2))]:
        a, b, c = (np.ones(shape, np.float32) for shape in shapes)
        with pytest.raises(InputError, match=r"does not fit.*(load|store) at m.mlir:\d+"):
            program(a, b, c)
        assert (c == 1).all()


@pytest.mark.parametrize(("outer", "pieces"), [("scf.for", 1), ("affine.parallel", 221), ("scf.forall", 221)])
def test_a_parallel_loop_is_divided_between_the_threads(compiled, tmp_path, outer, pieces):
    program = compiled(loop_nest(LOOPS[outer], 13, 17, 5), threads=2)
    assert_accumulates(program)
    count = str(stepwell.lower(tmp_path / "m.mlir", to="buffers")).partition("@written_0_tiles")[2]
    assert f"arith.constant {pieces} : index" in count.partition("}")[0]


def test_the_caller_s_array_is_updated_whatever_its_kind(compiled, tmp_path):
    compiled(loop_nest(LOOPS["affine.for"], 3, 4, 5)).save(tmp_path / "saved.stepwell")
    program, a, b = stepwell.load(tmp_path / "saved.stepwell"), floats(3, 5), floats(5, 4)
    whole = np.zeros((4, 6), np.float32)
    program(a, b, whole[:, ::2].T)
    close(whole[:, ::2].T, a @ b)
    assert not whole[:, 1::2].any()
    a.flags.writeable = False
    program(a, b, tensor := torch.zeros(3, 4))
    close(tensor.numpy(), a @ b)
    with pytest.raises(InputError, match="'input_2' is updated in place, so it must be writable"):
        program(a, b, np.broadcast_to(np.float32(0), (3, 4)))
    with pytest.raises(InputError, match="must not share memory"):
        program(a, b, b[:3])


def test_buffers_views_globals_and_calls(compiled):
    program = compiled("""
    memref.global "private" constant @table : memref<4xf32> = dense<[1.0, 2.0, 3.0, 4.0]>
    func.func private @scale(%v: memref<4xf32, strided<[1], offset: ?>>) {
      %table = memref.get_global @table : memref<4xf32>
      %old = memref.alloca() : memref<4xf32>
      memref.copy %v, %old : memref<4xf32, strided<[1], offset: ?>> to memref<4xf32>
      affine.for %i = 0 to 4 {
        %x = affine.load %old[3 - %i] : memref<4xf32>
        %t = affine.load %table[%i] : memref<4xf32>
        %y = arith.mulf %x, %t : f32
        affine.store %y, %v[%i] : memref<4xf32, strided<[1], offset: ?>>
      }
      return
    }
    func.func @main(%x: memref<?x4xf32>, %sums: memref<?xf32>, %last: memref<f32>) -> (memref<?x4xf32>, f32) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %zero = arith.constant 0.0 : f32
      %n = memref.dim %x, %c0 : memref<?x4xf32>
      %copy = memref.alloc(%n) : memref<?x4xf32>
      %spare = memref.alloc(%n) : memref<?x4xf32>
      memref.copy %x, %spare : memref<?x4xf32> to memref<?x4xf32>
      memref.copy %spare, %copy : memref<?x4xf32> to memref<?x4xf32>
      %total = scf.for %i = %c0 to %n step %c1 iter_args(%t = %zero) -> f32 {
        %row = memref.subview %x[%i, 0] [1, 4] [1, 1] : memref<?x4xf32> to memref<4xf32, strided<[1], offset: ?>>
        func.call @scale(%row) : (memref<4xf32, strided<[1], offset: ?>>) -> ()
        %first = memref.load %x[%i, %c0] : memref<?x4xf32>
        memref.store %first, %last[] : memref<f32>
        %next = arith.addf %t, %first : f32
        scf.yield %next : f32
      }
      linalg.fill ins(%total : f32) outs(%sums : memref<?xf32>)
      linalg.reduce { arith.addf } ins(%x : memref<?x4xf32>) outs(%sums : memref<?xf32>) dimensions = [1]
      memref.dealloc %spare : memref<?x4xf32>
      return %copy, %total : memref<?x4xf32>, f32
    }""")
    x, sums, last = floats(5, 4), floats(5), np.zeros((), np.float32)
    old, new = x.copy(), x[:, ::-1] * np.float32([1, 2, 3, 4])
    copy, total = program(x, sums, last)
    for pair in [(copy, old), (x, new), (total, new[:, 0].sum()), (sums, total + new.sum(1)), (last, new[-1, 0])]:
        close(*pair)


def test_a_loop_s_bound_may_be_an_input(compiled):
    program = compiled("""func.func @main(%count: i32, %scale: f32, %x: memref<?xf32>) {
      %n = arith.index_cast %count : i32 to index
      scf.forall (%i) in (%n) {
        %old = memref.load %x[%i] : memref<?xf32>
        %new = arith.mulf %old, %scale : f32
        memref.store %new, %x[%i] : memref<?xf32>
      }
      return
    }""")
    for count in (0, 3, 197):
        program(count, 2.0, x := np.ones(200, np.float32))
        close(x, 1.0 + (np.arange(200) < count))
    with pytest.raises(IndexError, match=r"memref.load at m.mlir:4"):
        program(201, 2.0, x)


def test_vectors(compiled):
    program = compiled("""
    #maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>]
    func.func @main(%a: memref<4x8xf32>, %b: tensor<?x?xf32>, %c: memref<4x4xf32>, %sums: memref<8xf32>) -> f32 {
      %c0 = arith.constant 0 : index
      %c3 = arith.constant 3 : index
      %pad = arith.constant 0.0 : f32
      %x = vector.load %a[%c0, %c0] : memref<4x8xf32>, vector<4x8xf32>
      %y = vector.transfer_read %b[%c0, %c0], %pad {permutation_map = affine_map<(i, j) -> (j, i)>}
        : tensor<?x?xf32>, vector<4x8xf32>
      linalg.fill ins(%pad : f32) outs(%sums : memref<8xf32>)
      %zeros = arith.constant dense<0.0> : vector<4x4xf32>
      %z = vector.contract {indexing_maps = #maps, iterator_types = ["parallel", "parallel", "reduction"]}
        %x, %y, %zeros : vector<4x8xf32>, vector<4x8xf32> into vector<4x4xf32>
      %t = vector.transpose %z, [1, 0] : vector<4x4xf32> to vector<4x4xf32>
      %e = math.erf %t : vector<4x4xf32>
      vector.store %e, %c[%c0, %c0] : memref<4x4xf32>, vector<4x4xf32>
      %start = vector.broadcast %pad : f32 to vector<8xf32>
      %columns = vector.multi_reduction <add>, %x, %start [0] : vector<4x8xf32> to vector<8xf32>
      %mask = vector.create_mask %c3 : vector<8xi1>
      vector.maskedstore %sums[%c0], %mask, %columns : memref<8xf32>, vector<8xi1>, vector<8xf32>
      %largest = vector.multi_reduction <maximumf>, %x, %pad [0, 1] : vector<4x8xf32> to f32
      return %largest : f32
    }""")
    a, b, c, sums = floats(4, 8), floats(7, 3), floats(4, 4), floats(8)
    close(program(a, b, c, sums), a.max())
    close(c, torch.erf(torch.tensor(a @ np.pad(b, ((0, 1), (0, 1))))).numpy().T)
    close(sums, a.sum(0) * (np.arange(8) < 3))


def test_arithmetic_on_bfloat16_is_rounded(compiled):
    program = compiled("""func.func @main(%x: memref<8xbf16>, %y: memref<8xbf16>) {
      %c0 = arith.constant 0 : index
      %v = vector.load %x[%c0] : memref<8xbf16>, vector<8xbf16>
      %square = arith.mulf %v, %v : vector<8xbf16>
      %power = math.exp %v : vector<8xbf16>
      vector.store %square, %x[%c0] : memref<8xbf16>, vector<8xbf16>
      vector.store %power, %y[%c0] : memref<8xbf16>, vector<8xbf16>
      return
    }""")
    old = torch.linspace(1, 3, 8).bfloat16()
    program(x := old.clone(), y := old.clone())
    assert torch.equal(x, old * old)
    assert torch.equal(y, old.float().exp().bfloat16())


@pytest.mark.parametrize("kind", ["tensor", "memref"])
def test_pack_and_unpack(compiled, kind):
    plain, packed = f"{kind}<13x7xf32>", f"{kind}<2x4x4x4xf32>"
    tiles = "outer_dims_perm = [1, 0] inner_dims_pos = [0, 1] inner_tiles = [4, 4]"
    pack = f"linalg.pack %x padding_value(%pad : f32) {tiles} into %p : {plain} -> {packed}"
    body = f"{pack}\n linalg.unpack %p {tiles} into %y : {packed} -> {plain}\n return"
    if kind == "tensor":
        body = f"%0 = {pack}\n %1 = linalg.unpack %0 {tiles} into %y : {packed} -> {plain}\n"
        body += f"return %0, %1 : {packed}, {plain}"
    results = f"-> ({packed}, {plain})" * (kind == "tensor")
    program = compiled(f"""func.func @main(%x: {plain}, %p: {packed}, %y: {plain}) {results} {{
      %pad = arith.constant 9.0 : f32
      {body}
    }}""")
    x, *outputs = floats(13, 7), floats(2, 4, 4, 4), floats(13, 7)
    tiled, back = program(x, *outputs) or outputs
    close(tiled, np.pad(x, ((0, 3), (0, 1)), constant_values=9).reshape(4, 4, 2, 4).transpose(2, 0, 1, 3))
    close(back, x)


def test_an_operation_that_reads_what_it_writes_runs_in_order(compiled):
    program = compiled("""func.func @main(%x: memref<5xf32>) {
      linalg.generic {indexing_maps = [affine_map<(i) -> (4 - i)>, affine_map<(i) -> (i)>],
        iterator_types = ["parallel"]} ins(%x : memref<5xf32>) outs(%x : memref<5xf32>) {
      ^bb0(%a: f32, %b: f32):
        linalg.yield %a : f32
      }
      return
    }""")
    program(x := np.arange(5, dtype=np.float32))
    close(x, [4, 3, 2, 3, 4])


def test_a_marked_loop_runs_as_written_and_both_its_results_survive(compiled):
    def doubling(result, start):
        return f"""{result} = scf.for %i = %c0 to %c4 step %c1 iter_args(%t = {start}) -> tensor<4xf32> {{
          %old = tensor.extract %t[%i] : tensor<4xf32>
          %new = arith.addf %old, %old : f32
          %next = tensor.insert %new into %t[%i] : tensor<4xf32>
          scf.yield %next : tensor<4xf32>
        }} {{stepwell.as_written}}"""

    program = compiled(f"""func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      {doubling("%twice", "%x")}
      {doubling("%again", "%twice")}
      return %twice, %again : tensor<4xf32>, tensor<4xf32>
    }}""")
    close(program(x := floats(4)), (2 * x, 4 * x))
    assert kernels_of(program, x) == ["written"]


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (
            "%v = memref.load %x[%c9] : memref<4xf32>\n memref.store %v, %x[%c0] : memref<4xf32>",
            InvalidModelError,
            "outside",
        ),
        (
            "%v = vector.load %x[%c0] : memref<4xf32>, vector<4xf32>\n vector.print %v : vector<4xf32>",
            UnsupportedError,
            "prints",
        ),
        ("func.call @outside(%x) : (memref<4xf32>) -> ()", UnsupportedError, r"m.mlir:6.*has no body"),
        (
            "%g = memref.get_global @state : memref<4xf32>\n memref.copy %x, %g : memref<4xf32> to memref<4xf32>",
            UnsupportedError,
            "keeps no state",
        ),
    ],
)
def test_what_cannot_run_is_refused(compiled, body, error, message):
    with pytest.raises(error, match=message):
        compiled(f"""memref.global @state : memref<4xf32> = dense<0.0>
        func.func private @outside(memref<4xf32>)
        func.func @main(%x: memref<4xf32>) {{
          %c0 = arith.constant 0 : index
          %c9 = arith.constant 9 : index
          {body}
          return
        }}""")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%new = math.ipowi %old, %old : i32", "`math.ipowi` is not supported"),
        (
            """%new = memref.generic_atomic_rmw %x[%i] : memref<4xi32> { ^bb0(%now: i32):
              memref.atomic_yield %now : i32
            }""",
            "use `memref.atomic_rmw`",
        ),
        (
            "%small = arith.sitofp %old : i32 to f8E4M3FN\n %new = arith.fptosi %small : f8E4M3FN to i32",
            "has the type f8E4M3FN",
        ),
        *(
            (
                f"""%buffer = memref.alloc() : memref<4x{type}>
                %lanes = arith.constant dense<[0, 1, 1, 0]> : vector<4x{type}>
                vector.store %lanes, %buffer[%c0] : memref<4x{type}>, vector<4x{type}>
                %small = memref.load %buffer[%i] : memref<4x{type}>
                %new = arith.extui %small : {type} to i32""",
                f"moves a vector of {type} to or from memory",
            )
            for type in ("i1", "i4", "i24")
        ),
    ],
)
def test_what_has_no_lowering_is_refused_with_its_line(compiled, body, message):
    with pytest.raises(UnsupportedError, match=rf"m.mlir:\d+.*{message}"):
        compiled(f"""func.func @main(%x: memref<4xi32>) {{
          %c0 = arith.constant 0 : index
          affine.for %i = 0 to 4 {{
            %old = memref.load %x[%i] : memref<4xi32>
            {body}
            memref.store %new, %x[%i] : memref<4xi32>
          }}
          return
        }}""")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "cuda:sm_80"}, UnsupportedError, "run as written.*cuda"),
        ({"precision": "bf16"}, UnsupportedError, "run as written.*bf16"),
        ({"schedules": {"written_0": {"rows": 2}}}, InputError, "written_0 runs as written"),
    ],
)
def test_options_that_cannot_apply_are_refused(compiled, options, error, message):
    with pytest.raises(error, match=message):
        compiled(loop_nest(LOOPS["scf.for"], 3, 4, 5), **options)
