"""Declares what Turnout does with each key of a checkpoint's config files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The keys that one config or processor class of transformers knows.

    The readers in `models/hf_config/` see a file only through its schema, so they can neither
    honour a key that transformers ignores for that family nor assume another default. Any key that
    is not declared is ignored, as it is there. The tests compare each schema with its class, and
    change each key in turn.
    """

    # The class's fields that Turnout honours, each with its value when it is left out.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # The same, for keys that are not fields of the class but that transformers reads anyway.
    extras: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Keys that are refused unless they are left out or have one of these values.
    restricted: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, hash=False)
    # Fields that cannot change the logits, or that only repeat a tensor's shape.
    inert: tuple[str, ...] = ()
    # The class's `attribute_map`, which pairs fields with second names, in either order. If both
    # are set, the second name wins.
    aliases: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def read_keys(self) -> set[str]:
        """The keys whose values are honoured or checked."""
        aliases = (*self.aliases, *self.aliases.values())
        return {*self.defaults, *self.extras, *self.restricted, *aliases}

    def extend(self, **additions: Any) -> "Schema":
        """Returns the schema of a subclass, which adds these keys or gives them other values."""
        added = Schema(**additions)
        return Schema(
            defaults={**self.defaults, **added.defaults},
            extras={**self.extras, **added.extras},
            restricted={**self.restricted, **added.restricted},
            inert=self.inert + added.inert,
            aliases={**self.aliases, **added.aliases},
        )
