"""The settings: from a flag or keyword, else `autotune.config`, else the environment, else the file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from autotune.manifests import abi, project
from autotune.manifests.errors import UsageError, quote, suggest
from autotune.manifests.units import parse_duration, parse_size

Size = Annotated[int, BeforeValidator(lambda v: parse_size(v) if isinstance(v, str) else v)]
Seconds = Annotated[float, BeforeValidator(lambda v: parse_duration(v) if isinstance(v, str) else v)]
Model = TypeVar("Model", bound=BaseModel)


def _gpu(text: Any) -> str:
    found = re.fullmatch(r"(?:cuda:)?sm_?([7-9]\d|1\d\d)a?", str(text).strip().lower())
    if not found:
        raise ValueError(f"{quote(text)} is not a GPU from sm_70 on, such as cuda:sm_80 or cuda:sm_90")
    return f"cuda:sm_{found[1]}"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    store: Path = Path(project.STORE_FOLDER)

    # Serving
    mode: Literal["lazy", "async", "strict", "off"] = "lazy"
    on_miss: Literal["model", "default", "error"] = "model"
    always_compile_on_cache_miss: bool = False
    cache_entries: int = Field(256, ge=1)
    cache_bytes: Size = Field(1024 * abi.MIB, ge=1)

    # Tuning
    topn: int = Field(3, ge=1, le=abi.MAX_TOPN)
    budget: Seconds | None = Field(None, gt=0, le=7 * 86400)  # none: the runner's choice
    pgo: bool = True
    require_measured: bool = False
    x64: bool = False
    gpu: Annotated[str, BeforeValidator(_gpu)] | None = None  # none: the device that JAX runs on
    seed: int = Field(0, ge=0, lt=1 << 32)

    # Limits on a solution, and so part of its key
    max_cores: int | None = Field(None, ge=1, le=1 << 16)
    max_workspace: Size = Field(256 * abi.MIB, ge=0, lt=1 << 48)

    def key_fields(self) -> dict[str, bool | int | str | None]:
        """The settings that change which solution is best."""
        return {"max_cores": self.max_cores, "max_workspace": self.max_workspace}


class Config:
    """`autotune.config`: the settings of this process, as attributes. `None` unsets one."""

    _values: dict[str, Any]
    revision: int  # grows with each change, so that what was derived from the settings can be refreshed

    def __init__(self) -> None:
        vars(self).update(_values={}, revision=0)

    def update(self, **values: Any) -> None:
        merged = _given({**self._values, **values})
        validate(Settings, merged, "autotune.config")
        vars(self).update(_values=merged, revision=self.revision + 1)

    def reset(self) -> None:
        self.update(**dict.fromkeys(self._values))

    def __setattr__(self, name: str, value: Any) -> None:
        self.update(**{name: value})

    def __getattr__(self, name: str) -> Any:
        if name not in Settings.model_fields:
            raise AttributeError(f"There is no setting {name!r}.{suggest(name, Settings.model_fields)}")
        return getattr(current(), name)

    def __dir__(self) -> list[str]:
        return [*Settings.model_fields, "reset", "update"]

    def __repr__(self) -> str:
        return f"autotune.config({current()})"


config = Config()


def current(**overrides: Any) -> Settings:
    """The settings in force, with an absolute `store`. An override of `None` counts as not given."""
    file, table = project.read_config()
    table.pop("targets", None)
    if file and isinstance(table.get("store"), str):
        table["store"] = file.parent / os.path.expanduser(table["store"])
    variables = {name: f"AUTOTUNE_{name.upper()}" for name in Settings.model_fields}
    layers = [
        (str(file), table),
        *((var, {name: os.environ[var]}) for name, var in variables.items() if os.environ.get(var)),
        ("autotune.config", config._values),
        ("", _given(overrides)),
    ]
    values: dict[str, Any] = {}
    for origin, layer in layers:
        checked = validate(Settings, layer, origin)
        values |= {name: getattr(checked, name) for name in layer}
    store = values.get("store") or project.root() / project.STORE_FOLDER
    return Settings.model_validate(values | {"store": Path(os.path.expanduser(store)).absolute()})


def validate(model: type[Model], values: Any, origin: str, also_known: Iterable[str] = ("targets",)) -> Model:
    """`values` as a `model`, or an error that names where the first wrong one came from."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        problem = f"unknown setting {quote(name)}.{suggest(name, [*model.model_fields, *also_known])}"
    elif first["type"] == "missing":
        problem = f"{name} is missing"
    elif first["type"] == "value_error":
        problem = f"{name}: {first['ctx']['error']}".removeprefix(": ")
    else:
        should = first["msg"].removeprefix("Input ").partition(", unable")[0]
        problem = f"{name or 'it'} {should}, not {quote(first['input'])}"
    raise UsageError(f"{origin}: {problem}" if origin else problem)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
