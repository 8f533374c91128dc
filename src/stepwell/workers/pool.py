"""Start workers, hand them jobs, and turn their crashes and hangs into errors."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

from stepwell.diagnostics.reproducer import save_reproducer
from stepwell.errors import CompileError, InputError
from stepwell.runtime.cores import available_cores
from stepwell.workers.lowering import Announce, Step

MOST_WORKERS = 8  # each holds a copy of MLIR and LLVM
IDLE_SECONDS = 60  # after which a worker exits and gives its memory back
STAGE_SECONDS = 120

_START = Step("start")
_idle: list["_Worker"] = []


class Task(Protocol):
    """It is pickled, for a worker to run."""

    def run(self, announce: Announce) -> Any: ...


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # A fresh interpreter: `multiprocessing` would import the caller's `__main__` again, or fork its threads.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stepwell.workers.serve", str(theirs.fileno()), str(IDLE_SECONDS)],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(path for path in sys.path if path), "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C goes to the caller alone
            )
        self.connection = Connection(ours.detach())
        self.step = _START
        self.heard = time.monotonic()

    def deadline(self, limit: float) -> float:
        return self.heard + (max(limit, STAGE_SECONDS) if self.step == _START else limit)

    def is_usable(self) -> bool:
        return self._process.poll() is None and time.monotonic() - self.heard < IDLE_SECONDS / 2

    def stop(self) -> str:
        """Kill the process, and say how it ended and what it printed last."""
        self._process.kill()
        status = self._process.wait()
        self.connection.close()
        with self._log:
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
    return min(available_cores(), MOST_WORKERS)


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
    limit, waiting = _stage_limit(), list(enumerate(jobs))[::-1]
    busy: dict[_Worker, int] = {}
    outcomes: dict[int, Any] = {}

    def failure(worker: _Worker, what: str, detail: str = "") -> CompileError:
        job, ending = jobs[busy.pop(worker)], worker.stop()
        return CompileError(f"the compiler {what} at {worker.step}: {detail or ending}\n{save_reproducer(job)}")

    try:
        while waiting or busy:
            if waiting and len(busy) < _width():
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
