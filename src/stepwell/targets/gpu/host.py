"""The host function of a program for a GPU. The addresses that it passes on are the device's."""

import json
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.expr import byte_width
from stepwell.ir.mlir.build import Value
from stepwell.runtime.gpu import abi
from stepwell.targets.cpu.calling_convention import Host

INTERFACE = "stepwell.interface"  # the fields of `abi.Interface`


class DeviceHost(Host):
    check, measure, copy, test = abi.CHECK, abi.MEASURE, abi.COPY, abi.TEST

    def lower(self) -> None:
        ports = (a for a, marks in self._old if not any(f"stepwell.{m}" in marks for m in ("range", "weight", "arena")))
        interface = {
            "kernels": [op.attributes["kernel"].value for op in self._launches],
            "element_bytes": [byte_width(str(port.type.element_type)) for port in ports],
        }
        self._func.attributes[INTERFACE] = ir.StringAttr.get(json.dumps(interface))
        super().lower()

    def _flag(self, op: Any) -> Value:
        return self._address(op.operands[0])

    def _start(self, op: Any, symbols: list[Value], number: Value) -> None:
        self._runtime(abi.LAUNCH, self._words, number)

    def _on_threads(self) -> list[Any]:
        return []
