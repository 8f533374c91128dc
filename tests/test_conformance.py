import pytest

from conformance import opinfo, outcomes

SAMPLE = """
    addbmm as_strided bucketize clamp diagonal_scatter div.floor_rounding index_reduce.mean kthvalue
    nn.functional.adaptive_max_pool2d nn.functional.cross_entropy nn.functional.pad.circular scatter
"""


@pytest.mark.parametrize("name", SAMPLE.split())
def test_operator(name):
    assert opinfo.run(name, "float32", count=4, opt_level=2) == (outcomes.PASS, "")


@pytest.mark.parametrize(("name", "reason"), [("linalg.eigh", "linalg_eigh"), ("linalg.svd", "linalg_svd")])
def test_refusal_names_its_reason(name, reason):
    outcome, detail = opinfo.run(name, "float32", count=4, opt_level=2)
    assert outcome == outcomes.UNSUPPORTED
    assert reason in detail
