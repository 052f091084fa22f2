"""The settings of a rotary position embedding (RoPE).

A model's config and the standalone `Rope` layer both give them as a `rope_parameters` dict, in the
form that transformers 5 uses.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout import validation

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# The keys of `rope_parameters`. The type has a new key and an old one.
TYPE_KEYS = ("rope_type", "type")
BASE_KEYS = (
    *TYPE_KEYS,
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
)
SCALING_KEYS = (
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
)


@dataclass(frozen=True)
class Frequencies:
    """How fast each pair of a head turns. The fields that `type` does not use keep their defaults.

    This class is part of the rope op's spec, so plan files store its fields by name.
    """

    theta: float = 10000.0
    # One of ROPE_TYPES, or "axial": a vision tower's, whose frequencies restart on its second axis.
    type: str = "default"
    factor: float = 1.0
    original_length: int = 0
    # Pairs that turn fewer than `slow_turns` times in the original length are slowed by `factor`.
    # Those that turn more than `fast_turns` times are left alone, and those between are blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = False  # yarn: round the ends of the blend outwards to whole pairs
    amplitude: float = 1.0  # yarn: multiplies cos and sin


@dataclass(frozen=True)
class RopeConfig:
    """A rotary embedding, plain or multimodal (MRoPE)."""

    frequencies: Frequencies
    rotary_dim: int  # The rest of each head is not rotated.
    sections: tuple[int, ...] = ()  # MRoPE's pairs for time, height and width; empty without MRoPE
    interleaved: bool = False  # The sections' pairs alternate, instead of following each other.

    @classmethod
    def from_parameters(
        cls, rope_parameters: Mapping[str, Any], head_dim: int, max_length: int
    ) -> "RopeConfig":
        """Checks and converts a `rope_parameters` dict.

        `max_length` is the default of original_max_position_embeddings. If it is 0, there is none.
        """
        parameters = {key: value for key, value in rope_parameters.items() if value is not None}
        if any(isinstance(value, Mapping) for value in parameters.values()):
            raise ValueError("rope_parameters that differ by layer type are not supported")

        rotary_fraction = validation.positive(
            "partial_rotary_factor", parameters.get("partial_rotary_factor", 1), high=1
        )
        rotary_dim = int(head_dim * rotary_fraction)
        if rotary_dim % 2 or not rotary_dim:
            raise ValueError(
                f"rotary embedding needs an even number of dimensions, not {rotary_dim}"
            )

        num_pairs = rotary_dim // 2
        sections = [
            validation.integer("mrope_section", size, low=0)
            for size in parameters.get("mrope_section", ())
        ]
        if sections and (len(sections) != 3 or sum(sections) != num_pairs):
            raise ValueError(
                f"mrope_section {sections} must be three numbers that add up to {num_pairs}"
            )
        return cls(
            frequencies=_frequencies(parameters, max_length),
            rotary_dim=rotary_dim,
            sections=tuple(sections),
            interleaved=bool(parameters.get("mrope_interleaved")),
        )


def rope_type(parameters: Mapping[str, Any]) -> Any:
    """Returns the type that `rope_parameters` name, under its new key or its old one."""
    return parameters.get("rope_type", parameters.get("type", "default"))


def _frequencies(parameters: Mapping[str, Any], max_length: int) -> Frequencies:
    kind = rope_type(parameters)
    if kind == "mrope":  # Qwen2.5-VL's name for no scaling
        kind = "default"
    validation.one_of("rope type", kind, ROPE_TYPES)

    theta = _positive(parameters, "rope_theta", default=10000.0)
    if kind == "default":
        return Frequencies(theta)
    if kind == "linear":
        return Frequencies(theta, "linear", factor=_positive(parameters, "factor"))

    length_key = "original_max_position_embeddings"
    if not max_length and length_key not in parameters:
        raise ValueError(f"rope type {kind} needs {length_key}")
    original_length = int(_positive(parameters, length_key, default=max_length))
    if kind == "llama3":
        return _llama3_frequencies(parameters, theta, original_length)
    return _yarn_frequencies(parameters, theta, original_length, max_length)


def _llama3_frequencies(
    parameters: Mapping[str, Any], theta: float, original_length: int
) -> Frequencies:
    slow_turns = _positive(parameters, "low_freq_factor")
    fast_turns = _positive(parameters, "high_freq_factor")
    if fast_turns < slow_turns:
        raise ValueError(
            f"high_freq_factor ({fast_turns}) must not be below low_freq_factor ({slow_turns})"
        )
    return Frequencies(
        theta=theta,
        type="llama3",
        factor=_positive(parameters, "factor"),
        original_length=original_length,
        slow_turns=slow_turns,
        fast_turns=fast_turns,
    )


def _yarn_frequencies(
    parameters: Mapping[str, Any], theta: float, original_length: int, max_length: int
) -> Frequencies:
    if theta == 1:
        raise ValueError("rope type yarn needs a rope_theta other than 1")
    factor = _positive(parameters, "factor", default=max_length / original_length)

    growth = 0.1 * math.log(max(factor, 1))
    default_amplitude = 1 + growth
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        mscale = _positive(parameters, "mscale")
        mscale_all_dim = _positive(parameters, "mscale_all_dim")
        default_amplitude = (1 + growth * mscale) / (1 + growth * mscale_all_dim)

    return Frequencies(
        theta=theta,
        type="yarn",
        factor=factor,
        original_length=original_length,
        slow_turns=_positive(parameters, "beta_slow", default=1),
        fast_turns=_positive(parameters, "beta_fast", default=32),
        truncate=bool(parameters.get("truncate", True)),
        amplitude=_positive(parameters, "attention_factor", default=default_amplitude),
    )


def _positive(parameters: Mapping[str, Any], key: str, default: float | None = None) -> float:
    return validation.positive(key, parameters.get(key, default))
