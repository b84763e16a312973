"""Sees a job through: enforces the runner's deadlines, and restarts it without whatever killed it."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping

import numpy as np

from autotune.manifests.staging import Staging
from autotune.runner import process
from autotune.runner.journal import Journal
from autotune.runner.log import Dropped
from autotune.runner.protocol import ProtocolError, Writer
from autotune.runner.records import Ask, Attempt, Blob, Job, Outcome, Progress, Record, Trial

MAX_RESTARTS = 5
START_SECONDS = 60.0

_CHUNK_BYTES = 8 << 20


class Supervisor:
    def __init__(
        self,
        staged: Staging,
        job: Job,
        arrays: Mapping[int, np.ndarray],
        journal: Journal,
        progress: Callable[[Progress], None],
        answer: Callable[[str], bytes] | None = None,
    ) -> None:
        self._answer = answer
        self._staged, self._job, self._arrays = staged, job, arrays
        self._journal, self._progress = journal, progress
        self._dropped = [trial.id for trial in journal.trials if trial.status != "ok"]
        self._candidates: dict[str, Trial] = {}
        self._spent = self._fraction = 0.0
        self._attempt = Attempt()
        self._outcome: Outcome | None = None
        self._objects: dict[str, bytes] = {}

    def run(self) -> Outcome:
        """Raises `StoreError` for a damaged stage, and `ProtocolError` for a malformed result."""
        for restarts in range(MAX_RESTARTS + 1):
            self._staged.validate()
            if (death := self._run_once(last=restarts == MAX_RESTARTS)) is None:
                return self._result()
            status, reason = death
            attempt = self._attempt
            reason = f"{reason} while {attempt.doing}"
            if attempt.id is None:
                advice = f"; {attempt.advice}" if attempt.advice else ""
                return Outcome(fallback_reason=f"the runner {reason}{advice}")
            self._dropped.append(attempt.id)
            if (trial := self._candidates.get(attempt.id)) is not None:
                fate = {"status": status, "reason": f"it {reason}", "at_s": self._spent}
                self._journal.add(trial.model_copy(update=fate))
        return Outcome(fallback_reason=f"the runner was restarted {MAX_RESTARTS} times, and then {reason}")

    def _run_once(self, last: bool) -> tuple[str, str] | None:
        """None if the result file is complete, else a trial's status and what became of the runner."""
        request = secrets.token_bytes(16)
        self._attempt, self._outcome = Attempt(seconds=START_SECONDS, doing="starting"), None
        with process.start(self._staged.path, request) as runner:
            self._send(Writer(runner.send, request), last)
            heard = time.monotonic()
            while True:
                status, records = runner.poll()
                for record in records:
                    if isinstance(record, Ask):
                        self._reply(Writer(runner.send, request), record.name)
                    self._receive(record)
                    heard = time.monotonic()
                if runner.reader.ended:
                    return None
                if status == 0 and self._attempt.id is None:
                    raise ProtocolError("it is missing or cut short")
                if status is not None:
                    return "crashed", runner.ending(status)
                if time.monotonic() - heard > self._attempt.seconds:
                    return "hung", f"hung for {self._attempt.seconds:.3g} s"

    def _send(self, writer: Writer, last: bool) -> None:
        known = {"history": self._journal.trials, "dropped": self._dropped, "spent_s": self._spent}
        writer.add(self._job.model_copy(update={**known, "given": list(self._arrays), "last_run": last}))
        for index, array in self._arrays.items():
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, len(data), _CHUNK_BYTES):
                writer.add(Blob(name=str(index), data=data[start : start + _CHUNK_BYTES].tobytes()))
        writer.end()

    def _reply(self, writer: Writer, name: str) -> None:
        """One blob: the answer, named "ok", or why there is none, named by the candidate's status."""
        if self._answer is None:
            raise ProtocolError("it asks a question that this request has no answer to")
        try:
            writer.add(Blob(name="ok", data=self._answer(name)))
        except Dropped as error:
            writer.add(Blob(name=error.status, data=str(error).encode(errors="replace")))
        writer.end()

    def _receive(self, record: Record) -> None:
        match record:
            case Attempt():
                self._attempt = record
                if record.id and record.candidate:
                    self._candidates[record.id] = record.candidate
            case Trial():
                self._journal.add(record)
                self._spent = record.at_s
                if record.status != "ok":
                    self._dropped.append(record.id)
            case Progress():
                self._fraction = max(self._fraction, record.fraction)
                count = sum(trial.status == "ok" for trial in self._journal.trials)
                self._progress(record.model_copy(update={"fraction": self._fraction, "candidates": count}))
            case Outcome():
                self._outcome = record
            case Blob():
                self._objects[record.name] = record.data

    def _result(self) -> Outcome:
        outcome = self._outcome
        if outcome is None or not (outcome.fallback_reason or 1 <= len(outcome.solutions) <= self._job.topn):
            raise ProtocolError(f"it does not rank 1 to {self._job.topn} solutions")
        # A candidate that was timed and failed later is listed once, with its last word.
        trials = list({trial.id: trial for trial in self._journal.trials}.values())
        measured = sum(trial.status == "ok" for trial in trials)
        found = {"candidates": trials, "candidates_measured": measured, "objects": self._objects}
        return outcome.model_copy(update=found)
