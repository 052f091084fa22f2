"""What the configs of the vision and audio towers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout.config import checks
from turnout.config.family import BlockDesign
from turnout.config.files import ModelFiles

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class BlockConfig:
    design: BlockDesign
    size: int
    inner: int
    heads: int
    activation: str | None  # None for a gated MLP, whose is SiLU


def read_block(design: BlockDesign, size: int, inner: int, heads: int, activation: object) -> BlockConfig:
    if size % heads:
        raise ValueError(f"a tower's size ({size}) is no multiple of its heads ({heads})")
    choices = ["silu"] if len(design.up) == 2 else _ACTIVATIONS
    name = checks.one_of("a tower's activation", activation, choices)
    return BlockConfig(design, size, inner, heads, _ACTIVATIONS.get(name))


def read_processor(files: ModelFiles, part: str, *own_files: str) -> Mapping[str, Any]:
    """transformers 5 saves all parts in one file. Published checkpoints have one for a part, or a flat one for all."""
    found = files.json("processor_config.json").get(part)
    return found or next(filter(None, map(files.json, (*own_files, "preprocessor_config.json"))), {})


def token_id(config: Mapping[str, Any], name: str) -> int:
    return checks.integer(f"{name}_token_id", config.get(f"{name}_token_id", config.get(f"{name}_token_index")), 0)
