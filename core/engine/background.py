"""The one thread that compiles for async mode."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable

import jax

# JAX keeps these per thread, and caches executables under them.
_JAX_SETTINGS = [value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))]


class Worker:
    """Runs jobs in order, on a thread that lives only while there are some.

    The thread is no daemon, because XLA aborts a process that exits in the middle of a compile.
    Python joins it before JAX's exit hooks run; jobs that have not started by then are dropped.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._changed = threading.Condition()

    @property
    def pending(self) -> int:
        return len(self._jobs)

    def submit(self, job: Callable[[], None]) -> None:
        """Run `job` later, under the JAX settings that the caller has now."""
        values = [(setting, setting.value) for setting in _JAX_SETTINGS]

        def run() -> None:
            with contextlib.ExitStack() as stack:
                for setting, value in values:
                    if setting.value != value:
                        stack.enter_context(setting(value))
                job()

        with self._changed:
            if not self._jobs:
                threading.Thread(target=self._work, name="autotune-compile", daemon=False).start()
            self._jobs.append(run)

    def wait(self) -> None:
        """Return when no job is pending."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)

    def _work(self) -> None:
        with self._changed:
            job = self._jobs[0]
        while True:
            try:
                job()
            except Exception as error:  # A warning that the user's filters turned into an error.
                threading.excepthook(threading.ExceptHookArgs((type(error), error, None, None)))
            with self._changed:
                self._jobs.popleft()
                if not threading.main_thread().is_alive():
                    self._jobs.clear()
                self._changed.notify_all()
                if not self._jobs:
                    return
                job = self._jobs[0]


worker = Worker()
os.register_at_fork(after_in_child=worker._reset)
