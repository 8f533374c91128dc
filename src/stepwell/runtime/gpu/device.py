"""What a kind of GPU must provide to the one runtime that serves them all."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from stepwell.errors import RunError
from stepwell.runtime.gpu.kernel import Kernel


class Dispatch(NamedTuple):
    kernel: Kernel
    function: Any  # as the device loaded it
    blocks: int
    words: Sequence[int]  # its symbols, and then the addresses of its operands
    operand_bytes: Sequence[int]
    number: int  # of the launch in its host function


class Copy(NamedTuple):
    destination: int
    source: int
    size: int


Command: TypeAlias = Dispatch | Copy
Recording: TypeAlias = Callable[[], None]  # submits some commands


class Block:
    """Memory on a device, which is freed with this object."""

    def __init__(self, address: int, size: int, free: Callable[[int], None]) -> None:
        self.address, self.size = address, size
        self.finalizer = weakref.finalize(self, free, address)
        self.finalizer.atexit = False


def require_opener(process: int) -> None:
    """Refuse to use a device that another process opened. No driver survives a fork, and some would hang."""
    if os.getpid() != process:
        raise RunError(
            "the GPU was opened before this process was forked, and cannot be used in it: "
            'start processes with the method "spawn", or fork before the first program is loaded'
        )


class Queue(Protocol):
    """A stream of commands, which a device runs in order."""

    def allocate(self, size: int) -> Block:
        """Allocate memory that only this queue's commands will use."""

    def discard(self, things: Sequence[Block | Recording]) -> None:
        """Release some of this queue's blocks and recordings after the commands so far, without waiting for those."""

    def upload(self, address: int, host_address: int, size: int) -> None: ...

    def download(self, host_address: int, address: int, size: int) -> None:
        """Copy bytes from the device to the host, after waiting for all earlier commands."""

    def submit(self, commands: Sequence[Command]) -> None: ...

    def record(self, commands: Sequence[Command]) -> Recording:
        """Return a function that submits these commands, which is quicker if they are submitted again and again."""

    def nanoseconds(self, command: Command) -> int:
        """Run a command alone, and time it."""

    def finish(self) -> None: ...


class Device(Protocol):
    def entered(self) -> AbstractContextManager[Any]:
        """A context manager that every use of the device must be inside. One thread holds it at a time."""

    def allocate(self, size: int) -> Block: ...

    def load(self, modules: Sequence[tuple[bytes, Sequence[Kernel]]]) -> dict[str, Any]:
        """Load modules of kernels, and return each kernel's function by name."""

    def queue(self, stream: int | None) -> Queue:
        """The queue of a stream, which is always the same object. None stands for the runtime's own stream."""
