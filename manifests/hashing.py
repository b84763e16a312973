"""SHA-256 of bytes and of JSON values."""

import hashlib
import json


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def sha256_json(value: object) -> str:
    """The hash of a JSON value, whatever the order of its keys and the layout of its text."""
    return sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
