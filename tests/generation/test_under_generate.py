import copy

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from examples.t5 import compile_t5


def check_greedy_tokens(model, prompt, cache):
    settings = {
        "max_new_tokens": 20,
        "do_sample": False,
        "cache_implementation": cache,
        "attention_mask": torch.ones_like(prompt),
    }
    expected = model.generate(prompt, **settings)
    model.forward = torch.compile(model.forward, backend="stepwell", options={"strict": True})
    counters.clear()
    assert torch.equal(model.generate(prompt, **settings), expected)
    assert 0 < counters["stats"]["unique_graphs"] <= 4
    assert not counters["graph_break"]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_small_gpt2(cache):
    config = transformers.GPT2Config(
        vocab_size=97, n_embd=32, n_layer=2, n_head=2, initializer_range=0.5, eos_token_id=None, bos_token_id=None
    )
    check_greedy_tokens(transformers.GPT2LMHeadModel(config).eval(), torch.randint(97, (1, 5)), cache)


@pytest.mark.models
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_pretrained_gpt2(cache):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    check_greedy_tokens(model, tokenizer("A stepwell is a well that", return_tensors="pt").input_ids, cache)


@pytest.mark.models
def test_t5_serves_mixed_batches_with_every_step_compiled():
    sizes = {"vocab_size": 97, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, initializer_factor=3.0, decoder_start_token_id=0, eos_token_id=None)
    model = transformers.T5ForConditionalGeneration(config).eval()
    twin, eager_calls = copy.deepcopy(model), []

    def note_eager_call(module, _):
        if not torch.compiler.is_compiling():
            eager_calls.append(module)

    for stack in (model.encoder, model.decoder):
        stack.final_layer_norm.register_forward_pre_hook(note_eager_call)
    generate = compile_t5(model)
    counters.clear()
    for batch, length in ((2, 2), (1, 7), (3, 9), (1, 1), (5, 1), (4, 33), (1, 4)):
        mask = (torch.arange(length) <= torch.randint(length, (batch, 1))).long()
        given = {"input_ids": torch.randint(2, 97, (batch, length)) * mask, "attention_mask": mask}
        settings = {"max_new_tokens": 6 + batch, "no_repeat_ngram_size": 1}
        assert torch.equal(generate(**given, **settings), twin.generate(**given, **settings))
    assert counters["stats"]["unique_graphs"] <= 8
    assert not eager_calls
