"""A tunable at one signature: its key in the store, and the configuration that the store has for it."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

from autotune.core.runtime import devices
from autotune.core.tunable.call import Call
from autotune.core.tunable.space import Config, Space
from autotune.core.tunable.values import config_id
from autotune.core.tunable.variant import Variant
from autotune.manifests.generation import Generation
from autotune.manifests.hashing import sha256_json
from autotune.manifests.schema import Key
from autotune.manifests.settings import Settings
from autotune.manifests.store import Store

DIGESTS = "digests"
"""The blob of `kernel.bin` that says what some of the configurations computed when they were measured."""


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """All that the decorator was given."""

    name: str
    function: Callable[..., Any]
    space: Space
    reference: Callable[..., Any] | None
    rtol: float | None
    atol: float | None


class Problem:
    """The key holds the default's graph. An edit may change another configuration alone, so a stored
    winner is traced too, and served only if it still computes what was checked and timed."""

    def __init__(self, declared: Declaration, call: Call, settings: Settings) -> None:
        self.declared, self.call, self.settings = declared, call.abstract(), settings
        self.store = Store(settings.store)
        self.default = declared.space.default(self.call)
        self._family = sha256_json(["tunable", *sorted(declared.space.names)])

    def trace(self, config: Config) -> Variant:
        return Variant(self.call.flat(self.declared.function, config.params), self.call.arrays)

    @functools.cached_property
    def default_variant(self) -> Variant:
        return self.trace(self.default)

    @functools.cached_property
    def configs(self) -> dict[str, Config]:
        """By id. The default need not be among those declared."""
        return {config.id: config for config in (self.default, *self.declared.space.declared)}

    @functools.cached_property
    def key(self) -> Key:
        """Raises the function's own errors, and NotExportable."""
        terms = [sorted(self.configs), self.default.id, self.declared.rtol, self.declared.atol]
        return self._key(sha256_json([self.default_variant.digest, *terms]))

    def may_be_stored(self) -> bool:
        """Answered from the store's folder names, so that what was never tuned is never exported."""
        return bool(self.store.entries(self._key("").id[:11]))

    def winner(self, generation: Generation) -> Config | None:
        """None if the function or its constraints have been edited since."""
        config = self.configs.get(config_id(generation.ranking.solutions[0].params))
        if config is None or config.id == self.default.id:
            return config
        if not self.declared.space.allows(config, self.call):
            return None
        return config if self.trace(config).digest == digests(generation).get(config.id) else None

    def _key(self, digest: str) -> Key:
        return Key(
            digest=digest,
            family=self._family,
            extents=tuple(extent for array in self.call.arrays for extent in array.shape),
            signature=str(self.call),
            hardware=devices.hardware(),
            settings=self.settings.key_fields(),
        )


def digests(generation: Generation) -> dict[str, str]:
    try:
        return dict(json.loads(generation.kernel.blobs.get(DIGESTS, b"{}")))
    except (TypeError, ValueError):
        return {}
