"""`compile_generator` on each kind of layer, in each precision, and on what it must refuse."""

import pytest
import torch
import transformers
from helpers import assert_same, kernels, relative_error
from language_models import assert_greedy, eager_logits, small_model, some_ids

import stepwell

CONTEXT = 330  # past one chunk, and past two blocks of the cache
_WINDOWS = {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MAMBA = {"mamba_d_state": 8, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_chunk_size": 8}
MODELS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": {"num_hidden_layers": 4, **_WINDOWS},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mamba": {"state_size": 8},
}
SLOW_MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 24},
    "mistral": {"sliding_window": 11},
    "mixtral": {"num_local_experts": 4},
    "gemma2": {"head_dim": 16, "sliding_window": 300, "attn_implementation": "eager"},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "falcon_h1": _MAMBA,
    "llama4_text": {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 4},  # a complex rotation
}


@pytest.mark.parametrize("kind", [*MODELS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW_MODELS)])
def test_logits_and_greedy_tokens_are_those_of_eager(kind):
    model, ids = small_model(kind, **(MODELS | SLOW_MODELS)[kind]), some_ids(300)
    generator = stepwell.compile_generator(model, context=CONTEXT)
    assert_same(torch.from_numpy(generator.logits(ids)), eager_logits(model, ids))
    # The second prompt goes on from the first reply, and the third turns off in the middle of the first.
    reply = list(generator.generate(ids[:250], 12))
    assert_greedy(model, ids[:250], reply)
    for prompt in ([*ids[:250], *reply, *ids[:30]], [*ids[:20], 5], [7]):
        assert_greedy(model, prompt, list(generator.generate(prompt, 12)))


@pytest.mark.parametrize(("precision", "error", "cache"), [("bf16", 0.02, "bfloat16"), ("int8", 0.04, "float16")])
def test_a_lower_precision_has_a_narrow_cache_and_one_copy_of_the_weights(precision, error, cache):
    model, ids = small_model("llama", tie_word_embeddings=True), some_ids(150)
    generator = stepwell.compile_generator(model, context=CONTEXT, precision=precision)
    program, expected = generator._program, eager_logits(model, ids)
    assert relative_error(torch.from_numpy(generator.logits(ids)), expected) < error
    assert {spec.dtype for spec in program.signature.inputs if spec.name.endswith((".keys", ".values"))} == {cache}
    count = sum(weight.numel() for weight in model.parameters())
    assert sum(map(len, program.parts().weights)) < 1.3 * count * (2 if precision == "bf16" else 1)
    assert len(program._artifact.main.overwrites) == 4
    tokens = list(generator.generate(ids, 8))
    stepped = torch.from_numpy(generator._caches._loans[0].cache.logits)
    assert relative_error(stepped, eager_logits(model, ids + tokens[:-1])[-1]) < error


def test_weights_of_16_bits_stay_so_and_give_the_results_of_f32():
    model, ids = small_model("llama").bfloat16().train(), some_ids(20)
    generator = stepwell.compile_generator(model, context=64)
    assert model.training and model.dtype == torch.bfloat16
    assert "bfloat16" in generator._program._artifact.weight_types
    assert_same(torch.from_numpy(generator.logits(ids)), eager_logits(model.float().eval(), ids))


@pytest.mark.parametrize("options", [{"opt_level": 0}, pytest.param({"target": "npu"}, marks=pytest.mark.slow)])
def test_where_the_cache_is_not_updated_in_place(options):
    model = small_model("llama")
    generator = stepwell.compile_generator(model, context=32, **options)
    assert "attention" not in kernels(generator._program) or options.get("target")
    assert_greedy(model, some_ids(9), list(generator.generate(some_ids(9), 5)))


def test_what_is_no_causal_language_model_is_refused(tmp_path):
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=9))
    for source in (torch.nn.Linear(3, 3), t5, 7):
        with pytest.raises(stepwell.UnsupportedError, match="causal language model"):
            stepwell.compile_generator(source)
    with pytest.raises(stepwell.InputError, match="cannot load"):
        stepwell.compile_generator(tmp_path)
    with pytest.raises(stepwell.UnsupportedError, match="not causal"):
        stepwell.compile_generator(small_model("llama", is_causal=False))


def test_state_outside_the_cache_is_refused():
    model, seen = small_model("llama"), []

    def remember(module, inputs, output):
        seen.append(output.mean())
        return output + sum(seen)

    model.model.norm.register_forward_hook(remember)
    with pytest.raises(stepwell.UnsupportedError, match="state outside the cache"):
        stepwell.compile_generator(model)


def test_python_that_depends_on_the_sizes_is_refused():
    def marking_the_start(module, arguments, named):
        (x, *others), cache = arguments, named.get("cache")
        is_start = cache is None or cache.get_seq_length() == 0
        return (torch.cat([x[:, :1] * 0 + 1, x[:, 1:]], 1) if is_start else x, *others), named

    model = small_model("llama")
    with (
        model.model.layers[0].register_forward_pre_hook(marking_the_start, with_kwargs=True),
        pytest.raises(stepwell.UnsupportedError, match="differs from the model for 1 tokens at position 0"),
    ):
        stepwell.compile_generator(model, context=32)
    model.model.norm.register_forward_hook(lambda module, inputs, x: x * 2 if x.shape[1] > 5 else x)
    with pytest.raises(stepwell.UnsupportedError, match="branches on the number of its tokens"):
        stepwell.compile_generator(model, context=32)


def test_options_that_cannot_be_honoured():
    model = small_model("gpt2")
    for options, message in (
        ({"context": 513}, "at most 512"),
        ({"context": 0}, "an integer from 2"),
        ({"dynamic_shapes": ()}, "does not apply"),
        ({"contexts": 8}, "unknown option"),
    ):
        with pytest.raises(stepwell.InputError, match=message):
            stepwell.compile_generator(model, **options)


@pytest.mark.models
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained(name):
    generator = stepwell.compile_generator(name)
    ids = generator.tokenizer.encode("A stepwell is a well in which the water is reached by").ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :].tolist()
    assert list(generator.generate(ids, 40)) == expected
