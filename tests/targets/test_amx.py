"""Intel's matrix unit: its loops in the assembly, its numbers with the instructions spelled out, and its refusal."""

import re
from dataclasses import replace

import pytest
import torch
from helpers import Function, assert_same, compile_here, relative_error
from torch import nn

import stepwell
from fuzz.variants import compiling_as
from stepwell.targets.cpu import machine, target

AMX = "cpu:sapphirerapids"
_LOOP = re.compile(r"^(\.LBB\d+_\d+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", re.MULTILINE)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def multipliers(program):
    return [fields["multiplier"] for fields in program.schedules.values() if "multiplier" in fields]


LARGE = {
    "product": lambda: (nn.Linear(768, 1024), torch.randn(197, 768), None),
    "open rows": lambda: (nn.Linear(768, 1024), torch.randn(64, 768), ({0: torch.export.Dim("rows", min=16)},)),
    "convolution": lambda: (nn.Conv2d(128, 96, 3, padding=1), torch.randn(1, 128, 14, 14), None),
    "strided": lambda: (nn.Conv2d(256, 64, 1, stride=2), torch.randn(1, 256, 56, 56), None),
}


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", LARGE)
def test_the_innermost_loop_is_four_products_for_four_loads(name, precision):
    layer, x, shapes = LARGE[name]()
    listing = str(stepwell.lower(layer, (x,), target=AMX, precision=precision, dynamic_shapes=shapes, to="asm"))
    loops = [body for _, body in _LOOP.findall(listing) if "\ttdp" in body]
    assert loops
    for body in loops:
        assert (body.count("\ttdp"), body.count("\ttileloadd")) == (4, 4)
        assert not re.search(r"tilestored|tilezero|ldtilecfg|[xyz]mm", body)
        assert len(set(re.findall(r"\ttdp.*, (%tmm\d)\n", body)) | set(re.findall(r"tileloadd.*(%tmm\d)", body))) == 8


def test_no_tile_is_touched_before_the_system_has_agreed():
    listing = str(stepwell.lower(nn.Linear(256, 64), (torch.randn(40, 256),), target=AMX, precision="int8", to="asm"))
    bodies = dict(re.findall(r"^(\w+):\n(.*?)^\.Lfunc_end", listing, re.MULTILINE | re.DOTALL))
    with_tiles = [name for name, body in bodies.items() if re.search(r"tmm|tilecfg|tilerelease", body)]
    assert with_tiles and all(name.endswith("_on_amx") for name in with_tiles)
    assert any("syscall" in body and name + "_on_amx" in body for name, body in bodies.items())


@pytest.mark.parametrize("variant", ["sapphirerapids", "amx-refused"])
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_network_with_open_rows(variant, precision):
    layers = nn.Conv2d(3, 48, 7, 2, 3), nn.ReLU(), nn.Conv2d(48, 96, 3, padding=1), nn.Flatten(2)
    model, x = (
        nn.Sequential(*layers, Function(lambda x: x.mT), nn.Linear(96, 77), nn.GELU()).eval(),
        torch.randn(1, 3, 8, 35),
    )
    with compiling_as(variant):
        program = stepwell.compile(model, (x,), precision=precision, dynamic_shapes=({3: torch.export.Dim.DYNAMIC},))
    assert multipliers(program).count("amx") >= 2
    for width in (5, 35, 70):
        x = torch.randn(1, 3, 8, width)
        assert relative_error(program(x), model(x)) < 0.03


@pytest.mark.parametrize(
    ("variant", "multiplier"), [("sapphirerapids", "amx"), ("neoverse-v2", "bfmmla"), ("x86-64-v4-dot", "vdpbf16ps")]
)
def test_attention_multiplies_in_bf16_only_when_asked_or_given_it(variant, multiplier):
    inputs = [torch.randn(2, 3, length, 40) for length in (45, 150, 150)]
    model = Function(lambda *operands: nn.functional.scaled_dot_product_attention(*operands))
    narrow = [x.bfloat16() for x in inputs]
    with compiling_as(variant):
        exact, asked = (stepwell.compile(model, tuple(inputs), precision=name) for name in ("source", "bf16"))
        given = stepwell.compile(model, tuple(narrow))
        with pytest.raises(stepwell.InputError, match="`multiplier` must be one of"):
            stepwell.compile(
                model, tuple(inputs), schedules={name: {"multiplier": multiplier} for name in exact.schedules}
            )
    assert [multipliers(program) for program in (exact, asked, given)] == [["fma"], [multiplier], [multiplier]]
    assert 1e-4 < relative_error(asked(*inputs), model(*inputs)) < 0.01
    assert_same(given(*narrow), model(*narrow))


