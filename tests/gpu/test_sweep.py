"""A seeded part of the sweep of the GPU targets, which `make fuzz ARGS="--variants gpu"` runs whole."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import pytest

import stepwell
from fuzz import batches
from fuzz.batches import Batch
from fuzz.families import FAMILIES
from fuzz.gpu_variants import GPU_VARIANTS
from fuzz.sizes import GPU_TILES

VARIANTS = [name for name, variant in GPU_VARIANTS.items() if variant.target not in ("cuda", "rocm")]
LAP = batches.lap(0, VARIANTS)


def marks(batch):
    return [pytest.mark.vulkan] * batch.variant.startswith("vulkan")


def sample():
    """For each family its first batch of the lap, with the variants in turn.

    The default tests have two of its sizes, for the families that are meant for GPUs and for a quarter of the others.
    """
    for number, (family, variant) in enumerate(zip(FAMILIES, itertools.cycle(VARIANTS))):
        batch = next(batch for batch in LAP if (batch.family, batch.variant) == (family, variant))
        if number % 4 == 0 or family.startswith(("half_", "few_", "long_")):
            yield pytest.param(replace(batch, sizes=batch.sizes[1:3]), marks=marks(batch))
        yield pytest.param(batch, marks=[*marks(batch), pytest.mark.slow])


@pytest.mark.parametrize("batch", list(sample()), ids=str)
def test_each_family(batch):
    findings = batches.run(batch)
    assert findings.faults == []
    if findings.left_out:
        assert "precision" in FAMILIES[batch.family].options and "is not supported" in min(findings.left_out)
    else:
        assert findings.cases + findings.refused == len(batch.sizes)


@pytest.mark.hardware
@pytest.mark.parametrize("variant", ["cuda", "rocm"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_on_this_machines_gpu(variant, family):
    if GPU_VARIANTS[variant].missing():
        pytest.skip(f"no GPU here runs {variant}")
    assert batches.run(batches.lap(0, [variant], [family])[0]).faults == []


@pytest.mark.parametrize(
    ("name", "reached"),
    [
        ("cuda:sm_80/half_product/rows/fixed/0/17,33", "mma"),
        ("cuda:sm_90a-tiny/half_product/rows/fixed/0/65,129", "wgmma"),
        ("rocm:gfx90a/half_convolution/filters/fixed/0/17,33", "mfma"),
        ("cuda:sm_80-tiny/half_attention/features/fixed/1/24,33", "mma"),
        ("rocm:gfx942/half_attention/features/fixed/0/24,33", "mfma"),
    ],
)
def test_each_matrix_instruction_is_reached(name, reached):
    findings = batches.run(Batch.parse(name))
    assert findings.faults == [] and findings.reached[reached]


def test_edited_schedules_reach_the_kernels(monkeypatch):
    programs, compile = [], stepwell.compile
    monkeypatch.setattr(stepwell, "compile", lambda *args, **kw: programs.append(compile(*args, **kw)) or programs[-1])
    batch = Batch.parse("cuda:sm_80/half_product/rows/fixed+edited/0/33,65")
    assert batches.run(batch).faults == []
    monkeypatch.setattr(batches, "editing_gpu_schedules", lambda choose: nullcontext())
    batches.run(batch)
    assert programs[0].schedules != programs[1].schedules


def test_a_lap_takes_every_dimension_to_the_edge_of_each_tile():
    fixed = {(batch.variant, batch.family, batch.dimension): batch.sizes for batch in LAP if not batch.is_open}
    for variant, (name, family) in itertools.product(VARIANTS, FAMILIES.items()):
        for dimension, tile in itertools.product(family.dimensions, GPU_TILES):
            assert any(abs(size - tile) <= 8 for size in fixed[variant, name, dimension])
    assert all(Batch.parse(str(batch)) == batch for batch in LAP)
