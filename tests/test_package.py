"""What `import stepwell` gives, and how the tests treat a missing tool."""

import re
import tomllib
from pathlib import Path

import pytest
from helpers import run_script
from system_tools import require_tool

import stepwell
from stepwell import errors

ROOT = Path(__file__).parent.parent


def test_version():
    assert stepwell.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_every_documented_error_is_exported():
    text = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    documented = set(re.findall(r"`(\w+Error)`", text)) & vars(errors).keys()
    assert "RunError" in documented and documented <= set(stepwell.__all__)
    assert all(getattr(stepwell, name) is getattr(errors, name) for name in documented)


def test_the_import_on_windows_says_why_it_fails(tmp_path):
    script = """
        import os, sys
        sys.platform = "win32"
        del os.register_at_fork
        try:
            import stepwell
        except ImportError as error:
            print(error)
    """
    assert re.match(r"Stepwell cannot run on this system \(win32.*WSL", run_script(script, tmp_path))


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_tool_is_named(required, outcome, monkeypatch):
    monkeypatch.setenv("STEPWELL_REQUIRE_TOOLS", required)
    with pytest.raises(outcome.Exception, match="needs no-such-tool"):
        require_tool("no-such-tool")
