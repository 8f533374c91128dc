import os

import pytest
import torch
from helpers import assert_same
from random_programs import RandomProgram

import stepwell

# STEPWELL_SEEDS=1000 runs more. The others once found a fault.
SEEDS = sorted({*range(int(os.environ.get("STEPWELL_SEEDS", 7))), 48, 128})


@pytest.mark.parametrize("seed", SEEDS)
def test_eager_plain_and_tuned_agree(seed):
    model = RandomProgram(seed)
    with torch.no_grad():
        expected = model(*model.inputs)
    exported = torch.export.export(model, model.inputs)
    for level in (0, 2):
        assert_same(stepwell.compile(exported, opt_level=level)(*model.inputs), expected)


@pytest.mark.parametrize("seed", range(1000, 1000 + len(SEEDS) // 3))
@torch.no_grad()
def test_live_weights_agree(seed):
    model = RandomProgram(seed)

    def with_weights(x, weights):
        return torch.func.functional_call(model, weights, (x,))

    inputs = (*model.inputs, dict(model.named_parameters()))
    assert_same(stepwell.compile(with_weights, inputs)(*inputs), model(*model.inputs))
