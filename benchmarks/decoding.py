"""GPT-2's greedy decoding at batch 1, beside eager PyTorch: `python -m benchmarks.decoding`.

Every rival reads the prompt in eager PyTorch, which gives the first token. The steps after that are timed.
"""

import argparse
import copy
import functools
import statistics
import time

import torch
import transformers

import stepwell
from benchmarks.rounds import interleave, median_seconds
from stepwell.runtime.arrays import allocate

MODEL, PROMPT_TOKENS, NEW_TOKENS = "openai-community/gpt2", 32, 64
TEXT = (
    "A stepwell is a well in which the water is reached by a long flight of steps. Most were built in western India, "
    "where the rains come for only a few weeks of the year, and the people who dug them"
)
PRECISIONS = {"f32": ("source", 4), "int8": ("int8", 1)}  # the option, and the bytes of a weight


class Greedy(transformers.LogitsProcessor):
    """Notes each choice and its time. Given `forced` tokens, decoding goes on from those instead."""

    def __init__(self, forced=None):
        self.forced, self.tokens, self.times = forced, [], []

    def choose(self, scores):
        self.times.append(time.perf_counter())
        self.tokens.append(int(scores.numpy().argmax()))
        return (self.forced or self.tokens)[len(self.tokens) - 1]

    def __call__(self, input_ids, scores):
        token = self.choose(scores)
        return scores.index_fill(1, torch.tensor(token), torch.inf) if self.forced else scores

    @property
    def rate(self):
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])


def under_generate(model, prompt, cache, greedy):
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation=cache,
        logits_processor=[greedy],
    )
    return greedy


def in_a_loop(model, prompt, make_cache, step, greedy):
    cache = make_cache()
    token = greedy.choose(model(prompt, cache=cache).logits[0, -1])
    for _ in range(NEW_TOKENS - 1):
        token = greedy.choose(step(torch.tensor([[token]]), cache=cache).logits)
    return greedy


def with_compiled_steps(model, precision):
    fast = torch.compile(
        model.forward, backend="stepwell", options={"freeze": True, "strict": True, "precision": precision}
    )
    twin = copy.copy(model)
    twin.forward = functools.wraps(model.forward)(
        lambda **inputs: (fast if inputs["input_ids"].shape[1] == 1 else model.forward)(**inputs)
    )
    return twin


def rivals(model, prompt, precisions):
    """By engine, loop and precision, a function that decodes with a `Greedy`."""
    caches = {
        "dynamic": lambda: transformers.DynamicCache(config=model.config),
        "static": lambda: transformers.StaticCache(model.config, PROMPT_TOKENS + NEW_TOKENS),
    }
    found = {}
    for kind, make in caches.items():
        found[f"Eager, {kind} cache", "`generate`", "f32"] = functools.partial(under_generate, model, prompt, kind)
        found[f"Eager, {kind} cache", "plain", "f32"] = functools.partial(in_a_loop, model, prompt, make, model)
    example = {"input_ids": prompt[:, :1], "cache": model(prompt, cache=caches["static"]()).cache}
    for name in precisions:
        twin = with_compiled_steps(model, option := PRECISIONS[name][0])
        step = stepwell.compile(model, example, precision=option, threads=torch.get_num_threads())
        found["`torch.compile`", "`generate`", name] = functools.partial(under_generate, twin, prompt, "static")
        found["`stepwell.compile`", "plain", name] = functools.partial(in_a_loop, model, prompt, caches["static"], step)
    return found


def bandwidth_probe(count):
    """A function that gives the bytes a second of the fastest of three ways to read that many floats."""
    matrix = torch.from_numpy(allocate(4 * (count - count % 4096))).view(torch.float32).view(-1, 4096).fill_(1)
    sums, row = stepwell.compile(lambda x: x.sum(1), (matrix,), threads=torch.get_num_threads()), torch.ones(4096)
    readers = (matrix.sum, lambda: matrix @ row, lambda: sums(matrix))
    return lambda: matrix.nbytes / min(median_seconds(read, 0.1) for read in readers)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description="Check and time GPT-2's greedy decoding.")
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS), choices=list(PRECISIONS))
    parser.add_argument("--rounds", type=int, default=3, help="0 only checks the tokens")
    given = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    model.generation_config.eos_token_id = None
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :PROMPT_TOKENS]
    decoders = rivals(model, prompt, given.precisions)
    eagers = [key for key in decoders if key[0].startswith("Eager")]
    expected, agreement = decoders[eagers[0]](Greedy()).tokens, {}
    for key in (key for key in decoders if key not in eagers):
        pairs = zip(decoders[key](Greedy(expected)).tokens[1:], expected[1:], strict=True)
        agreement[key] = statistics.mean(ours == theirs for ours, theirs in pairs)
        print(f"{', '.join(key)}: {agreement[key]:.0%} of tokens equal eager's, teacher-forced", flush=True)
        if key[2] == "f32" and agreement[key] < 1:
            raise SystemExit("in f32 every token must equal eager's")
    if not given.rounds:
        return
    # A step reads each matrix once, except for the table of positions.
    count = sum(weight.numel() for name, weight in model.named_parameters() if weight.ndim == 2 and "wpe" not in name)
    timed = {key: lambda decode=decode: decode(Greedy()).rate for key, decode in decoders.items()}
    rates, stolen = interleave(timed | {"read": bandwidth_probe(count)}, given.rounds)
    bandwidth = statistics.median(rates.pop("read"))
    print(f"\n{torch.get_num_threads()} threads read {bandwidth / 1e9:.1f} GB/s; at most {max(stolen):.1%} was stolen")
    print("\n| Engine | Loop | Precision | Tokens/s | To the faster eager in that loop | Of bandwidth | Same tokens |")
    print("|---|---|---|---:|---:|---:|---:|")
    for key, rounds in rates.items():
        eager = max((rates[other] for other in eagers if other[1] == key[1]), key=statistics.median)
        rate, ratio = statistics.median(rounds), statistics.median(a / b for a, b in zip(rounds, eager))
        share = rate * count * PRECISIONS[key[2]][1] / bandwidth
        same = f"{agreement[key]:.0%}" if key in agreement else ""
        print(f"| {' | '.join(key)} | {rate:.1f} | {ratio:.2f}x | {share:.0%} | {same} |")


if __name__ == "__main__":
    main()
