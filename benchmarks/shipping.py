"""Start-up, the cost of a call, the warm cache and growth with depth: `python -m benchmarks.shipping --help`.

Each figure comes from a new process, which runs one of the scripts below and prints JSON.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time

from benchmarks.report import table
from benchmarks.rounds import interleave
from stepwell.runtime.cores import default_threads

PRELUDE = """
import json, os, sys, time, warnings
warnings.simplefilter("ignore")
folder, threads, name = sys.argv[1], int(sys.argv[2]), sys.argv[3]
def peak_mb(process="self"):
    return next(int(line.split()[1]) for line in open(f"/proc/{process}/status") if "VmHWM" in line) / 1e3
"""
EXPORT = """
    import numpy as np, torch, stepwell
    from benchmarks import models
    tiny = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).eval(), (torch.randn(1, 4),)
    for name, (model, inputs) in {"resnet50": models.load("resnet50"), "tiny": tiny}.items():
        stepwell.compile(model, inputs).save(f"{folder}/{name}.stepwell")
        torch.onnx.export(model, inputs, f"{folder}/{name}.onnx", input_names=["x"], verbose=False, external_data=False)
        np.save(f"{folder}/{name}.x.npy", inputs[0]), np.save(f"{folder}/{name}.y.npy", model(*inputs).detach())
    print("{}")
"""
OPEN = {
    "Stepwell": """
        import stepwell
        program = stepwell.load(f"{folder}/{name}.stepwell", threads=threads)
        call = lambda x: program(x)
    """,
    "ONNX Runtime": """
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(f"{folder}/{name}.onnx", options, providers=["CPUExecutionProvider"])
        call = lambda x: session.run(None, {"x": x})[0]
    """,
}
CALL = """
    import numpy as np, timeit
    x, expected = np.load(f"{folder}/{name}.x.npy"), np.load(f"{folder}/{name}.y.npy")
    result, done = call(x), time.time()
    assert np.abs(result - expected).max() <= 1e-4 * np.abs(expected).max()
    each = np.median(timeit.repeat(lambda: call(x), number=2000, repeat=15)) / 2000 if name == "tiny" else 0
    print(json.dumps({"done": done, "mb": peak_mb(), "us": each * 1e6}))
"""
COMPILE = """
    import torch, transformers
    from benchmarks import models
    from stepwell import Program
    from stepwell.driver import compilation
    from stepwell.frontends.pytorch import export
    from stepwell.options import Options
    from stepwell.driver.workers import pool
    if name.isdecimal():
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "vocab_size": 100}
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=int(name), **sizes)).eval()
        inputs = (torch.ones(1, 32, dtype=torch.long),)
    else:
        model, inputs = models.load(name)
    compilation.check_stage("cpu", "asm")  # as `stepwell.compile` does: load the target, and start a worker
    pool.warm_up()
    marks, trace = [time.perf_counter()], export.trace
    export.trace = lambda *args: (trace(*args), marks.append(time.perf_counter()))[0]
    imported = export.import_model(model, inputs, Options())
    marks.append(time.perf_counter())
    parts = compilation.compile_model(imported, compilation.settings_for(imported, "cpu", Options()))
    marks.append(time.perf_counter())
    Program(parts, threads)
    marks.append(time.perf_counter())
    seconds = dict(zip(["trace", "import", "stages", "load"], (b - a for a, b in zip(marks, marks[1:]))))
    print(json.dumps(seconds | {"mb": peak_mb(), "worker_mb": max(peak_mb(w._process.pid) for w in pool._idle)}))
"""


def run(folder, name, *scripts, cache=None):
    source = "".join([PRELUDE, *map(textwrap.dedent, scripts)])
    environment = os.environ | {"STEPWELL_CACHE_DIR": cache or tempfile.mkdtemp(dir=folder)}
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    start = time.time()
    command = [sys.executable, "-c", source, folder, str(default_threads()), name]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    figures = json.loads(printed.splitlines()[-1])
    return figures | {"seconds": figures.get("done", start) - start}


def serving(folder, rounds):
    run(folder, "", EXPORT)
    large, tiny = (
        interleave({engine: functools.partial(run, folder, name, OPEN[engine], CALL) for engine in OPEN}, rounds)[0]
        for name in ("resnet50", "tiny")
    )

    def row(title, measured, field, style):
        return [
            title,
            *(format(statistics.median(figures[field] for figures in measured[engine]), style) for engine in OPEN),
        ]

    rows = [
        row("ResNet-50: seconds from a new process to the first result", large, "seconds", ".2f"),
        row("ResNet-50: peak resident MB", large, "mb", ".0f"),
        row("A 4x4 linear layer and a ReLU: µs for a call", tiny, "us", ".1f"),
    ]
    return table(["", *OPEN], rows)


def cache(folder, rounds):
    rows = []
    for name in ("resnet50", "minilm"):
        cold, warm = (run(folder, name, COMPILE, cache=f"{folder}/cache") for _ in range(2))
        steps = [f"{cold[step]:.2f}, {warm[step]:.2f}" for step in ("trace", "import", "stages", "load")]
        rows.append([name, *steps, f"{warm['stages'] / cold['stages']:.1%}"])
    return table(
        ["Cold, warm (s)", "Tracing", "Import", "Stages", "Linking and weights", "Stages, warm over cold"], rows
    )


def growth(folder, rounds):
    rows = []
    for layers in ("2", "20", "200"):
        figures = run(folder, layers, COMPILE)
        own = figures["import"] + figures["stages"] + figures["load"]
        rows.append(
            [layers, f"{figures['trace']:.1f}", f"{own:.1f}", f"{figures['mb']:.0f}", f"{figures['worker_mb']:.0f}"]
        )
    return table(["BERT layers", "Tracing (s)", "Stepwell (s)", "Caller's peak MB", "A worker's peak MB"], rows)


def main():
    parts = {part.__name__: part for part in (serving, cache, growth)}
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in given.only:
            print(parts[name](folder, given.rounds), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
