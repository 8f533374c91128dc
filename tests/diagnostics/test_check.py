"""Faults are planted in the compiler, which here runs in this process."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import compile_here
from torch import nn

from stepwell import Program
from stepwell.diagnostics import check
from stepwell.diagnostics.ablate import ablations
from stepwell.driver import compilation
from stepwell.driver.workers.lowering import Settings
from stepwell.frontends.sources import import_model
from stepwell.graph import form_kernels, winograd
from stepwell.graph.fuse_elementwise import fuse_elementwise
from stepwell.ir.loops import expr
from stepwell.ir.loops.function import Generic
from stepwell.lowering.emit import vector_math
from stepwell.options import Options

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
    return check.check(model, SETTINGS, compilation.compile_model(model, SETTINGS), [X.numpy()], 1)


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
    whole = compilation.compile_model(model, SETTINGS)
    for _, parts in ablations(model, SETTINGS):
        assert parts.artifact.code != whole.artifact.code
        torch.testing.assert_close(Program(parts, 1)(X), Program(whole, 1)(X), atol=1e-4, rtol=0)


def judged(function, *inputs, settings=SETTINGS):
    model = import_model(function, inputs, Options())
    return check.check(model, settings, compilation.compile_model(model, settings), [x.numpy() for x in inputs], 1)


@pytest.mark.parametrize(("level", "agrees"), [(2, True), (3, False)])
def test_an_element_is_judged_by_its_own_inputs(monkeypatch, level, agrees):
    """Winograd's large tiles spread the rounding of one huge value, though by little beside the largest result."""
    compile_here(monkeypatch)
    monkeypatch.setattr(winograd, "MOST_COST", math.inf)
    x = torch.zeros(1, 8, 16, 16)
    x[0, 3, 5, 6] = 1e4
    found = judged(nn.Conv2d(8, 32, 3, padding=1, bias=False), x, settings=Settings("cpu", level))
    assert found.error < 1e-5 and found.agrees == agrees and bool(found.strays) != agrees


def test_a_small_fault_in_a_schedule_is_named(monkeypatch):
    compile_here(monkeypatch)
    in_the_schedule(monkeypatch)
    x = torch.tensor([[1e9], [1.0]])
    found = judged(lambda x: x + x.tanh(), x)
    assert (found.agrees, found.strays, found.first.cause) == (False, 1, "its schedule")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_cancellation_and_the_tail_of_an_activation_are_no_faults(dtype):
    def function(x, w):
        return F.gelu(x @ w), (x @ w).relu(), F.layer_norm(x + 100, (300,)), (x * 30).softmax(-1)

    found = judged(function, torch.randn(60, 300).to(dtype), torch.randn(300, 200).to(dtype) / 8)
    assert (found.agrees, found.strays) == (True, 0)


def test_a_loop_that_rounding_ends_is_not_made_to_hang():
    def function(x, w):
        (root,) = torch.while_loop(lambda y: y.sum() != 0, lambda y: (y - 1,), (torch.ones(4) * x.shape[0],))
        return F.gelu(x @ w) + root[0]

    found = judged(function, torch.randn(60, 300), torch.randn(300, 200) / 8)
    assert (found.agrees, found.strays) == (True, None)
