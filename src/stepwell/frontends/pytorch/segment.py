"""Call one compiled segment of a graph on PyTorch tensors."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from stepwell.frontends.pytorch import nodes
from stepwell.frontends.pytorch.computed_sizes import ComputedSizes
from stepwell.frontends.pytorch.freezing import FrozenWeights
from stepwell.frontends.pytorch.importer import Port, Subgraph, import_graph
from stepwell.frontends.pytorch.partition import Segment
from stepwell.frontends.pytorch.support import HOST
from stepwell.locks import fork_safe_lock
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.executable import Executable, Sizes, abilities_of, load_executable
from stepwell.runtime.formula import extend
from stepwell.runtime.overlaps import overlap
from stepwell.runtime.torch_memory import address_of, dense_tensor
from stepwell.runtime.workload import Call, Workload


def _port(node: Node) -> Port:
    """The port for a node, in the layout that it was traced with.

    PyTorch's later views rely on an output's layout, and an input in its own layout needs no copy.
    """
    order = nodes.memory_order(Port(node).tensor)
    return Port(node, None if order is None or list(order) == sorted(order) else order)


def _device_of(port: Port) -> torch.device:
    """Where a port's tensor lies. A number leaves a segment in a tensor on the CPU."""
    return HOST if nodes.is_number(port.node) else port.tensor.device


