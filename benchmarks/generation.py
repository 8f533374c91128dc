"""A generator's speed and distance from f32, beside llama.cpp: `python -m benchmarks.generation --help`."""

import argparse
import functools
import itertools
import os
import statistics
import time
from pathlib import Path

import torch
import transformers

import stepwell
from benchmarks import llama_peer
from benchmarks.decoding import bandwidth_probe
from benchmarks.language import TEXT, divergence
from benchmarks.report import table
from benchmarks.rounds import interleave

PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
CONTEXT, PROMPT, DEPTHS, STEPS = 2048, 256, (256, 1536), 48
_first_tokens = itertools.cycle(range(100, 200))


def prompt_rate(engine, ids):
    """Tokens a second up to the first new one. The prompt starts anew each time, so none of it is in the cache."""
    prompt, start = [next(_first_tokens), *ids[1:PROMPT]], time.perf_counter()
    list(engine.generate(prompt, 1, stop=()))
    return PROMPT / (time.perf_counter() - start)


def decoding_rate(engine, ids):
    """Tokens a second after the first."""
    times = [time.perf_counter() for _ in engine.generate(ids, STEPS + 1, stop=())]
    return STEPS / (times[-1] - times[0])


def engines_for(model, precision, folder, threads):
    """By name, each engine with the bytes of its weights. llama.cpp runs with and without its flash attention."""
    generator = stepwell.compile_generator(model, context=CONTEXT, precision=precision, threads=threads)
    theirs = folder / f"{PEER_FORMATS[precision]}.gguf"
    llama_peer.quantize(folder / "f32.gguf", theirs, PEER_FORMATS[precision])
    peers = {
        name: (llama_peer.Peer(theirs, CONTEXT, threads, flash), theirs.stat().st_size)
        for name, flash in (("llama.cpp", False), ("llama.cpp, flash attention", True))
    }
    return {"Stepwell": (generator, sum(map(len, generator._program.parts().weights))), **peers}


def compare(model, precision, text, folder, rounds):
    engines = engines_for(model, precision, folder, torch.get_num_threads())
    expected, ids = model(torch.tensor([text])).logits[0], (text * (CONTEXT // len(text) + 1))[:CONTEXT]
    config = model.config
    position_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    tasks = {f"A prompt of {PROMPT}": (functools.partial(prompt_rate, ids=ids), None)}
    tasks |= {f"Decoding after {n}": (functools.partial(decoding_rate, ids=ids[:n]), n + STEPS // 2) for n in DEPTHS}
    rows = [
        ["MB of weights", *(f"{size / 1e6:.1f}" for _, size in engines.values()), ""],
        [
            "Mean KL divergence",
            *(f"{divergence(torch.from_numpy(e.logits(text)), expected):.4f}" for e, _ in engines.values()),
            "",
        ],
    ]
    probe = bandwidth_probe(engines["Stepwell"][1] // 4)
    for title, (rate, positions) in tasks.items():
        rivals = {name: functools.partial(rate, engine) for name, (engine, _) in engines.items()}
        for warm_up in rivals.values():
            warm_up()
        rates, _ = interleave(rivals | {"read": probe}, rounds)
        bandwidth, *_ = medians = [statistics.median(rates[name]) for name in ("read", *engines)]
        cells = [
            f"{median:.0f}"
            + (f" ({median * (size + positions * position_bytes) / bandwidth:.0%})" if positions else "")
            for median, (_, size) in zip(medians[1:], engines.values())
        ]
        share = f" (of {bandwidth / 1e9:.1f} GB/s)" if positions else ""
        rows.append([f"{title}, tokens/s{share}", *cells, f"{medians[1] / max(medians[2:]):.2f}x"])
    print(
        table([f"`{precision}` and {PEER_FORMATS[precision]}", *engines, "Over the faster"], rows),
        end="\n\n",
        flush=True,
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description="Time a generator and llama.cpp in turns, on the same cores.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama's name or folder")
    parser.add_argument("--precisions", nargs="+", default=list(PEER_FORMATS), choices=list(PEER_FORMATS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("build/generation"), help="the folder for the GGUF files")
    given = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(given.model)(TEXT).input_ids
    given.out.mkdir(parents=True, exist_ok=True)
    llama_peer.write_gguf(model, given.out / "f32.gguf")
    for precision in given.precisions:
        compare(model, precision, text, given.out, given.rounds)


if __name__ == "__main__":
    main()
