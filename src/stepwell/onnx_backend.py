"""The standard `onnx.backend` interface. This module can stand in for its `Backend` class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import stepwell
from stepwell.errors import InputError, UnsupportedError
from stepwell.runtime.program import Program


class Prepared(base.BackendRep):
    """A compiled model."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._outputs = base.namedtupledict("Outputs", [spec.name for spec in program.signature.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take one array, a list, or a mapping by name. The outputs can be read by position or by name."""
        if kwargs:
            raise InputError(f"options are given to `prepare`, not to `run`: {', '.join(kwargs)}")
        if isinstance(inputs, Mapping):
            results = self.program(**inputs)
        else:
            results = self.program(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        arrays = results if isinstance(results, tuple) else [results]
        # A program with no inputs returns PyTorch's tensors if that is loaded.
        return self._outputs(*(arrays if self.program.signature.inputs else map(np.asarray, arrays)))


class Backend(base.Backend):
    """The ONNX backend that compiles with Stepwell. Its keyword arguments are the options of `stepwell.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            stepwell.lower(model, to="linalg")
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device!r} is not supported: use 'CPU'")
        return Prepared(stepwell.compile(model, **kwargs))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[Any, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the latest opset or in `opset_version`. A list has an array for each input it names."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs))
        if set(given) != set(names) or (given is not inputs and len(inputs) != len(names)):
            raise InputError(f"expected the inputs {', '.join(names)}, but got {len(inputs)} that do not match them")
        arrays = {name: np.asarray(value) for name, value in given.items()}
        typed = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1, "": onnx.defs.onnx_opset_version()}
        opsets[node.domain] = kwargs.pop("opset_version", opsets[node.domain])
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, typed, outputs),
            opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
        )
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
