"""What a checkpoint's config files say about its model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from turnout.config import checks
from turnout.config.audio import AudioConfig, read_audio
from turnout.config.experts import ExpertsConfig, read_experts
from turnout.config.families import FAMILIES
from turnout.config.family import Family
from turnout.config.files import ModelFiles
from turnout.config.generation import GenerationConfig, read_generation_config
from turnout.config.rope import RopeConfig, read_rope
from turnout.config.vision import VisionConfig, read_vision


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    family: Family
    dtype: str | None  # the checkpoint's, if it says
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens it sees, itself included; None for all
    max_length: int
    norm_eps: float
    rope: RopeConfig
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    experts: ExpertsConfig | None
    tied_embeddings: bool
    generation: GenerationConfig
    vision: VisionConfig | None
    audio: AudioConfig | None


def read_model_config(files: ModelFiles) -> ModelConfig:
    if not (files.folder / "config.json").is_file():
        raise ValueError(f"{files.name} has no config.json")
    config = files.json("config.json")
    try:
        return _read(config, files)
    except ValueError as error:
        raise ValueError(f"{files.name}: {error}") from error
    except (AttributeError, TypeError) as error:  # such as a number where a list or an object belongs
        raise ValueError(f"{files.name}: a config file holds a value of the wrong kind: {error}") from error


def _read(config: Mapping[str, Any], files: ModelFiles) -> ModelConfig:
    named = next(iter(config.get("architectures") or [config.get("model_type")]))
    architecture = checks.one_of("architecture", named, FAMILIES)
    family = FAMILIES[architecture]
    if family.section and config.get(family.section):
        config = {**_given(config), **_given(config[family.section])}
    text = {**family.defaults, **_given(config), **_given(config.get("text_config") or {})}
    _check_quantization(text.get("quantization_config"), family)
    if not family.mxfp4_experts:  # whose activation is their own, whatever the config says
        checks.one_of("hidden_act", text.get("hidden_act", "silu"), ["silu"])

    def size(key: str, default: int | None = None) -> int:
        return checks.integer(key, text.get(key, default), 1)

    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
    num_kv_heads, head_dim = size("num_key_value_heads", num_heads), size("head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise ValueError(f"num_attention_heads ({num_heads}) is no multiple of num_key_value_heads ({num_kv_heads})")
    max_length = size("max_position_embeddings")
    if not text.get("rope_scaling") and not text.get("rope_parameters"):
        text["rope_scaling"] = family.default_rope
    rope = read_rope(text, head_dim, max_length)
    if rope.frequencies.type == "yarn":  # Qwen's instructions for long contexts add yarn and leave the length alone
        max_length = max(max_length, int(rope.frequencies.original_length * rope.frequencies.factor))
    if family.vision:
        if not rope.sections:
            raise ValueError(f"{architecture} needs mrope_section in its rope settings")
        rope = replace(rope, interleaved=family.interleaved)
    return ModelConfig(
        architecture=architecture,
        family=family,
        dtype=text.get("dtype", text.get("torch_dtype")),
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_read_windows(text, size("num_hidden_layers"), family),
        max_length=max_length,
        norm_eps=checks.positive("rms_norm_eps", text.get("rms_norm_eps", 1e-6)),
        rope=rope,
        qkv_bias=family.qkv_bias or bool(text.get("attention_bias")),
        output_bias=not family.qkv_bias and bool(text.get("attention_bias")),
        mlp_bias=bool(text.get("mlp_bias")),
        experts=read_experts(text) if family.mxfp4_experts else None,
        tied_embeddings=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        generation=read_generation_config(files),
        vision=read_vision(config, files, family.vision, family.video) if family.vision else None,
        audio=read_audio(config, files, family.audio) if family.audio else None,
    )


def _check_quantization(quantization: Mapping[str, Any] | None, family: Family) -> None:
    method = quantization.get("quant_method", "of an unnamed kind") if quantization else None
    if family.mxfp4_experts and method != "mxfp4":
        found = f"quantization {method}" if method else "a checkpoint with expanded experts"
        raise ValueError(f"{found} is not supported; use the published checkpoint, whose experts are in MXFP4")
    if method and not family.mxfp4_experts:
        raise ValueError(f"quantization {method} is not supported; use a 16-bit or 32-bit checkpoint")


def _given(config: Mapping[str, Any]) -> dict[str, Any]:
    """Config files write null for a value that is not set."""
    return {key: value for key, value in config.items() if value is not None}


def _read_windows(text: Mapping[str, Any], layers: int, family: Family) -> tuple[int | None, ...]:
    first_sliding = text.get("max_window_layers", 28) if text.get("use_sliding_window") else layers
    kinds = ("full_attention", "sliding_attention")
    usual = (index % 2 == 0 if family.alternating_windows else index >= first_sliding for index in range(layers))
    types = text.get("layer_types") or [kinds[slides] for slides in usual]
    if len(types) != layers:
        raise ValueError(f"layer_types names {len(types)} layers, but num_hidden_layers is {layers}")
    sliding = [checks.one_of("layer type", kind, kinds) == "sliding_attention" for kind in types]
    window = checks.integer("sliding_window", text.get("sliding_window"), 1) if any(sliding) else None
    return tuple(window if slides else None for slides in sliding)
