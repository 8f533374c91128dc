"""Make every kernel's results outputs of the program, so that they can be compared."""

from dataclasses import dataclass
from typing import NamedTuple

from stepwell.driver.workers.job import parse_module
from stepwell.driver.workers.lowering import Lowering, Settings
from stepwell.driver.workers.step import Announce
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import PORTS, UPDATES, Opaque, View, chosen_version, in_place_count
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts, replace_function
from stepwell.ir.mlir.context import building, source_line, to_bytecode
from stepwell.runtime.signature import TensorSpec
from stepwell.to_linalg.builder import dtypes


class Exposed(NamedTuple):
    bytecode: bytes  # at the `kernels` stage
    outputs: tuple[TensorSpec, ...]  # without their shapes
    makers: list[tuple[str, str]]  # for each, its kernel, or its branch or loop, and that one's source


@dataclass(frozen=True)
class ExposeJob:
    bytecode: bytes
    settings: Settings
    symbols: tuple[int, ...]  # of the call, which choose among the kernels' versions

    def run(self, announce: Announce) -> Exposed:
        with building():
            module = parse_module(self.bytecode, self.settings.target, announce)
            lowering = Lowering(module, self.settings, announce, is_shown=False)
            for stage in lowering.stages_to("kernels"):
                lowering.run(stage)
            main = read(func := hosts(lowering.module)[0])
            nodes = [node for node in main.nodes if isinstance(node, Opaque)]
            overwritten = {view.tensor for node in nodes for view in node.operands[: in_place_count(node)]}
            made = [(node, result) for node in nodes for result in node.results if result not in overwritten]
            sizes = dict(zip(main.symbols, self.symbols))
            launches = [_maker(node, result, sizes) for node, result in made]
            makers = [(getattr(n.attributes.get("kernel"), "value", n.name), source_line(n.location)) for n in launches]
            main.outputs = [View(result, result.shape) for _, result in made]
            main.attributes.pop(PORTS, None)
            main.attributes.pop(UPDATES, None)
            replace_function(func, [main])
            outputs = tuple(TensorSpec("", dtypes.NAMES[result.type], ()) for _, result in made)
            return Exposed(to_bytecode(lowering.module), outputs, makers)


def _maker(node: Opaque, result: Tensor, sizes: poly.Binding) -> Opaque:
    """The operation that makes a result, or for a kernel with versions the launch in the one that runs."""
    if not (version := chosen_version(node, sizes)):
        return node
    own = version.outputs[node.results.index(result)].tensor
    return next(launch for launch in version.nodes if isinstance(launch, Opaque) and own in launch.results)
