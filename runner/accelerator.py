"""Setting a runner up to measure on a GPU or another accelerator."""

from __future__ import annotations

import functools
import os
import sys

import jax

from autotune.core.gpu import driver
from autotune.core.runtime import devices
from autotune.manifests.errors import AutotuneError
from autotune.manifests.schema import Hardware
from autotune.runner.clocks import CardClock
from autotune.runner.log import Log
from autotune.runner.timer import Timer


def take(wanted: Hardware, profiler: str | None, log: Log) -> None:
    """Make the device of the request JAX's default one."""
    for device in jax.local_devices():
        jax.config.update("jax_default_device", device)
        if devices.hardware() == wanted:
            break
    else:
        raise AutotuneError(f"it finds no {wanted}, but {devices.hardware()}")
    if profiler:
        wait = functools.partial(driver.synchronize, device.local_hardware_id)
        Timer.clock = CardClock(profiler, driver.l2_bytes(device.local_hardware_id), wait)
        log.on_failure = functools.partial(_end_if_faulted, device.local_hardware_id)


def _end_if_faulted(ordinal: int) -> None:
    """After a fault, CUDA fails every call. The supervisor blames what was being tried, and starts anew."""
    try:
        driver.synchronize(ordinal)
    except driver.DriverError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
