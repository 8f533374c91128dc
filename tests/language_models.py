"""Small random language models, and a tokenizer of bytes with a chat template."""

import tokenizers
import torch
import transformers

VOCABULARY = 260
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{% generation %}{{ message.role }}: {{ message.content }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ mark | default(':') }} {% endif %}"
)


def small_model(kind, **settings):
    """Its weights are large enough for every layer to matter, and its norms' are not all ones."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.08)
    return model


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)


def some_ids(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def eager_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def assert_greedy(model, ids, tokens):
    """Check that each token is the one that eager PyTorch likes best after those before it."""
    assert eager_logits(model, [*ids, *tokens])[len(ids) - 1 : -1].argmax(-1).tolist() == tokens
