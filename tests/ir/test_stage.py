import pytest
from torch_mlir import ir

from stepwell import CompileError
from stepwell.ir.mlir.context import building
from stepwell.ir.stage import Stage


def test_leftover_operation_is_named_with_its_line():
    text = 'func.func @f() { %0 = tensor.empty() : tensor<2xf32> loc("model.py":7:0) return }'
    with (
        building(),
        pytest.raises(CompileError, match=r"`tensor.empty` is not legal at stage `buffers`, from model.py:7"),
    ):
        Stage("buffers", [], ("func", "memref")).check(ir.Module.parse(text))
