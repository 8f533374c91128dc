"""Compile one case, run it, and compare the results with NumPy's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from stepwell import api
from stepwell.diagnostics.kit.cases import CASES
from stepwell.diagnostics.kit.graph import Graph, Value
from stepwell.driver import pipeline
from stepwell.loading import load
from stepwell.targets import find_target

# Tolerances are shares of a result's largest element. f16's allows two roundings, and f32's not one rounding to f16.
TOLERANCES = {"f32": 1e-5, "f16": 2e-3}


def faults(target: str, name: str, folder: Path, runs: bool) -> list[str]:
    """Compile the case of a given name, run it if `runs`, and return a sentence for each thing that is wrong."""
    case, source, saved = CASES[name], folder / "case.mlir", folder / "case.stepwell"
    graph = Graph()
    source.write_text(graph.text(case.build(graph)))
    program = api.compile(source, target=target, opt_level=case.opt_level, threads=case.threads)
    stages = pipeline.stage_names(find_target(target)) if case.is_listed else []
    problems = [
        f"stage `{stage}` is empty" for stage in stages if not api.lower(source, None, target, stage).text.strip()
    ]
    if case.is_reloaded:
        program.save(saved)
        program = load(saved) if runs else program
    for rows in case.rows if runs else ():
        graph = Graph(rows)
        expected, inputs = case.build(graph), [value.array.copy() for value in graph.inputs]
        with ThreadPoolExecutor(case.threads) as callers:
            for results in callers.map(lambda _: program(*inputs), range(case.threads)):
                where = f"with {rows} rows, " if len(case.rows) > 1 else ""
                problems += [where + fault for fault in _differences(results, expected)]
        if not all(np.array_equal(now, value.array) for now, value in zip(inputs, graph.inputs)):
            problems.append("the call changed an input")
    return list(dict.fromkeys(problems))


def _differences(results: Any, expected: Sequence[Value]) -> list[str]:
    differences = []
    for number, (got, value) in enumerate(zip(results if len(expected) > 1 else [results], expected, strict=True)):
        if (got.shape, got.dtype) != (value.shape, value.array.dtype):
            differences.append(
                f"result {number} is {got.dtype}{list(got.shape)}, not {value.array.dtype}{list(value.shape)}"
            )
            continue
        scale = np.abs(value.wide[np.isfinite(value.wide)]).max(initial=0)
        wrong = np.argwhere(~np.isclose(got.astype(float), value.wide, 0, TOLERANCES.get(value.element, 0) * scale))
        if len(wrong):
            first = tuple(wrong[0].tolist())
            differences.append(
                f"result {number} is wrong in {len(wrong)} of {got.size} elements: "
                f"at {list(first)} it is {got[first]!s}, not {value.array[first]!s}"
            )
    return differences
