"""What the tests share: comparing with eager PyTorch, and checking IR."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import redirect_stderr
from pathlib import Path

import torch
from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from filecheck.parser import Parser
from torch.utils import _pytree as pytree

import stepwell
from fuzz.variants import run_jobs_here

# As a share of the largest expected value.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_same(actual, expected):
    (actual, structure), (expected, expected_structure) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert structure == expected_structure
    for got, want in zip(actual, expected):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        if want.is_complex():
            assert got.dtype == want.dtype
            got, want = (torch.view_as_real(tensor.resolve_conj()) for tensor in (got, want))
        finite = want[want.isfinite()]
        scale = finite.abs().max().item() if want.is_floating_point() and finite.numel() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=TOLERANCES.get(want.dtype, 0) * scale, equal_nan=True)


def check(function, *inputs, levels=(0, 2), **options):
    """Compile on the plain and the tuned path, and compare both with eager. Returns the last program."""
    with torch.no_grad():
        expected = function(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs))
    if "dynamic_shapes" not in options and len(levels) > 1 and not isinstance(function, torch.nn.Module):
        function = torch.export.export(Function(function), inputs)  # traced once for both
    for level in levels:
        program = stepwell.compile(function, inputs, opt_level=level, **options)
        assert_same(program(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs)), expected)
    return program


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def strict(function, dynamic=None, **options):
    return torch.compile(
        function, backend="stepwell", dynamic=dynamic, fullgraph=True, options={"strict": True, **options}
    )


def kernels(program):
    """The family of each kernel that a call launches, in order."""
    return [launch.kernel.rpartition("_")[0] for launch in program._artifact.main.launches]


def compile_here(monkeypatch):
    """Run the compiler in this process and with no cache, so that a test's patches reach it."""
    monkeypatch.setenv("STEPWELL_CACHE_MB", "0")
    for module in ("driver.compilation", "diagnostics.check"):
        monkeypatch.setattr(f"stepwell.{module}.run_jobs", run_jobs_here)


def file_check(text, checks):
    with tempfile.NamedTemporaryFile("w") as file, redirect_stderr(io.StringIO()) as errors:
        file.write(checks)
        file.flush()
        options = parse_argv_options(["filecheck", file.name])
        status = Matcher(options, FInput("<ir>", str(text)), Parser.from_opts(options)).run()
    assert status == 0, f"{errors.getvalue()}\n{text}"


def run_script(source, folder, **environment):
    """Run Python source as a file with no `__main__` guard, and return what it printed."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, script], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_targets(module, entry_points, folder, monkeypatch):
    """Make a file of Python a plug-in with some entry points, for this test and any new worker that it starts."""
    shutil.copy(module, folder)
    info = folder / f"{module.stem}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {module.stem}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("stepwell.targets._known", {})


def relative_error(actual, expected):
    """The norm of the difference, as a share of the norm of what was expected. Narrow types are widened first."""
    wide = torch.promote_types(expected.dtype, torch.float32)
    actual, expected = actual.to(torch.promote_types(actual.dtype, wide)), expected.to(wide)
    return ((actual - expected).norm() / expected.norm()).item()
