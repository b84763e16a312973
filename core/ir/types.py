"""Element and array types."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

import ml_dtypes
import numpy as np


class DType(Enum):
    """An element type that kernels handle. `kind` is f (float), i (signed), u (unsigned) or b (boolean)."""

    BOOL = ("b", 1, np.bool_)
    I8 = ("i", 8, np.int8)
    I16 = ("i", 16, np.int16)
    I32 = ("i", 32, np.int32)
    I64 = ("i", 64, np.int64)
    U8 = ("u", 8, np.uint8)
    U16 = ("u", 16, np.uint16)
    U32 = ("u", 32, np.uint32)
    U64 = ("u", 64, np.uint64)
    BF16 = ("f", 16, ml_dtypes.bfloat16)
    F16 = ("f", 16, np.float16)
    F32 = ("f", 32, np.float32)
    F64 = ("f", 64, np.float64)

    def __init__(self, kind: str, bits: int, scalar: type) -> None:
        self.kind = kind
        self.bits = bits
        self.size = max(1, bits // 8)
        self.numpy: np.dtype = np.dtype(scalar)
        self.is_float = kind == "f"
        self.is_half = kind == "f" and bits == 16

    __hash__ = object.__hash__  # Members key every hot table, and Enum's own hash is written in Python.

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__

    @property
    def signed(self) -> DType:
        """The signed integer type of the same width."""
        return DType[f"I{self.bits}"]

    @property
    def unsigned(self) -> DType:
        """The unsigned integer type of the same width."""
        return DType[f"U{self.bits}"]

    @property
    def computed(self) -> DType:
        """The type that arithmetic is done in: f32 for the 16-bit floats."""
        return DType.F32 if self.is_half else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value, infinities included."""
        if self.is_float:
            return -math.inf, math.inf
        half = 1 << (self.bits - 1)
        return (-half, half - 1) if self.kind == "i" else (0, 2 * half - 1)


class ArrayType(NamedTuple):
    """The type of a dense row-major array."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
