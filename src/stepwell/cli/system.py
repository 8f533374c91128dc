"""The commands about this installation: `targets` and `cache`."""

import enum
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Exit, Option

from stepwell.cli import display
from stepwell.cli import parameters as p
from stepwell.driver import cache as store
from stepwell.errors import RunError


def targets(
    check: Annotated[str | None, Option(metavar="NAME", help="Run the conformance kit on this target.")] = None,
    json: p.Json = False,
) -> None:
    """List the targets, and whether this machine runs each. Or check one."""
    from stepwell.driver import pipeline
    from stepwell.runtime.executable import find_runtime
    from stepwell.targets import find_target, target_names

    if check is not None:
        _check(check, json)
        return
    rows: list[dict[str, Any]] = []
    for name in target_names():
        target = find_target(name)
        try:
            runs = not find_runtime(target.device).missing(target.requirements)
        except RunError:
            runs = False
        stages = pipeline.stage_names(target)
        rows.append({"name": name, "runs_here": runs, "requirements": target.requirements, "stages": stages})
    if json:
        display.print_json(rows)
        return
    display.print_table(
        ["Target", "Runs here", "Stages"],
        [(row["name"], "yes" if row["runs_here"] else "no", " ".join(row["stages"])) for row in rows],
    )


def _check(name: str, json: bool) -> None:
    from stepwell.diagnostics.kit.check import check_target

    def show(result: Any) -> None:
        print(f"{result.status:<9}{result.case}{result.detail and ': '}{result.detail}", flush=True)

    report = check_target(name) if json else check_target(name, finished=show)
    if json:
        display.print_json(asdict(report) | {"passed": report.passed})
    else:
        print(f"\n{report.summary()}")
    if not report.passed:
        raise Exit(1)


class Action(enum.StrEnum):
    INFO = "info"
    CLEAR = "clear"


def cache(action: Annotated[Action, Argument()] = Action.INFO, json: p.Json = False) -> None:
    """Show the cache, or clear it."""
    if action is Action.CLEAR:
        store.clear()
    entries = store.entries()
    kinds, used = (
        Counter(path.name.partition("-")[0] for path, _ in entries),
        sum(status.st_size for _, status in entries),
    )
    if json:
        counts = {"programs": kinds["program"], "kernels": kinds["kernel"]}
        display.print_json({"folder": str(store.folder()), **counts, "bytes": used, "limit_bytes": store.limit()})
        return
    print(f"{store.folder()} holds {kinds['program']} programs and {kinds['kernel']} kernels", end=" ")
    print(f"in {display.size(used)}, of at most {display.size(store.limit())}")
