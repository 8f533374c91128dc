"""The kernels of the operations that linalg cannot say. `graph/many_blocks/` spreads long ones over launches."""

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.function import MERGE, SCAN, SCATTER, SORT, SORT_RUNS, Opaque
from stepwell.targets.gpu.code import ThreadSchedule
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.expansions.scan import Scan
from stepwell.targets.gpu.expansions.scatter import scatter_schedule
from stepwell.targets.gpu.expansions.sort import CountingSort, Merge, SortRuns


def expansion_of(node: Opaque, gpu: Gpu) -> ThreadSchedule:
    if node.name == SCATTER:
        return scatter_schedule(node, gpu)
    for name, schedule in ((SCAN, Scan), (SORT, CountingSort), (SORT_RUNS, SortRuns), (MERGE, Merge)):
        if node.name == name:
            return schedule(node, gpu)
    raise UnsupportedError(f"`{node.name}` is not an operation that a kernel can hold")
