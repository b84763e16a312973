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


class Grid(NamedTuple):
    """One phase on a GPU. `order`, `lanes` and `unroll` are as in a `Nest`; a thread takes `vector` lanes.

    Each step of the first `spread` loops goes to a `team` of threads, of which there are `block` in a
    block. A team shares the steps of axis `across`, unless that is -1, and of the reductions outside it.

    With `threads`, a block takes a tile of `threads[k] * unroll[k]` positions of each axis k instead. What
    its threads read in common goes through shared memory, `chunk` steps of a reduction at a time.
    """

    order: tuple[int, ...]
    lanes: int
    vector: int
    unroll: tuple[int, ...]
    spread: int
    across: int
    team: int
    block: int
    threads: tuple[int, ...] = ()
    chunk: int = 0


@dataclass(frozen=True)
class Tiling:
    """`fusion` and `nests` pick the code. `parts` (into how many tiles each axis of each phase is cut)
    and `cores` are read at run time. For a GPU, `grids` stand in place of all but the `fusion`."""

    fusion: Fusion
    nests: tuple[Nest, ...] = ()
    parts: tuple[tuple[int, ...], ...] = ()
    cores: int = 1
    grids: tuple[Grid, ...] = ()

    @property
    def key(self) -> tuple[Fusion, tuple[Nest, ...] | tuple[Grid, ...]]:
        return self.fusion, self.nests or self.grids

    def to_json(self) -> dict[str, Any]:
        fusion = {"fusion": self.fusion._asdict()}
        if self.grids:
            return fusion | {"grids": list(map(_fields, self.grids))}
        parts = [list(some) for some in self.parts]
        return fusion | {"nests": list(map(_fields, self.nests)), "parts": parts, "cores": self.cores}

    @staticmethod
    def from_json(data: Any) -> Tiling:
        """ValueError if `data` is not a tiling. Whether it suits a group is for `Space.adapt` to say."""
        return _READER.validate_python(data)


def _fields(record: Nest | Grid) -> dict[str, Any]:
    return {name: list(v) if isinstance(v, tuple) else v for name, v in record._asdict().items()}


_READER = TypeAdapter(Tiling)
