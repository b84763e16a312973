"""What the proxy and the runner tell each other."""

from __future__ import annotations

import hashlib
import json
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

PROGRAM = "program"
"""The scope of whole programs; any other scope is the name of a group."""

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Phase = Literal["starting", "preparing", "searching", "racing"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Trial(Record):
    """One candidate and what became of it. Times within a scope are on one scale, free of drift."""

    scope: str
    config: JsonValue
    description: str
    status: Literal["ok", "wrong", "failed", "crashed", "hung"] = "ok"
    reason: str | None = None
    time_us: Positive | None = None
    spread_us: NonNegative | None = None
    predicted_us: NonNegative | None = None
    samples: int = 0
    at_s: NonNegative = 0

    @property
    def id(self) -> str:
        return hashlib.sha256(json.dumps([self.scope, self.config], sort_keys=True).encode()).hexdigest()[:16]


class Attempt(Record):
    """The runner is about to do something, and is to be killed if it says no more within `seconds`.

    If it dies meanwhile, a step with an `id` is left out of the next run, and one without ends the
    request, with `advice` for the user. `candidate` is sent with the first attempt of an id.
    """

    seconds: Positive = 120
    doing: str = "working"
    id: str | None = None
    candidate: Trial | None = None
    advice: str = ""


class Progress(Record):
    phase: Phase
    fraction: Annotated[float, Field(ge=0, le=1)]
    candidates: int = 0
    speedup: Positive | None = None


class Ranked(Record):
    is_default: bool
    time_us: Positive
    spread_us: NonNegative
    speedup: Positive
    config: JsonValue


class Outcome(Record):
    """The answer to a request. With a `fallback_reason` nothing was ranked."""

    fallback_reason: str | None = None
    solutions: list[Ranked] = []
    candidates: list[Trial] = []
    candidates_measured: int = 0
    objects: dict[str, bytes] = {}
    code_version: str = ""
    profiler: str | None = None
    notes: list[str] = []
    machine: dict[str, Positive] = {}


class Job(Record):
    """What to measure, besides the program in `kernel.bin`. The arrays at the positions `given` follow it.

    `history` and `dropped` come from earlier runs, and `spent_s` of the budget went on those of this
    request. The `last_run` allowed ranks what is known and risks no more searching. `profiler` is the
    path of the library that times a GPU.
    """

    topn: int
    budget_s: Positive | None
    seed: int
    max_cores: int
    max_workspace: int
    given: list[int] = []
    seeds: list[JsonValue] = []
    history: list[Trial] = []
    dropped: list[str] = []
    spent_s: NonNegative = 0
    last_run: bool = False
    profiler: str | None = None


class Ask(Record):
    """The runner waits for what the proxy has under this name. The answer is a stream of its own."""

    name: str


class Menu(Record):
    """A tunable's configurations besides its default. Asking for one of them gives its program."""

    NAME: ClassVar[str] = "menu"
    REFERENCE: ClassVar[str] = "reference"

    default: str
    configs: list[str]
    has_reference: bool
    rtol: NonNegative | None
    atol: NonNegative | None


class Blob(Record):
    """Named bytes, which travel as they are: an object file or an array."""

    name: str
    data: bytes
