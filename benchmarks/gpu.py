"""Time matmuls against PyTorch's (cuBLAS), and the benchmark models against eager and Inductor, on PyTorch's GPU.

Inputs and results stay on the device. Weights are random, so nothing is downloaded. TF32 is off, as it is a lower
precision. Each case compiles in a process of its own; then they are checked and timed, one at a time.
"""

import argparse
import collections
import copy
import math
import multiprocessing
import statistics
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch

import stepwell
from benchmarks import models
from stepwell.runtime.cores import available_cpus

ROUNDS, ROUND_SECONDS = 9, 0.03
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}  # of the largest value, or else twice eager's error


class Matmul(torch.nn.Module):
    def forward(self, a, b):
        return a @ b


def engines_for(name, dtype, given):
    """Also returns the inputs, and the result in double precision."""
    if name.isdecimal():
        model, inputs = Matmul(), tuple(torch.randn(2, int(name), int(name)).unbind())
    else:
        model, inputs = models.load(name, pretrained=False)
        inputs = tuple(torch.cat([x] * given.batch) for x in inputs)
    model, inputs = (
        model.to("cuda", dtype),
        tuple(x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in inputs),
    )
    exact = copy.deepcopy(model).double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    engines = {"eager": model, "stepwell": stepwell.compile(model, inputs, target=given.target)}
    if not name.isdecimal() and not given.quick:
        engines["backend"] = torch.compile(model, backend="stepwell", options={"target": given.target, "strict": True})
        engines["inductor"] = torch.compile(model)
        engines["inductor+graphs"] = torch.compile(model, mode="reduce-overhead")
    return engines, inputs, exact


def seconds_per_call(engine, inputs, calls):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        engine(*inputs)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def timed(engines, inputs):
    calls = {name: math.ceil(ROUND_SECONDS / seconds_per_call(engine, inputs, 5)) for name, engine in engines.items()}
    samples = collections.defaultdict(list)
    for _ in range(ROUNDS):
        for name, engine in engines.items():
            samples[name].append(seconds_per_call(engine, inputs, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


@torch.no_grad()
def run(name, dtype, given, compiled, alone):
    """Return whether the results are right."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch._inductor.config.compile_threads = 1
    try:
        engines, inputs, exact = engines_for(name, getattr(torch, dtype), given)
        errors = {}
        for engine, call in engines.items():
            results = [call(*inputs).clone() for _ in range(4)]  # the later calls are replays
            errors[engine] = float(max((result - exact).abs().max() for result in results) / exact.abs().max())
    except Exception:
        print(f"{name} {dtype} failed: {traceback.format_exc()}", flush=True)
        return False
    finally:
        compiled.wait()
    ours = [errors[engine] for engine in ("stepwell", "backend") if engine in errors]
    is_right = all(error <= max(TOLERANCES[dtype], 2 * errors["eager"]) for error in ours)
    with alone:
        seconds = timed(engines, inputs)
        times = "  ".join(
            f"{engine} {1e3 * took:.3f} ms ({took / seconds['stepwell']:.2f}x)" for engine, took in seconds.items()
        )
        rate = f"  {2e-12 * int(name) ** 3 / seconds['stepwell']:.0f} TFLOP/s" if name.isdecimal() else ""
        verdict = f"error {max(ours):.1e} (eager {errors['eager']:.1e}){'' if is_right else ' WRONG'}"
        print(f"{name:<12}{dtype:<9}{verdict}  {times}{rate}", flush=True)
        if given.profile:
            print(engines["stepwell"].profile(*inputs), flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["1024", "4096", *models.MODELS], help="models, and matmul sizes")
    parser.add_argument("--target", default="rocm" if torch.version.hip else "cuda")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"], choices=TOLERANCES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile, with either backend")
    parser.add_argument("--profile", action="store_true")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU, so there is nothing to compare with")
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; a ratio above 1 is in Stepwell's favour",
        flush=True,
    )
    cases, context, outcomes = (
        [(n, d) for n in given.cases for d in given.dtypes],
        multiprocessing.get_context("spawn"),
        [],
    )
    with context.Manager() as manager:
        for first in range(0, len(cases), available_cpus()):
            group = cases[first : first + available_cpus()]
            shared = given, manager.Barrier(len(group)), manager.Lock()
            with ProcessPoolExecutor(len(group), context) as pool:
                outcomes += [future.result() for future in [pool.submit(run, *case, *shared) for case in group]]
    raise SystemExit(not all(outcomes))


if __name__ == "__main__":
    main()
