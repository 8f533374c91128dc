"""Convert operations from one dialect to another, by declared rewrites or by functions, and check what is left."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir, rewrite

from stepwell.errors import CompileError
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import describe


@dataclass(frozen=True)
class Rewrite:
    """An operation that has the attributes `where` becomes another, with the same operands and result types."""

    source: str
    to: str
    where: Mapping[str, Any] = field(default_factory=dict)
    giving: Mapping[str, Any] = field(default_factory=dict)  # the new one's attributes


Pattern = Callable[[Any], Any]  # builds the operation that replaces one, or returns None


def convert(
    root: Any,
    legal: Sequence[str],
    illegal: Sequence[str],
    rewrites: Sequence[Rewrite] = (),
    patterns: Mapping[str, Pattern] = {},
) -> None:
    """Convert the operations under `root`. Those of the `illegal` dialects must go, and any others may stay.

    `patterns` are by the name of the operation, and run first. Handles to operations are invalid afterwards.
    """
    target, functions = rewrite.ConversionTarget(), rewrite.RewritePatternSet()
    target.add_legal_dialect(*legal)
    for name, pattern in patterns.items():
        functions.add(name, lambda op, rewriter, pattern=pattern: _apply(pattern, op, rewriter))
    declared = as_pdl(rewrites)  # it must outlive the conversion, which otherwise finds no pattern
    try:
        rewrite.apply_partial_conversion(root, target, functions.freeze())
        target.add_illegal_dialect(*illegal)
        rewrite.apply_partial_conversion(root, target, rewrite.PDLModule(declared).freeze())
    except ir.MLIRError as error:
        raise CompileError(describe(error)) from None


def _apply(pattern: Pattern, op: Any, rewriter: Any) -> bool:
    """Run a pattern on an operation. Return True if it does not match, as MLIR's bindings expect."""
    with rewriter.ip, op.location:
        new = pattern(op.operation)
    if new is not None:
        rewriter.replace_op(op, new)
    return new is None


def as_pdl(rewrites: Sequence[Rewrite]) -> ir.Module:
    module = ir.Module.create()
    for rule in rewrites:
        with ir.InsertionPoint(module.body):
            pattern = build.operation("pdl.pattern", [], [], 1, benefit=build.parse_attribute("1 : i16"))
        with build.block(pattern.regions[0]):
            operands = build.value("pdl.operands", [], "!pdl.range<value>")
            types = build.value("pdl.types", [], "!pdl.range<type>")
            old = _operation(rule.source, operands, rule.where, types)
            body = build.operation("pdl.rewrite", [old], [], 1, operandSegmentSizes=build.segments(1, 0))
            with build.block(body.regions[0]):
                new = _operation(rule.to, operands, rule.giving, types)
                build.operation("pdl.replace", [old, new], operandSegmentSizes=build.segments(1, 1, 0))
    return module


def _operation(name: str, operands: Any, attributes: Mapping[str, Any], types: Any) -> Any:
    values = [build.value("pdl.attribute", [], "!pdl.attribute", value=value) for value in attributes.values()]
    return build.value(
        "pdl.operation",
        [operands, *values, types],
        "!pdl.operation",
        opName=name,
        attributeValueNames=list(attributes),
        operandSegmentSizes=build.segments(1, len(values), 1),
    )
