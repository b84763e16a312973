"""The measurements of an unfinished request, kept in the store so that the next one resumes from them."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from autotune.manifests.errors import StoreError
from autotune.manifests.generation import read_file
from autotune.runner.protocol import MAX_BYTES, ProtocolError, Reader, Writer
from autotune.runner.records import PROGRAM, Trial


class Journal:
    """`trials` starts as what an earlier request with the same `identity` left, as far as that is whole.

    Resuming is a convenience, so a journal that cannot be read or written is done without.
    """

    def __init__(self, path: Path, identity: str) -> None:
        self.trials: list[Trial] = []
        self._path = path
        request = hashlib.sha256(identity.encode()).digest()[:16]
        earlier = []
        with contextlib.suppress(StoreError, ProtocolError):
            for record in Reader(request).feed(read_file(path, MAX_BYTES, trusted=True)):
                # The final race is always run afresh.
                if isinstance(record, Trial) and (record.scope, record.status) != (PROGRAM, "ok"):
                    earlier.append(record)
        self.discard()
        self._writer = Writer(self._append, request)
        for trial in earlier:
            self.add(trial.model_copy(update={"at_s": 0}))

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._writer.add(trial)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _append(self, data: bytes) -> None:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW, 0o644)

        with contextlib.suppress(OSError), open(self._path, "ab", opener=opener) as file:
            file.write(data)
