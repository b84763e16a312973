"""A limit on how long the user's Python code may run, for a configuration that unrolls without end."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator


class Overdue(BaseException):
    """No `Exception`, so that the code it interrupts does not catch it."""


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise Overdue in this thread. Native code is waited for; off the main thread, so is a sleep."""
    thread, is_main = threading.get_ident(), threading.current_thread() is threading.main_thread()

    def on_signal(*_: object) -> None:
        if due.is_set():
            raise Overdue

    def interrupt() -> None:
        due.set()
        if is_main:
            signal.pthread_kill(thread, signal.SIGURG)  # Unlike SIGALRM, nobody else is likely to want it.
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))

    due, timer = threading.Event(), threading.Timer(seconds, interrupt)
    with contextlib.ExitStack() as stack:
        if is_main:
            previous = signal.signal(signal.SIGURG, on_signal)
            stack.callback(signal.signal, signal.SIGURG, previous or signal.SIG_DFL)
        timer.start()
        stack.callback(timer.join)
        stack.callback(timer.cancel)
        yield
