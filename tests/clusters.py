"""A real Dask scheduler and workers, each a process bound to 127.0.0.1, with no dashboard."""

import contextlib
import json
import os
import subprocess
import sys
import time

# A worker's scratch and working folders are its own, so it cannot import the test's model.
NODE = """
import asyncio, json, os, sys
role, folder, address, name, setup = sys.argv[1:]
exec(setup)
import distributed

async def main():
    options = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if role == "scheduler":
        node = distributed.Scheduler(port=0, scheduler_file=address, **options)
    else:
        node = distributed.Worker(address, name=name, nthreads=2, local_directory=folder, **options)
    async with node:
        await asyncio.to_thread(sys.stdin.read)  # Until the test's process ends, however it does.
        os._exit(0)

asyncio.run(main())
"""
# A killed worker's lock is free after this long.
LEASES = {
    "DASK_DISTRIBUTED__SCHEDULER__LOCKS__LEASE_TIMEOUT": "2s",
    "DASK_DISTRIBUTED__SCHEDULER__LOCKS__LEASE_VALIDATION_INTERVAL": "100ms",
}


def until(condition, seconds=45):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


class Nodes(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes = folder, {}
        file = folder / "scheduler.json"
        self._start("scheduler", str(file), "scheduler", "")
        until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add(self, name, setup=""):
        """Start a worker, which first runs the code in `setup`."""
        self._start("worker", self.address, name, setup)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def measuring(self):
        """The workers whose runner has begun its result file."""
        return {
            name
            for name in self.processes
            for _, _, files in os.walk(self.folder / name)
            if "result.bin" in files
        }

    def _start(self, role, address, name, setup):
        folder = self.folder / name
        folder.mkdir()
        command = [sys.executable, "-c", NODE, role, str(folder), address, name, setup]
        log = self.enter_context((folder / "log").open("w"))
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | LEASES, stdin=subprocess.PIPE, stdout=log, stderr=log
        )
        self.processes[name] = self.enter_context(process)
        self.callback(process.kill)
