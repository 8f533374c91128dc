"""A seeded part of the sweep that `make fuzz` runs whole."""

import itertools
from dataclasses import replace

import pytest
import torch

from fuzz import batches
from fuzz.batches import Batch
from fuzz.bounds import SHARES, first_fault
from fuzz.draw import Operand
from fuzz.families import FAMILIES
from fuzz.variants import VARIANTS

LAP = batches.lap(seed=0)


def sample():
    """For each family its first batch of the lap, with the variants in turn; and the first few with an open size."""
    for family, variant in zip(FAMILIES, itertools.cycle(VARIANTS)):
        yield next(batch for batch in LAP if (batch.family, batch.variant, batch.is_open) == (family, variant, False))
    yield from [batch for batch in LAP if batch.is_open][:4]


@pytest.mark.parametrize("batch", list(sample()), ids=str)
def test_each_family(batch):
    findings = batches.run(batch)
    assert findings.faults == [] and findings.cases + findings.refused == len(batch.sizes)


@pytest.mark.parametrize(
    ("variant", "family", "dimension", "reached"),
    [
        ("sse2", "integer_product", "depth", "x86.sse2.pmadd.wd"),
        ("x86-64-v3", "integer_product", "depth", "x86.avx2.pmadd.wd"),
        ("x86-64-v4", "integer_product", "depth", "x86.avx512.pmaddw.d.512"),
        ("alderlake", "integer_product", "depth", "x86.avx512.vpdpbusd.256"),
        ("x86-64-v4-dot", "integer_product", "depth", "x86.avx512.vpdpbusd.512"),
        ("aarch64-dot", "integer_product", "depth", "aarch64.neon.sdot.v4i32.v16i8"),
        ("x86-64-v4-dot", "layer_in_bf16", "depth", "x86.avx512bf16.dpbf16ps.512"),
        ("sapphirerapids", "products_of_words", "rows", "x86.tdpbusd"),
        ("sapphirerapids", "attention_in_bf16", "features", "x86.tdpbf16ps"),
        ("neoverse-v2", "products_of_words", "words", "aarch64.neon.smmla.v4i32.v16i8"),
        ("neoverse-v2", "layer_in_bf16", "depth", "aarch64.neon.bfmmla"),
        ("x86-64-v4", "attention", "values", "attention"),
        ("aarch64", "winograd", "width", "transform"),
    ],
)
def test_each_way_of_multiplying_is_reached_from_the_least_size(variant, family, dimension, reached):
    findings = batches.run(Batch(variant, family, dimension, False, 1, tuple(range(1, 9))))
    assert findings.faults == [] and findings.reached[reached]


def test_a_lap_takes_every_dimension_past_two_vectors():
    swept = {(b.variant, b.family, b.dimension, size) for b in LAP if not b.is_open for size in b.sizes}
    for (variant, machine), (name, family) in itertools.product(VARIANTS.items(), FAMILIES.items()):
        sizes = range(1, machine.core.vector_bytes // 2 + 2)
        assert swept.issuperset(itertools.product([variant], [name], family.dimensions, sizes))
    assert all(Batch.parse(str(batch)) == batch for batch in LAP)


def test_noise_beside_a_blank_region_is_a_fault(monkeypatch):
    """Winograd's large tiles make some, far below any tolerance of the largest result."""
    monkeypatch.setitem(FAMILIES, "winograd", replace(FAMILIES["winograd"], options={"opt_level": 3}))
    faults = batches.run(Batch("x86-64-v3", "winograd", "height", False, 0, (12, 15, 16))).faults
    assert faults and not any("with noise" in fault for fault in faults)


def test_the_wrong_one_of_two_tied_positions_is_a_fault():
    x = torch.tensor([0.0, 2.0, 2.0])
    operands = [Operand(x.shape, x.dtype, is_weight=False, is_data=True, is_shared_scale=False, limit=None)]

    def fault(position):
        return first_fault(
            [torch.tensor(position)], lambda values: [values[0].argmax()], operands, [x], SHARES[x.dtype]
        )

    assert fault(2) and not fault(1)
