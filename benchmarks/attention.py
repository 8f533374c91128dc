"""Attention beside PyTorch's own kernel: `python -m benchmarks.attention`."""

import functools
import statistics

import torch
from torch.nn.functional import scaled_dot_product_attention

import stepwell
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds

HEADS, FEATURES, ROUNDS = 12, 64, 5


def measure(tokens, is_causal):
    def attend(query, key, value):
        return scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    inputs = tuple(torch.randn(3, 1, HEADS, tokens, FEATURES).unbind())
    program, expected = stepwell.compile(attend, inputs), attend(*inputs)
    if not (program(*inputs) - expected).abs().max() <= 1e-4 * expected.abs().max():
        raise SystemExit(f"the result for {tokens} tokens is wrong")
    rivals = {name: functools.partial(call, *inputs) for name, call in (("PyTorch", attend), ("Stepwell", program))}
    times, _ = interleave({name: functools.partial(median_seconds, call) for name, call in rivals.items()}, ROUNDS)
    theirs, ours = (1e3 * statistics.median(times[name]) for name in rivals)
    memory = program.memory(*inputs)
    figures = f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x", f"{(memory.arena + memory.scratch) / 1e6:.2f}"
    return [f"{tokens}{', causal' * is_causal}", *figures]


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = [measure(tokens, is_causal) for tokens in (1024, 4096) for is_causal in (False, True)]
    print(table(["Tokens", "PyTorch (ms)", "Stepwell (ms)", "Speed", "Arena and scratch (MB)"], rows))
