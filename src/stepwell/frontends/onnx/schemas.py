"""Hold a node to its operator's schema, so that a lowering can rely on the kinds of what it is given."""

from collections.abc import Mapping

import onnx
from onnx import AttributeProto, NodeProto, TensorProto, TypeProto
from onnx.defs import OpSchema

from stepwell.errors import InputError
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.onnx.lowering import DTYPES


def check_node(node: NodeProto, opsets: Mapping[str, int], types: Mapping[str, TypeProto], where: str) -> None:
    domain = "" if node.domain == "ai.onnx" else node.domain
    if not domain and domain not in opsets:
        raise _invalid(where, "is a standard operator, and no opset of those is imported")
    if onnx.defs.has(node.op_type, opsets.get(domain, 1), domain):
        schema = onnx.defs.get_schema(node.op_type, opsets.get(domain, 1), domain)
        _check_attributes(node, schema, where)
        _check_inputs(node, schema, types, where)


def _check_attributes(node: NodeProto, schema: OpSchema, where: str) -> None:
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, formal in schema.attributes.items():
        if formal.required and name not in given:
            raise _invalid(where, f"lacks its attribute {name}")
        type = formal.type.value  # type: ignore[attr-defined]
        if given.get(name, type) != type:
            actual, wanted = map(AttributeProto.AttributeType.Name, (given[name], type))
            raise _invalid(where, f"has an attribute {name} of type {actual}, which must be {wanted}")


def _check_inputs(node: NodeProto, schema: OpSchema, types: Mapping[str, TypeProto], where: str) -> None:
    options = OpSchema.FormalParameterOption
    bound: dict[str, int] = {}
    for number, formal in enumerate(schema.inputs):
        is_variadic = formal.option == options.Variadic
        names = node.input[number : None if is_variadic else number + 1]
        if formal.option != options.Optional and not (all(names) and (names or is_variadic)):
            raise _invalid(where, f"lacks its input {formal.name}")
        kinds = {_kind(type) for type in formal.types}
        for element_type in (types[name].tensor_type.elem_type for name in names if name in types):
            if element_type not in DTYPES:
                continue
            if _kind(TensorProto.DataType.Name(element_type).lower()) not in kinds:
                raise _invalid(where, f"cannot take {dtypes.NAMES[DTYPES[element_type]]} as its input {formal.name}")
            if (formal.is_homogeneous or not is_variadic) and bound.setdefault(
                formal.type_str, element_type
            ) != element_type:
                both = " and ".join(dtypes.NAMES[DTYPES[type]] for type in (bound[formal.type_str], element_type))
                raise _invalid(where, f"has inputs of types {both}, which must be the same")


def _kind(type: str) -> str:
    """The kind of an element type, without its width.

    Exporters often use a width that only a later opset allows, which does no harm.
    """
    return next((kind for kind in ("bool", "int", "string") if kind in type), "float")


def _invalid(where: str, problem: str) -> InputError:
    return InputError(f"the model is not valid: {where} {problem}")
