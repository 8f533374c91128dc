"""The `stepwell` command. Most cases call it in this process, which has the compiler loaded."""

import functools
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import typer
from mlir_text import match, script, tile

from stepwell.cli.main import main
from stepwell.cli.reports import check

MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = torch.nn.Conv2d(3, 19, 3, padding=1), torch.nn.Linear(19, 5)

    def forward(self, image, shift):
        logits = self.head(self.conv(image).relu().mean((2, 3))) + shift
        return {"scores": logits.softmax(-1), "file": logits.argmax(-1)}

def build():
    torch.manual_seed(0)
    shapes = {0: torch.export.Dim("batch")}, None
    return torch.export.export(Net().eval(), (torch.randn(2, 3, 9, 9), torch.randn(5)), dynamic_shapes=shapes)

def nested():
    print("building")
    return lambda pair, scale: print("tracing") or pair["a"] * scale, ({"a": torch.ones(5)}, 3)

def half():
    return lambda x: x * 2, (torch.ones(1, dtype=torch.bfloat16),)

def of_jax():
    import jax.numpy as jnp

    return lambda x: jnp.tile(x, 2), (jnp.ones(1),)
"""
ADD = """llvm.func @add(%a: i32, %b: i32) -> i32 {
  %zero = llvm.mlir.constant(0 : i32) : i32
  %sum = llvm.add %a, %b : i32
  llvm.return %sum : i32
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import torch

    folder, defined = tmp_path_factory.mktemp("commands"), {}
    (folder / "net.py").write_text(MODEL)
    exec(compile(MODEL, folder / "net.py", "exec"), defined)
    torch.export.save(exported := defined["build"](), folder / "net.pt2")
    image, shift = torch.randn(3, 3, 9, 9), torch.randn(5)
    np.save(folder / "image.npy", image), np.save(folder / "shift.npy", shift)
    np.savez(folder / "both.npz", shift=shift, image=image), np.savez(folder / "unnamed.npz", image, shift)
    np.save(folder / "expected.npy", exported.module()(image, shift)["scores"].detach())
    np.save(folder / "objects.npy", np.array([{}]), allow_pickle=True)
    (folder / "add.mlir").write_text(ADD)
    (folder / "header.npy").write_bytes((folder / "shift.npy").read_bytes().replace(b"}", b"(", 1))
    return folder


@pytest.fixture
def stepwell(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def call(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["stepwell", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert bool(ended.value.code) == fails, ended.value.code
        return ended.value.code if fails else json.loads(printed.out) if "--json" in line else printed.out + printed.err

    if not (folder / "net.stepwell").exists():
        assert call("compile net.pt2").startswith("Wrote net.stepwell")
    return call


@pytest.mark.parametrize("inputs", ["image.npy shift.npy", "shift=shift.npy image.npy", "both.npz", "unnamed.npz"])
def test_run(stepwell, inputs):
    assert stepwell(f"run net.stepwell {inputs} -o OUT.NPZ") == "scores: float32[3, 5]\nfile: int64[3]\n"
    np.testing.assert_allclose(np.load("OUT.NPZ")["scores"], np.load("expected.npy"), atol=1e-6)
    assert stepwell(f"run net.stepwell {inputs} --json")["file"]["values"] == np.load("OUT.NPZ")["file"].tolist()


def test_files_stand_in_for_a_functions_examples(stepwell):
    shift = np.load("shift.npy")
    np.save("half.npy", np.array([1, 2, 3], ml_dtypes.bfloat16))
    assert stepwell("run net.py:nested shift.npy --json")["output_0"]["values"] == (shift * 3).tolist()
    assert stepwell("run net.py:half half.npy --json")["output_0"]["values"] == [2, 4, 6]
    assert stepwell("run net.py:of_jax shift.npy --json")["output_0"]["values"] == shift.tolist() * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx", "missing.onnx does not exist"),
        ("run net.stepwell image.npy", "input 'shift' is missing"),
        ("run net.stepwell both.npz image.npy", "input 'image' is given twice"),
        ("run net.stepwell x=image.npy", "there is no input 'x'"),
        ("run net.stepwell shift.npy image.npy", "input 'image' must have shape"),
        ("run net.stepwell objects.npy", "objects.npy cannot be read"),
        ("run net.stepwell header.npy", "header.npy cannot be read"),
        ("run net.stepwell net.pt2", "in it is not an array"),
        ("run net.stepwell both.npz -O 0", "--opt-level cannot change it"),
        ("bench net.stepwell --target cpu:aarch64", "--opt-level cannot change it"),
        ("run net.stepwell add.mlir", "add.mlir cannot be read"),
        ("run net.stepwell both.npz -o out.npy", "there are 2 results"),
        ("run net.stepwell both.npz -o missing/out.npz", "cannot write missing/out.npz"),
        ("bench net.stepwell --size n=3", "--size must be NAME=N"),
        ("check net.stepwell", "is compiled already"),
        ("compile net.py", "as in net.py:build"),
        ("compile net.py:other", "defines no function 'other'"),
        ("compile add.mlir -o add.mlir", "is the model itself"),
        ("compile add.mlir --target tpu", "unknown target 'tpu'"),
        ("compile add.mlir --dump passes", "unless there is a `dump_dir`"),
        ("lower add.mlir --to gpu", "unknown stage 'gpu'"),
        ("opt add.mlir -p nonsense", "does not refer to a registered pass"),
        ("opt add.mlir -p simplify", "works on a function `main`"),
    ],
)
def test_an_error_is_a_line_and_a_status(stepwell, line, message):
    error = stepwell(line, fails=True)
    assert error.startswith("error: ") and message in error and "\n" not in error


def test_a_stage_is_lowered_changed_by_passes_and_compiled_onward(stepwell):
    assert "Stage" in stepwell("lower net.py:build --to linalg -o early.mlir --time-passes")
    generics = Path("early.mlir").read_text().count("linalg.generic")
    assert stepwell("opt early.mlir -p simplify,fuse-elementwise -o fused.mlir") == ""
    assert Path("fused.mlir").read_text().count("linalg.generic") < generics
    stepwell("run fused.mlir both.npz -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["scores"], np.load("expected.npy"), atol=1e-6)
    assert "stepwell.launch" in stepwell("opt early.mlir -p kernels")
    assert "matches the plain path" in stepwell("check early.mlir")
    stepwell("lower early.mlir --to vector -o late.mlir")
    for command in ("check", "bench --ablate"):
        assert "is past the choices" in stepwell(f"{command} late.mlir", fails=True)
    assert "constant" in stepwell("opt add.mlir")
    assert "constant" not in stepwell("opt add.mlir --pass-pipeline builtin.module(llvm.func(cse),canonicalize)")


def test_inspect_profile_and_bench(stepwell):
    facts = stepwell("inspect net.stepwell --json")
    assert [spec["name"] for spec in facts["inputs"]] == ["image", "shift"]
    assert "stepwell_launch_v2" in facts["runtime_functions"]
    assert "shift: float32[5]" in stepwell("inspect net.stepwell")
    profile = stepwell(f"profile net.stepwell --size {facts['symbols'][0]['name']}=4 --json")
    assert sum(kernel["launches"] for kernel in profile["kernels"]) == facts["launches"]
    assert "too large" in stepwell(f"bench net.stepwell --size {facts['symbols'][0]['name']}={10**20}", fails=True)
    timed = stepwell("bench net.pt2 both.npz --ablate --seconds 0.01 --rounds 2 --json")
    assert list(timed["without"]) == ["fusion", "layout", "tiling", "vectorization", "threads"]
    assert len(timed["rounds_ms"]) == 2
    assert "matches the plain path" in stepwell("check net.pt2")


def test_tune(stepwell, folder):
    with pytest.warns(UserWarning, match="With no example inputs"):
        assert "candidates in" in stepwell("tune net.pt2 --seconds 2 -o tuned.json")
    assert json.loads(stepwell("schedules net.pt2 --schedules tuned.json")) == json.loads(
        (folder / "tuned.json").read_text()
    )
    stepwell("tune net.pt2 both.npz --seconds 0 -o tuned.stepwell")
    scores = stepwell("run tuned.stepwell both.npz --json")["scores"]["values"]
    np.testing.assert_allclose(scores, np.load(folder / "expected.npy"), atol=1e-6)
    assert "compiled already" in stepwell("tune net.stepwell", fails=True)
    assert all(kernel["tiles"] for kernel in stepwell("profile net.pt2 both.npz --tune 0 --json")["kernels"])


def test_ablate_and_check_name_the_kernels_that_they_leave_as_written(stepwell, folder):
    (folder / "loop.mlir").write_text("""func.func @main(%x: memref<4xf32>, %y: f32) {
      affine.for %i = 0 to 4 { affine.store %y, %x[%i] : memref<4xf32> }
      return
    }""")
    assert "runs as written: written_0." in stepwell("bench loop.mlir --ablate --seconds 0 --rounds 1")
    assert "is not checked: written_0." in stepwell("check loop.mlir")
    assert "uses none of the techniques" in stepwell("bench loop.mlir --ablate --opt-level 0", fails=True)


def test_check_suspects_a_script_that_changes_the_results(stepwell, folder, capsys):
    (folder / "softmax.mlir").write_text("""!t = tensor<3x8xf32>
    func.func @main(%x: !t) -> !t {
      %0 = linalg.softmax dimension(1) ins(%x : !t) outs(%x : !t) -> !t
      return %0 : !t
    }""")
    decompose = "%parts = transform.structured.decompose_interface %tile : (!op) -> !op"
    (folder / "halves.mlir").write_text(script(match("linalg.softmax"), tile([0, 4]), decompose))
    with pytest.raises(typer.Exit):
        check("softmax.mlir", transform=folder / "halves.mlir")
    assert re.search(r"differs is written_0.*Suspect the script\.", capsys.readouterr().out)


def test_targets_and_cache(stepwell, tmp_path, monkeypatch):
    targets = {target["name"]: target for target in stepwell("targets --json")}
    assert targets["cpu"]["runs_here"] and targets["cpu"]["stages"][-1] == "asm"
    assert not (targets["cpu:aarch64"]["runs_here"] and targets["cpu:x86-64-v3"]["runs_here"])
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    (tmp_path / "mine").touch()
    first, second = (stepwell("compile add.mlir --json") for _ in range(2))
    assert (first["cached"], second["cached"], second["passes"]) == (False, True, [])
    assert any(step["pass"] == "calling-convention" for step in first["passes"])
    assert (stepwell("cache --json")["programs"], stepwell("cache clear --json")["bytes"]) == (1, 0)
    assert os.listdir(tmp_path) == ["mine"]


def test_progress_on_a_terminal_and_ctrl_c_while_compiling(tmp_path):
    lines = (f"%{n + 1} = stablehlo.dot %{n}, %0 : (T, T) -> T" for n in range(3000))
    text = "\n".join(["func.func @main(%0: T) -> T {", *lines, "return %3000 : T }"])
    (tmp_path / "m.mlir").write_text(text.replace("T", "tensor<9x9xf32>"))
    (tmp_path / "m.stepwell").write_text("old")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "stepwell", "compile", "m.mlir"]
    environment = os.environ | {"TERM": "xterm"}
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
    with subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env=environment, preexec_fn=heeding) as process:
        os.close(theirs)
        shown = b""
        while b"At stage `linalg`" not in shown:
            shown += os.read(ours, 4096)
        workers = [
            n for task in Path(f"/proc/{process.pid}/task").iterdir() for n in (task / "children").read_text().split()
        ]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert b"Traceback" not in os.read(ours, 1 << 16)
    assert (tmp_path / "m.stepwell").read_text() == "old"
    end = time.monotonic() + 60
    while any(Path(f"/proc/{n}/fd/0").exists() for n in workers):
        assert time.monotonic() < end
        time.sleep(0.05)
    assert workers