class CompiledSegment:
    """A segment as a function of PyTorch tensors.

    Its code is generated at the first call, since an error raised while Dynamo traces would reach the user as Dynamo's.
    """

    def __init__(
        self,
        segment: Segment,
        frozen: Collection[Node],
        build: Callable[[bytes, Callable[[], Workload]], Artifact],
        threads: int | None,
        names_layers: bool = False,
        buffers: Collection[Node] = (),
    ) -> None:
        self._symbols = len(segment.symbols)
        ports = list(enumerate(map(_port, segment.inputs), self._symbols))
        live, fixed = (
            [(number, port) for number, port in ports if (port.node in frozen) == wanted] for wanted in (False, True)
        )
        # The new value of an input takes that input's layout, so that it can be written over it.
        outputs = [Port(node, _port(segment.updates.get(node, node)).order) for node in segment.outputs]
        places = {port: number for number, (_, port) in enumerate(live)}
        olds = (
            Port(segment.updates[port.node], port.order) if port.node in segment.updates else None for port in outputs
        )
        self._updates = [(number, places[old]) for number, old in enumerate(olds) if old in places]
        self._computed = ComputedSizes(segment.symbols, segment.body)
        main = Subgraph([p for _, p in live], [p for _, p in fixed], segment.body, outputs, updates=self._updates)
        given = segment.symbols | self._computed.ranges
        self.bytecode = import_graph(given, segment.measured, {"main": main}, names_layers)
        self._live, self._fixed = (
            [(number, port.node.name, port.order) for number, port in part] for part in (live, fixed)
        )
        self._fixed_numbers = [number for number, _ in fixed]
        self._outputs = [(port.tensor.dtype, _device_of(port), port.order, port.inverse) for port in outputs]
        self._resident = [_device_of(port) != HOST for port in (*(port for _, port in live), *outputs)]
        self._build, self._threads, self._device = build, threads, segment.device
        self.last_sizes: Sizes | None = None
        self._checked: dict[int, int] = {}  # by argument, the address at which a weight was found to be dense
        self._buffers = {number for number, port in live if port.node in buffers}
        self._lock = fork_safe_lock()
        self._executable: Executable | None = None
        self._frozen = FrozenWeights(self._prepare)

    def _load(self, args: Sequence[Any]) -> Executable:
        with self._lock:
            if self._executable is None:
                executable = self._on_device(self._build(self.bytecode, functools.partial(self._workload, args)))
                self._no_weights = None if self._fixed else executable.prepare([], snapshot=False, threads=1)
                self._static_sizes = None if self._symbols else executable.sizes(())
                self._overwrites = [pair for pair in self._updates if pair in abilities_of(executable).overwrites]
                self._executable = executable
            return self._executable

    def _workload(self, args: Sequence[Any]) -> Workload:
        """One call, to tune on."""
        inputs, weights = (
            [nodes.as_bytes(args[number], name, order) for number, name, order in ports]
            for ports in (self._live, self._fixed)
        )
        call = Call(extend(args[: self._symbols], self._computed.sizes), inputs)
        types = [str(dtype).removeprefix("torch.") for dtype, *_ in self._outputs]
        return Workload([call], types, weights, self._threads or torch.get_num_threads())

    def _on_device(self, artifact: Artifact) -> Executable:
        if self._device == HOST:
            return load_executable(artifact)
        with torch.cuda.device(self._device):
            loaded: Any = load_executable(artifact)
        in_place: Executable = loaded.taking(self._resident)
        return in_place

    def _prepare(self, weights: Sequence[torch.Tensor]) -> Any:
        blocks = [nodes.as_bytes(weight, name, order) for weight, (_, name, order) in zip(weights, self._fixed)]
        assert self._executable
        return self._executable.prepare(blocks, snapshot=False, threads=self._threads or torch.get_num_threads())

    def _dense_inputs(self, args: Sequence[Any]) -> tuple[list[torch.Tensor], list[int]]:
        """Return the tensors whose memory holds the live inputs, and their addresses.

        A model has hundreds of weights, so one is checked again only when it has moved. Dynamo guards its layout.
        """
        inputs, addresses, checked, buffers = [], [], self._checked, self._buffers
        parameter, plain = torch.nn.Parameter, torch.Tensor
        for number, name, order in self._live:
            tensor = given = args[number]
            is_weight = type(given) is parameter or (number in buffers and type(given) is plain)
            if not is_weight or (address := given.data_ptr()) != checked.get(number):
                tensor = dense_tensor(given, name, order)
                address = tensor.data_ptr()
                if is_weight and address and address == given.data_ptr():
                    checked[number] = address
            inputs.append(tensor)
            addresses.append(address)
        return inputs, addresses

    def _in_place(self, args: Sequence[Any], inputs: list[torch.Tensor], starts: list[int]) -> list[tuple[int, Any]]:
        """The number of each output that can be written over an argument, with that argument.

        There are none if such an argument overlaps another, which Dynamo's guards do not rule out.
        """
        spans = [(start, start + tensor.nbytes) for start, tensor in zip(starts, inputs)]
        if overlap(spans, [old for _, old in self._overwrites]):
            return []
        given = ((new, args[self._live[old][0]], starts[old]) for new, old in self._overwrites)
        return [(new, tensor) for new, tensor, start in given if tensor.data_ptr() == start]  # else it was not dense

    def __call__(self, *args: Any, times: Any = None) -> list[torch.Tensor]:
        executable = self._executable or self._load(args)
        weights = self._no_weights or self._frozen.prepared(list(map(args.__getitem__, self._fixed_numbers)))
        sizes = self._static_sizes or executable.sizes(extend(args[: self._symbols], self._computed.sizes))
        inputs, addresses = self._dense_inputs(args)
        outputs: list[Any] = [None] * len(self._outputs)

        def allocate(number: int, shape: tuple[int, ...]) -> int:
            dtype, device, order, inverse = self._outputs[number]
            shape = shape[:-1] if dtype.is_complex else shape  # without the dimension of its parts
            # A strided layout is made as such: a permuted view could not be changed in place by the caller's autograd.
            tensor = outputs[number] = (
                torch.empty_permuted([shape[dim] for dim in inverse], order, dtype=dtype, device=device)
                if order
                else torch.empty(shape, dtype=dtype, device=device)
            )
            return address_of(tensor)

        threads = self._threads or torch.get_num_threads()
        if self._overwrites:
            for number, tensor in self._in_place(args, inputs, addresses):
                outputs[number] = tensor
        addresses += [
            allocate(number, shape) if outputs[number] is None else outputs[number].data_ptr()
            for number, shape in enumerate(sizes.outputs)
        ]
        self.last_sizes = executable.run(sizes, addresses, allocate, weights, threads, times)
        return outputs
