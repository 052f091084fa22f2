"""Accounts for every tensor in a checkpoint: it is loaded, known to be unused, or reported."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from turnout.config.family import Family

# Buffers that older libraries saved, and that transformers computes again or drops.
_BUFFER = re.compile(r"\.rotary_emb\.|(inv_freq|position_ids|_extra_state)$")
_NUMBERED_BLOCK = re.compile(r".*?\.\d+\.")
_BASE_MODEL_PREFIX = "model."


class StoredTensor(NamedTuple):
    path: Path
    name: str  # in that file


class Inventory(NamedTuple):
    found: dict[str, StoredTensor]  # by the model's name for it
    # Within a layer that runs, but not in the model: an extra bias, a scale, an unmerged adapter.
    intruding: list[StoredTensor]
    # Outside all that runs: a value head, or layers beyond the config's depth.
    unused: list[StoredTensor]


def embedding_and_head(family: Family) -> tuple[str, str]:
    """Returns the names of the two tensors that may be tied."""
    return f"{family.embedding}.weight", f"{family.head}.weight"


def take_inventory(
    stored: Iterable[StoredTensor], wanted: Collection[str], family: Family
) -> Inventory:
    """Matches a checkpoint's tensors with the names of those that the model wants.

    A tied model wants only the embedding, which may be stored under the head's name. If both are
    stored, `found` has both, so that they can be compared.
    """
    embedding, head = embedding_and_head(family)
    known = {*wanted, head}
    skipped = _skipped_prefixes(wanted, family)
    running = _running_prefixes(known)
    inventory = Inventory({}, [], [])
    for tensor in stored:
        names = _possible_names(tensor.name, family)
        matches = [name for name in names if name in known]
        if matches:
            earlier = inventory.found.get(matches[0], tensor)
            if earlier.name != tensor.name:
                both = " and ".join(sorted([earlier.name, tensor.name]))
                raise ValueError(f"the checkpoint holds one tensor under two names: {both}")
            inventory.found[matches[0]] = (
                tensor  # of two shards, the later wins, as in transformers
            )
        elif _BUFFER.search(tensor.name) or any(name.startswith(skipped) for name in names):
            continue
        elif any(name.startswith(running) for name in names):
            inventory.intruding.append(tensor)
        else:
            inventory.unused.append(tensor)
    if head not in wanted and head in inventory.found and embedding not in inventory.found:
        inventory.found[embedding] = inventory.found.pop(head)
    return inventory


def _possible_names(stored: str, family: Family) -> list[str]:
    """Returns what the model may call a tensor. transformers adds or removes the base model's prefix."""
    spellings = [stored, _BASE_MODEL_PREFIX + stored, stored.removeprefix(_BASE_MODEL_PREFIX)]
    return [family.own_name(spelling) for spelling in spellings]


def _skipped_prefixes(wanted: Collection[str], family: Family) -> tuple[str, ...]:
    """Returns the prefixes of the parts that the family never runs, and of towers that are off."""
    towers = [f"{tower.prefix}." for tower in (family.vision, family.audio) if tower]
    switched_off = [
        prefix for prefix in towers if not any(name.startswith(prefix) for name in wanted)
    ]
    return (*family.skipped, *switched_off)


def _running_prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the prefix of each tensor's numbered block, or of its own module if it is in none."""
    prefixes = set()
    for name in names:
        block = _NUMBERED_BLOCK.match(name)
        prefixes.add(block[0] if block else name.rpartition(".")[0] + ".")
    return tuple(prefixes)
