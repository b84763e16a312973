"""The device that JAX computes on, as keys and the compiler name it."""

from __future__ import annotations

import re
from typing import Any

import jax

from autotune.core.codegen.target import Target, cuda, host
from autotune.manifests import hardware as machines
from autotune.manifests.errors import UsageError
from autotune.manifests.schema import Hardware
from autotune.manifests.settings import Settings

_OLDEST_GPU = 70  # From here on, the parts of a warp can wait for each other.


def current() -> Any:
    """Where JAX computes unless it is told otherwise."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def platform() -> str:
    """The name under which JAX lowers for that device: "cpu", "cuda", "rocm" or "tpu"."""
    device = current()
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def hardware() -> Hardware:
    device, name = current(), platform()
    if name == "cpu":
        return machines.host()
    if name != "cuda":
        return Hardware(platform=name, isa=device.device_kind, cores=1, model=device.device_kind)
    # A call follows its arguments to any card, so a result holds only for the same mix of cards.
    cards = " + ".join(dict.fromkeys(card.device_kind for card in (device, *device.client.local_devices())))
    isa = "sm_" + device.compute_capability.replace(".", "")
    return Hardware(platform=name, isa=isa, cores=device.core_count, model=cards)


def wanted(settings: Settings) -> Hardware:
    """What to tune for: this device, or a GPU that the settings name and that need not be here."""
    here = hardware()
    if settings.gpu is None or settings.gpu == f"{here.platform}:{here.isa}":
        return here
    return Hardware(platform="cuda", isa=settings.gpu.partition(":")[2], cores=0)


def require_present(settings: Settings) -> None:
    if (here := hardware()) != wanted(settings):
        raise UsageError(
            f"measuring for {settings.gpu} needs that GPU, and JAX runs on {here.platform} ({here.isa}); "
            "add --no-pgo (pgo=False) to rank by the cost model alone"
        )


def target(machine: Hardware) -> Target | None:
    """What to generate code for, if there can be any."""
    if machine.platform == "cpu":
        return host()
    found = machine.platform == "cuda" and re.fullmatch(r"sm_(\d{2,3})", machine.isa)
    return cuda(machine.isa) if found and int(found[1]) >= _OLDEST_GPU else None


def no_kernels(machine: Hardware) -> str:
    """Why a machine has no `target`."""
    return (
        f"kernels are for CPUs and NVIDIA GPUs from sm_{_OLDEST_GPU} on, not {machine.platform} ({machine})"
    )
