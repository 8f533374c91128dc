"""Fused attention on a GPU, against eager in f64."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from gpu.test_toolchains import assemble_with_no_spills
from helpers import compile_here
from torch.export import Dim

import stepwell
from stepwell import RunError
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.targets import find_target

attend = F.scaled_dot_product_attention
EPSILONS = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
EVERY_MULTIPLIER = pytest.mark.emulated("cuda:sm_80", "cuda:sm_90a", "rocm:gfx942")


def heads(dtype, queries, keys, features, columns=None, count=2, groups=1):
    torch.manual_seed(0)
    shapes = (count * groups, queries, features), (count, keys, features), (count, keys, columns or features)
    return tuple(torch.randn(1, *shape).to(dtype) for shape in shapes)


def spelled(q, k, v, mask):
    """Attention as models spell it out, with nothing rounded between its products."""
    wide = torch.promote_types(q.dtype, torch.float32)
    return ((q.to(wide) @ k.to(wide).mT / 8 + mask).softmax(-1) @ v.to(wide)).to(q.dtype)


def assert_right(program, function, inputs):
    exact = function(*(x.double() if x.is_floating_point() else x for x in inputs)).double()
    tolerance = 2 * EPSILONS[inputs[0].dtype]
    torch.testing.assert_close(program(*inputs).double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)


def attentions(program):
    return {name: fields for name, fields in program.schedules.items() if fields["family"].startswith("attention")}


@pytest.fixture
def best_multiplier(target, monkeypatch):
    """The target's name, for a device that has only its best matrix instruction."""
    found = find_target(target)
    found.gpu = replace(found.gpu, matrix=found.gpu.matrix[-1:])
    compile_here(monkeypatch)
    monkeypatch.setattr("stepwell.driver.workers.lowering.find_target", lambda name: found)
    return target


