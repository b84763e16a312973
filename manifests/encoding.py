"""A manifest as text, with a checksum over its own content."""

from __future__ import annotations

import json

from pydantic import ValidationError

from autotune.manifests import abi
from autotune.manifests.errors import StoreError, Unreadable, quote
from autotune.manifests.hashing import sha256_json
from autotune.manifests.schema import Manifest


class TooLarge(StoreError):
    """A manifest that would be refused when read."""


def encode_manifest(manifest: Manifest) -> bytes:
    content = manifest.model_dump(mode="json")
    content["checksum"] = sha256_json(content)
    for indent in (1, None):  # laid out for people if there is room
        data = json.dumps(content, indent=indent, separators=(",", ": " if indent else ":")).encode()
        if len(data) <= abi.MAX_MANIFEST_BYTES:
            return data
    raise TooLarge(f"{abi.MANIFEST_FILE} would pass its limit of 1 MiB")


def decode_manifest(data: bytes) -> Manifest:
    """The manifest in `data`, if it is whole and of a protocol and kernel ABI that this release reads."""
    try:
        content = json.loads(data)
        if not isinstance(content, dict):
            raise ValueError("not an object")
        for field, known in (("protocol", abi.PROTOCOL), ("version", abi.VERSION)):
            _require(field, content.get(field), known)
        if content.pop("checksum", None) != sha256_json(content):
            raise StoreError(f"{abi.MANIFEST_FILE} does not match its checksum")
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = quote(".".join(map(str, first["loc"])))
        raise StoreError(f"{abi.MANIFEST_FILE} is invalid at {where}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise StoreError(f"{abi.MANIFEST_FILE} is not valid JSON: {error}") from None
    _require("kernel ABI", manifest.abi.kernel, abi.KERNEL_ABI)
    return manifest


def require_runner_abis(manifest: Manifest) -> None:
    """These matter only for running `runner.py`; a ranking is served whatever they are."""
    _require("runner ABI", manifest.abi.runner, abi.RUNNER_ABI)
    _require("proxy ABI", manifest.abi.proxy, abi.PROXY_ABI)


def _require(field: str, found: object, known: object) -> None:
    if found != known:
        newer = isinstance(found, int) and isinstance(known, int) and found > known
        error = Unreadable if newer else StoreError
        raise error(f"its {field} is {quote(found)}, and this release of autotune reads {known!r}")
