"""Start workers, hand them jobs, and turn their crashes and hangs into errors."""

import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from typing import IO, Any, Protocol

from stepwell.driver.reproducer import save_reproducer
from stepwell.driver.workers.step import Announce, Step
from stepwell.errors import CompileError, InputError
from stepwell.locks import fork_safe_lock
from stepwell.runtime.cores import PINNING_VARIABLES, available_cpus, unpinned

MOST_WORKERS = 8  # each holds a copy of MLIR and LLVM
IDLE_SECONDS = 60  # after which a worker exits and gives its memory back
STAGE_SECONDS = 120

_START = Step("start")
_NOT_FOR_WORKERS = (*PINNING_VARIABLES, "PYTHONWARNINGS", "PYTHONOPTIMIZE")
_idle: list["_Worker"] = []
# A child that was forked while a worker starts would hold its pipes open, and we would wait for them to close.
_starting = fork_safe_lock(patience=10)


class Task(Protocol):
    """A job for a worker process, to which it is sent as a pickle."""

    def run(self, announce: Announce) -> Any: ...


def _private_copy(descriptor: int) -> int:
    """Duplicate a descriptor, so that it blocks and is not in the place of a standard stream that was closed."""
    copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    os.set_blocking(copy, True)  # after `socket.setdefaulttimeout`, a new socket does not
    return copy


def _new_file() -> IO[bytes]:
    """Open a file for a worker to write. Where the system can keep it in memory, it needs no temporary folder."""
    with open(os.memfd_create("log"), "rb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        return open(_private_copy(file.fileno()), "rb")


def _environment() -> dict[str, str]:
    """Return a worker's environment: the caller's variables and search path, without what would upset the compiler."""
    kept = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_WORKERS}
    paths = os.pathsep.join(path for path in sys.path if path and isinstance(path, str))
    return kept | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def _surviving_sigpipe() -> Iterator[None]:
    """Make a write to a dead worker an error, even if the caller has let SIGPIPE end the process."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        yield
    finally:
        if signal.SIGPIPE in signal.sigpending() - blocked:
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class _Worker:
    def __init__(self) -> None:
        try:
            with _starting, unpinned():
                self._start()
        except OSError as error:
            raise CompileError(f"the compiler's worker process cannot be started: {error}") from None
        self.step = _START
        self.heard = time.monotonic()

    def _start(self) -> None:
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            self.connection, self._log, self._step_file = (
                Connection(_private_copy(ours.fileno())),
                _new_file(),
                _new_file(),
            )
            stack.callback(os.close, descriptor := _private_copy(theirs.fileno()))
            shared = descriptor, self._step_file.fileno()
            # A fresh interpreter: `multiprocessing` would import the caller's `__main__` again, or fork its threads.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stepwell.driver.workers.serve", *map(str, (*shared, IDLE_SECONDS))],
                env=_environment(),
                pass_fds=shared,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C goes to the caller alone
            )

    def deadline(self, limit: float) -> float:
        return self.heard + (max(limit, STAGE_SECONDS) if self.step == _START else limit)

    def is_usable(self) -> bool:
        return self._process.poll() is None and time.monotonic() - self.heard < IDLE_SECONDS / 2

    def stop(self) -> str:
        """Kill the process, find the `step` that it was at, and say how it ended and what it printed last."""
        self._process.kill()
        status = self._process.wait()
        self.connection.close()
        with self._log, self._step_file:
            if self.step != _START:
                self.step = pickle.load(self._step_file)
            self._log.seek(0)
            printed = self._log.read()[:1500].decode(errors="replace").strip()
        return f"{signal.strsignal(-status) if status < 0 else f'exit status {status}'}\n{printed}".strip()


def _forget_after_fork() -> None:
    for worker in _idle:
        worker.connection.close()
    _inherited.extend(_idle)  # kept, or their finalizers would warn of processes that are not this one's
    _idle.clear()


_inherited: list[_Worker] = []
os.register_at_fork(after_in_child=_forget_after_fork)


def _width() -> int:
    return min(available_cpus(), MOST_WORKERS)


def _take() -> _Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _Worker()
        if worker.is_usable():
            return worker
        worker.stop()


def warm_up(count: int = 1) -> None:
    """Start workers before they are needed, so that they load while something else goes on."""
    _idle.extend([_take() for _ in range(min(count, _width()))][::-1])


def _stage_limit() -> float:
    text = os.environ.get("STEPWELL_STAGE_TIMEOUT", str(STAGE_SECONDS))
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"STEPWELL_STAGE_TIMEOUT must be a number of seconds, not {text!r}")
    return float(text)


def run_jobs(
    jobs: Sequence[Task], announce: Announce = lambda step: None, done: Callable[[int, Any], None] = lambda *_: None
) -> list[Any]:
    """Run jobs side by side. `done` is given each one's number and outcome as it comes."""
    limit, width, waiting = _stage_limit(), _width(), list(enumerate(jobs))[::-1]
    busy: dict[_Worker, int] = {}
    outcomes: dict[int, Any] = {}

    def failure(worker: _Worker, what: str, detail: str = "") -> CompileError:
        job, ending = jobs[busy.pop(worker)], worker.stop()
        return CompileError(f"the compiler {what} at {worker.step}: {detail or ending}\n{save_reproducer(job)}")

    try:
        while waiting or busy:
            if waiting and len(busy) < width:
                worker, (number, job) = _take(), waiting.pop()
                busy[worker], worker.step, worker.heard = number, _START, time.monotonic()
                message = (job, limit)
            else:
                worker, message = min(busy, key=lambda other: other.deadline(limit)), None
                ready = wait([other.connection for other in busy], max(0, worker.deadline(limit) - time.monotonic()))
                if not ready:
                    raise failure(
                        worker, "hung", f"no progress in {limit:g} s. STEPWELL_STAGE_TIMEOUT sets that limit."
                    )
                worker = next(other for other in busy if other.connection is ready[0])
            try:
                if message:
                    with _surviving_sigpipe():
                        worker.connection.send(message)
                    continue
                kind, content = worker.connection.recv()
            except (EOFError, OSError):
                raise failure(worker, "crashed") from None
            worker.heard = time.monotonic()
            if kind == "step":
                worker.step = content
                announce(content)
            elif kind == "failed":
                raise failure(worker, "failed", content)
            else:
                outcomes[number := busy.pop(worker)] = content
                _idle.append(worker)
                if kind == "refused":
                    raise content
                done(number, content)
    finally:
        for worker in busy:
            worker.stop()
    return [outcomes[number] for number in range(len(jobs))]
