"""Linalg as upstream's tools write it, against NumPy."""

import numpy as np
import pytest

import stepwell
from stepwell.errors import InputError, UnsupportedError

RANDOM = np.random.default_rng(0)
LEVELS = pytest.mark.parametrize("opt_level", [0, 2])


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.fixture
def compiled(tmp_path):
    def compile(text, *examples, **options):
        (tmp_path / "m.mlir").write_text(text)
        return stepwell.compile(tmp_path / "m.mlir", examples or None, **options)

    return compile


def assert_all_close(results, expected):
    assert len(results) == len(expected)
    for number, (result, wanted) in enumerate(zip(results, expected)):
        assert result.shape == np.shape(wanted), number
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, err_msg=f"result {number}")


STRUCTURED = """
#id = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i, 0)>
func.func @entry(%a: tensor<?x?xf32>, %b: tensor<?x5xf32>, %c: tensor<?x5xf32>, %s: f32)
    -> (tensor<?x5xf32>, tensor<5x?xf32>, tensor<?x1xf32>, tensor<?x1xi64>, tensor<?x5xf32>, tensor<9xf32>, f32) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %a, %c0 : tensor<?x?xf32>
  %0 = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x5xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  %e = tensor.splat %s[%n] : tensor<5x?xf32>
  %1 = linalg.generic {indexing_maps = [#id, affine_map<(i, j) -> (j, i)>], iterator_types = ["parallel", "parallel"]}
      ins(%c : tensor<?x5xf32>) outs(%e : tensor<5x?xf32>) {
  ^bb0(%x: f32, %old: f32):
    %y = arith.subf %old, %x : f32
    linalg.yield %y : f32
  } -> tensor<5x?xf32>
  %least = arith.constant 0xFF800000 : f32
  %e2 = tensor.empty(%n) : tensor<?x1xf32>
  %f2 = linalg.fill ins(%least : f32) outs(%e2 : tensor<?x1xf32>) -> tensor<?x1xf32>
  %e3 = tensor.empty(%n) : tensor<?x1xi64>
  %2:2 = linalg.generic {indexing_maps = [#id, #row, #row], iterator_types = ["parallel", "reduction"]}
      ins(%c : tensor<?x5xf32>) outs(%f2, %e3 : tensor<?x1xf32>, tensor<?x1xi64>) {
  ^bb0(%x: f32, %best: f32, %at: i64):
    %j = linalg.index 1 : index
    %k = arith.index_cast %j : index to i64
    %more = arith.cmpf ogt, %x, %best : f32
    %new = arith.maximumf %x, %best : f32
    %where = arith.select %more, %k, %at : i64
    linalg.yield %new, %where : f32, i64
  } -> (tensor<?x1xf32>, tensor<?x1xi64>)
  %t = math.tanh %c : tensor<?x5xf32>
  %3 = linalg.softmax dimension(1) ins(%t : tensor<?x5xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  %w = arith.constant dense<[[1.0, 2.0, 3.0, 4.0, 5.0], [6.0, 7.0, 8.0, 9.0, 10.0]]> : tensor<2x5xf32>
  %ones = arith.constant dense<1.0> : tensor<9xf32>
  %4 = linalg.generic {indexing_maps = [#id, affine_map<(i, j) -> (2 * i + j)>],
      iterator_types = ["reduction", "reduction"]} ins(%w : tensor<2x5xf32>) outs(%ones : tensor<9xf32>) {
  ^bb0(%x: f32, %old: f32):
    %y = arith.addf %old, %x : f32
    linalg.yield %y : f32
  } -> tensor<9xf32>
  %start = tensor.from_elements %s : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%c : tensor<?x5xf32>) outs(%start : tensor<f32>) dimensions = [0, 1]
  %5 = tensor.extract %sum[] : tensor<f32>
  return %0, %1, %2#0, %2#1, %3, %4, %5
    : tensor<?x5xf32>, tensor<5x?xf32>, tensor<?x1xf32>, tensor<?x1xi64>, tensor<?x5xf32>, tensor<9xf32>, f32
}
"""


