"""Turn each group of operations into a kernel function, and a launch of it. Equal kernels become one function."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from stepwell.graph.choices import loops_text
from stepwell.graph.group_kernels import Grouping
from stepwell.graph.many_blocks.order_scatters import PART_LENGTH
from stepwell.graph.many_blocks.parts import longest
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.pipelines import FedWindow, transformed_rows
from stepwell.ir.analysis.side_by_side import chains_of
from stepwell.ir.analysis.two_levels import with_two_levels
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import (
    CALL,
    CHECK,
    DEVICE,
    IF,
    IN_PLACE,
    LAUNCH,
    MEASURE,
    WHILE,
    WORDS,
    Function,
    Generic,
    Node,
    Opaque,
    View,
    copy_of,
    sizes_of,
    with_tensors,
)
from stepwell.ir.loops.nest import Nest, nests_of
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.loops.reader import is_kernel
from stepwell.ir.loops.writer import write
from stepwell.ir.mlir.context import functions, fused


def separate_outputs(function: Function, hands_on: bool = False) -> None:
    """Copy outputs where need be, so that each has memory of its own, whose size is known when it is written.

    A loop body may give back a value that it leaves alone. With `hands_on`, a branch may give a tensor from outside.
    """
    free = function.made().union(function.captured() if hands_on and function.is_branch else ())
    for number, view in reversed(list(enumerate(function.outputs))):  # the new values of inputs choose first
        is_free = view.tensor in free or (function.is_loop_body and view.tensor is function.inputs[number])
        if not is_free or view.adds_symbols or (0 in view.shape and view.shape != view.tensor.shape):
            function.nodes.append(copy_of(view))
            function.outputs[number] = View(function.nodes[-1].results[0], view.shape)
        free.discard(view.tensor)


class Outliner:
    """Appends kernels to a module."""

    def __init__(self, module: ir.Module, device: str, is_beside: bool = False) -> None:
        """`is_beside` says that the device is an accelerator, whose kernels the CPU's passes must leave alone."""
        self._module, self._device, self._is_beside = module, device, is_beside
        self._earlier = sum(map(is_kernel, functions(module)))
        self._names: dict[bytes, str] = {}
        # Kernels take their tensors from here by place and type. So most equal ones are known before being written.
        self._tensors: dict[tuple[int, str, Shape], Tensor] = {}
        self._known: dict[Any, str] = {}

    def outline(self, function: Function, grouping: Grouping) -> dict[Node, list[Node]]:
        """Replace each group of a function's operations by a launch, except those that the host itself runs.

        Returns the group of each launch.
        """
        launched: dict[Node, list[Node]] = {}
        function.nodes = [node for group in grouping.groups for node in group]
        users, returned = function.users(), function.returned() | grouping.stored
        function.nodes = []
        for group in grouping.groups:
            made = [result for node in group for result in node.results]
            outputs = [t for t in made if t in returned or not set(users[t]) <= set(group) or not users[t]]
            if isinstance(group[0], Opaque) and group[0].name in (CALL, CHECK, MEASURE, IF, WHILE, LAUNCH, WORDS):
                function.nodes += group
            else:
                family = "attention" if group[-1] in grouping.attentions else _family(group, self._device)
                function.nodes.append(self.launch(group, outputs, family))
                launched[function.nodes[-1]] = group
        return launched

    def launch(self, group: Sequence[Node], outputs: list[Tensor], family: str) -> Opaque:
        """Define a kernel for a group, unless an equal one exists, and return its launch. `family` starts its name."""
        shapes: dict[Tensor, Shape] = {}
        for node in group:
            for use in node.loads if isinstance(node, Generic) else node.operands:
                shapes.setdefault(use.tensor, use.shape)
            shapes.update(
                (result, node.shape if isinstance(node, Generic) else result.shape) for result in node.results
            )
        made = {result for node in group for result in node.results}
        inputs = [tensor for tensor in shapes if tensor not in made]

        atoms = list(dict.fromkeys(atom for node in group for size in sizes_of(node) for atom in _parameters(size)))
        symbols = [poly.symbol(number, atom.low, atom.high) for number, atom in enumerate(atoms)]
        binding = {atom: symbol.poly for atom, symbol in zip(atoms, symbols)}
        forms = (
            (place, tensor.type, _substitute(shape, binding)) for place, (tensor, shape) in enumerate(shapes.items())
        )
        local = {tensor: self._tensors.setdefault(form, Tensor(*form[1:])) for tensor, form in zip(shapes, forms)}
        kernel = Function("kernel", symbols, [local[tensor] for tensor in inputs], is_kernel=True)
        kernel.attributes = {DEVICE: self._device} if self._is_beside else {}
        kernel.nodes = [with_shapes(node, local, binding) for node in group]
        kernel.outputs = [View(local[tensor], local[tensor].shape) for tensor in outputs]

        heaviest = max(
            group, key=lambda node: poly.estimate(poly.product(node.sizes)) * (1 + len(getattr(node, "init", ())))
        )
        attributes = {
            "kernel": ir.FlatSymbolRefAttr.get(self._define(kernel, family, heaviest)),
            "device": self._device,
        }
        attributes["loops"] = loops_text(heaviest)
        if isinstance(heaviest, Opaque) and IN_PLACE in heaviest.attributes:
            attributes[IN_PLACE] = True
        operands = tuple(View(tensor, tensor.shape) for tensor in inputs)
        location = fused(heaviest.location, *(node.location for node in group))
        return Opaque(LAUNCH, operands, tuple(outputs), tuple(atom.poly for atom in atoms), attributes, location)

    def _define(self, kernel: Function, family: str, heaviest: Node) -> str:
        nodes = (
            (node.sizes, node.parallel, node.results, node.body, node.init) if isinstance(node, Generic) else node
            for node in kernel.nodes
        )
        if (key := (*kernel.symbols, *kernel.inputs, *kernel.outputs, *nodes)) not in self._known:
            self._known[key] = self._write(kernel, family, heaviest)
        return self._known[key]

    def _write(self, kernel: Function, family: str, heaviest: Node) -> str:
        with ir.InsertionPoint(self._module.body), heaviest.location or ir.Location.unknown():
            func = write(kernel)
        key = hashlib.sha256(func.get_asm(use_local_scope=True, assume_verified=True).encode()).digest()
        if key in self._names:
            func.erase()
        else:
            self._names[key] = f"{family}_{self._earlier + len(self._names)}"
            func.attributes["sym_name"] = ir.StringAttr.get(self._names[key])
        return self._names[key]


