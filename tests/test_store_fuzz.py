"""Whatever the bytes, the parsers raise only our own errors. `STORE_CAMPAIGN=full` runs many more cases."""

import json
import random
import struct

import pytest
from stores import FULL, publish

from autotune.manifests import specs, units
from autotune.manifests.container import MAGIC, Kernel
from autotune.manifests.encoding import decode_manifest
from autotune.manifests.errors import StoreError, UsageError
from autotune.manifests.hashing import sha256_json
from autotune.manifests.store import Store

CASES = 100_000 if FULL else 1_500
ODD = [
    None,
    True,
    -1,
    0,
    2**63,
    10**400,
    1e308,
    float("nan"),
    "",
    "..",
    "\ud800",
    "\x1b[2J",
    [],
    {},
    [[]],
    [None],
]
PIECES = [
    *["f32", "F64", "key", "float", "np.", ".npy", "B", "x", "e", "j", "d", "GiB", "nan", "true"],
    *["0", "1", "8", "9" * 30, "\u0663", "\u00b2", "\u00e9", "\ud800", "\0", "\n", "\u00a0"],
    *"[[]](),,=-._'\" ~/",
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at, size = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 2, 4, 64])
        patch = rng.choice([b"", b"\xff" * size, bytes(size), rng.randbytes(size), data[: rng.randrange(40)]])
        data[at : at + size] = patch
    return bytes(data)


def with_odd_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    copy = value.copy()
    at = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[at] = with_odd_value(value[at], rng)
    return copy


def refusals(parse, inputs, error):
    refused = 0
    for given in inputs:
        try:
            parse(given)
        except error:
            refused += 1
    return refused


def test_kernel_bin(tmp_path):
    kernel, rng = publish(Store(tmp_path)).kernel, random.Random(0)
    assert Kernel.unpack(kernel.pack()) == kernel
    inputs = (mutate(kernel.pack(), rng) for _ in range(CASES))
    assert 0 < refusals(lambda data: Kernel.unpack(data).candidates, inputs, StoreError) < CASES


@pytest.mark.parametrize("table", [struct.pack("<I", 2**32 - 1), struct.pack("<IHI", 1, 0, 2**32 - 1)])
def test_kernel_bin_that_claims_more_than_it_holds(table):
    with pytest.raises(StoreError, match="malformed"):
        Kernel.unpack(MAGIC + struct.pack("<I", 1) + table)


def test_manifest_bytes(tmp_path):
    whole, rng = (publish(Store(tmp_path)).path / "manifest.json").read_bytes(), random.Random(0)
    deep = [b"[" * 1_000_000, b'{"a":' * 200_000, b"9" * 1_000_000]
    assert refusals(decode_manifest, deep, StoreError) == len(deep)
    assert 0 < refusals(decode_manifest, (mutate(whole, rng) for _ in range(CASES)), StoreError) < CASES


def test_manifest_values_under_a_right_checksum(tmp_path):
    content, rng = publish(Store(tmp_path)).manifest.model_dump(mode="json"), random.Random(0)

    def use(fields):
        manifest = decode_manifest(json.dumps(fields | {"checksum": sha256_json(fields)}).encode())
        return manifest.key.id, json.dumps(manifest.model_dump(mode="json"))

    fields = rng.choices([*content, *["ranking", "key"] * 8], k=CASES)
    inputs = (content | {field: with_odd_value(content[field], rng)} for field in fields)
    assert 0 < refusals(use, inputs, StoreError) < CASES


@pytest.mark.parametrize(
    ("parse", "start"),
    [
        (specs.parse_argument, "f32[8,B]"),
        (lambda text: specs.parse_dims([text]), "B=1,8"),
        (units.parse_size, "1.5k"),
        (units.parse_duration, "30d"),
    ],
)
def test_typed_text(parse, start):
    rng = random.Random(0)

    def text():
        at = rng.randrange(len(start) + 1)
        return start[:at] + "".join(rng.choices(PIECES, k=rng.randrange(5))) + start[at + rng.randrange(9) :]

    assert 0 < refusals(parse, (text() for _ in range(CASES)), UsageError) < CASES
