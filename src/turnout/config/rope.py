"""A model's rotary settings, in the published spelling or the one that transformers 5 saves."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from turnout import validation
from turnout.config.family import Family

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frequencies:
    """How fast each pair of a head turns. Fields that `type` does not use stay at their defaults."""

    theta: float = 10000.0
    type: str = "default"  # one of ROPE_TYPES, or "axial": a vision tower's, which starts again on its second axis
    factor: float = 1.0
    original_length: int = 0
    # Pairs that turn fewer than `slow_turns` times in the original length are slowed by `factor`; those that
    # turn more than `fast_turns` times are left alone; those between are blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = False  # yarn: round the ends of the blend outwards to whole pairs
    amplitude: float = 1.0  # yarn: multiplies cos and sin


@dataclass(frozen=True)
class RopeConfig:
    frequencies: Frequencies
    rotary_dim: int
    sections: tuple[
        int, ...
    ] = ()  # frequencies per axis (time, height, width); empty for plain positions
    interleaved: bool = False


def read_decoder_rope(
    text: Mapping[str, Any], family: Family, head_dim: int, max_length: int
) -> RopeConfig:
    """Returns the rotary settings that transformers gives this family's decoder."""
    parameters = standardize_rope(text, family.default_rope)
    if text["original_max_position_embeddings"] is not None:  # the one top-level key that wins
        parameters["original_max_position_embeddings"] = text["original_max_position_embeddings"]
    if "truncate" in parameters:  # null turns it off
        parameters["truncate"] = bool(parameters["truncate"])
    for key in ("beta_fast", "beta_slow"):  # zero means the default
        parameters[key] = parameters.get(key) or None
    if family.default_mrope_section:
        parameters["mrope_section"] = (
            parameters.get("mrope_section") or family.default_mrope_section
        )
    else:
        parameters.pop("mrope_section", None)

    # These families rotate the whole head. transformers ignores a partial factor with the
    # default type, and fails on it with any other.
    partial_factor = parameters.pop("partial_rotary_factor", text["partial_rotary_factor"])
    try:
        rope = read_rope({"rope_parameters": parameters}, head_dim, max_length)
    except ValueError as error:
        raise ValueError(
            f"in rope_parameters or rope_scaling, for a head_dim of {head_dim}: {error}"
        ) from error
    kind = rope.frequencies.type
    if kind != "default" and partial_factor not in (None, 1):
        raise ValueError(
            f"partial_rotary_factor {partial_factor!r} is not supported with rope type {kind}"
        )
    return replace(rope, interleaved=family.interleaved)


def read_vision_theta(vision: Mapping[str, Any]) -> float:
    """Returns the base of a vision tower's rotary embedding, which cannot be scaled."""
    parameters = standardize_rope(vision)
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    validation.one_of(
        "in vision_config's rope_parameters or rope_scaling: rope type", kind, ("default", "axial")
    )
    return validation.positive("vision_config.rope_theta", parameters["rope_theta"])


def standardize_rope(
    config: Mapping[str, Any], default: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns one dict of rotary settings, by transformers' order of precedence.

    `rope_scaling` replaces `rope_parameters` as a whole; the two are not merged. A top-level
    `rope_theta` counts only if the winner has none.
    """
    scaling = validation.mapping("rope_scaling", config["rope_scaling"])
    saved = validation.mapping("rope_parameters", config["rope_parameters"])
    parameters = dict(scaling or saved)
    if not scaling and config["rope_parameters"] is None:
        parameters = dict(default or {})
    if parameters.get("rope_theta") is None:
        parameters["rope_theta"] = config["rope_theta"]
    for key in ("rope_theta", "mrope_section"):
        if saved.get(key) is not None and key not in scaling and saved[key] != parameters.get(key):
            logger.warning(
                "config.json's rope_scaling replaces all of its rope_parameters, as in transformers, "
                "so their %s of %s is not used; copy it into rope_scaling to keep it",
                key,
                saved[key],
            )
    return parameters


def read_rope(config: Mapping[str, Any], head_dim: int, max_length: int) -> RopeConfig:
    """Returns the settings in `config["rope_parameters"]`, which are already standardized."""
    rope = {key: value for key, value in config["rope_parameters"].items() if value is not None}
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise ValueError("rope_parameters that differ by layer type are not supported")
    rotary_dim = int(
        head_dim
        * validation.positive("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    )
    if rotary_dim % 2 or not rotary_dim:
        raise ValueError(f"rotary embedding needs an even number of dimensions, not {rotary_dim}")
    sections = tuple(
        validation.integer("mrope_section", size, 0) for size in rope.get("mrope_section", ())
    )
    if sections and (len(sections) != 3 or sum(sections) != rotary_dim // 2):
        raise ValueError(
            f"mrope_section {list(sections)} must be three numbers that add up to {rotary_dim // 2}"
        )
    return RopeConfig(
        _read_frequencies(rope, max_length),
        rotary_dim,
        sections,
        bool(rope.get("mrope_interleaved")),
    )


def _read_frequencies(rope: Mapping[str, Any], max_length: int) -> Frequencies:
    def positive(key: str, default: float | None = None) -> float:
        return validation.positive(key, rope.get(key, default))

    kind = rope.get("rope_type", rope.get("type", "default"))
    kind = validation.one_of("rope type", "default" if kind == "mrope" else kind, ROPE_TYPES)
    theta = positive("rope_theta", 10000.0)
    if kind == "default":
        return Frequencies(theta)
    if kind == "linear":
        return Frequencies(theta, kind, positive("factor"))
    if not max_length and "original_max_position_embeddings" not in rope:
        raise ValueError(f"rope type {kind} needs original_max_position_embeddings")
    original = int(positive("original_max_position_embeddings", max_length))
    if kind == "llama3":
        slow, fast = positive("low_freq_factor"), positive("high_freq_factor")
        if fast < slow:
            raise ValueError(
                f"high_freq_factor ({fast}) must not be below low_freq_factor ({slow})"
            )
        return Frequencies(theta, kind, positive("factor"), original, slow, fast)

    if theta == 1:
        raise ValueError("rope type yarn needs a rope_theta other than 1")
    factor = positive("factor", max_length / original)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = (1 + growth * positive("mscale")) / (1 + growth * positive("mscale_all_dim"))
    slow, fast, truncate = (
        positive("beta_slow", 1),
        positive("beta_fast", 32),
        bool(rope.get("truncate", True)),
    )
    return Frequencies(
        theta, kind, factor, original, slow, fast, truncate, positive("attention_factor", amplitude)
    )
