"""Faults are planted in the compiler, which here runs in this process."""

import pytest
import torch
from helpers import compile_here
from torch import nn

from stepwell import Program, driver
from stepwell.diagnostics import check
from stepwell.diagnostics.ablate import ablations
from stepwell.frontends.sources import import_model
from stepwell.graph import form_kernels
from stepwell.graph.fuse_elementwise import fuse_elementwise
from stepwell.ir import expr
from stepwell.ir.function import Generic
from stepwell.lowering import vector_math
from stepwell.options import Options
from stepwell.workers.lowering import Settings

SETTINGS, X = Settings("cpu", 2), torch.randn(2, 3, 9, 9)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 19, 3, padding=1), nn.Linear(81, 21)

    def forward(self, x):
        x = self.conv(x).relu().flatten(2)
        x = self.head(x).tanh()
        return x @ x.mT


@pytest.fixture(scope="module")
def model():
    return import_model(Net(), (X,), Options())


def verdict(model):
    return check.check(model, SETTINGS, driver.compile_model(model, SETTINGS), [X.numpy()], 1)


def doubled(roots):
    return expr.rewrite(roots, lambda e: e + e if getattr(e, "name", "") == "math.tanh" else e)


def in_the_schedule(monkeypatch):
    expand = vector_math.expand
    monkeypatch.setattr(vector_math, "expand", lambda roots, core: expand(doubled(roots), core))


def in_a_graph_pass(monkeypatch):
    def fuse(function):
        fuse_elementwise(function)
        function.nodes = [n.with_expressions(doubled) if isinstance(n, Generic) else n for n in function.nodes]

    monkeypatch.setattr(form_kernels, "fuse_elementwise", fuse)


@pytest.mark.parametrize(("plant", "cause"), [(in_the_schedule, "its schedule"), (in_a_graph_pass, "the graph passes")])
def test_the_first_kernel_that_differs_is_named(model, monkeypatch, plant, cause):
    compile_here(monkeypatch)
    plant(monkeypatch)
    found = verdict(model)
    assert not found.agrees and found.first.cause == cause
    assert found.first.kernel.startswith("contraction")
    assert found.first.source == f"{__file__}:{Net.forward.__code__.co_firstlineno + 2}"


def test_each_ablation_is_another_program_with_the_same_results(model):
    assert verdict(model).agrees
    whole = driver.compile_model(model, SETTINGS)
    for _, parts in ablations(model, SETTINGS):
        assert parts.artifact.code != whole.artifact.code
        torch.testing.assert_close(Program(parts, 1)(X), Program(whole, 1)(X), atol=1e-4, rtol=0)
