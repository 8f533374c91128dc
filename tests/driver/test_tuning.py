"""The tuner, with a clock that the tests set, since real timings would decide nothing twice."""

import numpy as np
import pytest
import torch
from helpers import assert_same, strict
from language_models import eager_logits, small_model, some_ids
from torch import nn

import stepwell
from stepwell import InputError
from stepwell.driver.tuning import search, variants
from stepwell.driver.tuning.duel import is_gain
from stepwell.driver.tuning.runner import Runner, Timing
from stepwell.targets.cpu.target import CpuTarget

X = torch.randn(24, 40)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def model():
    return nn.Linear(40, 128).requires_grad_(False)


@pytest.fixture
def clock(monkeypatch):
    """A kernel takes half the time if its schedule has `unroll` 1, and the program if its graph is `clock.graph`."""

    class Clock:
        graph, bursts, is_flat = None, 0, False
        fast = set()  # noqa: RUF012

    compile, runner = variants.Variants.compile_kernels, variants.Variants._loaded

    def noting(self, wanted):
        outcomes = compile(self, wanted)
        Clock.fast.update(outcome.code for name, outcome in outcomes.items() if wanted[name].get("unroll") == 1)
        return outcomes

    def marked(self, code, like):
        made = runner(self, code, like)
        made.is_fast_graph = self.graph == Clock.graph
        return made

    def burst(self):
        Clock.bursts += 1
        is_fast = not Clock.fast.isdisjoint(self.artifact.code)
        seconds, count = 1 / (1 + is_fast) / (1 + self.is_fast_graph), len(self.artifact.main.launches)
        return Timing(1 if Clock.is_flat else seconds, np.full(count, seconds / count))

    monkeypatch.setattr(variants.Variants, "compile_kernels", noting)
    monkeypatch.setattr(variants.Variants, "_loaded", marked)
    monkeypatch.setattr(Runner, "burst", burst)
    monkeypatch.setattr(
        CpuTarget, "neighbouring_schedules", lambda *_: iter([{"rows": 99}, {"prefetch": False}, {"unroll": 1}])
    )
    return Clock


def test_the_faster_schedule_and_panel_are_kept_and_remembered(model, clock):
    width = next(iter(stepwell.compile(model, (X,)).schedules.values()))["columns"]
    clock.graph = {"panel 24x128x40": 32 if width != 32 else 64}
    program = stepwell.compile(model, (X,), tune=600)
    graph, fields = program.schedules.values()
    assert graph == clock.graph and (fields["unroll"], fields["prefetch"]) == (1, True)
    assert fields["columns"] == clock.graph["panel 24x128x40"]
    assert_same(program(X), model(X))
    assert stepwell.compile(model, (X,), schedules=program.schedules).schedules == program.schedules

    clock.bursts = 0
    assert stepwell.compile(model, (X,), tune=600).schedules == program.schedules and not clock.bursts
    other = stepwell.compile(lambda x: (model(x), x.sum()), (X,), tune=0)  # which has the same kernel
    assert fields in other.schedules.values()
    assert "graph" not in stepwell.compile(model, (X,)).schedules


def test_winograd_is_searched(clock):
    model, x = nn.Conv2d(8, 16, 3, padding=1).requires_grad_(False), torch.randn(1, 8, 6, 6)
    clock.graph = {"winograd 6x6x16x8x3x3": 2}
    program = stepwell.compile(model, (x,), tune=600)
    assert program.schedules["graph"] == clock.graph and any("transform" in name for name in program.schedules)
    assert_same(program(x), model(x))


def test_nothing_is_kept_unless_the_whole_model_is_faster(model, clock):
    clock.is_flat = True
    assert stepwell.compile(model, (X,), tune=600).schedules == stepwell.compile(model, (X,)).schedules
    assert clock.fast
    clock.is_flat = False  # a later search tries the winner again
    assert next(iter(stepwell.compile(lambda x: (model(x), x + 1), (X,), tune=600).schedules.values()))["unroll"] == 1


