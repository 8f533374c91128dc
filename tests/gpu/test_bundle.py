"""The check that travels: built here with small cases, and run on Vulkan, under emulation, and without Stepwell."""

import json
import os
import shutil
import signal
import site
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, compile_here
from system_tools import lacking, require_compiler
from torch import nn

import stepwell
from benchmarks.gpu import RUN
from benchmarks.gpu_bundle import small_cases, timed_cases
from benchmarks.gpu_bundle.build import build
from benchmarks.gpu_bundle.case import Case, Example
from benchmarks.gpu_bundle.runner import layout
from benchmarks.gpu_bundle.runner.compare import compare
from benchmarks.gpu_bundle.runner.loaded_case import LoadedCase
from conformance.fake_cuda import device as fake_cuda
from stepwell.runtime.cpu import linker

ROOT = Path(__file__).parents[2]
SMALL = {case.name: case for case in small_cases.small_cases()}
# Of Stepwell's dependencies, those that PyTorch does without, and the libraries of the benchmark models.
ABSENT = (
    "stepwell _stepwell _editable torch_mlir llvmlite ml_dtypes xxhash loky platformdirs rich typer timm transformers"
)


class Tiny(nn.Module):
    """What the benchmark models have: a batch norm, tied weights, a buffer of indices, and a new tensor."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.table, self.head = nn.Embedding(19, 8), nn.Linear(8, 19)
        self.head.weight = self.table.weight
        self.register_buffer("order", torch.tensor([4, 0, 3, 1, 2]), persistent=False)

    def forward(self, ids):
        x = self.table(ids[:, self.order]).mT + torch.arange(5, dtype=torch.float32)
        return self.head(self.norm(self.convolution(x)).relu().mT)


TINY = Case("tiny", lambda: Example(Tiny(), (torch.randint(19, (2, 5)),)), peer="eager", against_inductor=True)
HALVES = Case("halves", lambda: Example(nn.Linear(5, 3).bfloat16(), (torch.randn(2, 5).bfloat16(),)))


def run(command, folder, *options, **environment):
    """Run a bundle, and return its exit code, its report and its output."""
    out = folder.with_suffix(".json")
    options = ["--out", out, "--jobs", "2", "--budget", "3000", "--patience", "100", *options]
    done = subprocess.run(
        [sys.executable, *command, *options], env=os.environ | environment, capture_output=True, text=True, timeout=3000
    )
    assert out.exists(), done.stdout + done.stderr
    return done.returncode, json.loads(out.read_text()), done.stdout + done.stderr


def run_emulated(folder, *options, before=""):
    """Run a bundle in a process that has the emulator as its driver, and has run the source `before`."""
    source = f"""
import sys, pytest
sys.path[:0] = {[str(ROOT), str(ROOT / "tests")]}
from gpu import emulation
from benchmarks.gpu_bundle.runner import main
emulation.emulate(pytest.MonkeyPatch())
emulation._library = lambda built=emulation._library(): built
{textwrap.dedent(before)}
sys.exit(main.main({str(folder)!r}, sys.argv[1:]))
"""
    return run(["-c", source], folder, *options)


def statuses(report, part="checks"):
    return {record["case"]: record["status"] for record in report[part]}


@pytest.mark.vulkan
def test_on_a_machine_without_stepwell_or_its_dependencies(tmp_path):
    """Its packages are this one's but for those, so `cc` links the code. One target has no device there."""
    require_compiler()
    folder, packages = tmp_path / "bundle", tmp_path / "packages"
    packages.mkdir()
    for path in (path for place in site.getsitepackages() for path in Path(place).glob("*")):
        if not path.name.startswith((*ABSENT.split(), "cuda")) and not (packages / path.name).exists():
            (packages / path.name).symlink_to(path)
    assert not build(folder, [HALVES, TINY, replace(HALVES, name="damaged")], ["vulkan", "cuda:sm_90a"])
    damaged = folder / "cases/damaged/vulkan.stepwell.stepwell"
    damaged.write_bytes(damaged.read_bytes().replace(b"bfloat16", b"bfloat17", 1))

    code, report, output = run(["-S", folder / "run.py"], folder, "--until", "timings", PYTHONPATH=str(packages))
    assert report["linker"] == "cc" and report["software"]["llvmlite"] is report["software"]["xxhash"] is None, output
    assert "llvmlite cannot be imported" in report["probes"][1]["error"]
    halves, elsewhere, tiny, _, broken, _ = report["checks"]
    assert (halves["status"], tiny["status"], tiny["repeated_calls"]) == ("right", "right", 3), output
    assert elsewhere["status"] == "not run" and "`cuda-bindings` is not installed" in elsewhere["reason"]
    assert (
        code == 1 and "checksum does not match" in broken["error"] and str(folder / "stepwell") in broken["traceback"]
    )
    timed = report["timings"][0]
    assert timed["seconds"].keys() == {"stepwell", "eager-on-cpu"} and timed["profile"][0]["launches"] >= 1
    assert report["is_complete"] and report["counts"]["checks"] == {"right": 2, "not run": 3, "failed": 1}


