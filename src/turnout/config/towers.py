"""What the configs of the vision and audio towers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.family import BlockSpec, ProcessorSpec

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}


@dataclass(frozen=True)
class BlockConfig:
    design: BlockSpec
    size: int
    inner: int
    heads: int
    activation: str | None  # None for a gated MLP, whose is SiLU


class BlockKeys(NamedTuple):
    """What a tower's config calls the fields of `BlockConfig`."""

    size: str
    inner: str
    heads: str
    activation: str


def read_block(
    design: BlockSpec, config: Mapping[str, Any], where: str, keys: BlockKeys
) -> BlockConfig:
    """Returns the sizes and the activation of a tower's blocks."""
    size = validation.integer(f"{where}.{keys.size}", config[keys.size], 1)
    inner = validation.integer(f"{where}.{keys.inner}", config[keys.inner], 1)
    heads = validation.integer(f"{where}.{keys.heads}", config[keys.heads], 1)
    if size % heads:
        raise ValueError(f"{where}.{keys.size} ({size}) is no multiple of {keys.heads} ({heads})")
    choices = ["silu", "swish"] if len(design.up) == 2 else _ACTIVATIONS
    name = validation.one_of(f"{where}.{keys.activation}", config[keys.activation], choices)
    return BlockConfig(design, size, inner, heads, _ACTIVATIONS.get(name))


def read_processor(files: ModelFiles, design: ProcessorSpec, part: str) -> dict[str, Any]:
    """Returns the settings of the image_processor, video_processor or feature_extractor.

    transformers 5 saves all parts in processor_config.json. Published checkpoints have a file for
    one part, or a flat preprocessor_config.json for all.
    """
    given, where = _find_processor(files, part)
    settings = design.schema.read(design.published if given is None else given, where)
    settings.update(design.overrides)
    if part == "feature_extractor":
        return settings
    # Arguments of AutoProcessor.from_pretrained, such as max_pixels, are saved with the tokenizer
    # too, and transformers passes that copy to the image and video processors on every call.
    saved = files.json("tokenizer_config.json")
    for key, value in design.schema.read(saved, "tokenizer_config.json").items():
        if saved.get(key) is not None:
            settings[key] = value
    return settings


def _find_processor(files: ModelFiles, part: str) -> tuple[object, str]:
    """Returns a part's settings, or None if no file has them, and where they were found."""
    combined = files.json("processor_config.json")
    keys = [part, "audio_processor"] if part == "feature_extractor" else [part]
    for key in keys:
        if combined.get(key) is not None:
            return combined[key], f"processor_config.json's {key}"
    own_files = ["video_preprocessor_config.json"] if part == "video_processor" else []
    for name in (*own_files, "preprocessor_config.json"):
        if (files.folder / name).is_file():
            return files.json(name), name
    return None, part


def token_id(config: Mapping[str, Any], name: str) -> int:
    key = f"{name}_token_index" if f"{name}_token_index" in config else f"{name}_token_id"
    return validation.integer(key, config[key], 0)