def test_choices_that_share_a_name_or_remove_each_other(clock):
    wide = nn.Linear(40, 128).double().requires_grad_(False), nn.Linear(40, 128).requires_grad_(False)
    program = stepwell.compile(lambda x: (wide[1](x), wide[0](x.double())), (X,), tune=np.int64(600))
    assert_same(program(X)[1], wide[0](X.double()))
    clock.graph = {"panel 6x6x32x8x3x3": 16}
    stepwell.compile(nn.Conv2d(8, 32, 3, 2, padding=1), (torch.randn(1, 8, 12, 12),), tune=600)
    model, x = nn.Conv2d(8, 32, 3, padding=1).requires_grad_(False), torch.randn(1, 8, 6, 6)
    assert_same(stepwell.compile(model, (x,), tune=600)(x), model(x))


def test_torch_compile_warns_of_a_choice_that_the_graph_lacks(model):
    with pytest.warns(UserWarning, match="names winogard 1,"):
        strict(model, freeze=True, schedules={"graph": {"panel 24x128x40": 32, "winogard 1": 0}})(X)


def test_a_candidate_with_other_results_is_dropped(model, clock, monkeypatch):
    results = Runner.results
    monkeypatch.setattr(
        Runner, "results", lambda r: [a + 0.01 * len(clock.fast & {*r.artifact.code}) for a in results(r)]
    )
    assert stepwell.compile(model, (X,), tune=600).schedules == stepwell.compile(model, (X,)).schedules
    assert clock.fast


def test_given_fields_stay(model, clock):
    (name,) = stepwell.compile(model, (X,)).schedules
    assert stepwell.compile(model, (X,), tune=600, schedules={name: {"unroll": 3}}).schedules[name]["unroll"] == 3


def test_ctrl_c_keeps_the_best_so_far(model, clock, monkeypatch):
    def neighbours(target, schedule):
        if schedule["unroll"] == 1:
            raise KeyboardInterrupt
        return iter([{"unroll": 1}])

    monkeypatch.setattr(CpuTarget, "neighbouring_schedules", neighbours)
    with pytest.warns(UserWarning, match="interrupted"):
        program = stepwell.compile(model, (X,), tune=600)
    assert [fields["unroll"] for fields in program.schedules.values()] == [1]
    assert_same(program(X), model(X))


def test_torch_compile_and_lower_are_tuned(model, clock):
    assert "unroll = 1 " in str(stepwell.lower(model, (X,), to="tiles", tune=600))
    clock.bursts = 0
    assert_same(strict(lambda x: model(x).relu(), tune=600, freeze=True)(X), model(X).relu())
    assert clock.bursts


def test_real_timings_leave_inputs_and_state_as_they_were():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, total):
            self.calls += 1
            total += x @ x.T
            return x[x > 0], self.calls.clone()

    total = torch.zeros(24, 24)
    program = stepwell.compile(Counting().eval(), (X, total), tune=3)
    assert not total.any() and program(X, total)[1] == 1
    assert_same(total, X @ X.T)


def test_a_generator_is_tuned():
    model = small_model("llama", num_hidden_layers=1)
    generator = stepwell.compile_generator(model, context=40, tune=3)
    assert_same(torch.from_numpy(generator.logits(some_ids(9))), eager_logits(model, some_ids(9)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": -1}, "must be a number of seconds"),
        ({"tune": True}, "must be a number of seconds"),
        ({"tune": float("nan")}, "must be a number of seconds"),
        ({"tune": 1, "opt_level": 0}, "nothing to change"),
        ({"tune": 1, "target": "npu"}, "no schedules that can be timed"),
        ({"schedules": {"graph": {"panel 24x128x40": 7}}}, "`panel 24x128x40` must be one of"),
        ({"schedules": {"graph": {"panel 1x1": 16}}}, "no field `panel 1x1`; it has panel 24x128x40"),
    ],
)
def test_what_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        stepwell.compile(model, (X,), **options)


def test_noise_is_no_gain():
    random = np.random.default_rng(0)
    duels = random.lognormal(0, 0.1, (500, 2, search.FINAL))
    assert sum(is_gain(old, new, *search.MODEL_GAIN) for old, new in duels) < 30
    assert sum(is_gain(old, 0.88 * new, *search.MODEL_GAIN) for old, new in duels) > 450
