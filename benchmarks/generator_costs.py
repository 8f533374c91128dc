"""A generator's start, its memory, and a mixture of experts beside eager: `python -m benchmarks.generator_costs`."""

import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import stepwell
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_TOKEN = """
import sys, time, stepwell
generator = stepwell.load(sys.argv[1])
next(generator.chat([{"role": "user", "content": "Hello"}]))
ready = time.time()
list(generator.generate(range(2000), 5))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(ready, int(peak.split()[1]) * 1024)
"""


def start_seconds(how, file):
    warnings.simplefilter("ignore")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    start = time.perf_counter()
    if how == "generator":
        generator = stepwell.compile_generator(model, precision="int8")
        seconds = time.perf_counter() - start
        generator.save(file)
        return seconds
    shapes = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None} if how == "open" else None
    torch.export.export(model, (torch.zeros(1, 16, dtype=torch.int64),), {"use_cache": False}, dynamic_shapes=shapes)
    return time.perf_counter() - start


def starts(folder):
    file, rows = Path(folder) / "chat.stepwell", []
    for title, how in (
        ("`torch.export`, for one length", "fixed"),
        ("`torch.export`, with an open length", "open"),
        ("`compile_generator`, with an empty cache", "generator"),
        ("The same in a second process", "generator"),
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append([title, f"{process.submit(start_seconds, how, file).result():.1f} s"])
    start = time.time()
    ready, peak = map(float, subprocess.check_output([sys.executable, "-c", FIRST_TOKEN, file]).split())
    rows.append(["From a new process to the first piece of a saved generator's reply", f"{ready - start:.1f} s"])
    size = file.stat().st_size
    rows.append([f"That process's peak memory, with a file of {size / 1e6:.0f} MB", f"{peak / 1e6:.0f} MB"])
    return table(["SmolLM2 in int8", ""], rows)


@torch.no_grad()
def experts():
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1024}
    config = transformers.Qwen3MoeConfig(**sizes, num_attention_heads=8, num_experts=64, num_experts_per_tok=4)
    model = transformers.Qwen3MoeForCausalLM(config).eval()
    generator, rows = stepwell.compile_generator(model, context=256), []
    for count in (1, 16, 200):
        ids = torch.randint(1024, (count,))
        calls = {"eager": functools.partial(model, ids[None]), "own": functools.partial(generator.logits, ids.tolist())}
        times, _ = interleave({name: functools.partial(median_seconds, call) for name, call in calls.items()}, 5)
        rows.append([str(count), *(f"{1e3 * statistics.median(each):.2f}" for each in times.values())])
    return table(["Tokens, with 4 of 64 experts", "Eager (ms)", "Stepwell (ms)"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", STEPWELL_CACHE_DIR=folder)
        print(starts(folder), experts(), sep="\n\n")
