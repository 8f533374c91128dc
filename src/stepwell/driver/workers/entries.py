"""Read from the `kernels` stage what the runtime must know of each host function."""

from dataclasses import replace

import numpy as np
from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor, bit_width, bytes_of, is_float
from stepwell.ir.loops.function import (
    BY_REFERENCE,
    CHECK,
    CONSTANTS,
    CONTENTS,
    KEPT,
    LAUNCH,
    MEASURE,
    PORTS,
    UPDATES,
    Function,
    Opaque,
)
from stepwell.ir.loops.poly import Shape
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.mlir.context import source_line, without_folders
from stepwell.lowering.memory.arena import largest_live_set
from stepwell.lowering.memory.lifetimes import Lifetimes
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Check, Entry, Launch
from stepwell.runtime.description import Description, WideWeight
from stepwell.runtime.signature import Signature, Symbol, TensorSpec
from stepwell.to_linalg.builder.dtypes import NAMES

LARGE_WEIGHT = 1 << 18  # elements: a megabyte in f32


def describe(module: ir.Module) -> Description:
    by_name = {function.name: function for function in map(read, hosts(module))}
    main, prepare = by_name["main"], by_name.get("prepare")
    first = prepare or main
    sources, held = ([tensor for tensor in each.inputs if tensor in each.weights] for each in (first, main))
    contents = [(tensor.type, number) for number, tensor in enumerate(held)]
    if CONTENTS in main.attributes:
        contents = [(item["type"].value, item["source"].value) for item in main.attributes[CONTENTS]]
    codes = [tensor for tensor, (type, _) in zip(held, contents) if not is_float(type)]
    wide = (
        WideWeight(number, "x".join(map(str, sources[number].shape)), bit_width(type))
        for tensor, (type, number) in zip(held, contents)
        if number >= 0 and is_float(type) and poly.estimate(tensor.count) >= LARGE_WEIGHT
        if not _are_scales(tensor, codes)
    )
    return Description(
        _describe(main),
        _describe(prepare) if prepare else None,
        _signature(main),
        tuple(poly.estimate(bytes_of(tensor)) for tensor in sources),
        tuple(NAMES.get(type) or f"int{type[1:]}" for type, _ in contents),
        tuple(dict.fromkeys(wide)),
    )


def _are_scales(tensor: Tensor, codes: list[Tensor]) -> bool:
    """Whether a tensor is laid out as some codes are, but for the words within each block."""
    shape = [size for size in tensor.shape if size != 1]
    return any(shape == [size for size in (*other.shape[:-2], *other.shape[-1:]) if size != 1] for other in codes)


def signature_of(module: ir.Module) -> Signature:
    return _signature(read(hosts(module)[0]))


def constants_of(module: ir.Module) -> list[Bytes]:
    attributes = module.operation.attributes
    return [np.array(data).view(np.uint8) for data in attributes[CONSTANTS]] if CONSTANTS in attributes else []


def _signature(main: Function) -> Signature:
    if PORTS not in main.attributes:
        return Signature.flat()
    ports = main.attributes[PORTS]
    names = {symbol: name.value for symbol, name in zip(main.symbols, ports["symbols"])}
    named = {s: poly.Atom.make(names.get(s, f"measured_{s.number}"), "value").poly for s in main.symbols}

    def specs(kind: str, shapes: list[Shape]) -> tuple[TensorSpec, ...]:
        dims = ([size if isinstance(size, int) else str(poly.substitute(size, named)) for size in s] for s in shapes)
        stated = (TensorSpec(port["name"].value, port["dtype"].value, tuple(s)) for port, s in zip(ports[kind], dims))
        return tuple(replace(spec, shape=spec.own_shape(spec.shape)) for spec in stated)

    inputs = [tensor.shape for tensor in main.inputs]
    symbols = tuple(Symbol(name, s.low, s.high, *_place(s, inputs)) for s, name in names.items())
    updated = tuple(old.value for _, old in main.attributes[UPDATES]) if BY_REFERENCE in main.attributes else ()
    results = [view.shape for view in main.outputs[: len(main.outputs) - len(updated)]]
    return replace(Signature.flat(specs("inputs", inputs), specs("outputs", results), symbols), updated=updated)


def _place(symbol: poly.Atom, inputs: list[Shape]) -> tuple[int, ...]:
    """The input and the dimension that give a symbol, with its scale and offset there. The input is -1 if none does."""
    places: list[tuple[int, ...]] = []
    for number, shape in enumerate(inputs):
        for dim, size in enumerate(shape):
            offset = poly.substitute(size, {symbol: 0})
            scale = poly.substitute(size, {symbol: 1}) - offset
            if (
                isinstance(scale, int)
                and isinstance(offset, int)
                and scale > 0
                and size - offset == symbol.poly * scale
            ):
                places.append((number, dim, scale, offset))
    return min(places, key=lambda place: place[2:] != (1, 0), default=(-1, 0))


def _describe(function: Function) -> Entry:
    def named(*names: str) -> list[Opaque]:
        return [node for node in function.walk() if isinstance(node, Opaque) and node.name in names]

    kept, lifetimes = function.attributes.get(KEPT), Lifetimes(function)
    inputs = {tensor: n for n, tensor in enumerate(t for t in function.inputs if t not in function.weights)}
    outputs = {view.tensor: number for number, view in enumerate(function.outputs)}
    return Entry(
        symbols=tuple(int(min(max(0, symbol.low), symbol.high)) for symbol in function.symbols),
        input_ranks=tuple(len(tensor.shape) for tensor in function.inputs if tensor not in function.weights),
        output_ranks=tuple(len(view.shape) for view in function.outputs),
        output_bytes=tuple(poly.estimate(bytes_of(view.tensor)) for view in function.outputs),
        kept=tuple(range(len(function.weights))) if kept is None else tuple(number.value for number in kept),
        live_bytes=largest_live_set(lifetimes),
        launches=tuple(
            Launch(
                node.attributes["kernel"].value,
                getattr(node.attributes.get("loops"), "value", "?"),
                without_folders(source_line(node.location)),
            )
            for node in named(LAUNCH)
        ),
        stops=tuple(
            Check(node.attributes["error"].value, node.attributes["message"].value) if node.name == CHECK else None
            for node in named(CHECK, MEASURE)
        ),
        overwrites=tuple((outputs[new], inputs[old]) for new, old in lifetimes.overwrites),
    )
