"""What a manifest holds. Times are in microseconds unless the name says otherwise."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from autotune.manifests import abi
from autotune.manifests.hashing import sha256_json

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Time = Annotated[float, Field(ge=0)]
Json = dict[str, Any]
Source = Literal["measured", "modeled"]
Status = Literal["ok", "wrong", "failed", "crashed", "hung", "skipped"]


class Record(BaseModel):
    """Immutable. Fields added by a later release of the same protocol version are ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Hardware(Record):
    platform: str  # JAX's name: "cpu", "cuda"
    isa: str  # "x86_64-avx2", "sm_90"
    cores: Count
    model: str = ""  # part of the key only for an accelerator

    def fields(self) -> Json:
        """As much of it as a key holds."""
        card = {} if self.platform == "cpu" else {"card": self.model or None}
        return {"platform": self.platform, "isa": self.isa, **card, "cores": self.cores}

    @property
    def in_full(self) -> str:
        return f"{self} ({self.model})" if self.platform == "cpu" else f"{self.platform} {self}"

    def __str__(self) -> str:
        if self.platform != "cpu":
            return ", ".join(dict.fromkeys(filter(None, (self.isa, self.model))))
        return f"{self.isa}, {self.cores} core{'s' * (self.cores != 1)}"


class Key(Record):
    """What a ranking is valid for. The function's name is no part of it."""

    digest: str  # hash of the canonical graph, shapes and donation included
    family: str  # the same with the extents abstracted
    extents: tuple[Count, ...]  # what the family's symbols are bound to
    signature: str  # the arguments, readable: "f32[8,128], f32[128]"; the digest covers them
    hardware: Hardware
    settings: dict[str, bool | int | str | None] = {}  # those that change results

    @property
    def id(self) -> str:
        """24 hex digits: family (8), scale (3) and the whole key (13).

        The first two parts let a search for the nearest shape skip manifests by folder name alone.
        """
        scale = min(round(8 * sum(math.log2(extent + 1) for extent in self.extents)), 0xFFF)
        return f"{sha256_json(self.family)[:8]}{scale:03x}{sha256_json(self.fields())[:13]}"

    def fields(self) -> Json:
        """Everything that decides whether two keys are the same, by the name shown to users."""
        return {"graph": self.digest, **self.hardware.fields(), **self.settings}

    def differences(self, wanted: Key) -> list[str]:
        """Each field in which this stored key differs from the one wanted, in words."""
        stored, now = self.fields(), wanted.fields()
        if self.digest != wanted.digest and self.signature != wanted.signature:
            stored["signature"], now["signature"] = self.signature, wanted.signature
            del stored["graph"], now["graph"]
        return [
            "graph: the function has changed"
            if name == "graph"
            else f"{name}: tuned for {stored.get(name)}, now {now.get(name)}"
            for name in {**stored, **now}
            if stored.get(name) != now.get(name)
        ]


class GroupTiling(Record):
    """How one group runs in a solution. No tiling means that it stays with XLA."""

    name: str
    tiling: Json | None = None
    description: str = ""


class Solution(Record):
    """One way to run the whole function: a tiling per group or, for a tunable, its parameters."""

    is_default: bool
    time_us: Time  # measured, or predicted in a modeled ranking
    speedup: Time  # over the default
    spread_us: Time | None = None
    predicted_us: Time | None = None
    groups: tuple[GroupTiling, ...] = ()
    params: Json | None = None

    def words(self) -> list[str]:
        """The solution for a reader, a line per generated group."""
        if self.params is not None:
            listed = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
            return [listed + " (default)" * self.is_default]
        if self.is_default:
            return ["default (XLA)"]
        if len(self.groups) == 1:
            return [self.groups[0].description]
        return [f"{group.name}: {group.description}" for group in self.groups if group.tiling is not None]


class Candidate(Record):
    """One thing that the search tried, whatever came of it."""

    group: str | None = None  # none for a whole program or a tunable's configuration
    is_default: bool = False
    tiling: Json | None = None
    params: Json | None = None
    description: str = ""
    status: Status = "ok"
    reason: str | None = None
    time_us: Time | None = None
    spread_us: Time | None = None
    predicted_us: Time | None = None
    samples: Count = 0
    at_s: Time = 0.0  # seconds into the search


class GroupInfo(Record):
    name: str
    structure: str = ""  # hash with the extents abstracted
    digest: str = ""
    description: str = ""
    repeats: Time = 1.0  # runs per call
    flops: Time | None = None
    bytes_moved: Time | None = None
    default_us: Time | None = None  # XLA's version of this group alone


class Leftover(Record):
    """Operations that stay with XLA, and why."""

    operation: str
    reason: str
    count: Count = 1


class Ranking(Record):
    source: Source
    solutions: tuple[Solution, ...] = Field(min_length=1, max_length=abi.MAX_TOPN)  # best first
    fallback_reason: str | None = None  # why it is modeled although measuring was asked for
    topn: Count = 1  # as requested; there may be fewer solutions
    budget_s: Time = 0.0
    elapsed_s: Time = 0.0
    candidates_measured: Count = 0
    candidates_dropped: Count = 0  # of a tunable's configurations
    groups: tuple[GroupInfo, ...] = ()
    leftovers: tuple[Leftover, ...] = ()
    notes: tuple[str, ...] = ()  # advice for the user, such as a request for real inputs
    machine: dict[str, float] = {}  # measured limits, as `roofline` reads them

    def top(self, count: int) -> list[Solution]:
        """The best `count` solutions; from two on, the default is always one of them."""
        best = list(self.solutions[:count])
        defaults = [solution for solution in self.solutions[count:] if solution.is_default]
        return best[:-1] + defaults[:1] if defaults and count > 1 else best


class FileInfo(Record):
    size: Count
    sha256: str


class Abis(Record):
    runner: int = abi.RUNNER_ABI
    proxy: int = abi.PROXY_ABI
    kernel: int = abi.KERNEL_ABI


class Manifest(Record):
    protocol: str = abi.PROTOCOL
    version: int = abi.VERSION
    generation: Count = 0
    abi: Abis = Abis()
    name: str
    kind: Literal["function", "tunable"] = "function"
    created: Annotated[float, Field(ge=0, lt=1e11)] = 0.0  # seconds since the epoch
    key: Key
    versions: dict[str, str] = {}  # of the packages that made it
    code_version: str = ""  # object code is usable only where this is equal
    profiler: str | None = None  # the library that timed it; never loaded from here
    files: dict[Literal["runner.py", "kernel.bin"], FileInfo] = {}
    ranking: Ranking | None = None  # none while staged
