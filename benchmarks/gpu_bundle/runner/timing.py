"""Time a case's programs against their peers in PyTorch, in interleaved rounds, and profile their kernels."""

import functools
import math
import statistics
import time
import traceback

import torch

from benchmarks.gpu_bundle.runner.compare import compare

ROUNDS, ROUND_SECONDS = 7, 0.02
WARM_CALLS = 4  # a rival that records a graph does so in its third
QUEUED_CALLS = 4
CYCLES_PER_SECOND = 2.5e9  # more than a GPU's clock gives


def _finish(device):
    if device != "cpu":
        torch.cuda.synchronize()


def _wall_seconds(call, count, device):
    """The time of one call among several in a row, with the host's share."""
    _finish(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    _finish(device)
    return (time.perf_counter() - start) / count


def _device_seconds(call, wall_seconds):
    """The GPU's time for one call. The GPU is kept busy while the calls are queued, so it does not wait for the host.

    It still does for a call that reads something back, such as the check of an index.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(CYCLES_PER_SECOND * (QUEUED_CALLS * wall_seconds + 2e-4)))
    start.record()
    for _ in range(QUEUED_CALLS):
        call()
    end.record()
    end.synchronize()
    return 1e-3 * start.elapsed_time(end) / QUEUED_CALLS


def _interleaved(measures):
    """The median, the least and the most of what each function measures. Each round starts with another."""
    names, samples = list(measures), {name: [] for name in measures}
    for turn in range(ROUNDS):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(measures[name]())
    return {name: {"median": statistics.median(s), "least": min(s), "most": max(s)} for name, s in samples.items()}


def _inductors(case):
    """Inductor's versions of the model, by name. Each compiles in its first call, and fails unless it does so whole."""
    on_gpu = {"inductor": None, "inductor+graphs": "reduce-overhead"}
    modes = {"inductor-on-cpu": None} if case.device == "cpu" else on_gpu
    return {name: torch.compile(case.module(), fullgraph=True, mode=mode) for name, mode in modes.items()}


def _checked_backend(case, target, inputs):
    """The model under `torch.compile` with Stepwell as its backend. A wrong result is an error."""
    backend = torch.compile(case.module(), backend="stepwell", options={"target": target, "strict": True})
    _warm(backend, inputs, case.device)
    for name, *tensors in zip(case.entry["compared"], backend(*inputs), case.eager(*inputs), case.exact(inputs)):
        if wrong := compare(*tensors, case.entry["tolerance"]).get("wrong"):
            raise AssertionError(f"under torch.compile, {name} is wrong: {wrong}")
    return backend


def _warm(function, inputs, device):
    for _ in range(WARM_CALLS):
        function(*inputs)
    _finish(device)


def _profile(program, inputs):
    return [
        {**vars(kernel.launch), "launches": kernel.launches, "seconds": kernel.seconds}
        for kernel in program.profile(*inputs).kernels
    ]


def _time(rivals, inputs, device, channel):
    calls = {name: functools.partial(function, *inputs) for name, function in rivals.items()}
    channel.step("timing")
    counts = {name: math.ceil(ROUND_SECONDS / _wall_seconds(call, 2, device)) for name, call in calls.items()}
    wall = _interleaved({name: functools.partial(_wall_seconds, calls[name], counts[name], device) for name in calls})
    channel.send(seconds=wall)
    if device != "cpu":
        channel.step("timing the device alone")
        measures = {name: functools.partial(_device_seconds, calls[name], wall[name]["most"]) for name in calls}
        channel.send(device_seconds=_interleaved(measures))


def _warm_programs(case, programs, inputs, channel):
    rivals = {}
    for listed in programs:
        channel.step(f"loading {listed['name']}")
        rivals[listed["name"]] = case.program(listed)
        _warm(rivals[listed["name"]], inputs, case.device)
    return rivals


def time_against_eager(case, programs, channel):
    """Time some programs and the case's peer, which is PyTorch's own kernels. The first program is also profiled."""
    inputs = case.new_inputs(case.calls[0])
    peer = "eager-on-cpu" if case.device == "cpu" else case.entry["peer"]
    rivals = _warm_programs(case, programs, inputs, channel) | {peer: case.eager}
    _warm(case.eager, inputs, case.device)
    channel.wait_for_turn()
    _time(rivals, inputs, case.device, channel)
    channel.step("profiling")
    channel.send(status="timed", profile=_profile(rivals[programs[0]["name"]], inputs))


def time_against_inductor(case, programs, with_backend, channel):
    """Time some programs and what `torch.compile` makes. A peer that cannot be compiled is left out, with its error."""
    inputs = case.new_inputs(case.calls[0])
    rivals, failures = _warm_programs(case, programs, inputs, channel), {}
    if with_backend:
        channel.step("compiling under torch.compile", is_limited=False)
        rivals["backend"] = _checked_backend(case, programs[0]["target"], inputs)
    channel.step("importing Inductor")
    for name, peer in _inductors(case).items():
        channel.step(f"compiling {name}", is_limited=False)
        try:
            _warm(peer, inputs, case.device)
            rivals[name] = peer
        except Exception:
            failures[name] = traceback.format_exc()
            channel.send(failed_peers=failures)
    channel.wait_for_turn()
    _time(rivals, inputs, case.device, channel)
    channel.send(status="timed")
