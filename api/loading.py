"""Finding the user's function by `file.py:name` or `module:name`, and reporting its errors briefly."""

from __future__ import annotations

import contextlib
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.manifests.errors import AutotuneError, UsageError, quote, suggest


class Loader:
    """Runs each file once, however many targets it has."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}

    def function(self, reference: str, base: Path) -> Callable[..., Any]:
        where, name = split_reference(reference)
        with user_code(f"importing {where}"):
            found: Any = self._file(base, where) if _is_path(where) else _module(base, where)
        for part in name.split("."):
            if not hasattr(found, part):
                known = [key for key, value in getattr(found, "__dict__", {}).items() if callable(value)]
                hint = suggest(part, known) or (f" It has {', '.join(known[:12])}." if known else "")
                raise UsageError(f"{where} has no {quote(name)}.{hint}")
            found = getattr(found, part)
        if not callable(found):
            raise UsageError(f"{reference} is of type {type(found).__name__}, not a function")
        return found

    def _file(self, base: Path, where: str) -> ModuleType:
        path = (base / Path(where).expanduser()).resolve()
        if not path.is_file():
            nearby = [file.name for file in path.parent.glob("*.py")]
            raise UsageError(f"there is no file {path}.{suggest(path.name, nearby)}")
        if path not in self._files:
            self._files[path] = _run(path)
        return self._files[path]


def split_reference(reference: str) -> tuple[str, str]:
    where, _, name = reference.strip().rpartition(":")
    where, name = where.rstrip(": "), name.strip()
    if not where or not name or "\0" in reference:
        raise UsageError(f"{quote(reference)} names no function; write it like model.py:forward or pkg.mod:f")
    return where, name


@contextlib.contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turn what the user's code raises into one message, with the line of theirs that it came from."""
    try:
        yield
    except AutotuneError:
        raise
    except SystemExit:
        advice = 'put what the script runs under `if __name__ == "__main__":`'
        raise AutotuneError(f"{doing} exited; {advice}") from None
    except Exception as error:
        libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
        frames = [
            frame
            for frame, _ in traceback.walk_tb(error.__traceback__)
            if not frame.f_code.co_filename.startswith(libraries)
            and not str(frame.f_globals.get("__name__")).startswith("autotune.")
        ]
        lines = dict(traceback.walk_tb(error.__traceback__))
        at = f" at {frames[-1].f_code.co_filename}:{lines[frames[-1]]}" if frames else ""
        raise AutotuneError(f"{doing} raised {type(error).__name__}{at}: {error}") from error


def _is_path(where: str) -> bool:
    return where.endswith(".py") or "/" in where


def _module(base: Path, name: str) -> ModuleType:
    _search_first(base)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = suggest(name, [file.stem for file in base.glob("*.py")])
        raise UsageError(f"there is no module {quote(name)} in {base} or installed.{hint}") from None


def _run(path: Path) -> ModuleType:
    """Run the file as the module that it would be if imported, so that its own imports work."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    _search_first(root)
    module = ModuleType(".".join(parts))
    module.__file__, module.__package__ = str(path), ".".join(parts[:-1])
    sys.modules.setdefault(module.__name__, module)
    # From the source, because cached bytecode misses an edit of the same size within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
