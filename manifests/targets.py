"""What to tune: a function's whereabouts and its arguments, from flags or the configuration file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from autotune.manifests import project, settings
from autotune.manifests.errors import UsageError

# Settings that a target's own table may hold.
TARGET_SETTINGS = ("topn", "budget", "x64", "seed")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class Target(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    function: str  # "file.py:name" or "module:name"
    args: list[str] = []
    inputs: str | None = None  # a function that makes the arguments, named like `function`
    dims: dict[str, Annotated[list[Annotated[int, Field(ge=0, strict=True)]], BeforeValidator(_listed)]] = {}

    @field_validator("args", mode="before")
    @classmethod
    def _scalars_as_text(cls, values: Any) -> Any:
        return [str(value) if isinstance(value, int | float) else value for value in _listed(values)]

    @model_validator(mode="after")
    def _one_source_of_arguments(self) -> Target:
        if self.inputs and (self.args or self.dims):
            raise ValueError("give either inputs, or args and dims, not both")
        return self


class NamedTarget(NamedTuple):
    name: str
    target: Target
    base: Path  # the folder that its paths are relative to
    settings: dict[str, Any]


def configured() -> dict[str, NamedTarget]:
    """The targets of the nearest configuration file, in its order."""
    file, table = project.read_config()
    tables = table.get("targets", {})
    if file is None:
        return {}
    if not isinstance(tables, dict) or not all(isinstance(fields, dict) for fields in tables.values()):
        raise UsageError(f"{file}: each target needs a table of its own, such as [targets.forward]")
    found = {}
    for name, fields in tables.items():
        origin = f"{file}, target {name}"
        own = {key: fields.pop(key) for key in TARGET_SETTINGS if key in fields}
        settings.validate(settings.Settings, own, origin)
        for key in fields.keys() & settings.Settings.model_fields.keys():
            raise UsageError(f"{origin}: {key} holds for all targets; move it above the first of them")
        target = settings.validate(Target, fields, origin, also_known=TARGET_SETTINGS)
        found[name] = NamedTarget(name=name, target=target, base=file.parent, settings=own)
    return found
