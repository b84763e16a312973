"""Handing programs to a cluster's workers: once for each kind of hardware, one at a time for each device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import distributed

from autotune import batch, tuning
from autotune.cluster import receipt, scheduler, worker
from autotune.cluster.roster import Roster
from autotune.cluster.worker import Worker, kind_of
from autotune.core.runtime.program import Program
from autotune.manifests.errors import AutotuneError, AutotuneWarning, StoreError
from autotune.manifests.schema import Key
from autotune.manifests.store import Store
from autotune.result import Result
from autotune.runner.log import summary

PATIENCE_SECONDS = 60.0  # For a first worker, or for one to replace the last of its kind.
MAX_ATTEMPTS = 3

_POLL_SECONDS = 0.1
_FETCH_SECONDS = 30.0

Outcomes = Iterator[Result | batch.Failure]


@dataclasses.dataclass(eq=False)
class Order:
    """One program, for the hardware in its key."""

    request: tuning.Request
    program: Program
    key: Key
    inputs: Sequence[Any] | None
    attempts: int = 0


class Running(NamedTuple):
    order: Order
    address: str
    worker: Worker


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    with scheduler.client(address) as client:
        yield Cluster(client, address)


class Cluster:
    """Takes programs with `add`, and then gives their `results` as they come."""

    def __init__(self, client: distributed.Client, address: str) -> None:
        self._client, self._address, self._roster = client, address, Roster(client)
        self._waiting: list[Order] = []
        self._running: dict[distributed.Future, Running] = {}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (problems := self._refresh()) and not self._roster.workers:
            if time.monotonic() > deadline:
                raise AutotuneError(f"the cluster has no workers; start some with `dask worker {address}`")
            time.sleep(_POLL_SECONDS)
        if problems:
            raise AutotuneError(
                "; ".join(problems[:3]) + f"; and {len(problems) - 3} more" * (len(problems) > 3)
            )
        self._kinds = {found.kind: found.hardware for found in self._roster.workers.values()}
        self._seen = dict.fromkeys(self._kinds, 0.0)

    def add(self, request: tuning.Request, program: Program, key: Key, inputs: Sequence[Any] | None) -> None:
        request = dataclasses.replace(request, progress=None, defer=None)
        for _, hardware in sorted(self._kinds.items()):
            self._waiting.append(
                Order(request, program, key.model_copy(update={"hardware": hardware}), inputs)
            )

    def results(self, status: Callable[[float, str], None]) -> Outcomes:
        total = len(self._waiting)
        for order in list(self._waiting):
            yield from self._reuse(order)
        self._seen = dict.fromkeys(self._kinds, time.monotonic())
        while self._waiting or self._running:
            try:
                for problem in self._refresh():
                    _warn(f"{problem}. It is not used.")
            except AutotuneError as error:
                for order in [*(running.order for running in self._running.values()), *self._waiting]:
                    yield _failure(order, str(error))
                return
            yield from self._collect()
            yield from self._dispatch()
            done = total - len(self._waiting) - len(self._running)
            status(done / total, f"{done} of {total} done, {len(self._running)} running")
            time.sleep(_POLL_SECONDS)

    def _refresh(self) -> list[str]:
        with contextlib.suppress(OSError):
            if self._client.status == "running":
                return self._roster.refresh()
        raise AutotuneError(f"the scheduler at {self._address} was lost; what was finished is stored")

    def _reuse(self, order: Order) -> Outcomes:
        """Settle an order from the store, if it can be."""
        request, key = order.request, order.key
        try:
            if (stored := tuning.reusable(request, key)) is None:
                return
        except AutotuneError as error:
            yield _failure(order, str(error))
        else:
            topn = request.settings.topn
            result = Result.of(request.name, key.signature, stored.ranking, topn, stored.path, reused=True)
            yield from batch.attempt(request, key.signature, lambda: _placed(result, order, None))
        self._waiting.remove(order)

    def _dispatch(self) -> Outcomes:
        now, workers = time.monotonic(), self._roster.workers
        self._seen |= {found.kind: now for found in workers.values()}
        devices = {running.worker.device for running in self._running.values()}
        keys = [running.order.key for running in self._running.values()]
        for order in list(self._waiting):
            kind = kind_of(order.key.hardware)
            free = (a for a, found in workers.items() if found.kind == kind and found.device not in devices)
            if now - self._seen[kind] > PATIENCE_SECONDS:
                self._waiting.remove(order)
                yield _failure(
                    order, f"no worker of this kind is left, and none joined in {PATIENCE_SECONDS:g} s"
                )
            elif (address := next(free, None)) and order.key not in keys:
                yield from self._reuse(order)  # Another target may have been the same program.
                if order in self._waiting:
                    self._submit(order, address)
                    devices.add(workers[address].device)
                    keys.append(order.key)

    def _submit(self, order: Order, address: str) -> None:
        seeds = tuning.earlier_winners(Store(order.request.settings.store), order.key)
        request = dataclasses.replace(order.request, seeds=seeds)
        # Bound here, so that Dask does not look for its own tasks and keys among the arguments.
        task = functools.partial(
            worker.tune, request, order.program.to_bytes(), order.key.signature, order.inputs
        )
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Sending large graph"
            )  # Real inputs have no other way to travel.
            future = self._client.submit(task, key=f"autotune-{secrets.token_hex(16)}", workers=[address])
        order.attempts += 1
        self._waiting.remove(order)
        self._running[future] = Running(order, address, self._roster.workers[address])

    def _collect(self) -> Outcomes:
        for future, (order, address, found) in list(self._running.items()):
            if address in self._roster.workers and not future.done():
                continue
            del self._running[future]
            try:
                # Dask would wait for ever for the worker that a task is tied to.
                files = future.result(_FETCH_SECONDS if address in self._roster.workers else 0.01)
            except (TimeoutError, distributed.CancelledError, distributed.KilledWorker):
                if order.attempts < MAX_ATTEMPTS:
                    _warn(f"{order.request.name}: the worker {found.name} was lost; trying again")
                    self._waiting.insert(0, order)
                else:
                    yield _failure(order, f"{MAX_ATTEMPTS} workers were lost while tuning it; see their logs")
            except Exception as error:
                yield _failure(order, f"the worker {found.name} failed with {summary(error)}")
            else:
                work = functools.partial(_publish, order, found, files)
                yield from batch.attempt(order.request, order.key.signature, work)
            future.release()


def _publish(order: Order, found: Worker, files: Any) -> Result:
    key = order.key.model_copy(update={"hardware": found.hardware})
    try:
        ranked = receipt.accept(files, key, order.program.to_bytes(), order.request.settings.topn)
    except StoreError as error:
        raise AutotuneError(f"the result from the worker {found.name} is refused: {error}") from None
    return _placed(tuning.conclude(order.request, key, order.program, ranked), order, found.name)


def _placed(result: Result, order: Order, name: str | None) -> Result:
    return result.model_copy(update={"hardware": order.key.hardware, "worker": name})


def _failure(order: Order, message: str) -> batch.Failure:
    error = AutotuneError(f"on {order.key.hardware}: {message}")
    return batch.Failure(order.request.name, order.key.signature, error)


def _warn(message: str) -> None:
    warnings.warn(message, AutotuneWarning, stacklevel=2)
