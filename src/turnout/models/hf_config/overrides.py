"""Applies `hf_overrides`, the user's changes to a checkpoint's config.json.

The keys are those of transformers' config object, which does not tell `rope_scaling` from
`rope_parameters`, nor a flat config.json from one with a `text_config`. So each key is put where
this checkpoint keeps it. An unknown key is refused, and one that changes nothing gets a warning.
"""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.family import Family
from turnout.config.flags import deep_merge
from turnout.config.generation import HONOURED_KEYS
from turnout.config.model import ModelConfig
from turnout.config.rope import BASE_KEYS, SCALING_KEYS, TYPE_KEYS, rope_type
from turnout.config.schema import Schema
from turnout.config.vllm_compat import did_you_mean
from turnout.errors import Problems
from turnout.models.base_schemas import PRETRAINED
from turnout.models.families import find_family
from turnout.models.hf_config.model import read_model_config

_ROPE_NAMES = ("rope_scaling", "rope_parameters")  # If a config has both, the first one holds.
# These are read from config.json only if the checkpoint has no generation_config.json.
_GENERATION_KEYS = ("eos_token_id", *HONOURED_KEYS)
_TOP_LEVEL_KEYS = ("model_type", "tokenizer_class", "transformers_weights", *_GENERATION_KEYS)

logger = logging.getLogger(__name__)


class _Section(NamedTuple):
    """One JSON object of config.json that stands for a config class."""

    path: tuple[str, ...]
    schema: Schema


class _Change(NamedTuple):
    """One key of `hf_overrides`, with the place in config.json that it belongs in."""

    name: str  # as the user gave it, such as text_config.rope_parameters
    path: tuple[str, ...]
    key: str
    value: Any

    @property
    def merges(self) -> bool:
        """Whether a dict is merged into the stored one. As in vLLM, a top-level one replaces it."""
        return self.name != self.key


def apply_hf_overrides(files: ModelFiles, overrides: Mapping[str, Any]) -> ModelFiles:
    """Returns the files as every reader should see them, with the overrides in config.json."""
    stored = files.json("config.json") if overrides else {}
    if not stored:
        return files
    top_level = {**stored, **overrides}
    if not isinstance(top_level.get("architectures") or [], list):
        raise ValueError("with hf_overrides, architectures must be a list of names")
    family = find_family(top_level)
    if family is None:  # Reading the model's config refuses it.
        return replace(files, overridden_config=top_level)

    problems = Problems()
    changes = []
    sections = _find_sections(stored, family)
    for names, value in _flatten(overrides, sections):
        with problems.collecting():
            changes.append(_place(names, value, sections, stored))
    problems.raise_if_any()

    overridden = _with_changes(files, changes)
    try:
        model = read_model_config(overridden)
    except ValueError as error:
        raise ValueError(f"with hf_overrides, {error}") from error
    _warn_of_no_effect(files, changes, model)
    return overridden


def _find_sections(stored: Mapping[str, Any], family: Family) -> dict[str, _Section]:
    """Returns a checkpoint's sections by their keys. The key of the top level is empty."""
    if family.composite_schema is None:
        return dict.fromkeys(("", "text_config"), _Section((), family.schema))

    sections = {"": _Section((), family.composite_schema)}
    path: tuple[str, ...] = ()
    if family.composite_key:
        if stored.get(family.composite_key) is not None:
            path = (family.composite_key,)
            sections[""] = _Section((), PRETRAINED)
        sections[family.composite_key] = _Section(path, family.composite_schema)
    is_flat = _stored_at(stored, path).get("text_config") is None
    sections["text_config"] = _Section(path if is_flat else (*path, "text_config"), family.schema)
    for key, tower in (("vision_config", family.vision), ("audio_config", family.audio)):
        if tower:
            sections[key] = _Section((*path, key), tower.schema)
    return sections


