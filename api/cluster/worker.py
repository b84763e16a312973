"""What runs on a worker: the same tuning as anywhere, into a store of its own that it sends back."""

from __future__ import annotations

import dataclasses
import os
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import distributed

from autotune.manifests.errors import StoreError
from autotune.manifests.schema import Hardware, Record

if TYPE_CHECKING:
    from autotune.tuning import Request

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Worker(Record):
    name: str
    hardware: Hardware
    device: str  # equal for workers that would disturb each other's timings

    @property
    def kind(self) -> str:
        return kind_of(self.hardware)


def kind_of(machine: Hardware) -> str:
    return str(machine.fields())


def device_of(machine: Hardware) -> str:
    """The host or, on it, the GPU. Containers on one host have their own names, but share its boot."""
    host = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
    if machine.platform == "cpu":
        return host
    return f"{host}/{os.environ.get('CUDA_VISIBLE_DEVICES', '0').partition(',')[0]}"


def _hardware() -> Hardware:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a GPU is shared with the runner
    from autotune.core.runtime import devices

    return devices.hardware()


def describe(dask_worker: distributed.Worker) -> dict[str, Any]:
    machine = _hardware()
    return Worker(name=str(dask_worker.name), hardware=machine, device=device_of(machine)).model_dump()


def tune(request: Request, program: bytes, signature: str, inputs: Sequence[Any] | None) -> dict[str, bytes]:
    """The files of a new generation. Nothing is carried over from another worker's attempt but seeds."""
    import jax

    from autotune import tuning
    from autotune.core.runtime.program import Program

    # Dask sets this for its workers. In the runner it would make XLA fault its temporaries in at every call.
    os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
    with (
        # The scheduler keeps the lock, so it holds between containers and against other users' requests.
        distributed.Lock(f"autotune/{device_of(_hardware())}"),
        tempfile.TemporaryDirectory(
            prefix="autotune-", dir=distributed.get_worker().local_directory
        ) as store,
        jax.enable_x64(True),  # A program states every type, so this only stops them being narrowed.
    ):
        here = dataclasses.replace(
            request, settings=request.settings.model_copy(update={"store": Path(store), "gpu": None})
        )
        result = tuning.tune(here, Program.from_bytes(program), signature, inputs)
        if result.generation is None:
            raise StoreError(result.fallback_reason or f"its scratch folder {store} cannot be written")
        return {path.name: path.read_bytes() for path in result.generation.iterdir()}
