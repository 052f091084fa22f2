"""Matches a checkpoint's tensors with a model's parameters, by name.

Every stored tensor is accounted for: it is loaded, known to be unneeded, or reported.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from turnout.config.family import Family

# Buffers that older libraries saved, and that transformers computes again or drops.
_SAVED_BUFFER = re.compile(r"\.rotary_emb\.|(inv_freq|position_ids|_extra_state)$")
# The scales of a quantized KV cache and of attention. A 16-bit cache has no use for them.
_ATTENTION_SCALE = re.compile(
    r"\.self_attn\.((q|k|v|kv|prob)_(scale|zero_point)|[qkv]_proj\.([qkv]|output)_(scale|bias))$"
)
_NUMBERED_BLOCK = re.compile(r".*?\.\d+\.")  # such as "model.layers.3."
_BASE_MODEL_PREFIX = "model."


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file."""

    path: Path
    name: str  # in that file

    @property
    def subject(self) -> str:
        """How messages name the tensor."""
        return f"{self.path}: tensor {self.name}"


@dataclass
class TensorMatch:
    """A checkpoint's tensors, sorted by what the model makes of them."""

    # By the model's name for them.
    matched: dict[str, StoredTensor] = field(default_factory=dict)
    # Inside a module that runs, but not in the model: an extra bias, a scale, an unmerged adapter.
    # Leaving one out would change the result.
    unexpected: list[StoredTensor] = field(default_factory=list)
    # Outside every module that runs: a value head, or layers beyond the config's depth.
    unused: list[StoredTensor] = field(default_factory=list)


def tied_weight_names(family: Family) -> tuple[str, str]:
    """Returns the names of the embedding's weight and of the LM head's, which may be tied."""
    return f"{family.embed_tokens}.weight", f"{family.lm_head}.weight"


def match_tensors(
    stored: Iterable[StoredTensor], param_names: Collection[str], family: Family
) -> TensorMatch:
    """Matches a checkpoint's tensors with the names of a model's parameters.

    A tied model has only the embedding, which may be stored under the head's name. If both are
    stored, both are in `matched`, so that they can be compared.
    """
    embedding_name, head_name = tied_weight_names(family)
    known_names = {*param_names, head_name}
    skipped_prefixes = _skipped_prefixes(param_names, family)
    module_prefixes = _module_prefixes(known_names)

    match = TensorMatch()
    for tensor in stored:
        candidates = candidate_names(tensor.name, family)
        name = next((name for name in candidates if name in known_names), None)
        if name is not None:
            _refuse_second_name(tensor, match.matched.get(name))
            # If two files hold the same name, the later one wins, as in transformers.
            match.matched[name] = tensor
        elif (
            _SAVED_BUFFER.search(tensor.name)
            or _any_starts_with(candidates, skipped_prefixes)
            or _ATTENTION_SCALE.search(tensor.name)
        ):
            continue
        elif _any_starts_with(candidates, module_prefixes):
            match.unexpected.append(tensor)
        else:
            match.unused.append(tensor)

    is_tied = head_name not in param_names
    if is_tied and head_name in match.matched and embedding_name not in match.matched:
        match.matched[embedding_name] = match.matched.pop(head_name)
    return match


def candidate_names(stored_name: str, family: Family) -> list[str]:
    """Returns the names that the model may have for a stored tensor.

    transformers also tries each name with the base model's prefix added, and with it removed.
    """
    variants = [
        stored_name,
        _BASE_MODEL_PREFIX + stored_name,
        stored_name.removeprefix(_BASE_MODEL_PREFIX),
    ]
    return [_rename(variant, family) for variant in variants]


def _rename(name: str, family: Family) -> str:
    """Applies the first of the family's `weight_renames` that matches a name."""
    for old_prefix, new_prefix in family.weight_renames.items():
        if name.startswith(old_prefix):
            return new_prefix + name.removeprefix(old_prefix)
    return name


def _refuse_second_name(tensor: StoredTensor, earlier: StoredTensor | None) -> None:
    if earlier is not None and earlier.name != tensor.name:
        both_names = " and ".join(sorted([earlier.name, tensor.name]))
        raise ValueError(f"the checkpoint holds one tensor under two names: {both_names}")


def _skipped_prefixes(param_names: Collection[str], family: Family) -> tuple[str, ...]:
    """Returns the prefixes of the parts that the family never runs, and of towers that are off."""
    prefixes = list(family.skipped_prefixes)
    for tower in (family.vision, family.audio):
        if tower and not _any_starts_with(param_names, f"{tower.prefix}."):
            prefixes.append(f"{tower.prefix}.")
    return tuple(prefixes)


def _module_prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the prefix of each name's numbered block, or of its module if it is in no block."""
    prefixes = set()
    for name in names:
        block = _NUMBERED_BLOCK.match(name)
        module_name = name.rpartition(".")[0]
        prefixes.add(block[0] if block else f"{module_name}.")
    return tuple(prefixes)


def _any_starts_with(names: Iterable[str], prefixes: str | tuple[str, ...]) -> bool:
    return any(name.startswith(prefixes) for name in names)