def _parameters(size: Size) -> Iterator[Atom]:
    """The atoms that become a kernel's symbols. An extremum is one too, since no affine map can state it."""
    for monomial in sorted(poly.terms(size)):
        for atom in monomial:
            is_fixed = all(variable.kind == "symbol" for variable in poly.variables(atom.poly))
            if is_fixed and atom.kind in ("symbol", "min", "max"):
                yield atom
            else:
                yield from (inner for arg in atom.args for inner in _parameters(arg))


def _substitute(shape: Shape, binding: poly.Binding) -> Shape:
    return tuple(poly.substitute(size, binding) for size in shape)


def with_shapes(node: Node, local: dict[Tensor, Tensor], binding: poly.Binding) -> Node:
    """An operation on other tensors, which all its results must have, and with some of its sizes replaced."""
    node = with_tensors(node, local)
    node = replace(
        node, sizes=_substitute(node.sizes, binding), results=tuple(local[result] for result in node.results)
    )
    if isinstance(node, Opaque):
        return replace(
            node, operands=tuple(View(view.tensor, _substitute(view.shape, binding)) for view in node.operands)
        )
    return node.with_expressions(lambda roots: expr.substitute(roots, binding)) if binding else node


def _family(group: Sequence[Node], device: str) -> str:
    """The word that starts the name of a kernel which is not an attention."""
    if isinstance(group[0], Opaque):
        return group[0].name.removeprefix("stepwell.")
    generics = [node for node in group if isinstance(node, Generic)]
    reductions = [node for node in generics if node.is_reduction]
    if not reductions:
        if len(generics) > 1:
            return "transform"
        return "gather" if any(load.args for load in generics[0].loads) else "elementwise"
    first = reductions[0]
    if len(generics) > 2 or generics[0] is not first or len(reductions) > 1:
        kernel = Function("", nodes=[*group])
        nests = with_two_levels(kernel, nests_of(kernel))
        plain = [nest for nest in nests if isinstance(nest, Nest)]
        if FedWindow.of(plain) or transformed_rows(plain) is not None:
            return "pipeline"
        return "contraction" if len(nests) == 1 or chains_of(nests) else "rows"
    if idioms.factors(first.body):
        return "contraction"
    slides = any(idioms.sliding_loops(load, first.parallel) for load in first.loads)
    return "window" if slides and (device == "cpu" or not _reads_parts(first)) else "reduction"


def _reads_parts(node: Generic) -> bool:
    """Whether a sliding reduction looks like the first level of one that was cut: it is long, and has no padding."""
    depth = longest(poly.product(node.sizes[node.parallel :]))
    return depth >= PART_LENGTH and not any(load.padding for load in node.loads)