@LEVELS
def test_structured_operations_with_open_dimensions(compiled, opt_level):
    program, s = compiled(STRUCTURED, opt_level=opt_level), np.array(0.5, np.float32)
    for rows, depth in [(7, 3), (1, 17), (0, 2), (3, 0)]:
        a, b, c = floats(rows, depth), floats(depth, 5), floats(rows, 5)
        powers = np.exp(np.tanh(c))
        best = [c.max(1, keepdims=True), c.argmax(1, keepdims=True)]
        spread = [2, 3, 10, 12, 14, 10, 11, 1, 1]
        expected = [a @ b + c, s - c.T, *best, powers / powers.sum(1, keepdims=True), spread, c.sum() + s]
        assert_all_close(program(a, b, c, s), expected)
    with pytest.raises(InputError, match="input_1"):
        program(floats(2, 3), floats(4, 5), floats(2, 5), s)


def test_examples_fix_open_dimensions(compiled):
    s = np.array(0.5, np.float32)
    assert compiled(STRUCTURED, floats(2, 3), floats(3, 5), floats(2, 5), s).signature.inputs[0].shape == (2, 3)
    with pytest.raises(InputError, match=r"linalg.matmul at .*m.mlir:8 .* 3 and 4"):
        compiled(STRUCTURED, floats(2, 3), floats(4, 5), floats(2, 5), s)
    with pytest.raises(InputError, match=r"input_1.*\(3, 6\).*tensor<\?x5xf32>"):
        compiled(STRUCTURED, floats(2, 3), floats(3, 6), floats(2, 5), s)


TENSORS = """
func.func @main(%x: tensor<?x6xf32>, %i: index, %u: tensor<3xui8>) -> (tensor<3xf32>, tensor<?x6xf32>,
    tensor<?x6xf32>, tensor<?x9xf32>, tensor<?x12xf32>, tensor<?x3xf32>, tensor<?xf32>, tensor<?x6xf32>,
    tensor<?xindex>, tensor<3xui8>, tensor<2xf32>, tensor<?x6xf32>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %n = tensor.dim %x, %c0 : tensor<?x6xf32>
  %0 = tensor.extract_slice %x[%i, 1] [1, 3] [1, 2] : tensor<?x6xf32> to tensor<3xf32>
  %1 = tensor.insert_slice %0 into %x[1, 2] [1, 3] [1, 1] : tensor<3xf32> into tensor<?x6xf32>
  %2 = tensor.insert_slice %0 into %x[%i, 0] [1, 3] [1, 2] : tensor<3xf32> into tensor<?x6xf32>
  %corner = tensor.extract %x[%c0, %c3] : tensor<?x6xf32>
  %3 = tensor.pad %x low[1, 2] high[0, 1] {
  ^bb0(%r: index, %c: index):
    tensor.yield %corner : f32
  } : tensor<?x6xf32> to tensor<?x9xf32>
  %4 = tensor.concat dim(1) %x, %1 : (tensor<?x6xf32>, tensor<?x6xf32>) -> tensor<?x12xf32>
  %twice = arith.muli %n, %c2 : index
  %shape = tensor.from_elements %twice, %c3 : tensor<2xindex>
  %5 = tensor.reshape %x(%shape) : (tensor<?x6xf32>, tensor<2xindex>) -> tensor<?x3xf32>
  %split = tensor.expand_shape %x [[0], [1, 2]] output_shape [%n, 2, 3] : tensor<?x6xf32> into tensor<?x2x3xf32>
  %6 = tensor.collapse_shape %split [[0, 1, 2]] : tensor<?x2x3xf32> into tensor<?xf32>
  %7 = tensor.insert %corner into %x[%i, %c2] : tensor<?x6xf32>
  %8 = tensor.generate %i {
  ^bb0(%k: index):
    %square = arith.muli %k, %k : index
    tensor.yield %square : index
  } : tensor<?xindex>
  %bits = builtin.unrealized_conversion_cast %u : tensor<3xui8> to tensor<3xi8>
  %two = arith.constant dense<2> : tensor<3xi8>
  %half = arith.divui %bits, %two : tensor<3xi8>
  %9 = builtin.unrealized_conversion_cast %half : tensor<3xi8> to tensor<3xui8>
  %10 = arith.constant dense_resource<pair> : tensor<2xf32>
  %short = arith.truncf %x : tensor<?x6xf32> to tensor<?x6xf16>
  %square = arith.mulf %short, %short : tensor<?x6xf16>
  %11 = arith.extf %square : tensor<?x6xf16> to tensor<?x6xf32>
  return %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11 : tensor<3xf32>, tensor<?x6xf32>, tensor<?x6xf32>,
    tensor<?x9xf32>, tensor<?x12xf32>, tensor<?x3xf32>, tensor<?xf32>, tensor<?x6xf32>, tensor<?xindex>,
    tensor<3xui8>, tensor<2xf32>, tensor<?x6xf32>
}
{-# dialect_resources: { builtin: { pair: "0x040000000000803F00000040" } } #-}
"""