@pytest.mark.parametrize(
    ("variant", "precision", "rows", "depth", "expected"),
    [
        ("sapphirerapids", "int8", 64, 512, "amx"),
        ("sapphirerapids", "int8", 1, 512, "vpdpbusd"),
        ("sapphirerapids", "int8", 64, 16, "vpdpbusd"),
        ("sapphirerapids", "bf16", 64, 512, "amx"),
        ("sapphirerapids", "bf16", 1, 512, "fma"),  # and never Intel's `vdpbf16ps`, which is slower
        ("x86-64-v4", "int8", 64, 512, "fma"),
        ("alderlake", "int8", 64, 512, "vpdpbusd"),
        ("neoverse-v2", "int8", 64, 512, "smmla"),
        ("neoverse-v2", "int8", 1, 512, "sdot"),
        ("neoverse-v2", "bf16", 64, 512, "bfmmla"),
        ("neoverse-v2", "bf16", 1, 512, "bfdot"),
    ],
)
def test_the_fastest_multiplier_for_the_shape_is_chosen(variant, precision, rows, depth, expected):
    program = stepwell.compile(
        nn.Linear(depth, 96), (torch.ones(rows, depth),), target=f"cpu:{variant}", precision=precision
    )
    assert multipliers(program) == [expected]


def test_winograd_stays_where_bf16_has_no_faster_multiplier():
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28)
    for variant, has_winograd in (("x86-64-v4", True), ("sapphirerapids", False)):
        program = stepwell.compile(layer, (x,), target=f"cpu:{variant}", precision="bf16")
        assert any(name.startswith("transform") for name in program.schedules) == has_winograd


@pytest.mark.parametrize("is_granted", [True, False])
def test_the_host_has_amx_only_if_the_system_agrees(is_granted, monkeypatch):
    present = dict.fromkeys(machine.NAMED["sapphirerapids"].features, True)
    monkeypatch.setattr(machine.llvm, "get_process_triple", lambda: "x86_64-unknown-linux-gnu")
    monkeypatch.setattr(machine, "host_features", lambda: present)
    monkeypatch.setattr(machine, "may_use_amx", lambda: is_granted)
    names = {multiplier.name for multiplier in machine.find_machine.__wrapped__("").core.multipliers}
    assert ("amx" in names) == is_granted and "vpdpbusd" in names


def test_its_real_code_runs_with_whatever_this_system_answers(monkeypatch):
    """Where there is no AMX, or it is refused, that is the twin of each kernel."""
    host = machine.find_machine("").processor
    if "avx512vnni" not in host.features:
        pytest.skip("the twins need AVX-512 with VNNI")
    layer, x = nn.Linear(256, 70), torch.randn(45, 256)
    expected = stepwell.compile(layer, (x,), precision="int8")(x)
    amx = ("amx-tile", "amx-int8")
    processor = replace(host, features=(*host.features, *amx), absent=tuple(set(host.absent) - set(amx)))
    monkeypatch.setattr(target, "find_machine", lambda name: machine.describe(processor))
    compile_here(monkeypatch)
    program = stepwell.compile(layer, (x,), precision="int8")
    assert multipliers(program) == ["amx"] and not set(amx) & set(program._artifact.requirements)
    assert_same(program(x), expected)


def test_the_last_strip_of_an_open_line_may_start_a_block():
    """It then overlaps the block before, so its window's copy must start there too."""
    layer, x = nn.Conv1d(64, 64, 3, padding=1), torch.randn(1, 64, 100)
    with compiling_as("sapphirerapids"):
        program = stepwell.compile(
            layer, (x,), precision="bf16", dynamic_shapes=({2: torch.export.Dim.DYNAMIC},), threads=1
        )
    (block,) = (fields["block_rows"] for fields in program.schedules.values() if fields.get("multiplier") == "amx")
    for length in (3, block + 1, block + 5, 2 * block + 3):
        x = torch.randn(1, 64, length)
        assert relative_error(program(x), layer(x)) < 0.01


def test_an_edited_tile_that_the_unit_cannot_hold_is_refused(tmp_path):
    wide = {"contraction_1": {"multiplier": "vdpbf16ps", "rows": 6, "columns": 64}}
    stepwell.lower(
        nn.Linear(256, 128),
        (torch.ones(45, 256),),
        target=AMX,
        precision="bf16",
        schedules=wide,
        to="tiles",
        dump_dir=tmp_path,
    )
    dump = tmp_path / "3-tiles.mlir"
    dump.write_text(dump.read_text().replace('stepwell.multiplier = "vdpbf16ps"', 'stepwell.multiplier = "amx"'))
    with pytest.raises(stepwell.InputError, match="at most two vectors of columns"):
        stepwell.lower(dump, target=AMX, to="buffers")
