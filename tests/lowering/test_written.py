"""Tidying a kernel that runs as written, and dividing it between the threads, leave its values as they are."""

import functools

import numpy as np
import pytest
from mlir_text import close, compile_text, floats, match, matmul, script, tile

import stepwell

CONSTANTS = """
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %c3 = arith.constant 3 : index
      %pad = arith.constant 1.0 : f32
      %mask = vector.create_mask %c3 : vector<4xi1>"""
IN_BOUNDS = "{in_bounds = [true]}"


@pytest.fixture
def compiled(tmp_path):
    return functools.partial(compile_text, tmp_path, threads=2)


def three_times(body, kind="memref", size=4):
    """A function that runs a body three times on an array `%a`, whose type is `!a`. A tensor's new value is `%new`."""
    start = f"!a = {kind}<{size}xf32>\n!v = vector<4xf32>\n"
    if kind == "memref":
        return f"""{start}func.func @main(%a: !a, %b: !a) {{ {CONSTANTS}
          scf.for %i = %c0 to %c3 step %c1 {{ {body} }}
          return
        }}"""
    return f"""{start}func.func @main(%first: !a, %b: !a) -> !a {{ {CONSTANTS}
      %last = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %first) -> !a {{ {body}
        scf.yield %new : !a
      }}
      return %last : !a
    }}"""


@pytest.mark.parametrize("kind", ["memref", "tensor"])
@pytest.mark.parametrize(
    ("size", "read", "write"),
    [(3, "", ""), (4, "mask", "mask"), (4, "", "mask"), (4, "mask", "")],
    ids=["past the end", "both masked", "masked write", "masked read"],
)
def test_lanes_that_a_transfer_skips_are_not_carried_to_the_next_iteration(compiled, kind, size, read, write):
    def tail(mask):
        return ", %mask" * bool(mask) + f" {IN_BOUNDS}" * (size == 4)

    body = f"""
      %v = vector.transfer_read %a[%c0], %pad{tail(read)} : !a, !v
      %turned = vector.shuffle %v, %v [3, 0, 1, 2] : !v, !v
      %sum = arith.addf %v, %turned : !v
      {"%new = " * (kind == "tensor")}vector.transfer_write %sum, %a[%c0]{tail(write)} : !v, !a"""
    a, lanes_read, lanes_written = floats(size), 3 if read else size, 3 if write else size
    expected = a.copy()
    for _ in range(3):
        vector = np.pad(expected[:lanes_read], (0, 4 - lanes_read), constant_values=1)
        expected[:lanes_written] = (vector + np.roll(vector, 1))[:lanes_written]
    result = compiled(three_times(body, kind, size))(a, floats(size))
    close(result if kind == "tensor" else a, expected)


@pytest.mark.parametrize(
    ("around", "factor"),
    [
        ("scf.if %is_first", 2),
        ("scf.for %j = %c0 to %i step %c2", 4),
        ("scf.for %j = %c2 to %i step %c1", 1),
    ],
)
def test_a_write_that_may_not_run_stays_in_its_place(compiled, around, factor):
    body = f"""
      %v = vector.transfer_read %a[%c0], %pad {IN_BOUNDS} : !a, !v
      %twice = arith.addf %v, %v : !v
      %is_first = arith.cmpi eq, %i, %c0 : index
      {around} {{ vector.transfer_write %twice, %a[%c0] {IN_BOUNDS} : !v, !a }}"""
    old = floats(4)
    compiled(three_times(body))(a := old.copy(), floats(4))
    close(a, factor * old)


ALIASES = {
    "select": "%alias = arith.select %is_odd, %a, %b : !a",
    "branch": "%alias = scf.if %is_odd -> !a { scf.yield %a : !a } else { scf.yield %b : !a }",
    "view": "%alias = memref.reinterpret_cast %a to offset: [0], sizes: [4], strides: [1] : !a to !a",
}


@pytest.mark.parametrize("is_in_loop", [False, True])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_store_through_another_name_for_a_buffer_is_seen(compiled, alias, is_in_loop):
    text = f"""!a = memref<4xf32>
    !v = vector<4xf32>
    func.func @main(%a: !a, %b: !a, %is_odd: i1) {{ {CONSTANTS}
      {ALIASES[alias] * (not is_in_loop)}
      scf.for %i = %c0 to %c3 step %c1 {{
        {ALIASES[alias] * is_in_loop}
        %v = vector.transfer_read %a[%c0], %pad {IN_BOUNDS} : !a, !v
        %twice = arith.addf %v, %v : !v
        vector.transfer_write %twice, %a[%c0] {IN_BOUNDS} : !v, !a
        memref.store %pad, %alias[%i] : !a
      }}
      return
    }}"""
    compiled(text)(a := np.full(4, 3, np.float32), floats(4), True)
    close(a, [4, 2, 1, 24])


