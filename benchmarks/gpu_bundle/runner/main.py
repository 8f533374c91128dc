"""Check a bundle's programs on this machine's GPU, time those that are right, and write one JSON file.

All the checks come first, then the timings against PyTorch's own kernels, and last those against Inductor. Whatever
the budget cuts is listed as not run. The exit code is 0 if every program that this machine can run was found right.
"""

import argparse
import functools
import json
import os
import signal
import time
from pathlib import Path

import torch

from benchmarks.gpu_bundle.runner import layout, machine, timing
from benchmarks.gpu_bundle.runner.checking import check
from benchmarks.gpu_bundle.runner.loaded_case import LoadedCase
from benchmarks.gpu_bundle.runner.report import PARTS, Report
from benchmarks.gpu_bundle.runner.workers import Job, Workers
from stepwell.runtime.cores import available_cpus
from stepwell.runtime.cpu.linker import LINKER_VARIABLE, LINKERS

MOST_JOBS = 16  # each holds a context and a model on the GPU
JOB_BYTES = 4 << 30  # of a GPU's memory, at most, for a model's weights in double precision or an attention's scores
TURN_SECONDS = 2.5  # about what the timing of one case takes
CLOSING_SECONDS = 3  # of the budget, for the last processes to go


def _positive(kind):
    def parse(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def _parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help="names or shell patterns; all the bundle's cases by default")
    add("--out", type=Path, default=Path("gpu-results.json"), help="the JSON file (default: %(default)s)")
    add("--budget", type=_positive(float), default=480, help="the seconds for all of it (default: %(default)s)")
    add("--until", choices=PARTS, default=PARTS[-1], help="the last part to run")
    add("--jobs", type=_positive(int), help="processes at a time; by default as the cores and the GPU's memory allow")
    add("--patience", type=_positive(float), default=20, help="the seconds after which a call has hung (default: 20)")
    add("--seed", type=int, default=0, help="of the weights and the inputs")
    add("--backend", action="store_true", help="time Stepwell under torch.compile too, which needs its compiler")
    return parser.parse_args(arguments)


