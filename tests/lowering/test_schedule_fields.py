"""Schedules as data: reading them, overriding them in each of the three ways, and what is refused."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_same, compile_here, file_check, strict
from typer.testing import CliRunner

import stepwell
from fuzz.edits import other_value
from stepwell import InputError
from stepwell.cli.main import app
from stepwell.targets.cpu.machine import find_machine
from stepwell.targets.cpu.target import CpuTarget

MATMUL = """
func.func @main(%a: tensor<37x256xf32>, %b: tensor<256x70xf32>, %c: tensor<37x70xf32>) -> tensor<37x70xf32> {
  %r = linalg.matmul ins(%a, %b : tensor<37x256xf32>, tensor<256x70xf32>) outs(%c : tensor<37x70xf32>) -> tensor<37x70xf32>
  return %r : tensor<37x70xf32>
}
"""  # noqa: E501
KERNEL = "contraction_0"
PORTABLE = {"rows": 3, "columns": 8, "lanes": 4}  # whatever this processor is


@pytest.fixture
def matmul(tmp_path):
    (tmp_path / "matmul.mlir").write_text(MATMUL)
    return tmp_path / "matmul.mlir"


def assert_multiplies(program):
    a, b, c = torch.randn(37, 256), torch.randn(256, 70), torch.randn(37, 70)
    assert_same(program(a, b, c), a @ b + c)


def edited_dump(source, stage, old, new, **options):
    text = str(stepwell.lower(source, to=stage, **options))
    edited, count = re.subn(old, new, text)
    assert count == 1, text
    source.with_name("edited.mlir").write_text(edited)
    return source.with_name("edited.mlir")


def test_schedules_are_plain_data_by_the_names_that_a_profile_shows(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 9, 3), torch.nn.Flatten(), torch.nn.Softmax(-1)).eval()
    x = torch.randn(2, 3, 9, 9)
    program = stepwell.compile(model, (x,))
    assert set(program.schedules) == {kernel.launch.kernel for kernel in program.profile(x).kernels}
    assert json.loads(json.dumps(program.schedules)) == program.schedules
    program.schedules.clear()
    program.save(tmp_path / "model.stepwell")
    again = stepwell.compile(model, (x,), schedules=program.schedules)
    assert stepwell.load(tmp_path / "model.stepwell").schedules == again.schedules == program.schedules != {}
    assert torch.equal(again(x), program(x))


def test_the_option_changes_the_code_and_the_keys_of_the_cache(matmul):
    usual = stepwell.compile(matmul)
    for passes in (2, 4, 2):
        program = stepwell.compile(matmul, schedules={KERNEL: PORTABLE | {"passes": passes}})
        assert program.schedules[KERNEL].items() >= (PORTABLE | {"passes": passes}).items()
        assert program.parts().artifact.code != usual.parts().artifact.code
        assert_multiplies(program)
    assert stepwell.compile(matmul).schedules == usual.schedules


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_commands_print_schedules_and_take_them_back(matmul, encoding):
    printed = json.loads(CliRunner().invoke(app, ["schedules", str(matmul)]).stdout)
    printed[KERNEL] |= PORTABLE
    file = matmul.with_name("schedules.json")
    file.write_bytes(json.dumps(printed, indent=1).replace("\n", "\r\n").encode(encoding))
    result = CliRunner().invoke(app, ["schedules", str(matmul), "--schedules", str(file)])
    assert json.loads(result.stdout) == printed == stepwell.compile(matmul, schedules=str(file)).schedules
    result = CliRunner().invoke(app, ["compile", str(matmul), "--schedules", str(file), "-o", str(file)])
    assert isinstance(result.exception, InputError) and json.loads(file.read_bytes()) == printed


def test_the_stages_show_a_tile_as_linalg_then_as_a_contraction_and_then_as_instructions(matmul):
    def stage(name):
        fields = {"rows": 5, "columns": 16, "lanes": 8, "unroll": 1}
        return stepwell.lower(matmul, target="cpu:x86-64-v3", to=name, schedules={KERNEL: fields})

    file_check(
        stage("tiles"),
        """
        CHECK: func.func @contraction_0({{.*}}stepwell.schedule = {{.*}}multiplier = "fma"{{.*}}rows = 5
        CHECK: scf.for
        CHECK: linalg.generic {{.*}}"parallel", "parallel", "reduction"{{.*}}tensor<5x16xf32>
        CHECK: linalg.index
        CHECK: stepwell.store
        """,
    )
    assert "vector." not in str(stage("tiles"))
    file_check(stage("vector"), "CHECK: scf.for\nCHECK: vector.contract {{.*}} into vector<5x2x8xf32>")
    assert "linalg." not in str(stage("vector"))
    assert "math.fma" in (buffers := str(stage("buffers"))) and not re.search(
        r"vector\.contract|vector<\d+x\d", buffers
    )


def test_an_edited_dump_overrides_the_schedule(matmul, tmp_path):
    marked = "stepwell.kernel, stepwell.schedule = {rows = 3, passes = 2}"
    programs = [stepwell.compile(edited_dump(matmul, "kernels", r"stepwell\.kernel\b", marked))]
    programs.append(stepwell.compile(edited_dump(matmul, "tiles", r"\brows = \d+", "rows = 3")))
    stepwell.lower(matmul, to="tiles", dump_dir=tmp_path / "dumps", dump="passes")
    (chosen,) = (tmp_path / "dumps").glob("*choose-schedules.mlir")
    programs.append(stepwell.compile(chosen, schedules={KERNEL: {"rows": 3}}))
    chosen.write_text(re.sub(r"\brows = \d+", "rows = 3", chosen.read_text()))
    programs.append(stepwell.compile(chosen))
    for program in programs:
        assert program.schedules[KERNEL]["rows"] == 3
        assert_multiplies(program)
    edited = edited_dump(matmul, "tiles", r"\brows = \d+", "rows = 5", schedules={KERNEL: PORTABLE})
    assert "tensor<5x8xf32>" not in edited.read_text()
    assert re.search(r"vector<5x2x4xf32>", str(stepwell.lower(edited, to="vector")))


@pytest.mark.parametrize(
    "fields", [{"lanes": 1}, {"lanes": 32}, {"rows": 16, "lanes": 2, "columns": 32}, {"prefetch": np.False_}]
)
def test_fields_that_are_left_out_suit_those_that_are_given(matmul, fields):
    program = stepwell.compile(matmul, schedules={KERNEL: fields})
    assert program.schedules[KERNEL].items() >= fields.items()
    assert stepwell.compile(matmul, schedules=program.schedules).schedules == program.schedules
    assert_multiplies(program)


@pytest.mark.parametrize("vector_bytes", [48, 256])
def test_a_core_of_an_unusual_width_may_have_its_own_lanes(matmul, monkeypatch, vector_bytes):
    compile_here(monkeypatch)
    core = replace(find_machine("").core, vector_bytes=vector_bytes, multipliers=())
    monkeypatch.setattr(CpuTarget, "_core", core)
    program = stepwell.compile(matmul)
    assert program.schedules[KERNEL]["lanes"] == vector_bytes // 4
    assert_multiplies(program)


def test_a_field_that_is_deleted_from_a_dump_is_chosen_again(matmul):
    program = stepwell.compile(edited_dump(matmul, "tiles", r", rows = \d+ : i64", "", schedules={KERNEL: {"rows": 1}}))
    assert program.schedules[KERNEL]["rows"] == stepwell.compile(matmul).schedules[KERNEL]["rows"]
    assert_multiplies(program)


@pytest.mark.parametrize(
    ("stage", "old", "new", "message"),
    [
        ("tiles", r'stepwell\.applied = "\w+", ', "", "needs the `stepwell.applied`"),
        (
            "tiles",
            r"(?s)^(.*?stepwell\.lanes = )4([^\n]*stepwell\.multiplier)",
            r"\g<1>2\2",
            "the same `stepwell.lanes`",
        ),
        ("linalg", r"stepwell\.ports =", "stepwell.schedule = {rows = 3}, stepwell.ports =", "only the function of a"),
        ("kernels", r"kernel = @contraction_0", "kernel = @other", "names the kernel other"),
    ],
)
def test_an_edit_that_cannot_take_effect_is_refused(matmul, stage, old, new, message):
    with pytest.raises(InputError, match=message):
        stepwell.compile(edited_dump(matmul, stage, old, new, schedules={KERNEL: PORTABLE}))


def test_a_launch_need_not_give_its_loops(matmul):
    assert_multiplies(stepwell.compile(edited_dump(matmul, "kernels", r', loops = "\w+"', "")))


@pytest.mark.parametrize("stage", ["vector", "buffers", "llvm-dialect"])
def test_a_schedule_cannot_change_once_its_loops_are_vectors(matmul, stage):
    with pytest.raises(InputError, match=f"{KERNEL} cannot change"):
        stepwell.compile(edited_dump(matmul, stage, r"\brows = \d+", "rows = 1"))
    unchanged = edited_dump(matmul, stage, r"\brows = ", "rows = ")
    with pytest.raises(InputError, match=f"{KERNEL} cannot change"):
        stepwell.compile(unchanged, schedules={KERNEL: {"rows": 1}})
    assert stepwell.compile(unchanged).schedules == stepwell.compile(matmul).schedules


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({KERNEL: {"passes": 3}}, r"kernel contraction_0: `passes` must be a divisor of the depth, 256 \(1, 2, 4,"),
        ({KERNEL: {"rows": 0}}, "`rows` must be an integer from 1 to 16, not 0"),
        ({KERNEL: {"rows": True}}, "`rows` must be an integer from 1 to 16, not true"),
        ({KERNEL: {"rows": 2.0}}, r'`rows` must be an integer from 1 to 16, not "2.0 \(float\)"'),
        ({KERNEL: {"rows": 16, "lanes": 4, "columns": 64, "unroll": 3}}, "`unroll` must be an integer from 1 to 2"),
        ({KERNEL: {"lanes": 4, "columns": 6}}, "`columns` must be a multiple of 4 from 4 to 64, not 6"),
        ({KERNEL: {"multiplier": "sdot"}}, '`multiplier` must be .*"none"'),
        ({KERNEL: {"copy_window": True}}, "`copy_window` must be false, not true, since no operand slides"),
        ({KERNEL: {"family": "rows"}}, '`family` must be "register-tiles"'),
        ({KERNEL: {"height": 4}}, "has no field `height`; it has block_columns, block_rows"),
        ({"contraction_9": {}}, "names the kernel contraction_9, but the kernels are contraction_0"),
        ({KERNEL: 4}, "must map names to values"),
        ([], "must be a mapping by kernel"),
        ("missing.json", "missing.json"),
    ],
)
def test_what_is_refused(matmul, schedules, message):
    with pytest.raises(InputError, match=message):
        stepwell.compile(matmul, schedules=schedules)


def test_a_level_that_has_no_such_fields_refuses_them(matmul):
    with pytest.raises(InputError, match="has no field `rows`"):
        stepwell.compile(matmul, opt_level=0, schedules={"reduction_0": {"rows": 3}})


def test_torch_compile_takes_schedules():
    a, b = torch.randn(37, 256), torch.randn(256, 70)
    assert_same(strict(lambda a, b: a @ b, schedules={KERNEL: PORTABLE})(a, b), a @ b)
    with pytest.raises(Exception, match="`passes` must be a divisor"):
        strict(lambda a, b: a @ b, schedules={KERNEL: {"passes": 3}})(a, b)
    with pytest.warns(UserWarning, match="names rows_7, which one graph of this model does not have"):
        strict(lambda a, b: a @ b, schedules={"rows_7": {"lanes": 4}})(a, b)


def layers():
    """A model with a kernel of every family, and its inputs."""
    filters, depthwise, weights = torch.randn(19, 5, 3, 2), torch.randn(19, 1, 3, 3), torch.randn(120, 21)

    def model(image, rows, queries):
        features = F.conv2d(F.conv2d(image, filters, stride=2, padding=1).relu(), depthwise, padding=1, groups=19)
        attended = F.scaled_dot_product_attention(queries, queries, queries, is_causal=True)
        written = rows.index_put((torch.tensor([3, 0]),), rows[1:3] + 1)
        return features, F.gelu(rows @ weights).softmax(-1), attended, rows.cumsum(0), written, rows.T.exp()

    return model, (torch.randn(2, 5, 13, 11), torch.randn(23, 120), torch.randn(2, 29, 12))


@pytest.mark.parametrize("seed", range(3))
def test_any_edit_is_right_or_is_refused_by_kernel_and_field(tmp_path, seed):
    choose, (model, inputs) = random.Random(seed), layers()
    stepwell.lower(Function(model), inputs, to="linalg", dump_dir=tmp_path)  # so that it is traced only once
    source, expected, outcomes = tmp_path / "1-linalg.mlir", model(*inputs), set()
    schedules = stepwell.compile(source).schedules
    assert len({fields["family"] for fields in schedules.values()}) >= 6
    for _ in range(30):
        kernel = choose.choices(list(schedules), [len(fields) for fields in schedules.values()])[0]
        field = choose.choice(list(schedules[kernel]))
        edited = schedules | {kernel: schedules[kernel] | {field: other_value(choose, schedules[kernel][field])}}
        try:
            program = stepwell.compile(source, schedules=edited)
        except InputError as error:
            assert re.search(f"kernel {kernel}: .*must be ", str(error)) and re.search(rf"\b{field}\b", str(error))
            outcomes.add("refused")
            continue
        assert program.schedules == edited
        assert_same(tuple(program(*inputs)), expected)
        schedules = edited
        outcomes.add("right")
    assert outcomes == {"right", "refused"}


@pytest.mark.parametrize(
    ("columns", "depth", "keeps_rows_together"),
    [(512, 4096, True), (64, 4096, False), (512, 512, True)],
    ids=["large panels", "too few panels for the threads", "weights that outweigh the rows"],
)
def test_rows_share_one_fetch_of_weights_that_do_not_stay_in_the_cache(columns, depth, keeps_rows_together):
    model, x = torch.nn.Linear(depth, columns).eval(), torch.randn(49, depth)
    text = str(stepwell.lower(model, (x,), to="tiles", target="cpu:x86-64-v4"))
    (block_rows,) = set(re.findall(r"block_rows = (\d+)", text))
    assert (int(block_rows) >= 49) == keeps_rows_together