def _flatten(
    overrides: Mapping[str, Any], sections: Mapping[str, _Section]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value that is not a section, with the keys that lead to it."""
    for key, value in overrides.items():
        if key and key in sections and isinstance(value, Mapping):
            for names, inner_value in _flatten(value, sections):
                yield (key, *names), inner_value
        else:
            yield (key,), value


def _place(
    names: tuple[str, ...], value: Any, sections: Mapping[str, _Section], stored: Mapping[str, Any]
) -> _Change:
    """Returns the change that one value asks for. Raises ValueError for an unknown key."""
    name = ".".join(names)
    *parents, key = names
    section = sections[parents[-1] if parents else ""]
    decoder = sections["text_config"]
    candidates = [section]
    holds_decoder = decoder.path[: len(section.path)] == section.path
    if holds_decoder:
        candidates.append(decoder)

    if key in _ROPE_NAMES:
        _check_rope_keys(name, value)
    for candidate in candidates:
        if key in candidate.schema.read_keys:
            return _Change(name, candidate.path, key, value)

    known = {*_TOP_LEVEL_KEYS}
    for candidate in candidates:
        schema = candidate.schema
        known |= {*schema.read_keys, *schema.inert, *_stored_at(stored, candidate.path)}
    if key not in known:
        hint = did_you_mean(key, sorted({*known, *sections}))
        raise ValueError(f"hf_overrides: this model's config has no key {name!r}{hint}")
    return _Change(name, section.path, key, value)


def _check_rope_keys(name: str, value: object) -> None:
    known = BASE_KEYS + SCALING_KEYS
    for key in validation.mapping(f"hf_overrides: {name}", value):
        if key not in known:
            raise ValueError(f"hf_overrides: {name} has no key {key!r}{did_you_mean(key, known)}")


def _stored_at(config: Mapping[str, Any], path: Sequence[str]) -> Mapping[str, Any]:
    for key in path:
        config = validation.mapping(key, config.get(key))
    return config


def _with_changes(files: ModelFiles, changes: Sequence[_Change]) -> ModelFiles:
    config = files.json("config.json")
    # The rope dicts come last, since their keys win over the same ones beside them.
    for change in sorted(changes, key=lambda change: change.key in _ROPE_NAMES):
        section = config
        for key in change.path:
            section[key] = validation.mapping(key, section.get(key))
            section = section[key]
        _apply(change, section)
    return replace(files, overridden_config=config)


def _apply(change: _Change, section: dict[str, Any]) -> None:
    key = change.key
    value = copy.deepcopy(change.value)
    if key in _ROPE_NAMES:
        _apply_rope(change, section)
        return
    section[key] = deep_merge(section.get(key), value) if change.merges else value
    # transformers 5 saves rope_theta and partial_rotary_factor inside the rope dict.
    if key in BASE_KEYS and key in _stored_rope(section):
        for name in _ROPE_NAMES:
            if section.get(name):
                section[name][key] = value


def _apply_rope(change: _Change, section: dict[str, Any]) -> None:
    """Changes the scaling, and keeps the model's own theta and sections unless they are given."""
    given = change.value or {"rope_type": "default"}
    kept = _stored_rope(section)
    if any(key in given for key in TYPE_KEYS):
        kept = {key: value for key, value in kept.items() if key not in TYPE_KEYS}
        if not change.merges or rope_type(given) == "default":
            kept = {key: value for key, value in kept.items() if key in BASE_KEYS}
    parameters = {**kept, **given}

    scaling_keys = [key for key in SCALING_KEYS if given.get(key) is not None]
    if scaling_keys and rope_type(parameters) in ("default", "mrope"):
        raise ValueError(
            f"hf_overrides: {change.name}.{scaling_keys[0]} needs a rope_type that scales, "
            "such as yarn"
        )
    if "original_max_position_embeddings" in given:  # One beside the dict would win over it.
        section.pop("original_max_position_embeddings", None)
    section.pop("rope_scaling", None)
    section["rope_parameters"] = parameters


def _stored_rope(section: Mapping[str, Any]) -> dict[str, Any]:
    name = next((name for name in _ROPE_NAMES if section.get(name)), _ROPE_NAMES[0])
    return validation.mapping(name, section.get(name))


def _warn_of_no_effect(files: ModelFiles, changes: Sequence[_Change], model: ModelConfig) -> None:
    """Names the changes that alter the model neither alone nor together with the others."""
    original = _read_if_valid(files, [])
    stored = files.json("config.json")
    names = []
    for change in changes:
        is_restated = _stored_at(stored, change.path).get(change.key) == change.value
        if is_restated or _is_read_elsewhere(change.key, files):
            continue
        others = [other for other in changes if other is not change]
        if _read_if_valid(files, [change]) == original and _read_if_valid(files, others) == model:
            names.append(change.name)
    if names:
        logger.warning("hf_overrides: these have no effect on this model: %s", ", ".join(names))


def _is_read_elsewhere(key: str, files: ModelFiles) -> bool:
    """Returns whether a key that is no part of `ModelConfig` has an effect."""
    if key in _GENERATION_KEYS:
        return not files.json("generation_config.json")
    return key in ("tokenizer_class", "transformers_weights")


def _read_if_valid(files: ModelFiles, changes: Sequence[_Change]) -> ModelConfig | None:
    try:
        return read_model_config(_with_changes(files, changes))
    except ValueError:
        return None
