"""What a `Generator` does with prompts, caches, threads and text, on one small model."""

import gc
import itertools
import pickle
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers import run_script
from language_models import VOCABULARY, assert_greedy, byte_tokenizer, small_model, some_ids

import stepwell
from stepwell.generation.lending import MOST_PAUSED
from stepwell.generation.sampling import Sampler
from stepwell.generation.steps import ModelCache
from stepwell.generation.text import Text
from stepwell.runtime import container
from stepwell.runtime.cpu import linker
from stepwell.runtime.saved import Saved

CONTEXT = 96
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model():
    return small_model("llama")


@pytest.fixture(scope="module")
def compiled(model):
    return stepwell.compile_generator(model, context=CONTEXT, tokenizer=byte_tokenizer())


@pytest.fixture
def generator(compiled):
    """A copy with no cache yet."""
    return pickle.loads(pickle.dumps(compiled))


@pytest.fixture
def tokens_read(monkeypatch):
    counts, read = [], ModelCache.read
    monkeypatch.setattr(ModelCache, "read", lambda self, tokens: counts.append(len(tokens)) or read(self, tokens))
    return counts


def test_a_reply_says_why_it_ends(generator):
    ids = some_ids(10)
    reply = generator.generate(ids, 9, stop=())
    assert reply.finish_reason is None
    tokens = list(reply)
    assert (len(tokens), reply.finish_reason, list(reply), reply.finish_reason) == (9, "length", [], "length")
    reply = generator.generate(np.array(ids), stop={tokens[4]})
    assert (list(reply), reply.finish_reason) == (tokens[: tokens.index(tokens[4]) + 1], "stop")
    assert list(generator.generate(ids, 0)) == []
    for length in (CONTEXT - 3, CONTEXT):
        with pytest.warns(UserWarning, match="filled the context of 96"):
            tokens = list(reply := generator.generate(some_ids(length), 50, stop=()))
        assert (len(tokens), reply.finish_reason) == (CONTEXT - length, "context")


@pytest.mark.parametrize(
    ("ids", "arguments", "message"),
    [
        ([], {}, "empty"),
        ([1] * (CONTEXT + 1), {}, "97 tokens, which is past the context of 96"),
        ([1, VOCABULARY], {}, "260 in the prompt is out of range"),
        ([-1], {}, "out of range"),
        ([[1, 2]], {}, "flat list"),
        ([1.0], {}, "holds a float"),
        ("Hello", {}, "not a str"),
        ([1], {"stop": [999]}, "999 in stop"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must"),
        ([1], {"temperature": float("nan")}, "temperature must"),
        ([1], {"top_k": 0}, "top_k must"),
        ([1], {"top_p": 1.5}, "top_p must"),
        ([1], {"seed": 0.5}, "seed must"),
    ],
)
def test_bad_input_is_refused_at_the_call(compiled, ids, arguments, message):
    with pytest.raises(stepwell.InputError, match=message):
        compiled.generate(ids, **arguments)
    if not arguments:
        with pytest.raises(stepwell.InputError, match=message):
            compiled.logits(ids)


def test_a_later_turn_reads_only_what_is_new(generator, model, tokens_read):
    ids = some_ids(40)
    longer = [*ids, *generator.generate(ids, 5, stop=()), *some_ids(7, seed=1)]
    assert_greedy(model, longer, list(generator.generate(longer, 2, stop=())))
    assert tokens_read == [40, 1, 1, 1, 1, 8, 1]


def test_a_seed_repeats_a_reply_whatever_came_between(generator):
    def sampled(seed):
        return list(generator.generate(some_ids(30), 20, stop=(), temperature=1.5, top_k=100, top_p=0.95, seed=seed))

    first, logits = sampled(3), generator._caches._loans[0].cache.logits.copy()
    assert sampled(4) != first and sampled(None) != sampled(None)
    list(generator.generate(some_ids(11), 1))
    assert sampled(3) == first and np.array_equal(generator._caches._loans[0].cache.logits, logits)


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, None, None), (0.5, 4, None), (2, 6, 0.7)])
def test_samples_have_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    logits = torch.tensor([[0.1, 2.0, -1.0, 1.2, -torch.inf, 0.7, 1.9, -0.3]])
    scores = transformers.TopKLogitsWarper(top_k or 8)(None, logits / temperature)
    expected = transformers.TopPLogitsWarper(top_p or 1.0)(None, scores).softmax(-1)[0]
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    counts = Counter(sampler.draw(logits[0].numpy()) for _ in range(4000))
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 4000 for token in range(8)] == pytest.approx(expected.tolist(), abs=0.025)


def test_half_read_replies_harm_nothing_and_hold_few_caches(generator, model):
    prompts = [some_ids(5 + number, seed=number) for number in range(MOST_PAUSED + 3)]
    replies = [generator.generate(prompt, 6, stop=()) for prompt in prompts]
    columns = [[next(reply) for reply in replies] for _ in range(4)]
    assert len(generator._caches._loans) == MOST_PAUSED
    for prompt, tokens in zip(prompts, zip(*columns)):
        assert_greedy(model, prompt, list(tokens))


