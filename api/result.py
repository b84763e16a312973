"""What `compile` gives back, for one function and shape."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field

from autotune.manifests.schema import Hardware, Leftover, Ranking, Record, Solution, Source
from autotune.manifests.units import format_time


class Result(Record):
    name: str
    signature: str
    source: Source
    fallback_reason: str | None  # why it is modeled although measuring was asked for
    generation: Path | None  # none if it could not be stored
    reused: bool  # it was in the store already, so nothing was measured
    candidates_measured: int
    candidates_dropped: int = 0  # of a tunable's configurations
    elapsed_s: float
    solutions: list[Solution]  # best first
    leftovers: list[Leftover]
    tunables: list[Result] = Field(default=[], exclude=True)  # of those that the function calls
    hardware: Hardware | None = None  # what it is for, if that is a cluster's and not this machine's
    worker: str | None = None  # the cluster's worker that tuned it

    @classmethod
    def of(
        cls, name: str, signature: str, ranking: Ranking, topn: int, path: Path | None, *, reused: bool
    ) -> Result:
        return cls(
            name=name,
            signature=signature,
            source=ranking.source,
            fallback_reason=ranking.fallback_reason,
            generation=path,
            reused=reused,
            candidates_measured=0 if reused else ranking.candidates_measured,
            candidates_dropped=ranking.candidates_dropped,
            elapsed_s=0.0 if reused else ranking.elapsed_s,
            solutions=ranking.top(topn),
            leftovers=list(ranking.leftovers),
        )

    def __repr__(self) -> str:
        rows = [
            f"  {rank}. {format_time(s.time_us):>9} {s.speedup:6.2f}x  {'; '.join(s.words())}"
            for rank, s in enumerate(self.solutions, 1)
        ]
        if self.candidates_dropped:
            rows.append(
                f"  Dropped {self.candidates_dropped}; `autotune inspect {self.name} --all` says why."
            )
        return "\n".join([*map(repr, self.tunables), f"{self.name}({self.signature}), {self.source}", *rows])

    __str__ = __repr__
