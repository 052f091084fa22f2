"""Finds a config's rotary settings, in the published form or the one that transformers 5 saves."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from turnout import validation
from turnout.config.family import Family
from turnout.config.rope import RopeConfig, rope_type

logger = logging.getLogger(__name__)


def read_decoder_rope(
    text: Mapping[str, Any], family: Family, head_dim: int, max_length: int
) -> RopeConfig:
    """Returns the rotary settings that transformers gives this family's decoder."""
    parameters = _standardize(text, family.default_rope)
    # This is the only top-level key that wins over the parameters.
    if text["original_max_position_embeddings"] is not None:
        parameters["original_max_position_embeddings"] = text["original_max_position_embeddings"]
    if "truncate" in parameters:  # Null turns it off.
        parameters["truncate"] = bool(parameters["truncate"])
    for key in ("beta_fast", "beta_slow"):  # Zero means the default.
        parameters[key] = parameters.get(key) or None
    if not family.default_mrope_section:
        parameters.pop("mrope_section", None)
    elif not parameters.get("mrope_section"):
        parameters["mrope_section"] = family.default_mrope_section

    # A family with no default factor rotates the whole head. transformers then ignores a partial
    # factor with the default type, and fails on it with any other.
    partial_factor = parameters.pop("partial_rotary_factor", text["partial_rotary_factor"])
    rotates_whole_head = family.schema.extras["partial_rotary_factor"] is None
    rotated = f"a head_dim of {head_dim}"
    if not rotates_whole_head:
        parameters["partial_rotary_factor"] = partial_factor
        rotated += f" and a partial_rotary_factor of {partial_factor}"
    try:
        rope = RopeConfig.from_parameters(parameters, head_dim, max_length)
    except ValueError as error:
        raise ValueError(f"in rope_parameters or rope_scaling, for {rotated}: {error}") from error
    kind = rope.frequencies.type
    if rotates_whole_head and kind != "default" and partial_factor not in (None, 1):
        raise ValueError(
            f"partial_rotary_factor {partial_factor!r} is not supported with rope type {kind}"
        )
    return replace(rope, interleaved=family.mrope_interleaved)


def read_vision_theta(vision: Mapping[str, Any]) -> float:
    """Returns the base of a vision tower's rotary embedding, which cannot be scaled."""
    parameters = _standardize(vision)
    validation.one_of(
        "in vision_config's rope_parameters or rope_scaling: rope type",
        rope_type(parameters),
        choices=("default", "axial"),
    )
    return validation.positive("vision_config.rope_theta", parameters["rope_theta"])


def _standardize(
    config: Mapping[str, Any], default: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns one `rope_parameters` dict, by transformers' order of precedence.

    `rope_scaling` replaces `rope_parameters` as a whole; the two are not merged. A top-level
    `rope_theta` counts only if the winner has none.
    """
    scaling = validation.mapping("rope_scaling", config["rope_scaling"])
    saved = validation.mapping("rope_parameters", config["rope_parameters"])
    if scaling:
        parameters = dict(scaling)
    elif config["rope_parameters"] is not None:
        parameters = dict(saved)
    else:
        parameters = dict(default or {})
    if parameters.get("rope_theta") is None:
        parameters["rope_theta"] = config["rope_theta"]

    for key in ("rope_theta", "mrope_section"):
        if saved.get(key) is not None and key not in scaling and saved[key] != parameters.get(key):
            logger.warning(
                "config.json's rope_scaling replaces all of its rope_parameters, as in "
                "transformers, so their %s of %s is not used; copy it into rope_scaling to keep it",
                key,
                saved[key],
            )
    return parameters
