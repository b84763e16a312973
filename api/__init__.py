"""Makes JAX functions faster with generated, measured kernels.

The names below are imported on first use, so that commands which only read the store never load JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.compiling import compile
    from autotune.jitted import jit
    from autotune.manifests.errors import AutotuneError, AutotuneWarning
    from autotune.manifests.settings import config
    from autotune.result import Result
    from autotune.tunables import tunable

__all__ = ["AutotuneError", "AutotuneWarning", "Result", "compile", "config", "jit", "tunable"]

_HOMES = {
    "AutotuneError": "manifests.errors",
    "AutotuneWarning": "manifests.errors",
    "Result": "result",
    "compile": "compiling",
    "config": "manifests.settings",
    "jit": "jitted",
    "tunable": "tunables",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("jax-autotune")
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"autotune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
