"""Memory that is shared wrongly gives wrong numbers and no error, so random programs look for it."""

import os

import jax
import numpy as np
import pytest
import torch
from helpers import assert_same
from jax_helpers import check
from random_writes import SHAPE, jax_program, torch_program

import stepwell

SEEDS = range(int(os.environ.get("STEPWELL_SEEDS", 4)))


@pytest.mark.parametrize("seed", SEEDS)
def test_writes_through_views_equal_eagers(seed):
    def inputs():
        generator = torch.Generator().manual_seed(seed)
        a, b = (torch.randint(9, SHAPE, generator=generator).float() for _ in range(2))
        return a, b, torch.randint(99, (2,), generator=generator)

    function, ours, theirs = torch_program(seed), inputs(), inputs()
    assert_same((stepwell.compile(function, inputs())(*ours), ours), (function(*theirs), theirs))


@pytest.mark.parametrize("seed", SEEDS)
def test_writes_under_control_flow_equal_xlas(seed):
    arrays = np.random.default_rng(seed).integers(9, size=(2, *[3] * (seed % 2), *SHAPE)).astype(np.float32)
    check(jax_program(seed), *map(jax.device_put, arrays))