# PyTorch takes "cpu:0" for the CPU, and the runner for a GPU, whose clock says that each measurement took 8 ms.
AS_ON_A_GPU = """
    import torch
    from unittest import mock

    main._Run._device = lambda *_: "cpu:0"
    for name in ("synchronize", "_sleep", "Event"):
        setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.Event.return_value.elapsed_time.return_value = 8.0
"""


def test_under_emulation_with_candidate_schedules(emulated, tmp_path):
    names = ["branch_and_loop", "updates_in_place", "sizes_from_data"]
    cases = [*map(SMALL.get, names), timed_cases.matmul(40, "f16", candidates=2)]
    assert not build(tmp_path / "bundle", cases, ["cuda:sm_90a"])
    code, report, output = run_emulated(tmp_path / "bundle", before=AS_ON_A_GPU)
    assert code == 0 and report["counts"] == {"checks": {"right": 6}, "timings": {"timed": 1}, "inductor": {}}, output
    products = report["checks"][3:]
    assert len({json.dumps(record["schedules"]) for record in products}) == 3 and report["linker"] == "llvmlite"
    assert report["timings"][0]["seconds"].keys() == {"cublas", *(record["program"] for record in products)}
    assert report["timings"][0]["device_seconds"]["cublas"]["median"] == 0.002 and "(2.000 1.00x)" in output


# The fake GPU has no clock and no cuDNN.
ON_THE_FAKE_GPU = """
    import torch
    from conformance.fake_cuda import device

    device.install()
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = torch.cuda.Event.synchronize = lambda _: None
    torch.cuda.Event.elapsed_time = lambda start, end: 8.0
"""


@pytest.mark.slow
def test_with_cuda_tensors_on_the_fake_gpu(emulated, tmp_path):
    if reason := fake_cuda.missing():
        lacking(reason)
    cases = [*map(SMALL.get, ["branch_and_loop", "updates_in_place", "sizes_from_data"]), HALVES, TINY]
    assert not build(tmp_path / "bundle", cases, ["cuda:sm_90a"])
    with fake_cuda.in_new_processes(90, require_compiler()):
        code, report, output = run_emulated(tmp_path / "bundle", "--until", "timings", before=ON_THE_FAKE_GPU)
    assert code == 0 and report["counts"] == {"checks": {"right": 5}, "timings": {"timed": 1}, "inductor": {}}, output
    assert report["checks"][-1]["repeated_calls"] == 3 and report["timings"][0]["tensors_on"] == "cuda"
    assert report["timings"][0]["device_seconds"].keys() == {"stepwell", "eager"}


# Each case's name says what goes wrong in its process.
MISHAPS = """
    import ctypes, os, signal, time
    from stepwell.errors import RunError
    from stepwell.runtime.cpu import linker

    check, run_kernel, launches = main.check, emulation.EmulatedDriver.run_kernel, []
    linker._jit()  # which also sets LLVM up for the emulator
    linker.LINKERS["llvmlite"] = lambda *_: os.abort()

    def check_with_mishap(case, listed, device, channel):
        def run(*arguments):
            launches.append(None)
            name = case.entry["name"]
            if name == "faults":
                raise RunError("cuLaunchKernel failed with CUDA_ERROR_ILLEGAL_ADDRESS")
            if name == "crashes":
                ctypes.string_at(0)
            if name == "hangs":
                channel._patience = 1
                channel.step("the endless call", is_call=True)
                time.sleep(3000)
            if name == "kills":
                os.kill(os.getppid(), signal.SIGKILL)
            if name != "stale" or len(launches) < 4:
                run_kernel(*arguments)

        emulation.EmulatedDriver.run_kernel = run
        check(case, listed, device, channel)

    main.check = check_with_mishap
"""


