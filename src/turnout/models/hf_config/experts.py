"""Reads a decoder's mixture of experts. The family's schema decides which keys there are."""

from collections.abc import Mapping
from typing import Any

from turnout import validation
from turnout.config.experts import ExpertsConfig
from turnout.models.hf_config.sections import read_flag, read_size


def read_experts(text: Mapping[str, Any]) -> ExpertsConfig | None:
    """Returns the experts of a family that can have them, or None if every layer is dense."""
    sparse_layers = _read_sparse_layers(text)
    if not sparse_layers:
        return None

    num_experts = read_size(text, "num_experts" if "num_experts" in text else "num_local_experts")
    top_k = validation.integer(
        "num_experts_per_tok", text["num_experts_per_tok"], low=1, high=num_experts
    )
    size_key = "moe_intermediate_size" if "moe_intermediate_size" in text else "intermediate_size"
    shared_key = "shared_expert_intermediate_size"
    return ExpertsConfig(
        num_experts=num_experts,
        top_k=top_k,
        intermediate_size=read_size(text, size_key),
        sparse_layers=sparse_layers,
        shared_intermediate_size=read_size(text, shared_key) if shared_key in text else None,
        renormalize=read_flag(text, "norm_topk_prob") if "norm_topk_prob" in text else True,
        swiglu_limit=_read_positive(text, "swiglu_limit"),
        swiglu_alpha=_read_positive(text, "swiglu_alpha"),
    )


def _read_sparse_layers(text: Mapping[str, Any]) -> frozenset[int]:
    """Returns the indices of the layers that have experts."""
    layers = range(read_size(text, "num_hidden_layers"))
    if "decoder_sparse_step" not in text:
        return frozenset(layers)
    if text["num_experts"] == 0:
        return frozenset()

    step = read_size(text, "decoder_sparse_step")
    listed = [] if text["mlp_only_layers"] is None else text["mlp_only_layers"]
    if not isinstance(listed, list):
        raise ValueError(
            f"mlp_only_layers must be a list of layers, not {validation.short_repr(listed)}"
        )
    dense = {validation.integer("mlp_only_layers: layer", index) for index in listed}
    return frozenset(index for index in layers if (index + 1) % step == 0 and index not in dense)


def _read_positive(text: Mapping[str, Any], key: str) -> float | None:
    """Returns a positive number, or None if the family has no such key."""
    return validation.positive(key, text[key]) if key in text else None
