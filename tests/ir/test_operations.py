"""Each `stepwell.*` operation is checked against its row of the table."""

import re
from pathlib import Path

import pytest
import torch
from torch_mlir import ir

import stepwell
from stepwell import CompileError
from stepwell.ir.mlir.context import building
from stepwell.ir.operations import OPERATIONS
from stepwell.ir.stage import Stage, verify

VALUES = {
    "n": "index",
    "w": "i32",
    "f": "f32",
    "x": "tensor<2x5x3xf32>",
    "open": "tensor<2x?x3xf32>",
    "short": "tensor<2x4x3xf32>",
    "keys": "tensor<2x5x1xi64>",
    "runs": "tensor<4x2x5xi64>",
    "one": "tensor<2x1x1xi64>",
    "flag": "tensor<i1>",
    "sizes": "tensor<2xi64>",
    "bytes": "tensor<8xi8>",
    "words": "tensor<3xi32>",
    "offsets": "tensor<3xindex>",
    "buffer": "memref<7xf32>",
}


def check(name, operands, results, attributes):
    """Check one operation, whose operands and results have the types of the named `VALUES`."""
    arguments = ", ".join(f"%{value}: {type}" for value, type in VALUES.items())
    taken, given = (", ".join(VALUES[value] for value in values.split()) for values in (operands, results))
    uses = ", ".join(f"%{value}" for value in operands.split())
    op = f'"stepwell.{name}"({uses}) {{{attributes}}} : ({taken}) -> ({given}) loc("model.py":7:0)'
    with building():
        verify(ir.Module.parse(f"func.func @main({arguments}) {{ {op} return }}"), "here")


SUM = 'combiner = "arith.addf"'
WELL_FORMED = [
    ("scan", "x open", "open", SUM),
    ("scatter", "short keys x short", "short", 'combiner = "", in_place = true'),
    ("scatter", "short keys x keys x short", "short", f"{SUM}, part = 2"),
    ("sort_runs", "keys runs", "runs", "run = 9"),
    ("merge", "n runs runs", "runs", "run = 9, half = 1, in_place = true"),
    ("rank", "keys one", "one", ""),
    ("rank", "keys one one", "one", ""),
    ("launch", "n x short x short", "x short", "kernel = @k, in_place = [0, 1], later = 1"),
    ("launch", "n n buffer buffer", "", "kernel = @k"),
    ("launch", "", "", "kernel = @k"),
    ("measure", "n n sizes", "", ""),
    ("check", "buffer", "", 'error = "IndexError", message = "no", some.pass = 1'),
    ("store", "words offsets words", "words", ""),
]


