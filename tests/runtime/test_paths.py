"""What is shipped holds no path of the machine that built it."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import stepwell
from stepwell.driver.compilation import Progress
from stepwell.driver.objects import write_object
from stepwell.driver.workers.lowering import Settings
from stepwell.frontends.sources import import_model
from stepwell.ir.mlir.context import without_folders
from stepwell.options import Options

EXTRACT = """func.func @main(%x: tensor<?xf32>, %i: index) -> f32 {
  %0 = tensor.extract %x[%i] : tensor<?xf32>
  return %0 : f32
}"""


class Lookup(torch.nn.Module):
    def forward(self, x, i):
        return x[i].exp()


def assert_no_paths(data, folder):
    for path in (folder, Path(__file__).parent, Path(stepwell.__file__).parent, sys.prefix):
        assert str(path).encode() not in data


@pytest.mark.parametrize("kind", ["pytorch", "mlir"])
def test_a_program_and_an_object_name_only_files_and_lines(tmp_path, kind):
    (file := tmp_path / "at home at night" / "m.mlir").parent.mkdir()
    file.write_text(EXTRACT)
    x, place = np.ones(5, np.float32), f"test_paths.py:{Lookup.forward.__code__.co_firstlineno + 1}"
    source, examples = (Lookup(), (torch.ones(5), torch.tensor([1]))) if kind == "pytorch" else (file, None)
    inside, place = (np.array([1]), place) if kind == "pytorch" else (np.array(1), "m.mlir:2")
    program = pickle.loads(data := pickle.dumps(stepwell.compile(source, examples)))
    with pytest.raises(IndexError, match=f" at {place}"):
        program(x, inside + 9)
    assert place in {kernel.launch.source for kernel in program.profile(x, inside).kernels}
    files = write_object(import_model(source, examples, Options()), Settings("cpu", 2), tmp_path / "m.o", Progress())
    assert_no_paths(data + b"".join(path.read_bytes() for path in files), tmp_path)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "vulkan", "npu"])
def test_a_program_from_jax(tmp_path, target):
    program = stepwell.compile(jax.jit(lambda x: jax.nn.softmax(x @ x)), (np.ones((8, 8), np.float16),), target=target)
    assert_no_paths(pickle.dumps(program), tmp_path)


def test_names_of_nodes_keep_their_slashes():
    places = ["node '/layer/Conv:0'", "dense/MatMul", "/a/m.mlirbc", "../a/m.mlir:3:7", "/a/m.mlir:3: n/2 is odd"]
    assert list(map(without_folders, places)) == [*places[:2], "m.mlirbc", "m.mlir:3:7", "m.mlir:3: n/2 is odd"]
