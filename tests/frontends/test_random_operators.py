"""PyTorch's random operators. A program has their distributions, and `torch.compile` has eager's very numbers."""

import pytest
import torch
from helpers import assert_same, strict

import stepwell

COUNT = 40_000
WEIGHTS = torch.tensor([0.1, 0, 0.6, 0.3])


def samples(x):
    """For an input of ones, a line of draws from each distribution."""
    filled = x.clone().uniform_(-2, 5), x.clone().normal_(1, 2), x.clone().exponential_(2), x.clone().geometric_(0.3)
    filled += x.clone().log_normal_(0, 0.5), x.clone().cauchy_(1, 2), x.clone().bernoulli_(0.8)
    made = torch.rand(COUNT), torch.randn(COUNT), torch.randint(-3, 4, (COUNT,)), torch.randint_like(x, 5)
    weights = WEIGHTS * x[0]
    chosen = torch.multinomial(weights, COUNT, True), *torch.multinomial(weights.expand(COUNT, 4), 2).T
    return *filled, *made, *chosen, torch.rand_like(x), torch.randn_like(x), torch.normal(x, 3 * x), (x / 4).bernoulli()


def test_distributions():
    x = torch.ones(COUNT)
    program = stepwell.compile(samples, (x,))
    first, second = program(x), program(x)
    for ours, again, theirs in zip(first, second, samples(x), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and not torch.equal(ours, again)
        # Kolmogorov and Smirnov's distance, of which this much has a chance below 1e-10.
        ours, theirs = ours.sort().values, theirs.sort().values
        places = torch.cat([ours, theirs])
        distance = torch.searchsorted(ours, places, right=True) - torch.searchsorted(theirs, places, right=True)
        assert distance.abs().max() < 0.025 * COUNT
    assert torch.stack([first[0], first[7], first[14]]).corrcoef().triu(1).abs().max() < 0.04


def test_permutation_and_a_saved_program(tmp_path):
    stepwell.compile(lambda x: x[torch.randperm(100)], (x := torch.arange(100),)).save(tmp_path / "saved.stepwell")
    program = stepwell.load(tmp_path / "saved.stepwell")
    assert torch.equal(program(x).sort().values, x) and not torch.equal(program(x), program(x))


def test_a_dump_stays_random(tmp_path):
    stepwell.compile(lambda x: x + torch.rand(50), (x := torch.zeros(50),), dump_dir=tmp_path)
    for dump in sorted(tmp_path.glob("*.mlir"))[:3]:
        program = stepwell.compile(dump)
        assert not torch.equal(program(x), program(x))


def test_probabilities_are_checked():
    program = stepwell.compile(lambda p: torch.multinomial(p, 1), (WEIGHTS,))
    for bad in (-WEIGHTS, 0 * WEIGHTS):
        with pytest.raises(RuntimeError, match="probabilit"):
            program(bad)


def test_a_generator_is_refused():
    with pytest.raises(stepwell.CompileError, match="enerator"):
        stepwell.compile(lambda x: x + torch.rand(3, generator=torch.Generator()), (torch.ones(3),))


def test_torch_compile_draws_what_eager_does():
    def function(x):
        return (x + torch.randn_like(x)).sin() * torch.rand(5)

    compiled, x = strict(function), torch.ones(5)
    torch.manual_seed(1)
    actual = compiled(x)
    torch.manual_seed(1)
    assert_same(actual, function(x))


def test_rounding_never_gives_the_upper_bound():
    x = torch.ones(COUNT, dtype=torch.bfloat16)
    draws = stepwell.compile(lambda x: x.clone().uniform_(1, 2), (x,))(x)
    assert (draws.min(), draws.max()) == (1, 2 - 2**-7)


@pytest.mark.parametrize(
    ("draw", "problem"),
    [
        (lambda x: x.clone().bernoulli_(1.5), "probability"),
        (lambda x: x.clone().uniform_(2, 1), "lower bound"),
        (lambda x: x + torch.randint(0, 257, (3,), dtype=torch.uint8), "beyond those of uint8"),
        (lambda x: torch.rand_like(x.int()), "cannot give int32"),
    ],
)
def test_arguments_that_eager_refuses(draw, problem):
    with pytest.raises(stepwell.StepwellError, match=problem):
        stepwell.compile(draw, (torch.ones(3),))
