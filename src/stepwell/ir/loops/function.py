"""A function on tensors as passes see it: its structured operations in order, with views folded into their loads.

This is a view, not a second IR: `reader` makes it from a `func.func`, and `writer` puts it back after each pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, Tensor
from stepwell.ir.loops.poly import Atom, Shape, Size


@dataclass(frozen=True, eq=False)
class Generic:
    """A `linalg.generic`. Its first `parallel` loops are the dimensions of its results, and the others reduce."""

    sizes: Shape
    parallel: int
    results: tuple[Tensor, ...]
    body: tuple[Expr, ...]
    init: tuple[Expr, ...] = ()  # where each reduction starts
    location: Any = None

    @property
    def shape(self) -> Shape:
        return self.sizes[: self.parallel]

    @property
    def is_reduction(self) -> bool:
        return bool(self.init)

    @cached_property
    def loads(self) -> list[Load]:
        return expr.loads(self.body + self.init)

    @cached_property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(load.tensor for load in self.loads))

    def with_expressions(self, change: Callable[[Sequence[Expr]], tuple[Expr, ...]]) -> Generic:
        changed = change(self.body + self.init)
        return replace(self, body=changed[: len(self.body)], init=changed[len(self.body) :])

    def with_loads(self, change: Callable[[Load], Expr]) -> Generic:
        return self.with_expressions(
            lambda roots: expr.rewrite(roots, lambda e: change(e) if isinstance(e, Load) else e)
        )

    def with_loops(self, sizes: Sequence[Size], parallel: int, old_counters: Sequence[Size]) -> Generic:
        """The same computation over other loops, given each old counter in terms of the new ones."""
        moved = self.with_expressions(lambda roots: expr.substitute(roots, poly.bind_loops(old_counters)))
        return replace(moved, sizes=tuple(sizes), parallel=parallel)

    def with_order(self, order: Sequence[int]) -> Generic:
        """Keep the listed loops, in that order. Those left out must run once."""
        old = [poly.loop(order.index(number)).poly if number in order else 0 for number in range(len(self.sizes))]
        return self.with_loops([self.sizes[n] for n in order], sum(n < self.parallel for n in order), old)

    def without_empty_loops(self) -> Generic:
        """Return an operation with the same results that reads nothing, if one of the loops never runs."""
        if 0 in self.shape:
            zeros = tuple(expr.const(0, result.type) for result in self.results)
            return replace(self, sizes=self.shape, body=zeros, init=())
        return replace(self, sizes=self.shape, body=self.init, init=()) if 0 in self.sizes else self

    def without_empty_loads(self) -> Generic:
        """Replace each load from an empty tensor by its padding, or else by 0."""
        return self.with_loads(
            lambda load: (
                load if 0 not in load.shape else load.padding.fill if load.padding else expr.const(0, load.type)
            )
        )

    def with_split(self, number: int, outer: Size, inner: Size) -> Generic:
        """Split one loop in two."""
        new = poly.counters(len(self.sizes) + 1)
        old = (*new[:number], new[number] * inner + new[number + 1], *new[number + 2 :])
        sizes = (*self.sizes[:number], outer, inner, *self.sizes[number + 1 :])
        return self.with_loops(sizes, self.parallel + (number < self.parallel), old)


@dataclass(frozen=True)
class View:
    """A tensor under one of its shapes."""

    tensor: Tensor
    shape: Shape

    def at(self, index: Sequence[Size | Expr]) -> Load:
        return expr.load(self.tensor, self.shape, index)

    @property
    def adds_symbols(self) -> bool:
        """Whether the shape has a symbol that the tensor's lacks, and so may be measured after the tensor is made."""
        own, viewed = (set().union(*map(poly.variables, shape)) for shape in (self.tensor.shape, self.shape))
        return not viewed <= own


@dataclass(frozen=True, eq=False)
class Opaque:
    """Control flow, or an operation of the `stepwell` dialect. Passes must leave what it reads in row-major order."""

    name: str
    operands: tuple[View, ...]
    results: tuple[Tensor, ...] = ()
    sizes: Shape = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    location: Any = None
    regions: tuple[Function, ...] = ()  # they may read any tensor that is made before this operation

    @property
    def inputs(self) -> list[Tensor]:
        captured = (tensor for region in self.regions for tensor in region.captured())
        return list(dict.fromkeys([*(operand.tensor for operand in self.operands), *captured]))


Node: TypeAlias = Generic | Opaque

