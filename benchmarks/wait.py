"""The time of a cold compilation from ONNX, beside that of another commit: `python -m benchmarks.wait COMMIT`."""

import argparse
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from benchmarks import models
from benchmarks.report import table
from benchmarks.rounds import interleave

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
COMPILE = """
import sys, time, onnx, stepwell
start = time.perf_counter()
stepwell.compile(sys.argv[1])
print(time.perf_counter() - start)
"""


def onnx_file(name, folder):
    if name == "piper":
        return hf_hub_download(*PIPER)
    with torch.no_grad():
        torch.onnx.export(*models.load(name), folder / f"{name}.onnx", verbose=False)
    return folder / f"{name}.onnx"


def seconds(file, source):
    """In a new process, with no cache and with the package in a given folder."""
    environment = os.environ | {"PYTHONPATH": str(source), "STEPWELL_CACHE_MB": "0"}
    return float(subprocess.check_output([sys.executable, "-c", COMPILE, file], env=environment))


def measure(name, sources, folder, rounds):
    file = onnx_file(name, folder)
    times, _ = interleave({source: functools.partial(seconds, file, source) for source in sources}, rounds)
    old, new = map(statistics.median, times.values())
    return [name, f"{old:.1f}", f"{new:.1f}", f"{new / old:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time cold compilations in turns with those of another commit.")
    parser.add_argument("commit")
    parser.add_argument("--models", nargs="+", default=[*models.MODELS, "piper"])
    parser.add_argument("--rounds", type=int, default=3)
    given, root = parser.parse_args(), Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run(["git", "archive", "-o", folder / "old.tar", given.commit, "src"], cwd=root, check=True)
        shutil.unpack_archive(folder / "old.tar", folder)
        sources = folder / "src", root / "src"
        subprocess.run([sys.executable, "-m", "compileall", "-q", *sources], check=True)
        rows = [measure(name, sources, folder, given.rounds) for name in given.models]
    print(table(["Model", f"{given.commit} (s)", "Now (s)", "Ratio"], rows))
