"""The line and the layer that each operator of a PyTorch model is given."""

import importlib.util
import inspect
import re
from types import SimpleNamespace

import pytest
import torch

import stepwell
from stepwell.errors import UnsupportedError
from stepwell.frontends.pytorch import nodes


class Block(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def helper(self, x):
        return self.function(x)

    def forward(self, x):
        return self.helper(x)


HELPER_LINE = f"test_locations.py:{inspect.getsourcelines(Block.helper)[1] + 1}"


def test_a_message_names_the_line_in_a_helper_method():
    with pytest.raises(UnsupportedError, match=re.escape(HELPER_LINE)):
        stepwell.compile(torch.nn.Sequential(Block(torch.linalg.matrix_exp)), (torch.eye(3),))


def test_a_line_in_another_package_is_not_the_models(tmp_path):
    (file := tmp_path / "site-packages/library/ops.py").parent.mkdir(parents=True)
    file.write_text("def doubled(x):\n    return x * 2\n")
    spec = importlib.util.spec_from_file_location("ops", file)
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    program = stepwell.compile(torch.nn.Sequential(Block(library.doubled)), (torch.eye(3),))
    assert [kernel.launch.source for kernel in program.profile(torch.eye(3)).kernels] == [HELPER_LINE]


def test_the_users_own_exports_are_left_as_they_were():
    stepwell.lower(Block(torch.exp), (torch.eye(3),), "cpu", "input")
    (node,) = torch.export.export(Block(torch.exp), (torch.eye(3),)).graph.output_node().args[0]
    assert "in forward" in node.stack_trace and "in helper" not in node.stack_trace


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("", ""),
        ("layer4.0.conv2", "layer4.0.conv2"),
        ("L['self']", ""),
        ("L['self']._modules['layer4'][0].conv2", "layer4.0.conv2"),
        ("getattr(L['self'].layer4, '0').conv2", "layer4.0.conv2"),
    ],
)
def test_a_layer_has_one_name_however_it_was_traced(path, name):
    assert nodes.layer_name(SimpleNamespace(meta={"nn_module_stack": {"outer": ("x", 0), "inner": (path, 0)}})) == name
