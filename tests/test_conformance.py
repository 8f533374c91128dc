import pytest

from conformance import opinfo

SAMPLE = """
    addbmm as_strided bucketize clamp cummin diagonal_scatter div.floor_rounding index_put index_reduce.mean kthvalue
    nn.functional.adaptive_max_pool2d nn.functional.conv_transpose3d nn.functional.cross_entropy nn.functional.glu
    nn.functional.grid_sample nn.functional.interpolate.bicubic nn.functional.pad.circular remainder scatter unbind
"""


@pytest.mark.parametrize("name", SAMPLE.split())
def test_operator(name):
    assert opinfo.run(name, "float32", count=4, opt_level=2) == (opinfo.PASS, "")
