"""Run the kit in a process of its own, so that code which crashes or hangs fails one case."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import loky

from stepwell.diagnostics.kit import interface, trial
from stepwell.diagnostics.kit.cases import CASES
from stepwell.errors import FileError, StepwellError, UnsupportedError
from stepwell.runtime.executable import find_runtime
from stepwell.targets import find_target

CASE_SECONDS = 180  # longer than a stage's own time limit, whose error is the more useful one
INTERFACE = "interface"

Status = Literal["passed", "compiled", "refused", "failed"]


@dataclass(frozen=True)
class Result:
    case: str
    status: Status
    detail: str = ""


@dataclass
class Report:
    target: str
    lacking: list[str] = field(default_factory=list)  # what this machine lacks, if cases could only be compiled
    results: list[Result] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        statuses = {result.status for result in self.results if result.case != INTERFACE}
        return "failed" not in statuses and bool(statuses - {"refused"})

    def summary(self) -> str:
        counts = Counter(result.status for result in self.results)
        text = f"{self.target} {'passes' if self.passed else 'fails'} the kit: "
        text += ", ".join(f"{count} {status}" for status, count in counts.items())
        if not self.passed and "failed" not in counts:
            text += ". It takes none of the programs"
        if self.lacking:
            text += f". Compiled only: no result was checked, since this machine lacks {', '.join(self.lacking)}"
        return text + "."


def _judge(case: str, success: Status, faults: Callable[..., list[str]], *arguments: Any) -> Result:
    try:
        problems = faults(*arguments)
    except UnsupportedError as error:
        return Result(case, "failed" if case == INTERFACE else "refused", str(error))
    except Exception as error:
        problems = [f"{type(error).__name__}: {error}"]
    return Result(case, "failed" if problems else success, "; ".join(problems))


class _Child:
    """The process that runs the cases. Its cache is new, so it has no code of an earlier version of the target."""

    def __init__(self, folder: Path) -> None:
        self._environment = {"STEPWELL_CACHE_DIR": str(folder)}
        self._executor: Any = None

    def judge(self, case: str, *arguments: Any) -> Result:
        self._executor = self._executor or loky.ProcessPoolExecutor(1, env=self._environment)
        try:
            result: Result = self._executor.submit(_judge, case, *arguments).result(CASE_SECONDS)
        except loky.BrokenProcessPool:
            result = Result(case, "failed", "the process crashed; its traceback, if any, is on standard error")
            self.stop()
        except TimeoutError:
            result = Result(case, "failed", f"it did not finish in {CASE_SECONDS} s")
            self.stop(is_stuck=True)
        return result

    def stop(self, is_stuck: bool = False) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=is_stuck)
        self._executor = None


def check_target(
    name: str, cases: Iterable[str] = CASES, finished: Callable[[Result], None] = lambda result: None
) -> Report:
    """Check a target's interface and then, unless that fails, run the cases. `finished` is told of each result."""
    report = Report(name)

    def keep(result: Result) -> bool:
        report.results.append(result)
        finished(result)
        return result.status != "failed"

    try:
        target = find_target(name)
        described = repr(target)
    except StepwellError:
        raise
    except Exception as error:
        keep(Result(INTERFACE, "failed", f"making the target raised {type(error).__name__}: {error}"))
        return report
    try:
        folder = Path(tempfile.mkdtemp(prefix="stepwell-kit-"))
    except OSError as error:
        raise FileError(f"the kit needs a temporary folder, which TMPDIR can name: {error}") from None
    child = _Child(folder)
    try:
        if keep(child.judge(INTERFACE, "passed", interface.faults, name, described)):
            report.lacking = list(find_runtime(target.device).missing(target.requirements))
            runs = not report.lacking
            for case in cases:
                keep(child.judge(case, "passed" if runs else "compiled", trial.faults, name, case, folder, runs))
    finally:
        child.stop()
        if not any(str(folder) in result.detail for result in report.results if result.status == "failed"):
            shutil.rmtree(folder)  # unless a failure points to a reproducer there
    return report
