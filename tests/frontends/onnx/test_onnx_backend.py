"""The `onnx.backend` interface, and a sample of the standard's node tests through it."""

import types

import numpy as np
import pytest
from onnx import helper
from onnx_graph import Graph

import stepwell
from conformance import onnx_nodes, outcomes, report
from stepwell import onnx_backend


def test_prepare_and_run():
    g, x = Graph(), np.float32([1, -2])
    output = g.Neg(g.input("x", "float32", "n"))
    prepared = onnx_backend.prepare(g.model(output), opt_level=0)
    for inputs in (x, [x], {"x": x}):
        results = prepared.run(inputs)
        assert results[0].tolist() == results[output].tolist() == [-1, 2]
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:1")
    with pytest.raises(stepwell.UnsupportedError, match="CUDA"):
        onnx_backend.run_model(g.model(output), [x], "CUDA")
    assert onnx_backend.is_compatible(g.model(output))
    assert not onnx_backend.is_compatible(g.model(g.Cast(output, to=8)))


def test_run_node():
    x, clip = np.float32([1, -2, 3]), helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(clip, [x, np.float32(2)])["y"].tolist() == [1, -2, 2]
    old = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert onnx_backend.run_node(old, [x], opset_version=6)[0].tolist() == [1, 0, 3]
    with pytest.raises(stepwell.InputError, match="x, high"):
        onnx_backend.run_node(clip, [x])


def test_sample_of_node_tests():
    found = {case.name: onnx_nodes.run(case, opt_level=2) for case in onnx_nodes.cases()[::101]}
    assert not {name: detail for name, (outcome, detail) in found.items() if outcome in outcomes.FAULTS}
    assert report.count(found)[outcomes.PASS] >= 0.85 * len(found)


def test_one_suite_keeps_the_other_section(tmp_path):
    page, given = tmp_path / "operators.md", types.SimpleNamespace(samples=6)
    report.write(page, report.opinfo_section({"float32": {"add": (outcomes.PASS, "")}}, given))
    before = page.read_text()
    for outcome in (outcomes.WRONG, outcomes.PASS):
        results = {row: {"test_add": (outcome, "")} for row in (report.OURS, report.PEER)}
        report.write(page, report.onnx_section(results, given))
    assert page.read_text().startswith(before)
    assert page.read_text().count("## ONNX") == 1 and "test_add" not in page.read_text()
