"""Random functions in the loop form are written as linalg, verified, read back, and compared with what they were."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from torch_mlir import ir

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Index, Load, Tensor
from stepwell.ir.loops.function import IF, REGION, SCAN, WHILE, Function, Generic, Opaque, View, elementwise
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.writer import write
from stepwell.ir.mlir.context import all_operations, building, functions
from stepwell.ir.stage import verify

SYMBOLS = [poly.symbol(0, 1, 5), poly.symbol(1, 2)]
SIZES = [1, 2, 3, 4, SYMBOLS[0].poly, SYMBOLS[1].poly, SYMBOLS[0].poly + 1, 2 * SYMBOLS[1].poly]
SEEDS = range(100)


class Generator:
    """Makes a random function on i64 tensors, so that values can be compared exactly.

    With `is_plain`, it makes only what linalg can say as it stands: loads by whole loops, and constant initial values.
    """

    def __init__(self, seed, is_plain):
        self.random, self.is_plain = random.Random(seed), is_plain

    def function(self):
        inputs = [Tensor("i64", self.shape()) for _ in range(3)]
        function = Function("main", list(SYMBOLS), inputs, weights=set(inputs[2:]))
        made = self.fill(function, inputs, self.random.randint(1, 4), depth=0 if self.is_plain else 2)
        function.outputs = [self.view(tensor) for tensor in made]
        return function

    def shape(self):
        return tuple(self.random.choices(SIZES, k=self.random.choice([0, 1, 1, 2, 2, 3])))

    def view(self, tensor):
        """The tensor under its own shape, or flat, or with its dimensions in another order."""
        shuffled = self.random.sample(tensor.shape, len(tensor.shape))
        return View(tensor, self.random.choice([tensor.shape, tensor.shape, (tensor.count,), (*shuffled, 1)]))

    def fill(self, function, visible, count, depth):
        """Append operations that may read the `visible` tensors, and return their results."""
        made = []
        for _ in range(count):
            kinds = [self.generic] * 6 + [self.scan] + [self.branch, self.loop] * bool(depth)
            node = self.random.choice(kinds)(function, visible + made, depth)
            function.nodes.append(node)
            made += node.results
        return made

    def generic(self, function, visible, depth, shape=None):
        """An elementwise operation or a reduction, with one or two results."""
        source = self.view(self.random.choice(visible))
        if shape is None:
            sizes = tuple(self.random.sample(source.shape, len(source.shape)))
            parallel = self.random.randint(0, len(sizes))
        else:
            sizes, parallel = (*shape, *self.shape()[:1]), len(shape)
        body, init = [], []
        for number in range(self.random.choice([1, 1, 2])):
            value = self.load(source, visible, sizes) * 3 - self.term(visible, sizes)
            if parallel < len(sizes):
                value = Accumulator(number, "i64") * 2 + value  # which depends on the order of the reduction's loops
                is_constant = self.is_plain or self.random.random() < 0.6
                init.append(expr.const(number + 4, "i64") if is_constant else self.term(visible, sizes[:parallel]))
            body.append(value)
        results = tuple(Tensor("i64", sizes[:parallel]) for _ in body)
        return Generic(sizes, parallel, results, tuple(body), tuple(init))

    def term(self, visible, sizes):
        if self.random.random() < 0.3:
            return expr.word(sum(poly.counters(len(sizes))) + self.random.choice(SIZES))
        return self.load(self.view(self.random.choice(visible)), visible, sizes)

    def load(self, view, visible, sizes):
        loops = list(zip(poly.counters(len(sizes)), sizes))
        if self.is_plain:
            fitting = [[counter for counter, length in loops if length == size] for size in view.shape]
            return view.at([self.random.choice(c) for c in fitting]) if all(fitting) else expr.const(5, "i64")
        if loops and self.random.random() < 0.3:  # a window, which may leave the tensor but never runs backwards
            counters = [counter for counter, _ in loops]
            index = [
                self.random.choice(counters) * self.random.choice([1, 1, 2])
                + self.random.choice([0, *counters])
                + self.random.randint(-2, 1)
                for _ in view.shape
            ]
            return view.at(index).with_padding(range(len(index)), expr.const(self.random.randint(-9, 9), "i64"))
        return view.at([self.position(size, loops, visible, sizes) for size in view.shape])

    def position(self, size, loops, visible, sizes):
        """An index that stays inside a dimension: fixed, whole, shifted, reversed, strided, wrapped or gathered."""
        if self.random.random() < 0.08:
            number = expr.apply("arith.index_cast", self.term(visible, sizes), type="index")
            at_least_zero = expr.apply("arith.maxsi", number, Index(0))
            return expr.apply("arith.minsi", at_least_zero, Index(size - 1))
        choices = [0, size - 1]
        for counter, length in loops:
            candidates = [counter, counter, counter + 1, size - 1 - counter, 2 * counter, counter + size - length]
            choices += [index for index in candidates if poly.stays_within(index, size, sizes)]
            choices += [counter % size, poly.minimum(counter, size - 1), *[counter // 2] * poly.at_most(length, size)]
        return self.random.choice(choices)

    def scan(self, function, visible, depth):
        tensor = self.random.choice(visible)
        shape = (1, poly.product(tensor.shape[:1]), poly.product(tensor.shape[1:]))
        return Opaque(SCAN, (View(tensor, shape),), (Tensor("i64", shape),), attributes={"combiner": "arith.addi"})

    def region(self, visible, inputs, shape, depth):
        region = Function(REGION, inputs=inputs)
        visible = visible + inputs
        visible = visible + self.fill(region, visible, self.random.randint(0, 1), depth - 1)
        region.nodes.append(self.generic(region, visible, 0, shape))
        region.outputs = [View(region.nodes[-1].results[0], shape)]
        return region

    def branch(self, function, visible, depth):
        shape, flag = self.shape(), append(function, expr.compare("gt", self.term(visible, ()), 0))
        regions = tuple(self.region(visible, [], shape, depth) for _ in range(2))
        for region in regions:
            region.is_branch = True
        return Opaque(IF, (flag,), (Tensor("i64", shape),), regions=regions)

    def loop(self, function, visible, depth):
        """A loop that takes a value through its body twice."""
        start = (self.view(self.random.choice(visible)), append(function, expr.const(0, "i64")))
        tested, carried, results = ([Tensor("i64", view.shape) for view in start] for _ in range(3))
        test, body = Function(REGION, inputs=tested), self.region(visible, carried, start[0].shape, depth)
        test.outputs = [append(test, expr.compare("lt", View(tested[1], ()).at(()), 2))]
        body.outputs.append(append(body, View(carried[1], ()).at(()) + 1))
        body.is_loop_body = True
        return Opaque(WHILE, start, tuple(results), regions=(test, body))


def append(function, scalar):
    function.nodes.append(elementwise((), scalar))
    return View(function.nodes[-1].results[0], ())


ARITHMETIC = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.divui": operator.floordiv,
    "arith.floordivsi": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.index_cast": lambda value: value,
}
INDEX_ARITHMETIC = {"floordiv": operator.floordiv, "mod": operator.mod, "min": np.minimum, "max": np.maximum}


class Interpreter:
    """Runs a function with NumPy, and fails if a load that has no padding leaves its tensor."""

    def __init__(self, symbols):
        self.symbols, self.tensors = dict(zip(SYMBOLS, symbols)), {}

    def size(self, size, variables=None):
        def value(atom):
            if atom.args:
                return INDEX_ARITHMETIC[atom.kind](*(self.size(arg, variables) for arg in atom.args))
            return self.symbols[atom] if atom.kind == "symbol" else variables[atom]

        return sum(factor * math.prod(map(value, atoms)) for atoms, factor in poly.terms(size).items())

    def shape(self, shape):
        return tuple(map(self.size, shape))

    def view(self, view):
        return self.tensors[view.tensor].reshape(self.shape(view.shape))

    def call(self, function, arguments):
        self.tensors.update(zip(function.inputs, arguments, strict=True))
        for node in function.nodes:
            results = self.generic(node) if isinstance(node, Generic) else self.opaque(node)
            self.tensors.update(zip(node.results, results, strict=True))
        return [self.view(output) for output in function.outputs]

    def opaque(self, node):
        values = [self.view(operand) for operand in node.operands]
        if node.name == SCAN:
            return [values[0].cumsum(1)]
        if node.name == IF:
            return self.call(node.regions[0 if values[0] else 1], [])
        while self.call(node.regions[0], values)[0]:
            values = self.call(node.regions[1], values)
        return values

    def generic(self, node):
        sizes = self.shape(node.sizes)
        shape = sizes[: node.parallel]
        totals = self.values(node.init, np.indices(shape), ())
        for step in itertools.product(*map(range, sizes[node.parallel :])):
            totals = self.values(node.body, [*np.indices(shape), *step], totals)
        return [np.broadcast_to(total, shape) for total in totals]

    def values(self, roots, counters, totals):
        loops, known = poly.bind_loops(counters), {}
        for part in expr.walk(roots):
            args = [known[arg] for arg in part.args]
            if isinstance(part, Const):
                value = part.value
            elif isinstance(part, Accumulator):
                value = totals[part.number]
            elif isinstance(part, Index):
                value = self.size(part.value, loops)
            elif isinstance(part, Load):
                value = self.load(part, loops | {poly.operand(number): arg for number, arg in enumerate(args)})
            elif part.name == "arith.cmpi":
                value = getattr(operator, expr.relation_of(part)[0])(*args)
            else:
                value = ARITHMETIC[part.name](*args)
            known[part] = np.array(value, np.int64)
        return [known[root] for root in roots]

    def load(self, load, variables):
        array, index, inside = self.view(load), [], True
        for dim, (position, size) in enumerate(zip(load.index, array.shape, strict=True)):
            position = self.size(position, variables)
            index.append(np.clip(position, 0, size - 1))
            assert dim in load.padded_dims or np.all(index[-1] == position), f"{load} leaves its tensor"
            inside = inside & (index[-1] == position)
        return np.where(inside, array[tuple(index)], load.padding.fill.value if load.padding else 0)


def round_trip(function):
    """The function that is read from a function's linalg, once that has been verified, printed and parsed."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        write(function)
    verify(module, "as written")
    module = ir.Module.parse(str(module))
    return read(functions(module)[0]), {op.name for op in all_operations(module)}