@EVERY_MULTIPLIER
@pytest.mark.parametrize(
    ("dtype", "sizes", "is_causal"),
    [
        (torch.float16, (150, 150, 64), True),
        (torch.bfloat16, (67, 131, 40), False),
        (torch.float32, (33, 70, 21), True),
        pytest.param(torch.float16, (13, 5, 7), False, marks=pytest.mark.slow),
        pytest.param(torch.float16, (128, 256, 128), True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_many_queries(dtype, sizes, is_causal, best_multiplier):
    def function(q, k, v):
        return attend(q, k, v, is_causal=is_causal, enable_gqa=True).transpose(1, 2).flatten(2)

    inputs = heads(dtype, *sizes, groups=2)
    program = stepwell.compile(function, inputs, target=best_multiplier)
    assert_right(program, function, inputs)
    (fields,), matrix = attentions(program).values(), find_target(best_multiplier).gpu.matrix
    assert fields["multiplier"] == (matrix[-1][0] if matrix and dtype != torch.float32 else "scalar")


def test_halves_that_the_source_widens_keep_the_precision_of_f32(emulated):
    def function(q, k, v):
        padded = F.pad(v, (0, 0, 1, 0), value=3)
        return attend(k.float(), q.float(), q.float()), attend(q.float(), k.float(), padded.float()).transpose(1, 2)

    q, k, v = heads(torch.bfloat16, 20, 27, 16)
    inputs = q, k, v[:, :, 1:].clone()
    program = stepwell.compile(function, inputs, target="cuda:sm_80")
    assert len(attentions(program)) == 2
    torch.testing.assert_close(program(*inputs), function(*inputs))


def with_small_steps(function, inputs, target, **options):
    (name,) = attentions(stepwell.compile(function, inputs, target=target, **options))
    return stepwell.compile(function, inputs, target=target, schedules={name: {"queries": 16, "keys": 16}}, **options)


def test_steps_that_a_mask_hides_are_not_read(target):
    """A window with a first key that all can see hides steps in the middle, and 37 steps make spans of two."""

    def function(q, k, v):
        query, key = torch.arange(560, 580)[:, None], torch.arange(590)
        return attend(q, k, v, ((key <= query) & (key > query - 40)) | (key < 1))

    q, k, v = inputs = heads(torch.float16, 20, 590, 16, count=1)
    program, spoiled = with_small_steps(function, inputs, target), v.clone()
    assert_right(program, function, inputs)
    spoiled[:, :, 32:512] = math.nan
    assert torch.equal(program(q, k, spoiled), program(q, k, v))


def test_masks_from_data_and_rows_that_they_hide_whole(target):
    """A row of the least f32 gets the mean of all the values, and one of minus infinity gets NaN."""
    inputs = (*heads(torch.float32, 50, 75, 8, count=1), torch.zeros(50, 75))
    program = with_small_steps(spelled, inputs, target)
    for hidden in (torch.finfo(torch.float32).min, -math.inf):
        mask = torch.zeros(50, 75)
        mask[:, :16] = mask[:, 35:] = mask[3] = mask[32:48] = hidden
        mask[20, 74] = 0
        assert_right(program, spelled, (*inputs[:3], mask))


def test_a_nan_or_an_infinity_that_is_visible_shows_as_in_eager(target):
    q, k, v, _ = inputs = (*heads(torch.float16, 20, 40, 24, count=3), torch.zeros(40))
    program = stepwell.compile(spelled, inputs, target=target)
    q[0, 0, :, -1], k[0, 0, 7, -1], q[0, 1, 3, 0], v[0, 2, 39, 5] = 1, -math.inf, math.nan, math.inf
    assert_right(program, spelled, inputs)


@pytest.mark.parametrize(
    ("dtype", "sizes", "groups"), [(torch.float16, (1, 700, 64), 3), (torch.float32, (5, 131, 18, 601), 1)], ids=str
)
def test_few_queries(dtype, sizes, groups, target):
    def function(q, k, v, mask):
        return attend(q, k, v, mask, enable_gqa=True) if groups > 1 else spelled(q, k, v, mask.to(q.dtype).log())

    positions = torch.arange(sizes[1])[None]
    inputs = (*heads(dtype, *sizes, groups=groups), positions >= 0)
    program = stepwell.compile(function, inputs, target=target)
    assert [fields["family"] for fields in attentions(program).values()] == ["attention-rows"]
    for mask in (positions >= 0, (positions > 3) & (positions < 130) & (positions != 50), positions < 0):
        assert_right(program, function, (*inputs[:3], mask))


@pytest.mark.vulkan
def test_heads_too_wide_for_tiles_go_by_rows():
    inputs = heads(torch.float32, 14, 9, 512, count=1)
    program = stepwell.compile(attend, inputs, target="vulkan")
    assert [fields["family"] for fields in attentions(program).values()] == ["attention-rows"]
    assert_right(program, attend, inputs)


def test_open_lengths_with_a_version_for_one_query(target):
    def function(q, k, v):
        queries, keys = q.shape[2], k.shape[2]
        return attend(q, k, v, torch.arange(keys) <= torch.arange(queries)[:, None] + keys - queries)

    keys = {2: Dim("keys")}
    shapes = {2: Dim("queries")}, keys, keys
    program = stepwell.compile(function, heads(torch.float16, 5, 9, 16), target=target, dynamic_shapes=shapes)
    assert {fields["family"] for fields in attentions(program).values()} == {"attention-tiles", "attention-rows"}
    for sizes in ((1, 1), (1, 300), (2, 3), (70, 200), (20, 0), (1, 0), (0, 5)):
        assert_right(program, function, heads(torch.float16, *sizes, 16))


def causal(q, k, v):
    return attend(q, k, v, is_causal=True)


@pytest.mark.emulated("cuda:sm_80")
def test_memory_is_linear_in_the_length(target):
    def layer(q, k, v):
        return causal(causal(q, k, v), k, v)

    arenas = []
    for length in (1024, 4096):
        inputs = heads(torch.float16, length, length, 64)
        arenas.append(stepwell.compile(layer, inputs, target=target).memory(*inputs).arena)
    assert arenas[1] == 4 * arenas[0] == inputs[0].nbytes


def test_indices_count_the_operands_and_not_the_scores():
    """These scores are more than 32 bits can count, which would be an error for open lengths."""
    length = {2: Dim("length")}
    module = stepwell.lower(
        causal,
        heads(torch.float16, 20, 20, 16, count=32),
        target="cuda:sm_80",
        to="vector",
        dynamic_shapes=[length] * 3,
    )
    grids = [json.loads(text.replace("\\22", '"')) for text in re.findall(r'stepwell\.grid = "(.*?)"', str(module))]
    kernels = [Kernel(**grid) for grid in grids if grid["name"].startswith("attention")]
    assert kernels
    for kernel in kernels:
        assert kernel.reach and kernel.measure([16384] * kernel.symbols)[0] > 0
        with pytest.raises(RunError, match="would count to"):
            kernel.measure([2**27] * kernel.symbols)


@pytest.mark.parametrize("name", ["cuda:sm_80", "cuda:sm_90a", "rocm:gfx942"])
@pytest.mark.parametrize(
    ("dtype", "queries", "features"),
    [
        (torch.float16, 4096, 128),
        pytest.param(torch.bfloat16, 4096, 64, marks=pytest.mark.slow),
        pytest.param(torch.float16, 4096, 256, marks=pytest.mark.slow),
        pytest.param(torch.float32, 4096, 64, marks=pytest.mark.slow),
        pytest.param(torch.float16, 4, 128, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_4096_tokens_assemble_with_no_spills(name, dtype, queries, features, tmp_path):
    inputs = heads(dtype, queries, 4096, features, count=16)
    text = assemble_with_no_spills(causal, inputs, name, tmp_path)
    if queries > 4 and dtype != torch.float32:
        assert {"sm_80": "mma.sync", "sm_90a": "wgmma.mma_async", "gfx942": "v_mfma"}[name.split(":")[1]] in text
