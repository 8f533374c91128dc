"""Whole models on the fake GPU. Only `test_fake_cuda.py` runs this file."""

import pytest

from conformance.fake_cuda import trial
from conformance.outcomes import EXACT, PASS
from fuzz.variants import compiling_here


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("bert", "training"),
        pytest.param("gpt2", "whole", marks=pytest.mark.slow),
        pytest.param("mamba", "training", marks=pytest.mark.slow),
    ],
)
def test_an_architecture_of_the_zoo(name, mode):
    with compiling_here():
        outcome, detail = trial.run("transformers", name, [mode])[mode]
    assert outcome == PASS, detail


@pytest.mark.models
@pytest.mark.parametrize("mode", ["whole", "inference", "training"])
@pytest.mark.parametrize("name", trial.names("benchmarks"))
def test_a_benchmark_model(name, mode):
    outcome, detail = trial.run("benchmarks", name, [mode])[mode]
    assert outcome in (PASS, EXACT), detail
