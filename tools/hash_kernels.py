"""Print a hash of the assembly of every function of the benchmark models, for each target.

A change that only moves code must leave them all as they are:

    python -m tools.hash_kernels > before.txt     # and again afterwards
    diff before.txt after.txt
"""

import argparse
import hashlib
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import stepwell
from benchmarks import models
from stepwell.targets import find_target, target_names

# The line that starts a function in ELF assembly, in PTX and in SPIR-V, where it has an id and no name.
_FUNCTION_START = re.compile(r"-- Begin function (\w+)|\.globl\s+(\w+)|\.entry (\w+)|^(%\d+) = OpFunction ")
_ENTRY_POINT = re.compile(r'OpEntryPoint \w+ (%\d+) "(\w+)"')
# Local labels hold their function's position in the file, which says nothing of its code.
_FUNCTION_NUMBER = re.compile(r"(LBB|L__BB|LCPI|LJTI|Lfunc_end|Ltmp)\d+")


def hash_functions(listing):
    """The hash of each function's lines, by its name."""
    digests, name, entry_points = {}, "(header)", dict(_ENTRY_POINT.findall(listing))
    for line in listing.splitlines():
        if start := _FUNCTION_START.search(line):
            name = entry_points.get(start[start.lastindex], start[start.lastindex])
        digests.setdefault(name, hashlib.sha256()).update(_FUNCTION_NUMBER.sub(r"\1", line).encode())
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def print_hashes(name, targets, precision):
    """The model is traced once, and each target goes on from its dump."""
    model, inputs = models.load(name, pretrained=False)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), ThreadPoolExecutor(2) as threads:
        stepwell.lower(model, inputs, to="linalg", dump_dir=folder)

        def assembly(target):
            last = find_target(target).listings[-1]
            return str(stepwell.lower(Path(folder) / "1-linalg.mlir", target=target, to=last, precision=precision))

        for target, listing in zip(targets, threads.map(assembly, targets)):
            for function, digest in hash_functions(listing).items():
                print(name, target, function, digest, flush=True)


def main():
    parser = argparse.ArgumentParser(description="Hash the assembly of every kernel of the benchmark models.")
    parser.add_argument("--models", nargs="+", default=list(models.MODELS))
    parser.add_argument("--targets", nargs="+", default=target_names(), help="by default, all of them")
    parser.add_argument("--precision", default="source", help="the GPU targets take only `source`")
    given = parser.parse_args()
    for name in given.models:
        print_hashes(name, given.targets, given.precision)


if __name__ == "__main__":
    main()
