"""Read from the `kernels` stage what the runtime must know of each host function."""

from torch_mlir import ir

from stepwell.ir import poly
from stepwell.ir.context import source_line
from stepwell.ir.function import CHECK, LAUNCH, MEASURE, Function, Opaque
from stepwell.ir.reader import read
from stepwell.ir.rewriting import hosts
from stepwell.lowering.arena import bytes_of, largest_live_set
from stepwell.lowering.lifetimes import Lifetimes
from stepwell.runtime.artifact import Check, Entry, Launch


def describe_entries(module: ir.Module) -> dict[str, Entry]:
    return {function.name: _describe(function) for function in map(read, hosts(module))}


def _describe(function: Function) -> Entry:
    def named(*names: str) -> list[Opaque]:
        return [node for node in function.walk() if isinstance(node, Opaque) and node.name in names]

    kept = function.attributes.get("stepwell.kept")
    return Entry(
        symbols=tuple(int(min(max(0, symbol.low), symbol.high)) for symbol in function.symbols),
        input_ranks=tuple(len(tensor.shape) for tensor in function.inputs if tensor not in function.weights),
        output_ranks=tuple(len(view.shape) for view in function.outputs),
        output_bytes=tuple(poly.estimate(bytes_of(view.tensor)) for view in function.outputs),
        kept=tuple(range(len(function.weights))) if kept is None else tuple(number.value for number in kept),
        live_bytes=largest_live_set(Lifetimes(function)),
        launches=tuple(
            Launch(node.attributes["kernel"].value, node.attributes["loops"].value, source_line(node.location))
            for node in named(LAUNCH)
        ),
        stops=tuple(
            Check(node.attributes["error"].value, node.attributes["message"].value) if node.name == CHECK else None
            for node in named(CHECK, MEASURE)
        ),
    )
