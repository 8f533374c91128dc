"""Run jobs in forked processes, so that one that faults, crashes or hangs takes no other with it.

A fault leaves a process unable to use the GPU again. A fork spares each job the seconds that importing PyTorch takes,
and is safe because the parent never touches a GPU, nor computes with PyTorch.
"""

import ctypes
import faulthandler
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import NamedTuple

NOT_RUN, RUNNING = "not run", "running"
OTHER_STEPS = (
    6  # A step that is no call, such as having the driver assemble the kernels, may take this many times longer.
)
EXIT_SECONDS = 5  # for a killed process to go; one that is stuck in a driver is then left behind
LOG_BYTES = 6000
_SET_PARENT_DEATH_SIGNAL = 1


class Job(NamedTuple):
    work: Callable[["Channel"], None]
    record: dict  # its part of the report, which gets whatever it sends


class Channel:
    """A job's side of the pipe to its parent."""

    def __init__(self, connection, patience):
        self._connection, self._patience = connection, patience

    def send(self, **fields):
        self._connection.send(("fields", fields))

    def step(self, name, is_call=False, is_limited=True):
        """Say what the job does next, which a report of its failure names. It has hung if the step takes too long."""
        seconds = self._patience * (1 if is_call else OTHER_STEPS) if is_limited else math.inf
        faulthandler.cancel_dump_traceback_later()
        if is_limited:
            faulthandler.dump_traceback_later(0.9 * seconds, file=2)
        self._connection.send(("step", (name, seconds)))

    def wait_for_turn(self):
        """Wait until no other job is using the machine."""
        self.step("waiting for its turn", is_limited=False)
        self._connection.send(("ready", None))
        self._connection.recv()


def _serve(job, connection, log, patience):
    """All that a child does. At the end it waits to be killed, since leaving a GPU disturbs its other users."""
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    faulthandler.enable(2)
    channel = Channel(connection, patience)
    try:
        channel.step("starting")
        job.work(channel)
    except Exception as error:
        channel.send(status="failed", error=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
    faulthandler.cancel_dump_traceback_later()
    sys.stdout.flush()
    connection.send(("done", None))
    connection.recv()


class _Worker:
    """The parent's side of one job. Its `state` is busy, ready for its turn, or done."""

    def __init__(self, job, patience):
        self.record, self.state, self._log = job.record, "busy", tempfile.TemporaryFile()  # noqa: SIM115
        self.record.pop("reason", None)
        self.record["status"] = RUNNING
        self._start = time.monotonic()
        self._step, self._limit, self.due = "starting", OTHER_STEPS * patience, self._start + OTHER_STEPS * patience
        self._exit_code = None
        self.connection, other_end = Pipe()
        sys.stdout.flush()
        self._process = os.fork()
        if not self._process:
            try:
                _serve(job, other_end, self._log, patience)
            finally:
                os._exit(1)
        other_end.close()

    def receive(self):
        try:
            kind, content = self.connection.recv()
        except (EOFError, OSError):
            self.kill()
            code = self.reap()
            cause = signal.Signals(-code).name if code and code < 0 else f"exit code {code}"
            self.end(status="crashed", error=f"the process ended with {cause}")
            return
        if kind == "fields":
            self.record.update(content)
        elif kind == "step":
            self._step, self._limit = content
            self.due = time.monotonic() + self._limit
        elif kind == "ready":
            self.state = "ready"
        else:
            self.end()

    def give_turn(self):
        self.state, self.due = "busy", time.monotonic() + EXIT_SECONDS
        with suppress(OSError):  # it has died, which `receive` reports
            self.connection.send(None)

    def end(self, **fields):
        self.state = "done"
        self.record.update(fields, took=round(time.monotonic() - self._start, 2))
        if self.record["status"] in ("failed", "crashed", "hung", NOT_RUN):
            size = os.fstat(self._log.fileno()).st_size
            output = os.pread(self._log.fileno(), LOG_BYTES, max(0, size - LOG_BYTES))
            self.record.update(step=self._step, output=output.decode(errors="replace"))

    def end_as_hung(self):
        self.kill()
        self.end(status="hung", error=f"the step took over {self._limit:g} s")

    def kill(self):
        """Kill the process, and any compilers that it has started."""
        if self._exit_code is None:
            for kill in (os.killpg, os.kill):
                with suppress(ProcessLookupError, PermissionError):
                    kill(self._process, signal.SIGKILL)

    def reap(self):
        """Wait for the killed process to go, and return its exit code, or None if it stays."""
        end = time.monotonic() + EXIT_SECONDS
        while self._exit_code is None and time.monotonic() < end:
            process, status = os.waitpid(self._process, os.WNOHANG)
            if process:
                self._exit_code = os.waitstatus_to_exitcode(status)
            else:
                time.sleep(0.005)
        return self._exit_code

    def close(self):
        self.reap()
        self.connection.close()
        self._log.close()


class Workers:
    """Runs jobs, `width` at a time, until the clock reaches `deadline`. `ended` gets the record of each that ends.

    A job has hung if one call of a program takes `patience` seconds.
    """

    def __init__(self, width, deadline, patience, ended):
        self._width, self._deadline, self._patience, self._ended = width, deadline, patience, ended

    def side_by_side(self, jobs):
        """Run jobs that may share the machine."""
        waiting, workers = list(jobs), []
        try:
            while time.monotonic() < self._deadline and (waiting or _busy(workers)):
                while waiting and len(_busy(workers)) < self._width:
                    workers.append(_Worker(waiting.pop(0), self._patience))
                for worker in self._listen(workers, self._deadline):
                    worker.kill()
        finally:
            self._dismiss(workers)

    def in_turns(self, jobs, turn_seconds):
        """Run jobs that get ready side by side, and then have the machine alone, each for about `turn_seconds`.

        Near the deadline, those that are not ready are given up, so that the others still have their turns.
        """
        for first in range(0, len(jobs), self._width):
            if time.monotonic() + turn_seconds >= self._deadline:
                return
            workers = []
            try:
                workers += (_Worker(job, self._patience) for job in jobs[first : first + self._width])
                self._take_turns(workers, turn_seconds)
            finally:
                self._dismiss(workers)

    def _take_turns(self, workers, turn_seconds):
        def last_moment():
            return self._deadline - turn_seconds * sum(worker.state == "ready" for worker in workers)

        while _busy(workers) and time.monotonic() < last_moment():
            self._listen(workers, last_moment())
        self._dismiss([worker for worker in workers if worker.state != "ready"])
        for worker in workers:
            if worker.state == "ready" and time.monotonic() < self._deadline:
                worker.give_turn()
                while worker.state == "busy" and time.monotonic() < self._deadline:
                    self._listen([worker], self._deadline)

    def _listen(self, workers, until):
        """Wait for the next messages of the busy workers, or for one to be overdue. Return those that are now done."""
        busy = _busy(workers)
        timeout = min(until, *(worker.due for worker in busy)) - time.monotonic()
        speaking = wait([worker.connection for worker in busy], max(0, timeout))
        for worker in busy:
            if worker.connection in speaking:
                worker.receive()
            elif worker.due <= time.monotonic() and not worker.connection.poll():
                worker.end_as_hung()
        done = [worker for worker in busy if worker.state == "done"]
        for worker in done:
            self._ended(worker.record)
        return done

    def _dismiss(self, workers):
        for worker in workers:
            worker.kill()
        for worker in workers:
            if worker.state != "done":
                worker.end(status=NOT_RUN, reason="the run ended before this did")
                self._ended(worker.record)
            worker.close()


def _busy(workers):
    return [worker for worker in workers if worker.state == "busy"]
