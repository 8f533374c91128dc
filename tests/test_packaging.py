"""Installed outside the checkout, the package compiles a model with no compiler on the path."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_script
from system_tools import require_tool

ROOT = Path(__file__).parent.parent
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"],
        ):
            run(require_tool("git"), "-C", project, *command)
        requirement = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, requirement)
    script = """
        import sys, torch
        model, x = torch.nn.Linear(40, 30).requires_grad_(False), torch.randn(20, 40)
        torch.testing.assert_close(torch.compile(model, backend="stepwell", options={"strict": True})(x), model(x))
        print(sys.modules["stepwell"].__file__)
    """
    assert run_script(script, tmp_path, PYTHONPATH=str(site), PATH="").startswith(str(site))