def test_a_run_survives_each_mishap_and_a_kill_loses_nothing(emulated, tmp_path):
    require_compiler()
    names, folder = ["faults", "crashes", "hangs", "stale", "sound", "kills", "late"], tmp_path / "bundle"
    refused = Case("refused", lambda: Example(lambda x: torch.linalg.eigvals(x).real, (torch.randn(3, 3),)))
    assert build(folder, [replace(HALVES, name="sound", peer="eager"), refused], ["cuda:sm_80"]) == ["refused"]
    index = json.loads((folder / layout.INDEX).read_text())
    index["cases"][:1] = [index["cases"][0] | {"name": name} for name in names]
    (folder / layout.INDEX).write_text(json.dumps(index))
    for name in {*names} - {"sound"}:
        shutil.copytree(folder / "cases/sound", folder / "cases" / name)

    code, report, output = run_emulated(folder, "--jobs", "1", before=MISHAPS)
    assert code == -signal.SIGKILL and not report["is_complete"], output
    assert [record["status"] for record in report["probes"]] == ["right", "crashed", "right"] and report[
        "linker"
    ] == "cc"
    expected = ["failed", "crashed", "hung", "wrong", "right", "not run", "not run", "not compiled"]
    assert statuses(report) == dict(zip([*names, "refused"], expected))
    faults, crashes, hangs, stale, *_, refused = report["checks"]
    assert "ILLEGAL_ADDRESS" in faults["error"] and "in run" in faults["traceback"] and "call 1" in faults["step"]
    assert "SIGSEGV" in crashes["error"] and "string_at" in crashes["output"]
    assert hangs["step"] == "the endless call" and "eig" in refused["error"]
    assert [(fault["result"], fault["call"]) for fault in stale["faults"]] == [("result 0 (linear)", 4)]


