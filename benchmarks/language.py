"""A language model's size, speed and distance from f32 in each precision: `python -m benchmarks.language --help`."""

import argparse
import functools
import os
import statistics

import torch

import stepwell
from benchmarks.models import Field
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds

PRECISIONS = ("source", "bf16", "int8", "int4")
TEXT = """\
The river rose slowly through the last week of March, and by the first of April the lower meadow was under a foot of
brown water. Nobody in the village was surprised. The older farmers had moved their sheep to the hill a fortnight
earlier, and the baker had carried his flour upstairs, as his father had done before him. What did surprise them was
the arrival of a young engineer from the city, who stepped off the morning bus with two suitcases and a roll of maps,
and asked the way to the mill. She explained that the county had decided to build a new bridge, and that she had been
sent to measure the ground. Bread is made from flour, water, salt and yeast. When the dough is left in a warm place,
the yeast feeds on sugars and gives off carbon dioxide, which is trapped by the gluten and makes the loaf rise. In the
eighteenth century most families in Europe spent about half of their income on bread, so a poor harvest could quickly
lead to unrest. Today, the price of wheat depends on weather, on the cost of fuel and fertilizer, and on trade between
a handful of large exporting countries. If you want to learn to play the piano, it is better to practise for twenty
minutes every day than for three hours once a week. Dear Maria, thank you for your letter, which arrived on Tuesday. I
am sorry to hear that your mother has been unwell, and I hope that the warmer weather will help. We have finally
finished painting the kitchen, although the cat managed to walk through the tray twice. A computer stores a number as
a row of bits, each of which is either zero or one. With eight bits there are 256 different patterns, which is enough
for the letters of the alphabet but not for the characters of every language. The committee met on 14 May and agreed,
by seven votes to two, that the library should stay open until nine o'clock on weekdays. "Are you sure this is the
right road?" he asked. She looked at the map again, turned it upside down, and said that she was fairly sure it had
been the right road an hour ago.
""".replace("\n", " ")


def divergence(logits, expected):
    """The mean Kullback-Leibler divergence of one model's predictions from another's."""
    ours, theirs = logits.double().log_softmax(-1), expected.double().log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def main():
    parser = argparse.ArgumentParser(description="Compare a language model in each precision with eager's f32.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    network = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    model = Field(network, ("input_ids",), "logits", use_cache=False).eval()
    ids = AutoTokenizer.from_pretrained(given.model)(TEXT, return_tensors="pt").input_ids
    expected, exported = model(ids), torch.export.export(model, (ids,))
    programs = {name: stepwell.compile(exported, target=given.target, precision=name) for name in given.precisions}
    calls = {name: functools.partial(program, ids) for name, program in programs.items()}
    times, _ = interleave({name: functools.partial(median_seconds, call) for name, call in calls.items()}, given.rounds)
    rows = [
        [
            f"`{name}`",
            f"{program.memory(ids).weights / 1e6:.1f}",
            f"{divergence(program(ids), expected):.4f}",
            f"{ids.numel() / statistics.median(times[name]):.0f}",
        ]
        for name, program in programs.items()
    ]
    print(table(["Precision", "MB of weights", "Mean KL divergence", f"Tokens/s, reading {ids.numel()}"], rows))


if __name__ == "__main__":
    main()
