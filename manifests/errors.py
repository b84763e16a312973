"""What can go wrong, in words for the user. Any other exception is a bug of ours."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class AutotuneError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""


class UsageError(AutotuneError, ValueError):
    """A wrong argument or setting. The command exits with status 2."""


class StoreError(AutotuneError):
    """A generation that cannot be read, trusted or written."""


class Unreadable(StoreError):
    """A generation that may well be whole, but that this user or this release cannot read."""


class AutotuneWarning(UserWarning):
    """Something fell back to a slower path; results are still right."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence " Did you mean 'x'?" if one of `known` is close to `word`, else nothing."""
    close = difflib.get_close_matches(word[:100], list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def quote(value: object, limit: int = 80) -> str:
    """`repr(value)`, cut short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