class _Run:
    def __init__(self, folder, options, start):
        self._folder, self._options = folder, options
        index = json.loads((folder / layout.INDEX).read_text())
        self._targets, entries = index["targets"], {entry["name"]: entry for entry in index["cases"]}
        self._entries = [entries[name] for name in layout.matching(list(entries), options.cases)]
        settings = {name: value for name, value in vars(options).items() if name != "out"}
        self.report = Report(options.out, start, built=index["built"], software=machine.software(), options=settings)
        self._deadline, self._width, self._pytorch_gpu = start + options.budget - CLOSING_SECONDS, 1, None
        self._checks = []  # each program's case, its entry in that, and its record
        self._timings = {"timings": [], "inductor": []}  # each case, a target, and their record
        self._plan()

    def _plan(self):
        """Put all that is to be done in the report. A schedule that the compiler did not choose is checked last."""
        pairs = [(entry, listed) for entry in self._entries for listed in entry["programs"]]
        for entry, listed in sorted(pairs, key=lambda pair: pair[1]["name"] != layout.OWN_SCHEDULE):
            record = self.report.add("checks", case=entry["name"], target=listed["target"], program=listed["name"])
            record.update({key: listed[key] for key in ("schedules", "error") if key in listed})
            if "error" in listed:
                record.update(status="not compiled", reason="the compiler failed when the bundle was built")
            self._checks.append((entry, listed, record))
        for part in PARTS[1 : PARTS.index(self._options.until) + 1]:
            for entry in self._entries:
                for target in self._targets if entry["peer" if part == "timings" else "against_inductor"] else ():
                    record = self.report.add(part, case=entry["name"], target=target, flops=entry["flops"])
                    self._timings[part].append((entry, target, record))

    def _workers(self):
        return Workers(self._width, self._deadline, self._options.patience, self.report.ended)

    def _device(self, target):
        """Where the tensors of a call lie: on the GPU if the target takes PyTorch's there."""
        return "cuda" if self._pytorch_gpu and self._targets[target]["device"] != "vulkan" else "cpu"

    def _load(self, entry, device, channel):
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)  # a fork has no pool of threads, and the jobs fill the cores
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        channel.step("making the weights")
        return LoadedCase(self._folder, entry, device, self._options.seed)

    def _probe(self, name, work):
        record = self.report.add("probes", case=name)
        self._workers().side_by_side([Job(work, record)])
        return record

    def _survey(self):
        """Look at the machine, and return the checks that it can run."""
        machine.import_bindings(self._targets)
        found = self._probe("this machine", functools.partial(machine.survey, self._targets))
        self._pytorch_gpu = found.get("pytorch_gpu")
        obstacles = self.report.data["obstacles"] = found.get("obstacles", {})
        for _, _, record in (*self._checks, *self._timings["timings"], *self._timings["inductor"]):
            if record["target"] in obstacles and "error" not in record:
                record["reason"] = obstacles[record["target"]]
        room = found.get("free_bytes", MOST_JOBS * JOB_BYTES) // JOB_BYTES
        self._width = self._options.jobs or max(1, min(available_cpus(), room, MOST_JOBS))
        return [item for item in self._checks if item[1]["target"] not in obstacles and "error" not in item[1]]

    def _choose_linker(self, entry, listed):
        """Use the first linker whose code runs. The runtime cannot go on to the next if one crashes the process."""

        def try_linker(name, channel):
            os.environ[LINKER_VARIABLE] = name
            case = self._load(entry, "cpu", channel)
            channel.step("loading a program, and running its host code")
            case.program(listed).memory(*case.new_inputs(case.calls[0]))
            channel.send(status="right")

        self.report.data["linker"] = chosen = os.environ.get(LINKER_VARIABLE)
        for number, name in enumerate(() if chosen else LINKERS):
            if self._probe(f"linking with {name}", functools.partial(try_linker, name))["status"] == "right":
                self.report.data["linker"] = name
                if number:  # otherwise the runtime keeps the later ones to fall back on
                    os.environ[LINKER_VARIABLE] = name
                break

    def _check(self, entry, listed, channel):
        device = self._device(listed["target"])
        # A small case's reference is computed on the CPU, which has every operator and needs no library loaded.
        check(self._load(entry, device if entry["peer"] else "cpu", channel), listed, device, channel)

    def _time(self, part, entry, programs, channel):
        case = self._load(entry, self._device(programs[0]["target"]), channel)
        if part == "timings":
            timing.time_against_eager(case, programs, channel)
        else:
            timing.time_against_inductor(case, programs, self._options.backend, channel)

    def _timing_jobs(self, part):
        jobs = []
        for entry, target, record in self._timings[part]:
            checked = [(p, r["status"]) for e, p, r in self._checks if e is entry and p["target"] == target]
            if programs := [listed for listed, status in checked if status == "right"]:
                record.update(programs=[listed["name"] for listed in programs], tensors_on=self._device(target))
                jobs.append(Job(functools.partial(self._time, part, entry, programs), record))
            elif target not in self.report.data["obstacles"]:
                record["reason"] = "none of its programs was found right"
        return jobs

    def run(self):
        runnable = self._survey()
        if runnable:
            self._choose_linker(*runnable[0][:2])
        jobs = [Job(functools.partial(self._check, entry, listed), record) for entry, listed, record in runnable]
        self._workers().side_by_side(jobs)
        for part in self._timings:
            self._workers().in_turns(self._timing_jobs(part), TURN_SECONDS)


def main(folder, arguments, start=None):
    """Run the bundle in a folder, and return the exit code. The budget counts from `start`, on the monotonic clock."""
    options = _parse(arguments)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the cases compile side by side instead
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(2 << 30))  # so that the driver assembles each kernel only once
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run = _Run(Path(folder), options, start or time.monotonic())
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        run.report.save()
    except OSError as error:
        raise SystemExit(f"{options.out} cannot be written: {error}") from None
    try:
        run.run()
        run.report.data["is_complete"] = True
    except KeyboardInterrupt:
        print("interrupted")
    finally:
        run.report.save()
    print(run.report.summary(), flush=True)
    return 0 if run.report.is_success() else 1
