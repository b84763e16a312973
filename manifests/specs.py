"""Arguments as they are typed on the command line and in the configuration file."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from autotune.manifests.errors import UsageError, quote, suggest

MAX_TEXT = 4096
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40
MAX_SHAPES = 1024

_DTYPES = {
    "bf16": "bfloat16",
    "bool": "bool",
    "key": "key",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
}
_SPELLINGS = {
    **_DTYPES,
    **{name: name for name in _DTYPES.values()},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "int": "int32",
    "pred": "bool",
    "bool_": "bool",
    "key<fry>": "key",
}
_CONSTANTS = {"true": True, "false": False, "none": None}
_ARRAY = re.compile(r"(?:(?:j?np|numpy|jax\.numpy)\.)?([A-Za-z][\w<>]*)\s*[\[(](.*)[\])]", re.DOTALL)
_KEYWORD = re.compile(r"([^\W\d]\w*)\s*=(.*)", re.DOTALL)
_EXTENT = re.compile(r"[0-9][0-9_]{0,24}")


@dataclass(frozen=True)
class ArraySpec:
    """An array's type. `dtype` is NumPy's name or "key"; an extent may be the name of a dimension."""

    dtype: str
    shape: tuple[int | str, ...]

    def bound(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        shape = tuple(dims[extent] if isinstance(extent, str) else extent for extent in self.shape)
        if math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise UsageError(f"the shape {list(shape)} is over the limit of 2^40 elements")
        return shape


Value = ArraySpec | Path | bool | int | float | complex | str | None


def parse_argument(text: str) -> tuple[str | None, Value]:
    """The keyword, if the text is `name=VALUE`, and the value."""
    if len(text) > MAX_TEXT:
        raise UsageError(f"the argument {quote(text)} is over the limit of {MAX_TEXT} characters")
    keyword = _KEYWORD.fullmatch(text.strip())
    return (keyword[1], _value(keyword[2].strip())) if keyword else (None, _value(text.strip()))


def is_array_spec(text: str) -> bool:
    match = _ARRAY.fullmatch(text.strip())
    return match is not None and match[1].lower() in _SPELLINGS


def parse_dims(texts: Iterable[str]) -> dict[str, list[int]]:
    """From texts such as `B=1,8,64`."""
    dims: dict[str, list[int]] = {}
    for text in texts:
        match = _KEYWORD.fullmatch(text.strip())
        values = _items(match[2].strip(" []")) if match else []
        if not match or not values or not all(map(_EXTENT.fullmatch, values)):
            raise UsageError(f"{quote(text)} does not give a dimension's sizes; write it like B=1,8,64")
        dims.setdefault(match[1], []).extend(int(value.replace("_", "")) for value in values)
    return dims


def bindings(values: Iterable[Any], dims: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    """Every combination of sizes for the dimensions that `values` name, in the order given."""
    named = {e for value in values if isinstance(value, ArraySpec) for e in value.shape if isinstance(e, str)}
    for name in sorted(named - dims.keys()):
        raise UsageError(f"the dimension {name} has no sizes; add --dim {name}=1,8,64.{suggest(name, dims)}")
    for name in sorted(dims.keys() - named):
        raise UsageError(f"no argument uses the dimension {name}; write one like 'f32[{name},1024]'")
    for name, given in dims.items():
        if not isinstance(given, Sequence) or not all(isinstance(n, Integral) and int(n) >= 0 for n in given):
            raise UsageError(f"the sizes of {name} should be a list of whole numbers, not {quote(given)}")
    sizes = [list(dict.fromkeys(given)) for given in dims.values()]
    count = math.prod(map(len, sizes))
    if not 0 < count <= MAX_SHAPES:
        raise UsageError(f"the dimensions make {count} shapes; the limit is 1 to {MAX_SHAPES}")
    return [dict(zip(dims, combination, strict=True)) for combination in itertools.product(*sizes)]


def _value(text: str) -> Value:
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        inner = text[1:-1]  # some shells pass the quotes around a spec on
        return _value(inner.strip()) if is_array_spec(inner) else inner
    if text.lower().endswith(".npy") and "\0" not in text:
        return Path(text)
    if match := _ARRAY.fullmatch(text):
        return _array(text, match[1], match[2])
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    for number in (int, float, complex):
        try:
            return number(text)
        except ValueError:
            continue
    raise UsageError(f"{quote(text)} is not an argument. {_advice(text)}")


def _advice(text: str) -> str:
    if text.lower() in _SPELLINGS:
        return f"Add a shape, as in '{text}[8,128]', or '{text}[]' for a scalar"
    if text.count("[") > text.count("]"):
        return "It lacks a ']'; put quotes around a spec that has spaces"
    if text.lower().endswith((".npz", ".pkl", ".pickle", ".pt", ".csv", ".safetensors")):
        return "Only .npy files are read; load others in a function given to --inputs"
    return (
        "Give a spec like 'f32[8,128]', a .npy file, a number, true, false, none, "
        "or text in two pairs of quotes, like \"how='mean'\""
    )


def _array(text: str, dtype: str, extents: str) -> ArraySpec:
    if dtype.lower() not in _SPELLINGS:
        hint = suggest(dtype.lower(), _SPELLINGS) or f" The dtypes are {', '.join(_DTYPES)}."
        raise UsageError(f"{quote(text)} has the unknown dtype {quote(dtype)}.{hint}")
    items = _items(extents.strip(" ()"))
    if len(items) > MAX_RANK:
        raise UsageError(f"{quote(text)} is over the limit of {MAX_RANK} axes")
    for item in items:
        if not (_EXTENT.fullmatch(item) or item.isidentifier()):
            raise UsageError(f"{quote(text)} has the extent {quote(item)}; give a whole number or a name")
    shape = tuple(item if item.isidentifier() else int(item.replace("_", "")) for item in items)
    return ArraySpec(_SPELLINGS[dtype.lower()], shape)


def _items(text: str) -> list[str]:
    """Split at commas, or at the x of `2048x1024`. A last comma is allowed, as in a Python tuple."""
    text = text.strip().removesuffix(",")
    separator = "[,x\u00d7]" if re.fullmatch("[0-9 x\u00d7]+", text) and text[0] != "x" else ","
    return [item.strip() for item in re.split(separator, text)] if text else []