CHECK = "stepwell.check"  # fails the call unless its operand, one boolean, is true
MEASURE = "stepwell.measure"  # its sizes are symbols that depend on data, and its i64 operand holds their values
SCAN = "stepwell.scan"  # running totals, by its `combiner`, along the middle of three dimensions
SCATTER = "stepwell.scatter"  # a copy with rows replaced or combined at given positions, along the same
SORT = "stepwell.sort"  # the positions that put i64 keys in stable ascending order, along the same
RANK = "stepwell.rank"  # the first few of those positions, or with a second operand the one that has that rank
# A sort on a GPU, as `graph/many_blocks/merge_sorts.py` describes it.
SORT_RUNS = "stepwell.sort_runs"  # sorts each `run` of keys by itself
MERGE = "stepwell.merge"  # merges pairs of sorted runs. Its size is how many keys of a line lie beyond the first run.
DISTINCT = "distinct"  # on a scatter: no position of a line that is in range occurs twice
PART = "part"  # on a scan or a scatter that takes totals: how many elements each of those stands for
LAUNCH = "stepwell.launch"  # runs a kernel on a device
CALL = "stepwell.call"  # runs a layer, with the caller's symbols; `inline-layers` removes it
WORDS = "stepwell.words"  # the same memory as its operand, as i32
DOT = "stepwell.dot"  # in a body: the sum of the products of the parts of two words, whose `left` ones have a type
# By the left parts, the type of the right ones and of the sum. Two words of 32 bits may also both hold i16.
DOTS = {"i16": ("i8", "i32"), "u8": ("i8", "i32"), "i8": ("i8", "i32"), "bf16": ("bf16", "f32")}
IF = "scf.if"  # the outputs of its first region if its operand, one boolean, is true, and else of its second
VERSIONS = "stepwell.versions"  # on an `IF` that has a size for its operand, and takes its first region if that is 1
WHILE = "scf.while"  # its operands, passed through its second region for as long as its first gives true for them
STOPS = (CHECK, MEASURE, WHILE)  # where a call can end early: a loop can be interrupted
PORTS = "stepwell.ports"  # on `main`: the names of its symbols, and the names and dtypes of its inputs and outputs
UPDATES = "stepwell.updates"  # on `main`: pairs of numbers, of an output and of the input whose new value it is
# On `main`: for each weight that it takes, the `type` of what that holds, and the number of its largest `source`,
# which is -1 for a table of constants.
CONTENTS = "stepwell.contents"
KEPT = "stepwell.kept"  # on `main`: the numbers of the source's weights that it takes as they are
# On a function that stands for several equal layers of a model, and on the one that prepares its weights. The graph
# passes treat it as they do `main`.
LAYER = "stepwell.layer"
WRITES_EARLY = "stepwell.writes_early"  # on `main`: a call that fails may leave the inputs that it updates half written
CONSTANTS = "stepwell.constants"  # on a module: the bytes of the last weights of `main`, which the source held itself
ARGUMENT = "stepwell.argument"  # stands, in any function, for the argument of the entry that has its `number`
DEVICE = "stepwell.device"  # on a kernel that runs beside the target's own: its accelerator
# On a scatter or a launch: its result is written over its first operand. On a launch it may be a count of such pairs.
IN_PLACE = "in_place"
AS_WRITTEN = "stepwell.as_written"  # on a kernel, or an operation that will be in one: it gets no schedule of ours
BY_REFERENCE = "stepwell.by_reference"  # on `main`: the outputs in its `UPDATES` are not results for the caller
REGION = "region"  # the name of each function that is a part of a branch or a loop


@dataclass
class Function:
    name: str
    symbols: list[Atom] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    weights: set[Tensor] = field(default_factory=set)  # the inputs that stay the same from call to call
    nodes: list[Node] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    is_kernel: bool = False  # a kernel also takes the tensors that it writes its outputs to
    is_loop_body: bool = False  # then each output is the next value of an input
    attributes: dict[str, Any] = field(default_factory=dict)
    is_branch: bool = False  # then it may give a tensor from outside as an output

    def users(self) -> defaultdict[Tensor, list[Node]]:
        result = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                result[tensor].append(node)
        return result

    def returned(self) -> set[Tensor]:
        return {output.tensor for output in self.outputs}

    def made(self) -> set[Tensor]:
        return {result for node in self.nodes for result in node.results}

    def updated_inputs(self) -> set[Tensor]:
        """The inputs that the model changes in place."""
        numbers = {old.value for _, old in self.attributes.get(UPDATES, ())}
        return {tensor for number, tensor in enumerate(self.inputs) if number in numbers}

    def updates(self) -> list[tuple[Tensor, Tensor]]:
        """The new value of each input that the model changes in place, with that input."""
        pairs = self.attributes.get(UPDATES, ())
        return [(self.outputs[new.value].tensor, self.inputs[old.value]) for new, old in pairs]

    def could_overwrite(self, tensor: Tensor) -> bool:
        """Whether views and scatters alone lead to a tensor from one that a write in place would save copying.

        Those are the inputs that the model changes, and what enters or leaves a branch or a loop.
        """
        for node in reversed(self.nodes):
            if tensor not in node.results:
                continue
            if not (as_scatter(node) or viewed_by(node)):
                return bool(regions_of(node))
            tensor = node.inputs[0]
        return self.name == REGION or tensor in self.updated_inputs()

    def captured(self) -> list[Tensor]:
        """The tensors that a region reads, but neither makes nor takes as inputs."""
        own = self.made().union(self.inputs)
        read = [*(tensor for node in self.nodes for tensor in node.inputs), *(view.tensor for view in self.outputs)]
        return [tensor for tensor in dict.fromkeys(read) if tensor not in own]

    def walk(self) -> Iterator[Node]:
        """Every operation in order, each before those in its regions."""
        for node in self.nodes:
            yield node
            for region in regions_of(node):
                yield from region.walk()

    def weight_only(self, with_sine_tables: bool = True) -> set[Tensor]:
        """The weights, and the tensors of fixed size that are computed from weights and constants alone.

        What is computed from constants alone is usually cheaper to compute again than to load. Tables of sines and
        cosines, such as a Fourier transform's, are not, and so count as weights. A pass that rounds weights leaves them
        out by `with_sine_tables`, since a transform's error would then reach every frequency.
        """
        fixed, derived = set(self.weights), set(self.weights)
        for node in self.nodes:
            if isinstance(node, Generic) and fixed.issuperset(node.inputs) and not symbols_of(node):
                fixed.update(node.results)
                if not derived.isdisjoint(node.inputs) or (with_sine_tables and _computes_sines(node)):
                    derived.update(node.results)
        return derived

    def drop_dead_nodes(self) -> None:
        needed, kept = self.returned(), []
        for node in reversed(self.nodes):
            if not node.results or not needed.isdisjoint(node.results) or measured_by(node):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]


