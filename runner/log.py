"""The runner's side of the result file: it says what it is about to do, so that its death has a cause."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from autotune.runner.protocol import MAX_BYTES, Writer
from autotune.runner.race import Sampler
from autotune.runner.records import Ask, Attempt, Blob, Job, Outcome, Phase, Progress, Trial


class Dropped(Exception):
    """Ends a candidate, with this reason and status."""

    def __init__(self, reason: str, status: str = "wrong") -> None:
        super().__init__(reason)
        self.status = status


class Wrong(Dropped):
    """A candidate's outputs are not the reference's."""


class Log:
    """`history` and `dropped` are what earlier runs measured and what they died of."""

    def __init__(self, writer: Writer, job: Job) -> None:
        self.history, self.dropped = job.history, set(job.dropped)
        self.on_failure: Callable[[], None] = lambda: None  # It may end the process, to have it restarted.
        self._writer = writer
        self._start = time.monotonic() - job.spent_s
        self._introduced: set[str] = set()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def full(self) -> bool:
        """Whether the search must stop, to leave room in the file for the race and the code."""
        return self._writer.size > MAX_BYTES // 2

    def record(self, trial: Trial) -> None:
        self._writer.add(trial.model_copy(update={"at_s": self.elapsed}))

    def progress(self, phase: Phase, fraction: float, speedup: float | None = None) -> None:
        self._writer.add(Progress(phase=phase, fraction=min(fraction, 1), speedup=speedup))

    def announce(self, trial: Trial, seconds: float, doing: str) -> None:
        name = trial.id
        candidate = None if name in self._introduced else trial
        self._introduced.add(name)
        self._writer.add(Attempt(seconds=seconds, doing=doing, id=name, candidate=candidate))

    def ask(self, name: str) -> None:
        self._writer.add(Ask(name=name))

    def rest(self) -> None:
        """From here on, a death is nobody's fault but the runner's."""
        self._writer.add(Attempt())

    @contextlib.contextmanager
    def trying(self, trial: Trial, seconds: float, doing: str) -> Iterator[None]:
        """Whatever goes wrong inside drops this candidate, and nothing else."""
        self.announce(trial, seconds, doing)
        try:
            yield
        except Dropped as error:
            self.record(trial.model_copy(update={"status": error.status, "reason": str(error)}))
        except Exception as error:
            self.on_failure()
            self.record(trial.model_copy(update={"status": "failed", "reason": summary(error)}))
        self.rest()

    @contextlib.contextmanager
    def during(self, attempt: Attempt) -> Iterator[None]:
        """A step that belongs to no candidate."""
        self._writer.add(attempt)
        yield
        self.rest()

    def watched(self, trial: Trial | None, seconds: float, sampler: Sampler) -> Sampler:
        """A sampler that announces each of its turns. None is the default's; `trial` was tried before."""
        attempt = Attempt(seconds=seconds, doing="racing", id=trial.id if trial else None)

        def sample() -> float:
            self._writer.add(attempt)
            return sampler()

        return sample

    def finish(self, outcome: Outcome, objects: Mapping[str, bytes]) -> None:
        """Write the answer, and as much code as fits: the rest can be generated again."""
        self._writer.add(outcome)
        for name, data in objects.items():
            if self._writer.size + len(data) + 4096 < MAX_BYTES:
                self._writer.add(Blob(name=name, data=data))
        self._writer.end()


def summary(error: BaseException) -> str:
    """An exception in one short line."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]