def structure(function):
    """All that a function without regions says, as plain data in which tensors are numbered."""
    tensors = [*function.inputs, *(result for node in function.nodes for result in node.results)]

    def of_value(value):
        if isinstance(value, Load | View):
            place = (value.index, value.padding) if isinstance(value, Load) else ()
            return tensors.index(value.tensor), value.shape, place
        return (value.name, value.type, *map(of_value, value.args)) if isinstance(value, Apply) else value

    def of_node(node):
        if isinstance(node, Generic):
            return node.sizes, node.parallel, [*map(of_value, node.body)], node.init
        return node.name, [*map(of_value, node.operands)], sorted(node.attributes)

    types = [(tensor.type, tensor.shape, tensor in function.weights) for tensor in tensors]
    return function.symbols, types, [*map(of_node, function.nodes)], [*map(of_value, function.outputs)]


@pytest.fixture(autouse=True)
def context():
    with building(), np.errstate(over="ignore"):
        yield


def test_what_linalg_can_say_comes_back_the_same():
    for seed in SEEDS:
        function = Generator(seed, is_plain=True).function()
        assert structure(round_trip(function)[0]) == structure(function), f"seed {seed}"


def test_any_function_comes_back_with_the_same_values():
    written = set()
    for seed in SEEDS:
        function = Generator(seed, is_plain=False).function()
        once, names = round_trip(function)
        twice, _ = round_trip(once)
        written |= names
        for symbols in ((1, 2), (4, 3)):
            shapes = [Interpreter(symbols).shape(tensor.shape) for tensor in function.inputs]
            generator = np.random.default_rng(seed)
            inputs = [generator.integers(-4, 5, shape) for shape in shapes]
            expected = Interpreter(symbols).call(function, inputs)
            for other in (once, twice):
                for got, wanted in zip(Interpreter(symbols).call(other, inputs), expected, strict=True):
                    np.testing.assert_array_equal(got, wanted, f"seed {seed}", strict=True)
    views = {f"tensor.{name}" for name in ("pad", "extract", "extract_slice", "expand_shape", "collapse_shape")}
    assert written >= {*views, "linalg.fill", "linalg.index", IF, WHILE, SCAN}