@pytest.mark.parametrize("kind", ["memref", "tensor"])
def test_a_tile_s_sums_stay_in_registers(compiled, tmp_path, kind):
    lines = [match("linalg.matmul"), tile([4, 8, 1]), "transform.structured.vectorize %tile : !op"]
    compiled(matmul(8, 16, 5, kind), script(*lines))
    text = str(stepwell.lower(tmp_path / "m.mlir", to="buffers", transform=tmp_path / "script.mlir"))
    assert any("iter_args" in line and "vector<" in line for line in text.splitlines())


@pytest.mark.parametrize("source", ["%x", "%view"])
def test_what_is_read_before_a_parallel_loop_is_read_once(compiled, source):
    program = compiled(f"""!x = memref<100000xf32>
    func.func @main(%x: !x) {{
      %c0 = arith.constant 0 : index
      %view = memref.reinterpret_cast %x to offset: [0], sizes: [100000], strides: [1] : !x to !x
      %first = vector.load {source}[%c0] : !x, vector<4xf32>
      scf.forall (%i) = (0) to (100000) step (4) {{
        %old = vector.load %x[%i] : !x, vector<4xf32>
        %new = arith.addf %old, %first : vector<4xf32>
        vector.store %new, %x[%i] : !x, vector<4xf32>
      }}
      return
    }}""")
    old = floats(25000, 4)
    for _ in range(5):
        program(x := old.flatten())
        close(x.reshape(-1, 4), old + old[0])


REDUCTIONS = {
    "maximumf": (np.max, [-3.5, -1, -np.inf]),
    "minimumf": (np.min, [3.5, 1, np.inf]),
    "maxnumf": (np.max, [-3.5, -1, -np.inf]),
    "minnumf": (np.min, [3.5, 1, np.inf]),
    "mulf": (np.prod, [2, -1, 0.5]),
    "maxsi": (np.max, [-9, -1, -(2**31)]),
    "minsi": (np.min, [9, 1, 2**31 - 1]),
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_the_lanes_that_a_mask_hides_take_no_part_in_a_reduction(compiled, name, dim):
    (reduce, numbers), (type, dtype) = REDUCTIONS[name], ("f32", np.float32) if name[-1] == "f" else ("i32", np.int32)
    text = f"""!x = tensor<?x?x{type}>
    !y = tensor<?x{type}>
    func.func @main(%x: !x, %y: !y) -> !y {{
      %0 = linalg.reduce {{ arith.{name} }} ins(%x : !x) outs(%y : !y) dimensions = [{dim}]
      return %0 : !y
    }}"""
    lines = [match("linalg.reduce"), tile([4, 4]), "transform.structured.vectorize %tile vector_sizes [4, 4] : !op"]
    rows = np.array(numbers, dtype)[[[0, 1, 0, 2, 0, 1], [2, 2, 2, 2, 2, 2], [2, 2, 2, 2, 2, 0]]]
    result = compiled(text, script(*lines))(rows if dim else rows.T, start := np.full(3, numbers[2], dtype))
    np.testing.assert_array_equal(result, reduce(np.c_[rows, start], axis=1))


@pytest.mark.parametrize("type", ["i32", "vector<1xi32>"])
def test_no_integer_division_ends_the_process(compiled, type):
    names, dialect = ["divsi", "remsi", "floordivsi", "ceildivsi"], "memref" if type == "i32" else "vector"
    moved = f", {type}" * (dialect == "vector")
    divisions = "".join(
        f"""%row{row} = arith.constant {row} : index
        %{name} = arith.{name} %a, %b : {type}
        {dialect}.store %{name}, %out[%row{row}, %i] : memref<4x4xi32>{moved}
        """
        for row, name in enumerate(names)
    )
    program = compiled(f"""func.func @main(%x: memref<4xi32>, %y: memref<4xi32>, %out: memref<4x4xi32>) {{
      affine.for %i = 0 to 4 {{
        %a = {dialect}.load %x[%i] : memref<4xi32>{moved}
        %b = {dialect}.load %y[%i] : memref<4xi32>{moved}
        {divisions}
      }}
      return
    }}""")
    least = -(2**31)
    program(np.int32([least, 7, 7, -7]), np.int32([-1, 0, -1, 2]), out := np.ones((4, 4), np.int32))
    assert out.tolist() == [[least, 7, -7, -3], [0, 0, 0, -1], [least, 7, -7, -4], [least, 7, -7, -3]]
