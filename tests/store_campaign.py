"""Kill a writer or a `clean` at every file operation, or fill the disk there, while others use the store.

    python tests/store_campaign.py [ROUNDS]

It forks, so it runs in a process of its own that has never loaded JAX. It prints its counts as JSON.
"""

import errno
import io
import itertools
import json
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from stores import make_key, publish, stamp_of

from autotune.manifests import retention, status
from autotune.manifests.errors import StoreError
from autotune.manifests.store import Store

NEEDS_SPACE = {"mkdir", "open", "write", "fsync", "rename"}
UNTOUCHED, REFUSED, SURVIVED = 0, 10, 11


def fork(work):
    if pid := os.fork():
        return pid
    try:
        os._exit(work() or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def with_fault(action, fault, position):
    """Run `action`, with the fault just before its file operation number `position`."""
    seen = itertools.count()

    def watch(frame, event, function):
        if event != "c_call":
            return
        on_file = isinstance(function.__self__, io.IOBase) or function.__module__ in ("posix", "fcntl")
        if not on_file or function.__name__ in ("fspath", "geteuid", "urandom", "fileno", "_path_normpath"):
            return
        if (fault == "kill" or function.__name__ in NEEDS_SPACE) and next(seen) == position:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "quota":  # the kernel's own short write, at a file size that grows with the position
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 * position, 64 * position))
    else:
        sys.setprofile(watch)
    try:
        action()
    except StoreError:
        return REFUSED
    finally:
        sys.setprofile(None)
    return SURVIVED if next(seen) > position and fault != "quota" else UNTOUCHED


def until(stop, work):
    parent = os.getppid()
    while not stop.exists() and os.getppid() == parent:
        work()
        time.sleep(0.01)


def check(store, key, at_least):
    """A reader sees a whole measured generation, with no warning, and never an older one than before."""
    generation = store.lookup(key)
    assert generation.ranking.source == "measured"
    assert stamp_of(generation) >= at_least
    return stamp_of(generation)


def sweep(store, key, stamps, counts, name, fault):
    for position in itertools.count():
        before, stamp = check(store, key, 0), next(stamps)
        if name == "clean":
            publish(store, key, source="modeled")

        def action(stamp=stamp):
            return publish(store, key, stamp=stamp) if name == "publish" else retention.clean(store, keep=1)

        outcome = wait(fork(lambda position=position: with_fault(action, fault, position)))
        assert outcome in (UNTOUCHED, REFUSED, SURVIVED, -signal.SIGKILL), (name, fault, position, outcome)
        done = name == "publish" and outcome in (UNTOUCHED, SURVIVED)
        assert check(store, key, stamp if done else before) in (before, stamp)
        if outcome == UNTOUCHED:
            return
        counts[f"{name} {fault}"] = counts.get(f"{name} {fault}", 0) + 1


def campaign(folder, rounds):
    store, key, stop, stamps, counts = (
        Store(folder / "store"),
        make_key(),
        folder / "stop",
        itertools.count(2),
        {},
    )
    publish(store, key)
    latest = [0]
    others = [
        lambda: publish(store, key, name="rival", source="modeled"),
        lambda: retention.clean(store, keep=1),
        lambda: latest.append(check(store, key, latest.pop())),
    ]
    pids = [fork(lambda work=work: until(stop, work)) for work in others]
    try:
        for _ in range(rounds):
            for fault in ("kill", "full", "quota"):
                sweep(store, key, stamps, counts, "publish", fault)
            for fault in ("kill", "full"):
                sweep(store, key, stamps, counts, "clean", fault)
    finally:
        stop.touch()
        outcomes = list(map(wait, pids))
    assert outcomes == [0, 0, 0], outcomes
    retention.clean(store)
    assert len(store.folders()) == len(store.entries()) <= 3, store.folders()
    assert not any(map(status.verify, status.select(store, None)))
    return counts


if __name__ == "__main__":
    warnings.simplefilter("error")
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(campaign(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 1)))
