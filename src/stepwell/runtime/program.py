"""A compiled model, with its weights."""

import copy
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stepwell.errors import InputError, RunError
from stepwell.locks import fork_safe_lock
from stepwell.options import Options
from stepwell.runtime import container
from stepwell.runtime.arrays import TORCH, Bytes, kind_of
from stepwell.runtime.artifact import Schedules
from stepwell.runtime.caller import Caller
from stepwell.runtime.cores import default_threads
from stepwell.runtime.executable import Simulation, abilities_of, block_bytes, load_executable
from stepwell.runtime.profile import Profile
from stepwell.runtime.saved import Saved

FORK_PATIENCE = 2  # the seconds for which a fork waits for a call that is changing a program's state


@dataclass(frozen=True)
class Memory:
    """What a program holds, in bytes."""

    weights: int
    arena: int  # for the intermediates of one call
    scratch: int  # for one call's threads
    by_type: Mapping[str, int] = field(
        default_factory=dict, hash=False
    )  # `weights`, divided by the types of their elements


class Program:
    """A compiled model. Call it by position, or by the names in `signature`.

    Calls from several threads run side by side.
    """

    def __init__(self, parts: Saved, threads: int | None) -> None:
        """Load a program's code, and prepare a copy of any weights that are not prepared yet."""
        self.signature = signature = parts.signature
        self.threads = threads
        self._artifact = parts.artifact
        self._state = parts.typed_state()
        self._state_lock = fork_safe_lock(FORK_PATIENCE, _warn_of_torn_state)
        self._caller: Caller | None = None
        self._simulation: Callable[[], AbstractContextManager[Simulation]] | None = None
        self._direct = -1  # how many arguments a call has if they are the tensor inputs as they stand
        try:
            executable = load_executable(parts.artifact)
        except RunError as error:  # a program for another machine can be saved; only calling it fails
            self._cannot_run = str(error)
            self._parts = replace(parts, weights=[block.copy() for block in parts.weights], state=())
            return
        abilities = abilities_of(executable)
        self._simulation = abilities.simulation
        if parts.prepared:
            weights = executable.restore(parts.weights)
        else:
            weights = executable.prepare(parts.weights, snapshot=True, threads=self._threads)
        self._parts = replace(parts, weights=(), state=(), prepared=True)
        self._caller = (abilities.caller or Caller)(signature, executable, weights)
        self._call_directly = self._caller.call
        if not self._state and list(signature.parameters.values()) == list(range(len(signature))):
            self._direct = len(signature)

    @property
    def threads(self) -> int:
        """How many threads a call uses.

        Setting None gives `OMP_NUM_THREADS`, or the cores that this process may use.
        """
        return self._threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._chosen_threads = Options(threads=count).threads
        self._threads = count or default_threads()

    @property
    def schedules(self) -> Schedules:
        """A copy of each kernel's schedule, which `compile` takes back as its option `schedules`."""
        return copy.deepcopy(self._artifact.schedules)

    def __repr__(self) -> str:
        return f"<stepwell.Program {self.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self._direct and not kwargs:
            return self._call_directly(args, self._threads)
        return self._call(args, kwargs, None)

    def __reduce__(self) -> Any:
        return _unpickle, (b"".join(container.chunks(*self.parts().pack())), self._chosen_threads)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `stepwell.load` opens. If that fails, what the path held before is still there."""
        container.write(Path(path), *self.parts().pack())

    def state(self) -> dict[str, Any]:
        """A copy of each buffer that the model changes. A call that is given these by name changes them instead."""
        with self._state_lock:
            return {name: array.copy() for name, array in self._state.items()}

    def parts(self) -> Saved:
        weights = self._caller.weights.blocks if self._caller else self._parts.weights
        state: list[Bytes] = [array.reshape(-1).view(np.uint8) for array in self.state().values()]
        return replace(self._parts, weights=weights, state=state)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Call the program several times, and time each kernel. Its own state and the inputs stay as they are."""
        caller, values = caller_of(self), self._flatten(args, self.state() | kwargs)

        def call(times: Any) -> None:
            updated = self.signature.updated  # a key-value cache would fill up otherwise
            caller.call([_copy(v) if n in updated else v for n, v in enumerate(values)], self._threads, times)

        simulation = None
        if self._simulation:
            with self._simulation() as simulation:
                call(None)
        return Profile.measure(self._artifact.main.launches, call, simulation)

    def simulate(self, /, *args: Any, **kwargs: Any) -> Simulation:
        """Call the program once, and tell what its simulated device did. Its own state stays as it is."""
        caller_of(self)
        if not self._simulation:
            raise InputError("this program's target has no simulator, as `npu` has")
        with self._simulation() as simulation:
            self._call(args, self.state() | kwargs, None)
        return simulation

    def memory(self, /, *args: Any, **kwargs: Any) -> Memory:
        """What the program holds for a call with these inputs."""
        caller = caller_of(self)
        sizes = caller.plan(self._flatten(args, kwargs))[1].sizes
        held: Counter[str] = Counter()
        types = itertools.chain(self._artifact.weight_types, itertools.repeat("unknown"))
        for size, type in zip(block_bytes(caller.weights), types):
            held[type] += size
        for array in self._state.values():
            held[array.dtype.name] += array.nbytes
        return Memory(held.total(), sizes.arena_bytes, sizes.scratch_bytes * self._threads, dict(held.most_common()))

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if not self._state:
            return self.signature.flatten(args, kwargs)
        others = {name: value for name, value in kwargs.items() if name not in self._state}
        return self.signature.flatten(args, others) + [kwargs.get(name, own) for name, own in self._state.items()]

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any], times: Any) -> Any:
        values, caller = self._flatten(args, kwargs), caller_of(self)
        if not self._state:
            return caller.call(values, self._threads, times)
        with nullcontext() if self._state.keys() <= kwargs.keys() else self._state_lock:
            return caller.call(values, self._threads, times)


def _warn_of_torn_state() -> None:
    warnings.warn(
        f"This process was forked while another thread was over {FORK_PATIENCE} s into a call of a Stepwell program "
        "with state. Here, that program's state may hold only some of the call's updates.",
        RuntimeWarning,
        stacklevel=1,
    )


def _copy(array: Any) -> Any:
    return array.detach().clone() if kind_of(array) is TORCH else copy.copy(array)


def caller_of(program: Program) -> Caller:
    """What runs a program's code on its weights. Raises a `RunError` if this machine cannot."""
    if not program._caller:
        raise RunError(program._cannot_run)
    return program._caller


def _unpickle(data: bytes, threads: int | None) -> Program:
    name = "the pickled program"
    return Program(Saved.unpack(*container.parse(container.aligned(data), name), name), threads)
