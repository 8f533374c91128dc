"""Let Ctrl-C, or any signal whose handler raises, stop a call that is in a long loop."""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

WATCH_WORDS = 7  # `python.ll` has the fields
INTERRUPTED = -2  # the status of a call that a handler's exception has stopped
_COUNTDOWN, _STRIDE, _DEADLINE, _EXCEPTION = 0, 1, 3, 4
_raise = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))


def _handles_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


class Watch:
    """The words before a frame, by which compiled loops know when to run Python's signal handlers."""

    def __init__(self, words: memoryview) -> None:
        self._words = words

    def start(self) -> None:
        """Set up for a call. On a thread that handles no signals, the countdown starts past its end."""
        words = self._words
        words[_COUNTDOWN], words[_STRIDE], words[_DEADLINE] = _handles_signals(), 1, 0

    def raise_exception(self) -> None:
        """Raise what a handler raised, in a call that ended as `INTERRUPTED`."""
        _raise(*self._words[_EXCEPTION:WATCH_WORDS])


@contextmanager
def diverting_interrupts(receive: Callable[[BaseException], None]) -> Iterator[None]:
    """Give what Ctrl-C raises to `receive`, for as long as compiled code may call back into Python.

    Raised on entry to a callback, before any `try`, it would be dropped by ctypes together with the callback's work.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or not _handles_signals():
        yield
        return

    def divert(number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            receive(error)

    signal.signal(signal.SIGINT, divert)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is divert:  # unless the handler has installed another
            signal.signal(signal.SIGINT, handler)
