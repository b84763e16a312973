"""The user's project: its root folder and its configuration file."""

from __future__ import annotations

import os
import tomllib
from pathlib import Path
from typing import Any

from autotune.manifests import abi
from autotune.manifests.errors import UsageError

STORE_FOLDER = ".autotune"
CONFIG_FILES = ("autotune.toml", "pyproject.toml")
MAX_CONFIG_BYTES = abi.MIB


def root() -> Path:
    """The nearest folder upward with a store or a configuration file, else the working folder."""
    found = _nearest((STORE_FOLDER, *CONFIG_FILES))
    return found.parent if found else Path.cwd()


def read_config() -> tuple[Path | None, dict[str, Any]]:
    """The nearest configuration file, and our table in it."""
    file = _nearest(CONFIG_FILES)
    if file is None:
        return None, {}
    try:
        if file.stat().st_size > MAX_CONFIG_BYTES:
            raise UsageError(f"{file} is over the limit of 1 MiB")
        table: Any = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}") from None
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}") from None
    if file.name == "pyproject.toml" or list(table) == ["tool"]:
        tools = table.get("tool", {})
        table = tools.get("autotune", {}) if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise UsageError(f"{file}: tool.autotune should be a table")
    return file, table


def _nearest(names: tuple[str, ...]) -> Path | None:
    here = Path.cwd()
    paths = (folder / name for folder in (here, *here.parents) for name in names)
    return next(filter(os.path.exists, paths), None)
