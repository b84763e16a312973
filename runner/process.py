"""One runner process, from its start to the certain end of its whole group."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from autotune.manifests import abi
from autotune.runner.protocol import MAX_BYTES, RESULT_FILE, Reader
from autotune.runner.records import Record

_POLL_SECONDS = 0.04
_TAIL_BYTES = 4096
_ENVIRONMENT = {
    "JAX_ENABLE_X64": "1",  # A program states every type, so this only stops 64-bit inputs being narrowed.
    "JAX_ENABLE_COMPILATION_CACHE": "0",
    "JAX_DEBUG_NANS": "0",
    "JAX_DEBUG_INFS": "0",
    "JAX_DISABLE_JIT": "0",
    "JAX_NUMPY_DTYPE_PROMOTION": "standard",
    "JAX_TRANSFER_GUARD": "allow",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OPENBLAS_NUM_THREADS": "1",  # The surrogate's idle threads would spin through the next timing.
}


class Process:
    """Nothing here blocks for long, whatever the runner does, so the caller can keep its deadlines."""

    def __init__(self, child: subprocess.Popen[bytes], results: Path, request: bytes) -> None:
        assert child.stdin and child.stdout
        self.reader = Reader(request)
        self._child, self._results, self._offset = child, results, 0
        self._input, self._output = child.stdin.fileno(), child.stdout.fileno()
        self._outbox: deque[memoryview] = deque()
        self._tail = b""
        os.set_blocking(self._input, False)

    def send(self, data: bytes) -> None:
        self._outbox.append(memoryview(data))

    def poll(self) -> tuple[int | None, Iterator[Record]]:
        """After a short wait: the exit status if there is one, and the records that are new."""
        status = self._child.poll()  # First, so that an exit is never seen without its last records.
        self._exchange()
        data = b""
        with contextlib.suppress(FileNotFoundError), open(self._results, "rb") as file:
            file.seek(self._offset)
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES + 1))
        self._offset += len(data)
        return status, self.reader.feed(data)

    def ending(self, status: int) -> str:
        """How it ended, in words."""
        if status == -signal.SIGKILL:
            return "was killed (out of memory?)"
        words = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        lines = self._tail.decode(errors="replace").strip().splitlines()
        last = "".join(filter(str.isprintable, lines[-1]))[:200] if lines else ""
        return f"{words} after printing {last!r}" if last else words

    def _exchange(self) -> None:
        """Feed its input and drain its output, which is kept only for its last words."""
        with selectors.PollSelector() as selector:
            if self._output >= 0:
                selector.register(self._output, selectors.EVENT_READ)
            if self._outbox:
                selector.register(self._input, selectors.EVENT_WRITE)
            ready = {key.fd for key, _ in selector.select(_POLL_SECONDS)}
        if self._output in ready:
            data = os.read(self._output, 1 << 20)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            self._output = self._output if data else -1
        if self._input in ready:
            try:
                if rest := self._outbox[0][os.write(self._input, self._outbox[0]) :]:
                    self._outbox[0] = rest
                else:
                    self._outbox.popleft()
            except BrokenPipeError:
                self._outbox.clear()


@contextlib.contextmanager
def start(folder: Path, request: bytes) -> Iterator[Process]:
    """Run the script in `folder`. On leaving, its group is dead and its result file deleted."""
    paths = [os.path.abspath(path) for path in sys.path]
    with subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", abi.RUNNER_FILE, request.hex(), *paths],
        cwd=folder,
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        try:
            yield Process(child, folder / RESULT_FILE, request)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            (folder / RESULT_FILE).unlink(missing_ok=True)
