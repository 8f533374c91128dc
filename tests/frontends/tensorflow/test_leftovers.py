"""MHLO that some versions of TensorFlow write. JAX has that dialect, so here it writes the bytecode."""

import io

import pytest
from helpers import file_check
from jax._src.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir as jax_ir
from torch_mlir import ir

from stepwell import UnsupportedError
from stepwell.frontends.tensorflow.leftovers import restore_mhlo_operations
from stepwell.ir.mlir.context import building


def restored(operations):
    with make_ir_context():
        text, bytecode = f"func.func @main(%x: tensor<3x4xf32>) {{ {operations} return }}", io.BytesIO()
        jax_ir.Module.parse(text).operation.write_bytecode(bytecode)
    with building():
        restore_mhlo_operations(module := ir.Module.parse(bytecode.getvalue()))
        return str(module)


def test_operations_get_back_the_attributes_that_bytecode_hides():
    text = restored(
        """%copy = mhlo.copy %x : tensor<3x4xf32>
        %best:2 = mhlo.topk(%copy, k = 2) : tensor<3x4xf32> -> (tensor<3x2xf32>, tensor<3x2xi32>)"""
    )
    file_check(text, 'CHECK: %0 = "mhlo.copy"(%arg0) :\nCHECK: "mhlo.topk"(%0) {k = 2 : i64} :')


def test_any_other_operation_is_refused():
    with pytest.raises(UnsupportedError, match=r"mhlo\.reshape"):
        restored("%flat = mhlo.reshape %x : (tensor<3x4xf32>) -> tensor<12xf32>")
