"""A GPU's schedules as data: read, overridden, refused, edited in a dump and tuned."""

import json

import pytest
import torch
from helpers import Function, assert_same, compile_here

import stepwell
from stepwell import InputError
from stepwell.driver.tuning import search
from stepwell.runtime.executable import find_runtime
from stepwell.targets import find_target
from stepwell.targets.gpu.target import GpuTarget

PRODUCT, ROWS, POINTS = "contraction_0", "rows_1", "reduction_2"
CUDA = {"target": "cuda:sm_80"}


def model(a, b, c):
    return a @ b, c.softmax(1), c.sum(0)


@pytest.fixture(scope="module")
def inputs():
    torch.manual_seed(0)
    return torch.randn(70, 72).half(), torch.randn(72, 40).half(), torch.randn(37, 132)


@pytest.fixture(scope="module")
def exported(inputs):
    return torch.export.export(Function(model), inputs)


def test_schedules_are_data_that_compile_takes_back(exported, tmp_path, emulated):
    program = stepwell.compile(exported, **CUDA)
    schedules = json.loads(json.dumps(program.schedules))
    assert [fields["family"] for fields in schedules.values()] == ["block-tiles", "row-groups", "points"]
    assert schedules[PRODUCT]["multiplier"] == "mma"
    assert stepwell.compile(exported, schedules=schedules, **CUDA).schedules == schedules
    program.save(tmp_path / "saved.stepwell")
    assert stepwell.load(tmp_path / "saved.stepwell").schedules == schedules


def test_given_fields_are_followed_and_the_others_move_to_suit(exported, inputs, target):
    given = {
        PRODUCT: {"rows": 64, "columns": 32, "slices": 1, "band": 1},
        ROWS: {"threads_per_row": 4, "lanes": 2},
        POINTS: {"sharers": 16, "lanes": 1, "threads": 64},
    }
    program = stepwell.compile(exported, target=target, schedules=given)
    assert all(fields.items() <= program.schedules[name].items() for name, fields in given.items())
    assert_same(program(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({PRODUCT: {"rows": 3}}, "kernel contraction_0: `rows` must be one of 16, 32, 64, 128, 256, not 3$"),
        ({PRODUCT: {"multiplier": "wgmma"}}, '`multiplier` must be "mma", not "wgmma"'),
        ({PRODUCT: {"rows": 256, "columns": 256}}, "not 256, since no other fits the device with `rows` at 256"),
        ({PRODUCT: {"stages": True}}, "`stages` must be one of 3, 4, not true"),
        ({PRODUCT: {"unroll": 2}}, "has no field `unroll`; it has across, band"),
        ({ROWS: {"threads_per_row": 2048}}, "`threads_per_row` must be one of 1, 2, .* 1024, not 2048"),
        ({POINTS: {"lanes": 8}}, "`lanes` must be one of 1, 2, 4, not 8"),
        ({POINTS: {"family": "row-groups"}}, "follows from what the kernel computes"),
    ],
)
def test_what_is_refused(exported, schedules, message, monkeypatch):
    compile_here(monkeypatch)
    with pytest.raises(InputError, match=message):
        stepwell.lower(exported, to="tiles", schedules=schedules, **CUDA)


def test_a_dump_can_be_edited_until_its_loops_are_written(exported, tmp_path, monkeypatch):
    compile_here(monkeypatch)
    for stage in ("tiles", "vector"):
        text = str(stepwell.lower(exported, to=stage, **CUDA))
        (tmp_path / f"{stage}.mlir").write_text(text.replace("band = 8", "band = 4"))
    assert stepwell.compile(tmp_path / "tiles.mlir", **CUDA).schedules[PRODUCT]["band"] == 4
    with pytest.raises(InputError, match="already holds its vector loops"):
        stepwell.compile(tmp_path / "vector.mlir", **CUDA)


def test_tuning_needs_the_device(exported):
    target = find_target("rocm:gfx90a")
    if not find_runtime(target.device).missing(target.requirements):
        pytest.skip("this machine has that GPU")
    with pytest.raises(InputError, match="times the program on this machine, which lacks gfx90a"):
        stepwell.compile(exported, target="rocm:gfx90a", tune=1)


@pytest.mark.vulkan
def test_tuning_keeps_the_schedule_that_the_device_times_as_fastest(monkeypatch):
    """The device's clock is replaced by one that favours blocks of 64 threads, so that the outcome is certain."""
    monkeypatch.setattr(GpuTarget, "neighbouring_schedules", lambda *_: iter([{"threads": 3}, {"threads": 64}]))
    monkeypatch.setattr(search, "FINAL", 7)

    def nanoseconds(device, command):
        device.submit([command])
        return 1000 * command.kernel.threads

    monkeypatch.setattr("stepwell.runtime.gpu.vulkan.VulkanDevice.nanoseconds", nanoseconds)
    x = torch.randn(9, 33)
    program = stepwell.compile(torch.exp, (x,), target="vulkan", tune=120)
    assert [fields["threads"] for fields in program.schedules.values()] == [64]
    assert_same(program(x), x.exp())


def test_the_tuner_offers_each_size_and_each_multiplier():
    fields = {"family": "block-tiles", "multiplier": "mma", "rows": 64, "columns": 128, "stages": 3}
    offered = list(find_target("cuda:sm_90a").neighbouring_schedules(fields))
    wanted = [{"multiplier": "wgmma"}, {"stages": 4}, {"rows": 128}, {"columns": 64}, {"rows": 128, "columns": 64}]
    assert all(changes in offered for changes in wanted) and {"multiplier": "mma"} not in offered
