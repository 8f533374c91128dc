"""What was written with or against a release still works, with no edit. The files beside this one are frozen."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import check, compile_here, install_targets

import stepwell
from stepwell.driver import pipeline
from stepwell.sdk.targets import CpuTarget, ModulePass

HERE = Path(__file__).parent


@pytest.mark.parametrize("dump", sorted((HERE / "dumps").iterdir()), ids=lambda path: path.name)
def test_a_released_dump_compiles_onward(dump):
    """They hold a product of bytes for AVX2, from before and after the passes that have since been replaced."""
    a, b = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in ((3, 6), (6, 8)))
    start = np.arange(24, dtype=np.int32).reshape(3, 8)
    program = stepwell.compile(dump, target="cpu:x86-64-v3")
    if {"x86_64", "avx2"} <= set(CpuTarget().requirements):
        np.testing.assert_array_equal(program(a, b, start), a.astype(np.int32) @ b + start)
    else:
        assert "avx2" in program.parts().artifact.requirements


def test_the_released_example_target(tmp_path, monkeypatch):
    entry_points = "[stepwell.targets]\nreleased = released_narrow:NarrowTarget\n"
    install_targets(HERE / "released_narrow.py", entry_points, tmp_path, monkeypatch)
    compile_here(monkeypatch)
    layers = torch.nn.Conv2d(3, 9, 3, padding=1), torch.nn.GELU(), torch.nn.Linear(7, 5), torch.nn.Softmax(-1)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 3, 5, 7)
    assert check(model, x, target="released:8").schedules == {}
    assert "vector<4xf32>" in str(stepwell.lower(model, (x,), target="released", to="vector"))
    with pytest.raises(stepwell.InputError, match="has no schedules that can be changed"):
        stepwell.compile(model, (x,), target="released", schedules={"contraction_0": {"rows": 1}})


def test_a_target_may_take_the_cpus_stages_by_position():
    class Prefixed(CpuTarget):
        def stages(self, opt_level):
            vector, buffers, to_llvm = super().stages(opt_level)
            return [replace(vector, passes=[ModulePass("mine", print), *vector.passes]), buffers, to_llvm]

    class Suffixed(CpuTarget):
        def stages(self, opt_level):
            vector, buffers, to_llvm = super().stages(opt_level)
            return [replace(vector, passes=[*vector.passes, ModulePass("mine", print)]), buffers, to_llvm]

    # A pass that comes first still gets the `kernels` stage.
    assert pipeline.stage_names(Prefixed())[2:5] == ["kernels", "vector", "buffers"]
    assert pipeline.stage_names(Suffixed())[2:5] == ["kernels", "tiles", "vector"]
