"""The least time that this machine could take for a kernel: for its arithmetic, or for moving its bytes."""

import functools
import math

import numpy as np

from stepwell.diagnostics import fma_limit
from stepwell.driver import compilation
from stepwell.driver.workers.lowering import Settings
from stepwell.frontends.mlir.source import Source
from stepwell.frontends.model import Model
from stepwell.runtime.program import Program

_SWEEP = b"""
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = arith.negf %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""
_BURSTS = 40
_MOST_BYTES = 1 << 27  # past every cache, so that more would stream no slower


class Limits:
    def __init__(self, threads: int) -> None:
        self.gflops = fma_limit.gflops(threads, _BURSTS)
        model = Model(Source("sweep", None, _SWEEP).pack())
        self._sweep = Program(compilation.compile_model(model, Settings("cpu", 2)), threads)
        self._rate = functools.cache(self._measure)

    def _measure(self, size: int) -> float:
        """Bytes a second, for the simplest kernel that touches so many. It stays in whichever cache holds them."""
        return size / self._sweep.profile(np.ones(size // 8, np.float32)).seconds

    def least_seconds(self, flops: int, size: int) -> tuple[float, str]:
        rate = self._rate(min(4 ** round(math.log(max(size, 64), 4)), _MOST_BYTES))
        return max((flops / self.gflops / 1e9, "arithmetic"), (size / rate, "memory"))
