"""A tiling: plain data that says how one group runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from autotune.core.fusion.cuts import Fusion


class Nest(NamedTuple):
    """The code of one phase. Axes go by their position in the phase.

    `order` lists the loops, outermost first. Axis `lanes` goes into vector lanes; where it is -1, or does
    not reach, each reduction puts an axis of its own there. A step takes `width` vectors and `unroll[k]`
    positions of axis k. With `stream`, outputs are stored past the caches.
    """

    order: tuple[int, ...]
    lanes: int
    width: int
    unroll: tuple[int, ...]
    stream: bool = False


@dataclass(frozen=True)
class Tiling:
    """`fusion` and `nests` pick the code. `parts` (into how many tiles each axis of each phase is cut)
    and `cores` are read at run time."""

    fusion: Fusion
    nests: tuple[Nest, ...]
    parts: tuple[tuple[int, ...], ...]
    cores: int

    @property
    def key(self) -> tuple[Fusion, tuple[Nest, ...]]:
        return self.fusion, self.nests

    def to_json(self) -> dict[str, Any]:
        return {
            "fusion": self.fusion._asdict(),
            "nests": [n._asdict() | {"order": list(n.order), "unroll": list(n.unroll)} for n in self.nests],
            "parts": [list(some) for some in self.parts],
            "cores": self.cores,
        }

    @staticmethod
    def from_json(data: Any) -> Tiling:
        """ValueError if `data` is not a tiling. Whether it suits a group is for `Space.adapt` to say."""
        return _READER.validate_python(data)


_READER = TypeAdapter(Tiling)
