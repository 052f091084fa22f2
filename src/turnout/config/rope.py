"""A model's rotary settings, in the published spelling or the one that transformers 5 saves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout.config import checks

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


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
    sections: tuple[int, ...] = ()  # frequencies per axis (time, height, width); empty for plain positions
    interleaved: bool = False


def read_rope(config: Mapping[str, Any], head_dim: int, max_length: int) -> RopeConfig:
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    merged = {**outer, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    rope = {key: value for key, value in merged.items() if value is not None}
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise ValueError("rope_parameters that differ by layer type are not supported")
    rotary_dim = int(head_dim * checks.positive("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1))
    if rotary_dim % 2 or not rotary_dim:
        raise ValueError(f"rotary embedding needs an even number of dimensions, not {rotary_dim}")
    sections = tuple(checks.integer("mrope_section", size, 0) for size in rope.get("mrope_section", ()))
    if sections and (len(sections) != 3 or sum(sections) != rotary_dim // 2):
        raise ValueError(f"mrope_section {list(sections)} must be three numbers that add up to {rotary_dim // 2}")
    return RopeConfig(_read_frequencies(rope, max_length), rotary_dim, sections, bool(rope.get("mrope_interleaved")))


def _read_frequencies(rope: Mapping[str, Any], max_length: int) -> Frequencies:
    def positive(key: str, default: float | None = None) -> float:
        return checks.positive(key, rope.get(key, default))

    kind = rope.get("rope_type", rope.get("type", "default"))
    kind = checks.one_of("rope type", "default" if kind == "mrope" else kind, ROPE_TYPES)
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
        return Frequencies(theta, kind, positive("factor"), original, slow, fast)

    if theta == 1:
        raise ValueError("rope type yarn needs a rope_theta other than 1")
    factor = positive("factor", max_length / original)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = (1 + growth * positive("mscale")) / (1 + growth * positive("mscale_all_dim"))
    slow, fast, truncate = positive("beta_slow", 1), positive("beta_fast", 32), bool(rope.get("truncate", True))
    return Frequencies(theta, kind, factor, original, slow, fast, truncate, positive("attention_factor", amplitude))
