"""Find what is missing or ill-typed in a target, before anything is compiled with it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stepwell.driver import pipeline
from stepwell.errors import RunError
from stepwell.graph.preferences import Preferences
from stepwell.ir.stage import Pass, Stage
from stepwell.runtime.executable import find_runtime
from stepwell.targets import Target, find_target

# A member's name and how to get its value, and then what that value must be, in words and as a test.
Rule = tuple[str, Callable[[Any], Any], str, Callable[[Any], bool]]


def _is_list(value: Any, kind: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and all(isinstance(v, kind) for v in value)


def _is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, int) and value >= least


def _are_stages(value: Any) -> bool:
    return _is_list(value, Stage) and all(_is_list(stage.passes, Pass) for stage in value)


def _lacking(thing: Any, protocol: type) -> list[str]:
    return [name for name in vars(protocol) if not name.startswith("_") and not hasattr(thing, name)]


_STRINGS = "a sequence of strings", lambda value: _is_list(value, str)
_MEMBERS: list[Rule] = [
    ("device", lambda t: t.device, "a string", lambda value: isinstance(value, str)),
    ("requirements", lambda t: t.requirements, "a tuple of strings", lambda v: type(v) is tuple and _is_list(v, str)),
    ("runtime_functions", lambda t: t.runtime_functions, *_STRINGS),
    ("listings", lambda t: t.listings, *_STRINGS),
    ("listing", lambda t: t.listing, "a method", callable),
    ("emit", lambda t: t.emit, "a method", callable),
    ("stages(0)", lambda t: t.stages(0), "a sequence of `Stage`s of passes", _are_stages),
    ("stages(2)", lambda t: t.stages(2), "a sequence of `Stage`s of passes", _are_stages),
    *(
        (f"without({name!r})", lambda t, name=name: t.without(name), "a target", lambda v: not _lacking(v, Target))
        for name in ("tiling", "vectorization", "fusion")
    ),
    ("preferences.lanes('f32')", lambda t: t.preferences.lanes("f32"), "a positive integer", _is_count),
    (
        "preferences.panel(64, 64, 'f32', False)",
        lambda t: t.preferences.panel(64, 64, "f32", False),
        "a positive integer or None",
        lambda value: value is None or _is_count(value),
    ),
    (
        "preferences.longest_fused_row()",
        lambda t: t.preferences.longest_fused_row(),
        "a number of bytes",
        lambda value: _is_count(value, 0),
    ),
]


def _missing(target: Any) -> Iterator[str]:
    yield from (f"it has no `{name}`" for name in _lacking(target, Target))
    if hasattr(target, "preferences"):
        yield from (f"its preferences have no `{name}`" for name in _lacking(target.preferences, Preferences))


def _ill_typed(target: Any) -> Iterator[str]:
    for member, get, expected, holds in _MEMBERS:
        try:
            if not holds(value := get(target)):
                yield f"`{member}` must be {expected}, not {value!r:.80}"
        except Exception as error:
            yield f"`{member}` raised {type(error).__name__}: {error}"


def _repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _inconsistent(target: Target) -> Iterator[str]:
    names, tuned = pipeline.stage_names(target), pipeline.stages(target, 2)
    yield from (f"two stages are named `{name}`" for name in _repeated(names))
    if [stage.name for stage in tuned] + list(target.listings) != names:
        yield "its stages must have the same names at every `opt_level`"
    for stage in tuned:
        twice = _repeated([step.name for step in stage.passes])
        yield from (f"two passes of stage `{stage.name}` are named `{name}`" for name in twice)
    try:
        runtime = find_runtime(target.device)
    except RunError:
        yield f"no runtime named {target.device!r} is in the entry-point group `stepwell.runtimes`"
        return
    # The runtime's other members may exist only on an instance, so they are left to the cases, which call them.
    if not _is_list(runtime.missing(target.requirements), str):
        yield "its runtime's `missing` must give a list of strings"


def faults(name: str, elsewhere: str) -> list[str]:
    """A sentence for each fault in a target's interface. `elsewhere` is the target's `repr` in another process."""
    target = find_target(name)
    problems = list(_missing(target)) or list(_ill_typed(target)) or list(_inconsistent(target))
    if not repr(target) == repr(find_target(name)) == elsewhere:
        problems.append(f"its `repr` keys the cache, so it must be the same each time, unlike {target!r:.80}")
    return problems
