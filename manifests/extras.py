"""Features whose libraries are installed on request."""

from __future__ import annotations

from importlib.util import find_spec

from autotune.manifests.errors import AutotuneError

_MODULES = {"report": ("jinja2", "matplotlib"), "dask": ("distributed",)}


def require(extra: str, feature: str) -> None:
    if missing := [name for name in _MODULES[extra] if find_spec(name) is None]:
        raise AutotuneError(f"{feature} needs {' and '.join(missing)}: pip install 'jax-autotune[{extra}]'")
