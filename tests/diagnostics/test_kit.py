import ast
import json
import sys
from pathlib import Path

import pytest
from helpers import install_targets
from typer.testing import CliRunner

from stepwell import InputError
from stepwell.cli.main import app
from stepwell.diagnostics.kit import interface
from stepwell.diagnostics.kit.check import check_target
from stepwell.targets import find_target

EXAMPLE = Path(__file__).parents[2] / "examples" / "narrow_target"


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    entry_points = (
        "[stepwell.targets]\nspoiled = kit_targets:Spoiled\nbare = kit_targets:Bare\n"
        "[stepwell.runtimes]\ncrashing = kit_targets:CrashingRuntime\n"
    )
    install_targets(Path(__file__).with_name("kit_targets.py"), entry_points, tmp_path, monkeypatch)


def statuses(report):
    return [result.status for result in report.results]


def test_wrong_results_fail(plug_ins):
    report = check_target("spoiled:wrong", ["gather", "scan"])
    assert statuses(report) == ["passed", "passed", "failed"] and not report.passed
    assert report.results[2].case == "scan" and "result 0 is wrong in" in report.results[2].detail


def test_a_crash_fails_one_case(plug_ins):
    report = check_target("spoiled:crashing", ["save and load", "gather"])
    assert statuses(report) == ["passed", "failed", "passed"] and "crashed" in report.results[1].detail


def test_a_target_that_refuses_everything_fails(plug_ins):
    report = check_target("spoiled:refusing", ["gather"])
    assert statuses(report) == ["passed", "refused"] and not report.passed
    assert "not on this chip" in report.results[1].detail


def test_the_command_names_missing_members(plug_ins):
    result = CliRunner().invoke(app, ["targets", "--check", "bare", "--json"])
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and not report["passed"]
    (only,) = report["results"]
    assert "no `emit`" in only["detail"] and "no `stages`" in only["detail"] and "`repr`" in only["detail"]


@pytest.mark.parametrize(
    ("variant", "fault"),
    [
        ("typed", "`listings` must be a sequence of strings, not 'asm'"),
        ("twice", "two stages are named `vector`"),
        ("homeless", "no runtime named 'nowhere' is in the entry-point group `stepwell.runtimes`"),
    ],
)
def test_faults_of_the_interface(plug_ins, variant, fault):
    name = f"spoiled:{variant}"
    assert interface.faults(name, repr(find_target(name))) == [fault]


def test_a_target_for_another_machine_is_only_compiled():
    is_arm = "aarch64" in find_target("cpu").requirements
    report = check_target("cpu:x86-64-v3" if is_arm else "cpu:aarch64", ["gather"])
    assert statuses(report) == ["passed", "compiled"] and report.passed and "Compiled only" in report.summary()


def test_an_unknown_name():
    with pytest.raises(InputError, match="unknown target 'abacus'"):
        check_target("abacus")


def test_the_example_is_short_and_uses_only_the_public_interface():
    sources = [path.read_text() for path in EXAMPLE.rglob("*.py")]
    assert sum(len(text.splitlines()) for text in [*sources, (EXAMPLE / "pyproject.toml").read_text()]) < 300
    nodes = [node for text in sources for node in ast.walk(ast.parse(text))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {".".join(name.split(".")[:2]) for name in modules - sys.stdlib_module_names} == {"stepwell.sdk"}