def test_the_budget_ends_the_work_and_those_that_are_ready_have_their_turns(tmp_path):
    """The clock is the test's own. It jumps when the quick job is ready, and again in that job's turn."""
    source = """
        import json, time, types
        from benchmarks.gpu_bundle.runner import workers

        now, records, receive = [0], [{"status": "not run"} for _ in range(3)], workers._Worker.receive
        workers.time = types.SimpleNamespace(monotonic=lambda: now[0], sleep=time.sleep)

        def receive_and_tick(worker):
            receive(worker)
            now[0] = max(now[0], {"ready": 950, "done": 1000}.get(worker.state, 0))

        def slow(channel):
            channel.step("compiling", is_limited=False)
            time.sleep(3000)

        def quick(channel):
            channel.wait_for_turn()
            channel.send(status="timed")

        workers._Worker.receive = receive_and_tick
        jobs = list(map(workers.Job, (slow, quick, quick), records))
        workers.Workers(2, 1000, 1000, lambda record: None).in_turns(jobs, 100)
        print(json.dumps(records))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], cwd=ROOT, capture_output=True, timeout=300)
    slow, quick, late = json.loads(done.stdout)
    assert (slow["status"], quick["status"], late) == ("not run", "timed", {"status": "not run"})
    assert slow["reason"] == "the run ended before this did"


def test_the_reference_is_the_model_and_the_program_has_no_weights(tmp_path, monkeypatch):
    compile_here(monkeypatch)
    model, folder = Tiny().eval(), tmp_path / "bundle"
    model.table.weight = model.head.weight = nn.Parameter(torch.randn(50_000, 8))
    model.head.bias = nn.Parameter(torch.zeros(50_000))
    ids = torch.randint(50_000, (2, 5))
    build(folder, [Case("tiny", lambda: Example(model, (ids,)))], ["cuda:sm_80"])
    assert sum(path.stat().st_size for path in (folder / "cases/tiny").iterdir()) < model.table.weight.nbytes / 4
    with pytest.raises(stepwell.InputError, match="holds a program without its weights"):
        stepwell.load(folder / "cases/tiny/cuda-sm_80.stepwell.stepwell")

    assert "1e-05, True)" in (folder / "cases/tiny/reference.py").read_text()  # the batch norm may use cuDNN

    (entry,) = json.loads((folder / layout.INDEX).read_text())["cases"]
    with torch.no_grad():
        case = LoadedCase(folder, entry, "cpu", seed=0)
        weights = list(case.module().weights)
        own = [*model.parameters(), model.order, model.norm.running_mean, model.norm.running_var]
        for tensor, seeded in zip(own, weights, strict=True):
            tensor.copy_(seeded)
        assert model.head.bias.std() > 0 and model.norm.running_mean.abs().max() > 0.1  # neither is left trivial
        assert_same(case.eager(ids), [model(ids)])
        assert case.exact([ids])[0].dtype == torch.float64


def test_a_wrong_result_is_located():
    exact = torch.randn(9, 70, dtype=torch.float64)
    actual = exact.float()
    assert "wrong" not in compare(actual, exact.float(), exact)
    actual[3:5, 64:] += 1e-3
    actual[4, 66] = torch.nan
    verdict = compare(actual, exact.float(), exact)
    assert verdict["wrong"].startswith("12 of the 630 elements of [9, 70] differ, within [3..4, 64..69], and 1 are NaN")
    assert [example["index"] for example in verdict["examples"][:2]] == [[4, 66], [3, 64]]
    large = torch.tensor(2**60)
    assert "1 of the 1 elements" in compare(large + 1, large, large)["wrong"]
    assert "not torch.float32 [9, 70]" in compare(actual.T, exact.float(), exact)["wrong"]
    assert "proves nothing" in compare(actual * 0, actual * 0, exact * 0)["wrong"]


def test_what_a_build_refuses(tmp_path):
    with pytest.raises(SystemExit, match=r"over the limit of 0\.01.*The largest cases are halves"):
        build(tmp_path / "bundle", [HALVES], ["cuda:sm_90a"], most_megabytes=0.01)
    with pytest.raises(SystemExit, match="is not a bundle"):
        build(tmp_path, [], ["vulkan"])
    with pytest.raises(SystemExit, match="cpu is not a GPU's target"):
        build(tmp_path / "bundle", [], ["cpu"])
    with pytest.raises(SystemExit, match=r"no case matches 'matmol\*'; the cases are matmul"):
        layout.matching(["matmul"], ["matmol*"])


def test_cc_links_a_program_for_the_cpu_too(monkeypatch):
    require_compiler()
    monkeypatch.setenv(linker.LINKER_VARIABLE, "cc")
    x, index = torch.randn(67, 33), torch.tensor([66, 0])
    program = stepwell.compile(lambda x, index: F.gelu(x @ x.T)[index], (x, index))
    assert_same(program(x, index), F.gelu(x @ x.T)[index])
    with pytest.raises(IndexError):
        program(x, index + 1)


def test_a_program_for_the_cpu_does_not_fall_back_on_cc(monkeypatch):
    """`cc` would supply the compiler's helpers, and so hide that the code fails on a machine without it."""

    def refuse(*arguments):
        raise stepwell.RunError("__truncdfhf2 is missing")

    x = torch.randn(3)
    parts = stepwell.compile(torch.relu, (x,)).parts()
    monkeypatch.setitem(linker.LINKERS, "llvmlite", refuse)
    with pytest.raises(stepwell.RunError, match=r"with llvmlite, __truncdfhf2 is missing$"):
        stepwell.Program(parts, None)(x)


def test_a_failure_to_link_names_each_linkers_reason(monkeypatch):
    require_compiler()
    with pytest.raises(stepwell.RunError, match=r"(?s)cannot be loaded: with llvmlite, .*; with cc, .*0\.o"):
        linker.link([b"no object"], ["main"], {}, falls_back=True)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(stepwell.RunError, match="with cc, there is no C compiler on the path"):
        linker.link([b"no object"], ["main"], {}, falls_back=True)
    monkeypatch.setenv(linker.LINKER_VARIABLE, "ld")
    with pytest.raises(stepwell.InputError, match="STEPWELL_LINKER must be llvmlite or cc, not 'ld'"):
        linker.link([], [], {})


@pytest.mark.slow
def test_each_small_case_under_emulation(emulated, tmp_path):
    assert not build(tmp_path / "bundle", SMALL.values(), ["cuda:sm_90a"], most_megabytes=200)
    code, report, output = run_emulated(tmp_path / "bundle", "--patience", "1000")
    assert code == 0 and statuses(report) == dict.fromkeys(SMALL, "right"), output


@pytest.mark.slow
@pytest.mark.vulkan
def test_against_inductor_and_the_backend(tmp_path):
    folder = tmp_path / "bundle"
    assert not build(folder, [TINY], ["vulkan"])
    code, report, output = run(["-c", RUN, folder], folder, "--backend")
    assert code == 0 and report["inductor"][0]["seconds"].keys() == {"stepwell", "inductor-on-cpu", "backend"}, output
