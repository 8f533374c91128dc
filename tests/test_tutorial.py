"""The tutorial's commands run, and its files hold what it says."""

import re
import shlex
import shutil
from pathlib import Path

from typer.testing import CliRunner

from stepwell.cli.main import app

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
EXAMPLES = ROOT / "examples/tutorial"


def lines_in(language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    assert blocks
    return "".join(blocks).splitlines()


def test_the_listings_are_from_the_examples():
    examples = "".join(path.read_text() for path in EXAMPLES.iterdir())
    for line in lines_in("mlir") + lines_in("json"):
        assert line.strip() in examples


def test_the_commands_run_and_write_what_the_tables_name(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "tutorial"))
    exec("\n".join(lines_in("python")), {})
    for line in lines_in("sh"):
        _, *arguments = shlex.split(line)
        briefly = ["--rounds", "1", "--seconds", "0"] * (arguments[0] == "bench")
        result = CliRunner().invoke(app, arguments + briefly, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
    rows = re.findall(r"^\| `(\S+\.mlir)` \| `(\S+)` \|", PAGE, re.MULTILINE)
    assert len(rows) == 8
    for path, text in rows:
        assert text in Path(path).read_text(), path
