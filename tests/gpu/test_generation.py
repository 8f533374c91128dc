"""Generators on a GPU, with their caches on the device."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu import emulation
from helpers import assert_same
from language_models import VOCABULARY, assert_greedy, eager_logits, small_model, some_ids

import stepwell
from stepwell.generation.sampling import Sampler

ONE = pytest.mark.emulated("cuda:sm_80")
MODELS = {
    "mamba": {"state_size": 8},
    "mistral": {"sliding_window": 5},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
}


def check_replies(generator, model, ids):
    assert_same(torch.from_numpy(generator.logits(ids)), eager_logits(model, ids))
    reply = list(generator.generate(ids, 4))
    assert_greedy(model, ids, reply)
    # The first prompt goes on from that reply, and the second turns off in the middle of it.
    for prompt in ([*ids, *reply, 9], [*ids[:3], 5], [7]):
        assert_greedy(model, prompt, list(generator.generate(prompt, 3)))


def check_moves(generator):
    """Hold a step to the bytes that it must move, and to the waits for them."""
    driver, checks = emulation.device().call, 3  # of the tokens, of the position and of the rows, for all layers
    for length, sampling, logits in ((20, {}, 0), (23, {"temperature": 1}, 4 * VOCABULARY)):
        reply = generator.generate(some_ids(length), 3, **sampling)
        next(reply), driver.moved.clear(), driver.calls.clear(), next(reply)
        assert +driver.moved == {"in": 8 + 8, "out": checks + 4 + logits}  # a token and its row; flags and a token
        assert driver.calls.count("StreamSynchronize") == 2 + checks + 1 + bool(logits)
        assert "GraphInstantiate" not in driver.calls


@ONE
def test_a_small_llama_generates_eagers_tokens(target, request, tmp_path):
    model, ids = small_model("llama"), some_ids(9)
    generator = stepwell.compile_generator(model, context=33, target=target)
    check_replies(generator, model, ids)
    if "emulated" in request.fixturenames:
        check_moves(generator)

    tokens, sampler = list(generator.generate(ids, 3, temperature=2, seed=1)), Sampler(2, None, None, 1)
    assert tokens == [sampler.draw(row.numpy()) for row in eager_logits(model, ids + tokens)[len(ids) - 1 : -1]]

    generator.save(tmp_path / "llama.stepwell")
    loaded, prompts = stepwell.load(tmp_path / "llama.stepwell"), [ids[:2], ids[2:5]]
    in_turn = zip(*zip(*(loaded.generate(prompt, 3) for prompt in prompts)))
    with ThreadPoolExecutor(2) as pool:
        at_once = list(pool.map(lambda prompt: list(generator.generate(prompt, 3)), prompts))
    for prompt, one, other in zip(prompts, in_turn, at_once, strict=True):
        assert_greedy(model, prompt, other)
        assert list(one) == other


@pytest.mark.emulated("rocm:gfx942")
@pytest.mark.parametrize("kind", ["mamba", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(MODELS)[1:])])
def test_recurrent_layers_and_sliding_windows(target, kind):
    model = small_model(kind, **MODELS[kind])
    generator = stepwell.compile_generator(model, context=33, target=target)
    check_replies(generator, model, some_ids(7))
    assert_greedy(model, [3, 4], list(pickle.loads(pickle.dumps(generator)).generate([3, 4], 2)))


@pytest.mark.slow
@ONE
def test_a_prompt_of_several_chunks_and_a_cache_that_is_not_updated_in_place(target):
    model, ids = small_model("llama", num_hidden_layers=1), some_ids(259)
    for opt_level, prompt in ((2, ids), (0, ids[:9])):
        check_replies(stepwell.compile_generator(model, context=270, target=target, opt_level=opt_level), model, prompt)