@LEVELS
def test_the_tensor_dialect(compiled, opt_level):
    program, x, u = compiled(TENSORS, opt_level=opt_level), floats(5, 6), np.array([255, 3, 128], np.uint8)
    row, placed, strided, one = x[3, 1::2], x.copy(), x.copy(), x.copy()
    placed[1, 2:5], strided[3, ::2], one[3, 2] = row, row, x[0, 3]
    padded, joined = np.pad(x, [(1, 0), (2, 1)], constant_values=x[0, 3]), np.hstack([x, placed])
    expected = [row, placed, strided, padded, joined, x.reshape(10, 3), x.ravel(), one, [0, 1, 4], u // 2, [1, 2]]
    results = program(x, np.array(3), u)
    assert_all_close(results, [*expected, x.astype(np.float16) ** 2])
    assert results[9].dtype == np.uint8
    for bad in (5, -1, 2**40):
        with pytest.raises(IndexError, match=r"tensor.extract_slice at .*m.mlir:9"):
            program(x, np.array(bad), u)
    with pytest.raises(InputError, match=r"tensor.insert_slice at .*m.mlir:10"):
        program(x[:1], np.array(0), u)


CONTROL = """
func.func private @collatz(%n: i32) -> i32 {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c2 = arith.constant 2 : i32
  %c3 = arith.constant 3 : i32
  %r:3 = scf.while (%v = %n, %count = %c0) : (i32, i32) -> (i32, i32, i1) {
    %go = arith.cmpi sgt, %v, %c1 : i32
    %odd = arith.trunci %v : i32 to i1
    scf.condition(%go) %count, %v, %odd : i32, i32, i1
  } do {
  ^bb0(%count: i32, %v: i32, %odd: i1):
    %next = scf.if %odd -> i32 {
      %a = arith.muli %v, %c3 : i32
      %b = arith.addi %a, %c1 : i32
      scf.yield %b : i32
    } else {
      %a = arith.divsi %v, %c2 : i32
      scf.yield %a : i32
    }
    %more = arith.addi %count, %c1 : i32
    scf.yield %next, %more : i32, i32
  }
  return %r#0 : i32
}
func.func @main(%x: tensor<?xf32>, %n: i32, %a: tensor<4xi32>, %b: tensor<4xi32>)
    -> (i32, tensor<?xf32>, tensor<4xi32>, tensor<4xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %length = tensor.dim %x, %c0 : tensor<?xf32>
  %some = arith.cmpi ugt, %length, %c0 : index
  cf.assert %some, "x is empty"
  %0 = func.call @collatz(%n) : (i32) -> i32
  %1:2 = scf.for %i = %c0 to %length step %c1 iter_args(%all = %x, %total = %zero) -> (tensor<?xf32>, f32) {
    %item = tensor.extract %x[%i] : tensor<?xf32>
    %sum = arith.addf %total, %item : f32
    %new = tensor.insert %sum into %all[%i] : tensor<?xf32>
    scf.yield %new, %sum : tensor<?xf32>, f32
  }
  %2 = arith.divsi %a, %b : tensor<4xi32>
  %3 = tensor.generate {
  ^bb0(%i: index):
    %item = tensor.extract %b[%i] : tensor<4xi32>
    %most = arith.constant 100 : i32
    %small = arith.cmpi slt, %item, %most : i32
    cf.assert %small, "b is too large"
    %at = arith.index_cast %item : i32 to index
    %inside = arith.cmpi ult, %at, %length : index
    %value = scf.if %inside -> f32 {
      %found = tensor.extract %x[%at] : tensor<?xf32>
      scf.yield %found : f32
    } else {
      scf.yield %zero : f32
    }
    tensor.yield %value : f32
  } : tensor<4xf32>
  return %0, %1#0, %2, %3 : i32, tensor<?xf32>, tensor<4xi32>, tensor<4xf32>
}
"""


@LEVELS
def test_control_flow_and_checks(compiled, opt_level):
    program, x, n = compiled(CONTROL, opt_level=opt_level), floats(7), np.array(27, np.int32)
    a, b = np.array([[-7, -(2**31), 9, 100], [2, -1, 6, 50]], np.int32)
    assert_all_close(program(x, n, a, b), [111, x.cumsum(), [-3, -(2**31), 1, 2], [x[2], 0, x[6], 0]])
    with pytest.raises(RuntimeError, match=r"divided by zero \(arith.divsi at .*m.mlir:41"):
        program(x, n, a, b * 0)
    with pytest.raises(RuntimeError, match="b is too large"):
        program(x, n, a, b * 2)
    with pytest.raises(InputError, match="x is empty"):
        program(x[:0], n, a, b)


ARITHMETIC = {
    "arith.floordivsi %a, %b : I": lambda a, b, x: a // b,
    "arith.ceildivsi %a, %b : I": lambda a, b, x: -(-a // b),
    "arith.remsi %a, %b : I": lambda a, b, x: np.fmod(a, b),
    "arith.shli %a, %b : I": lambda a, b, x: a << (b & 31),
    "math.ipowi %b, %three : I": lambda a, b, x: b**3,
    "arith.fptosi %x : F to I": lambda a, b, x: x.astype(np.int32),
    "arith.extsi %less : tensor<5xi1> to I": lambda a, b, x: -1 * (a < b),
    "arith.uitofp %a : I to F": lambda a, b, x: a.view(np.uint32).astype(np.float32),
    "math.fpowi %x, %b : F, I": lambda a, b, x: x**b,
    "math.atan2 %x, %x : F": lambda a, b, x: np.arctan2(x, x),
    "arith.extf %short : tensor<5xbf16> to F": lambda a, b, x: [2, 4, 6, 8, -1],
}


def test_arithmetic_on_tensors(compiled):
    types = ", ".join("I" if line.endswith((": I", "to I")) else "F" for line in ARITHMETIC)
    lines = [
        f"func.func @main(%a: I, %b: I, %x: F) -> ({types}) {{",
        "%three = arith.constant dense<3> : I",
        "%less = arith.cmpi slt, %a, %b : I",
        "%few = arith.constant dense<[1.0, 2.0, 3.0, 4.0, -0.5]> : tensor<5xbf16>",
        "%short = arith.addf %few, %few : tensor<5xbf16>",
        *(f"%{number} = {line}" for number, line in enumerate(ARITHMETIC)),
        f"return {', '.join(f'%{number}' for number in range(len(ARITHMETIC)))} : {types} }}",
    ]
    program = compiled("\n".join(lines).replace("I", "tensor<5xi32>").replace("F", "tensor<5xf32>"))
    a, b = np.array([[7, -7, 7, -7, 0], [2, 2, -3, -1, 33]], np.int32)
    x = np.array([1.5, -2.5, -3, 4, -1], np.float32)
    assert_all_close(program(a, b, x), [function(a, b, x) for function in ARITHMETIC.values()])


def test_a_pad_that_upstream_would_drop_is_refused(compiled):
    type = "!torch.vtensor<[5],f32>"
    with pytest.raises(UnsupportedError, match=r"m.mlir:5:\d+: a pad that only shifts"):
        compiled(f"""func.func @main(%x: {type}) -> {type} {{
            %low = torch.constant.int 1
            %high = torch.constant.int -1
            %both = torch.prim.ListConstruct %low, %high : (!torch.int, !torch.int) -> !torch.list<int>
            %0 = torch.aten.constant_pad_nd %x, %both, %low : {type}, !torch.list<int>, !torch.int -> {type}
            return %0 : {type} }}""")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%0 = shape.const_size 3", r"shape.const_size at .*m.mlir:2"),
        ("%0 = arith.constant 3 : i48", r"arith.constant at .*m.mlir:2 has the type i48"),
        ("%0:2 = arith.mulsi_extended %x, %x : i32", r"arith.mulsi_extended at .*m.mlir:2 is not supported"),
    ],
)
def test_the_rest_is_refused_with_its_line(compiled, line, message):
    with pytest.raises(UnsupportedError, match=message):
        compiled(f"func.func @main(%x: i32) -> i32 {{\n{line}\nreturn %x : i32 }}")