@pytest.mark.parametrize("case", WELL_FORMED, ids=lambda case: case[0])
def test_an_operation_is_valid_only_with_its_required_attributes_and_results(case):
    name, operands, results, attributes = case
    check(*case)
    with pytest.raises(CompileError, match="result"):
        check(name, operands, f"{results} f", attributes)
    if OPERATIONS[f"stepwell.{name}"].required:
        with pytest.raises(CompileError, match="needs the attribute"):
            check(name, operands, results, "")


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (("scna", "x x", "x", SUM), "no such operation; .* scan, "),
        (("scan", "x", "x", SUM), r"must have the operands \(terms, \[totals\], destination\), but has 1"),
        (("scan", "x x x x", "x", SUM), "but has 4"),
        (("scan", "x x x", "x", SUM), "takes the attribute `part` if it has totals"),
        (("scan", "x keys x", "x", f"{SUM}, part = 2"), "totals must have the element type"),
        (("scatter", "short keys x one short", "short", SUM), "order must .* have the shape of its positions"),
        (("sort_runs", "keys keys", "keys", "run = 9"), "1 or 4 planes"),
        (("merge", "n keys keys", "keys", "run = 9, half = 0, in_place = true"), "4 equal planes"),
        (("scan", "flag x", "x", SUM), r"operand 0 \(terms\) must be a tensor of rank 3, not tensor<i1>"),
        (("scan", "x short", "x", SUM), "must have the types of its results"),
        (("scan", "x short", "short", SUM), "must have the shape and the element type of its first operand"),
        (("scan", "x x", "x", "combiner = 1"), "`combiner` must be a string, not 1"),
        (("scan", "x x", "x", 'combiner = "add"'), "must name an arith operation"),
        (("scan", "x x", "x", 'combiner = "arith.addi"'), "does not take f32"),
        (
            ("scatter", "x keys x x", "x", f"{SUM}, in_plaec"),
            "no attribute `in_plaec`; it takes `combiner`, `in_place`",
        ),
        (("scatter", "x keys short x", "x", SUM), "one row for each position"),
        (("sort", "x x", "x", ""), "must be a tensor of i64 of rank 3"),
        (("rank", "one keys", "keys", ""), "cannot give 5 positions of 1 keys"),
        (("rank", "keys keys one", "one", ""), "one for each line"),
        (("launch", "x n x", "x", "kernel = @k"), r"operand 1 \(inputs and destinations\) must be a tensor, not index"),
        (("launch", "x buffer", "", "kernel = @k"), r"operand 0 \(buffers\) must be a memref"),
        (("launch", "x", "x x", "kernel = @k"), "must have the types of its results"),
        (("launch", "x", "x", 'kernel = "k"'), "must be a function's name"),
        (("launch", "x", "x", 'kernel = @k, loops = "many"'), "must be a string of loop sizes"),
        (("check", "x", "", 'error = "", message = ""'), "must be a tensor of i1 of rank 0"),
        (("measure", "n sizes", "", ""), "one for each symbol"),
        (("words", "bytes words", "words", ""), "larger than the memory"),
        (("dot", "w w", "w", 'left = "i4"'), 'must be "i16" or "u8"'),
        (("dot", "w w", "w", 'left = "bf16"'), "its result f32"),
        (("store", "bytes offsets bytes", "bytes", ""), "the shape of its offsets"),
        (("prefetch", "n", "", "argument = 99, level = 1"), "one of its function's tensors, not 99"),
        (("prefetch", "n", "", "argument = 3, level = 9"), "`level` must be 1 or 2"),
        (("argument", "", "x", "number = 99"), "`main` has no argument 99"),
        (("publish", "w", "", ""), "must have no operands"),
        (("load_matrices", "buffer n", "w", "transposed = true"), r"\(matrices x 4\), but has 1"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_malformed_operation_is_named_with_its_fault_and_its_place(case, fault):
    place = f"`stepwell.{case[0]}` is not valid here, in function `main`, from model.py:7: "
    with pytest.raises(CompileError, match=f"{place}.*{fault}"):
        check(*case)


def test_a_stage_that_may_leave_any_dialect_still_checks_ours():
    with building(), pytest.raises(CompileError, match=r"`stepwell\.prefetch` is not valid at stage `input`"):
        module = ir.Module.parse(
            '%0 = arith.constant 0 : index "stepwell.prefetch"(%0) {argument = 0, level = 1} : (index) -> ()'
        )
        Stage("input", [], None).check(module)


def test_every_operation_that_has_a_constant_is_in_the_table():
    """Such a constant is the first argument of a call that builds an operation."""
    source = "".join(path.read_text() for path in Path(stepwell.__file__).parent.rglob("*.py"))
    built = set(
        re.findall(
            r"(?:build\.operation|build\.value|[oO]paque|Operation\.create|Apply)\(\s*([A-Z][A-Z_\d]*),?", source
        )
    )
    names = {
        name for constant, name in re.findall(r'(?m)^([A-Z][A-Z_\d]*) = "(stepwell\.\w+)"', source) if constant in built
    }
    assert names == set(OPERATIONS)


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    stepwell.lower(
        lambda x: x.cumsum(0), (torch.randn(5, 3),), to="buffers", dump_dir=folder, dump="passes", verify_each=True
    )
    return folder


@pytest.mark.parametrize(
    ("stage", "old", "new", "fault"),
    [
        ("linalg", '"stepwell.scan"', '"stepwell.sacn"', "`stepwell.sacn` .* no such operation"),
        ("linalg", "combiner =", "combine =", "`stepwell.scan` .* no attribute `combine`"),
        ("simplify", "combiner =", "combine =", "`stepwell.scan` is not valid in .*edited.mlir"),
        ("kernels", "kernel = @", "callee = @", "`stepwell.launch` .* needs the attribute `kernel`"),
        ("buffers", '"stepwell.launch"', '"stepwell.copy"', "`stepwell.copy` .* operand"),
    ],
)
def test_an_edited_dump_gives_the_error(dumps, tmp_path, stage, old, new, fault):
    (dump,) = (path for path in dumps.glob("*.mlir") if path.stem.partition("-")[2] == stage)
    (edited := tmp_path / "edited.mlir").write_text(dump.read_text().replace(old, new))
    with pytest.raises(CompileError, match=fault) as raised:
        stepwell.compile(edited)
    assert "Traceback" not in str(raised.value) and "the compiler failed" not in str(raised.value)
