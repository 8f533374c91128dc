import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
from torch_mlir import ir

from stepwell.codegen.llvm import Processor, object_code, translate
from stepwell.ir.mlir.context import building
from stepwell.runtime.cpu.linker import link

RANDOM = np.random.default_rng(0)
EDGES = np.array([0, 1, 0x80000000, 0x7F800000, 0xFF800000, 0x7FC00000, 0x7F800001, 0xFFC00123, 0x3DCCCCCD], np.uint32)
PATTERNS = {
    "f16": np.arange(2**16, dtype=np.uint16),
    "bf16": np.arange(2**16, dtype=np.uint16),
    "f32": np.concatenate([EDGES, RANDOM.integers(2**32, size=5000, dtype=np.uint32)]),
    "f64": np.concatenate(
        [
            np.array([0.1, -0.0, np.inf, np.nan, 5e-324]).view(np.uint64),
            RANDOM.integers(2**64, size=5000, dtype=np.uint64),
        ]
    ),
}


@pytest.mark.parametrize("type", PATTERNS)
def test_every_bit_survives(type):
    bits, shape = PATTERNS[type], f"{len(PATTERNS[type])}x{type}"
    values = f'dense<"0x{bits.tobytes().hex()}"> : tensor<{shape}>'
    text = f"llvm.mlir.global constant @table({values}) : !llvm.array<{len(bits)} x {type}>"
    with building():
        module = llvm.parse_assembly(translate(ir.Module.parse(text)))
    library = link([object_code(module, Processor(llvm.get_process_triple(), "", ()))], ["table"], {})
    assert ctypes.string_at(library["table"], bits.nbytes) == bits.tobytes()