def _computes_sines(node: Generic) -> bool:
    return any(expr.is_op(part, "math.sin", "math.cos") for part in expr.walk(node.body))


def prepare_name(name: str) -> str:
    """The name of the function that does the weight-only work of `main`, or of a layer."""
    return "prepare" if name == "main" else f"prepare_{name}"


def regions_of(node: Node) -> tuple[Function, ...]:
    return node.regions if isinstance(node, Opaque) else ()


def measured_by(node: Node) -> set[Atom]:
    """The symbols that an operation gives values to, itself or in its regions."""
    if isinstance(node, Opaque) and node.name == MEASURE:
        return {atom for size in node.sizes for atom in poly.variables(size)}
    return {atom for region in regions_of(node) for inner in region.nodes for atom in measured_by(inner)}


def chosen_version(node: Opaque, sizes: poly.Binding) -> Function | None:
    """For a branch between a kernel's versions, the region that runs for some values of the symbols."""
    return node.regions[poly.substitute(node.sizes[0], sizes) != 1] if node.name == IF and node.sizes else None


def in_place_count(node: Opaque) -> int:
    """How many of an operation's first results are written over as many of its first operands."""
    mark = node.attributes.get(IN_PLACE, 0)
    return int(getattr(mark, "value", mark)) if node.name == LAUNCH else int(IN_PLACE in node.attributes)


def as_scatter(node: Node) -> Opaque | None:
    return node if isinstance(node, Opaque) and node.name == SCATTER else None


def viewed_by(node: Node) -> Load | None:
    """The one load of an operation that only picks elements by their positions, or None for any other."""
    if not isinstance(node, Generic) or node.is_reduction or len(node.body) != 1:
        return None
    (value,) = node.body
    return value if isinstance(value, Load) and not value.padding and not value.args else None


def sizes_of(node: Node) -> list[Size]:
    """Every size and index that an operation mentions."""
    sizes = [*node.sizes, *(size for result in node.results for size in result.shape)]
    if isinstance(node, Opaque):
        return sizes + [size for operand in node.operands for size in operand.shape]
    sizes += [size for load in node.loads for size in load.shape]
    return sizes + [index for part in expr.walk(node.body + node.init) for index in part.indices]


def symbols_of(node: Node) -> set[Atom]:
    return {atom for size in sizes_of(node) for atom in poly.variables(size) if atom.kind == "symbol"}


def elementwise(shape: Sequence[Size], value: Expr, location: Any = None, result: Tensor | None = None) -> Generic:
    shape = tuple(shape)
    return Generic(shape, len(shape), (result or Tensor(value.type, shape),), (value,), (), location)


def copy_of(view: View, location: Any = None, result: Tensor | None = None) -> Generic:
    return elementwise(view.shape, view.at(poly.counters(len(view.shape))), location, result)


def renamed_views(views: Sequence[View], renamed: dict[Tensor, Tensor]) -> list[View]:
    return [View(renamed.get(view.tensor, view.tensor), view.shape) for view in views]


def with_tensors(node: Node, renamed: dict[Tensor, Tensor]) -> Node:
    """Make an operation read other tensors."""
    if renamed.keys().isdisjoint(node.inputs):
        return node
    if isinstance(node, Opaque):
        regions = (
            replace(
                region,
                nodes=[with_tensors(inner, renamed) for inner in region.nodes],
                outputs=renamed_views(region.outputs, renamed),
            )
            for region in node.regions
        )
        return replace(node, operands=tuple(renamed_views(node.operands, renamed)), regions=tuple(regions))
    return node.with_loads(lambda e: Load(renamed.get(e.tensor, e.tensor), e.shape, e.index, e.padding, e.args))
