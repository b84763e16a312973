"""Parameter values as JSON, so that a stored configuration can be found again in another process."""

from __future__ import annotations

import enum
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def plain(value: Any) -> Any:
    """The value itself where JSON has it, else its name. Nothing is ever rebuilt from this."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist()) if value.dtype.kind in "biuf" else str(value)
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.dtype):
        return value.name
    return getattr(value, "__name__", None) or steady_repr(value)


def config_id(params: Any) -> str:
    """The text by which the runner and the store know a configuration of plain values."""
    return json.dumps(params, sort_keys=True)


def words(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in params.items())


def steady_repr(value: Any) -> str:
    """A `repr` that is the same in the next process."""
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(steady_repr, value)))}}}"
    return _ADDRESS.sub("", repr(value))


class Namer:
    """Gives one parameter's values their JSON. Different values with one name, like lambdas, are numbered."""

    def __init__(self) -> None:
        self._namesakes: dict[str, list[Any]] = {}

    def __call__(self, value: Any) -> Any:
        name = plain(value)
        if isinstance(value, int | float | str | np.generic | np.ndarray):
            return name
        others = self._namesakes.setdefault(json.dumps(name), [])
        place = next((i for i, other in enumerate(others) if other is value or other == value), len(others))
        if place == len(others):
            others.append(value)
        return f"{name} #{place + 1}" if place else name
