"""Compile the cases, and write the folder that travels. On the machine with the GPU, run `python FOLDER/run.py`."""

import argparse
import json
import shutil
import subprocess
import time
from pathlib import Path

import torch

import stepwell
from benchmarks.gpu_bundle.carried_code import HERE, carry_code
from benchmarks.gpu_bundle.compile_case import compile_case
from benchmarks.gpu_bundle.runner import layout
from benchmarks.gpu_bundle.small_cases import small_cases
from benchmarks.gpu_bundle.timed_cases import timed_cases
from stepwell.targets import find_target, full_name
from stepwell.targets.gpu.target import GpuTarget

MOST_MEGABYTES = 50


def _megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _describe_targets(names):
    described = {}
    for name in names:
        try:
            target = find_target(name)
        except stepwell.InputError as error:
            raise SystemExit(str(error)) from None
        if not isinstance(target, GpuTarget):
            raise SystemExit(f"a bundle is for a GPU, and {name} is not a GPU's target")
        described[full_name(name)] = {"device": target.device, "requirements": target.requirements}
    return described


def _commit():
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True)
    return done.stdout.strip() or None


def _empty(folder):
    """Make the folder, or empty it if it holds an earlier bundle."""
    if folder.exists():
        if not folder.is_dir() or (any(folder.iterdir()) and not (folder / layout.INDEX).exists()):
            raise SystemExit(f"{folder} is not a bundle, and is not empty, so it will not be replaced")
        shutil.rmtree(folder)
    folder.mkdir(parents=True)


def build(folder, cases, targets, most_megabytes=MOST_MEGABYTES):
    """Write a bundle, and return the names of the cases that did not compile. The bundle reports those as failures."""
    built = {"stepwell": stepwell.__version__, "commit": _commit(), "torch": torch.__version__}
    index = {"built": built, "targets": _describe_targets(targets), "cases": []}
    _empty(folder)
    (folder / layout.INDEX).write_text(json.dumps(index))  # so that the next build may replace an unfinished one
    sizes, failed = {}, []
    for case in cases:
        start, own = time.monotonic(), folder / layout.CASES / case.name
        index["cases"].append(entry := compile_case(case, index["targets"], own))
        sizes[case.name] = _megabytes(own)
        print(f"{case.name:<40}{sizes[case.name]:6.2f} MB{time.monotonic() - start:6.0f} s", flush=True)
        for listed in entry["programs"]:
            if "error" in listed:
                print(f"{listed['name']} for {listed['target']} does not compile: {listed['error']}", flush=True)
                failed.append(case.name)
    (folder / layout.INDEX).write_text(json.dumps(index, indent=1))
    carry_code(folder)
    if (size := _megabytes(folder)) > most_megabytes:
        largest = ", ".join(f"{name} ({sizes[name]:.1f})" for name in sorted(sizes, key=sizes.get, reverse=True)[:5])
        raise SystemExit(
            f"{folder} has {size:.1f} MB, which is over the limit of {most_megabytes:g}. Choose fewer cases or "
            f"targets, or raise --most-megabytes. The largest cases are {largest}."
        )
    print(f"{folder} has {size:.1f} MB. Copy it to the machine with the GPU, and run `python {folder.name}/run.py`.")
    return list(dict.fromkeys(failed))


def make_parser(description, target, folder):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help="names or shell patterns, such as 'matmul-*'; all by default")
    parser.add_argument("--targets", nargs="+", default=[target], help=f"default: {target}")
    parser.add_argument("--folder", type=Path, default=Path(folder), help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=1, help="of the models' inputs")
    parser.add_argument("--most-megabytes", type=float, default=MOST_MEGABYTES, help="default: %(default)s")
    return parser


def build_as_asked(options):
    """Build the bundle that a parser's options describe, and return the names of the cases that did not compile."""
    if options.batch < 1:
        raise SystemExit(f"--batch must be at least 1, not {options.batch}")
    cases = {case.name: case for case in (*small_cases(), *timed_cases(options.batch))}
    chosen = [cases[name] for name in layout.matching(list(cases), options.cases)]
    return build(options.folder, chosen, options.targets, options.most_megabytes)


def main():
    if failed := build_as_asked(make_parser(__doc__, "cuda:sm_90a", "build/gpu-bundle").parse_args()):
        raise SystemExit(f"The bundle can be run, but these cases did not compile: {', '.join(failed)}")
