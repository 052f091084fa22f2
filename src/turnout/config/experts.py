"""The settings of a mixture of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout import validation


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top_k: int
    limit: float
    alpha: float


def read_experts(config: Mapping[str, Any]) -> ExpertsConfig:
    for key in ("hidden_size", "intermediate_size"):
        if validation.integer(key, config.get(key), 1) % 32:
            raise ValueError(f"MXFP4 comes in blocks of 32 weights, but {key} is {config[key]}")
    count = validation.integer("num_local_experts", config.get("num_local_experts"), 1)
    return ExpertsConfig(
        count=count,
        top_k=validation.integer(
            "num_experts_per_tok", config.get("num_experts_per_tok"), 1, count
        ),
        limit=validation.positive("swiglu_limit", config["swiglu_limit"]),
        alpha=validation.positive("swiglu_alpha", config["swiglu_alpha"]),
    )