def test_memory_does_not_grow_over_many_turns(generator):
    def turns(numbers):
        for number in numbers:
            list(itertools.islice(generator.generate(some_ids(1 + number % 50, seed=number)), number % 4))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = turns(range(500)), turns(range(500, 1500))
    finally:
        tracemalloc.stop()
    assert after - before < 200_000 and len(generator._caches._loans) == 1


def test_conversations_in_several_threads(generator, model):
    prompts = [some_ids(3 + 7 * number, seed=number) for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: list(generator.generate(prompt, 15, stop=())), prompts))
    for prompt, tokens in zip(prompts, replies):
        assert_greedy(model, prompt, tokens)
    assert len(generator._caches._loans) <= 4


def test_a_nan_is_an_error_and_not_a_token():
    model = small_model("llama")
    model.model.embed_tokens.weight[9] = torch.nan
    generator = stepwell.compile_generator(model, context=CONTEXT)
    with pytest.raises(stepwell.RunError, match="NaN"):
        next(generator.generate([1, 2, 3, 9, 9]))
    assert_greedy(model, [1, 2, 3], list(generator.generate([1, 2, 3], 2)))
    with pytest.raises(stepwell.InputError, match="no tokenizer"):
        generator.chat(HELLO)


def test_chat_follows_the_template_and_the_stop_token(generator):
    tokenizer, messages = byte_tokenizer(), [{"role": "system", "content": "é"}, *HELLO]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, mark=">", return_dict=False)
    tokens = list(generator.generate(ids, 30))
    assert generator.stop == (tokenizer.eos_token_id,) and len(tokens) == 30
    reply = generator.chat(messages, stop=[tokens[20]], variables={"mark": ">"})
    assert "".join(reply) == tokenizer.decode(tokens[: tokens.index(tokens[20])]).rstrip("\ufffd")
    assert reply.finish_reason == "stop"
    for wrong, message in (
        ([], "must be a list"),
        (["Hi"], "message 0"),
        ([{"role": "robot", "content": ""}], "robots"),
    ):
        with pytest.raises(stepwell.InputError, match=message):
            generator.chat(wrong)


def test_streaming_never_splits_a_character(compiled):
    tokens = compiled.tokenizer.encode("a€😀b😀").ids
    assert list(compiled._text.pieces(tokens)) == ["a", "€", "😀", "b", "😀"]
    assert list(compiled._text.pieces(tokens[:-1])) == ["a", "€", "😀", "b"]


def test_a_stray_byte_after_a_whole_character_of_bytes():
    names = ["a", "<0xE2>", "<0x82>", "<0xAC>", "<0xF0>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: n for n, name in enumerate(names)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    text = Text(tokenizer.to_str().encode(), None, {})
    assert "".join(text.pieces([0, 1, 2, 3, 4, 0, 1, 2, 3, 0])) == "a€\ufffda€a"


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("formats").iterdir()), ids=lambda path: path.stem)
def test_saved_generators_of_every_format_open(path):
    """These files are never written again. A processor that lacks what one needs must refuse it."""
    if linker.missing(Saved.of_step(*container.read(path)).artifact.requirements):
        with pytest.raises(stepwell.StepwellError, match="needs a processor with"):
            stepwell.load(path)
        return
    generator = stepwell.load(path)
    assert list(generator.generate(range(9), 6)) == [203, 63, 115, 173, 83, 86]
    assert "".join(generator.chat(HELLO, 6)) == '{\ufffdw\x01"'


def test_a_template_cannot_leave_its_sandbox(generator):
    generator._text = Text(generator._text.definition, "{{ messages.__class__.__mro__ }}", {})
    with pytest.raises(stepwell.InputError, match="unsafe"):
        generator.chat(HELLO)


def test_a_loaded_generator_holds_few_pages_of_llvm_and_can_link_again(compiled, tmp_path):
    compiled.save(tmp_path / "chat.stepwell")
    script = f"""
        import re, stepwell
        first, second = (stepwell.load({str(tmp_path / "chat.stepwell")!r}) for _ in range(2))
        mappings = re.findall(r"libllvmlite.so\\n(?:.*\\n)*?Rss: +(\\d+)", open("/proc/self/smaps").read())
        assert 0 < sum(map(int, mappings)) < 20_000, mappings  # in kB
        print(list(first.generate([1, 2], 3)), list(second.generate([1, 2], 3)))
    """
    assert run_script(script, tmp_path).strip() == "{0} {0}".format(list(compiled.generate([1, 2], 3)))


def test_a_saved_generator_chats_with_no_framework(compiled, tmp_path):
    compiled.save(tmp_path / "chat.stepwell")
    script = f"""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "torch_mlir"]))
        import stepwell
        generator = stepwell.load({str(tmp_path / "chat.stepwell")!r}, threads=1)
        assert isinstance(generator, stepwell.Generator) and (generator.context, generator.threads) == ({CONTEXT}, 1)
        print(ascii("".join(generator.chat({HELLO}, 20, temperature=0.8, seed=1))))
    """
    assert run_script(script, tmp_path).strip() == ascii("".join(compiled.chat(HELLO, 20, temperature=0.8, seed=1)))
