"""Reads config.json: the model's family, and the decoder's sizes and variations."""

from collections.abc import Mapping
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.engine import DTYPES
from turnout.config.family import Family
from turnout.config.model import ModelConfig
from turnout.models.families import FAMILIES, find_family
from turnout.models.hf_config.experts import read_experts
from turnout.models.hf_config.layer_types import read_layers, read_linear_attention
from turnout.models.hf_config.quantization import read_quantization_config
from turnout.models.hf_config.rope import read_decoder_rope
from turnout.models.hf_config.sections import Sections, read_flag, read_sections, read_size
from turnout.models.hf_config.towers import read_audio, read_vision

# The endings of architectures that have another head than a language model's.
_OTHER_HEADS = ("Classification", "ForQuestionAnswering", "RewardModel", "ForScore")


def read_model_config(files: ModelFiles) -> ModelConfig:
    """Reads a checkpoint's config files. Raises ValueError for a model that Turnout cannot run."""
    if not (files.folder / "config.json").is_file():
        files.refuse_adapter()
        raise ValueError(f"{files.name} has no config.json")
    config = files.json("config.json")
    try:
        return _read_model(config, files)
    except ValueError as error:
        raise ValueError(f"{files.name}: {error}") from error
    except (AttributeError, TypeError) as error:
        # For example, there is a number where a list or an object belongs.
        raise ValueError(
            f"{files.name}: a config file holds a value of the wrong kind: {error}"
        ) from error


def _read_model(config: Mapping[str, Any], files: ModelFiles) -> ModelConfig:
    family = _read_family(config)
    sections = read_sections(config, family)
    text = sections.text
    quantization = read_quantization_config(sections, files, family)
    if "swiglu_limit" not in text:  # gpt-oss has its own activation, whatever the config says.
        validation.one_of("hidden_act", text["hidden_act"], ["silu", "swish"])

    hidden_size = read_size(text, "hidden_size")
    num_heads = read_size(text, "num_attention_heads")
    num_kv_heads = read_size(text, "num_key_value_heads", if_null=num_heads)
    head_dim = read_size(text, "head_dim", if_null=hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise ValueError(
            f"num_attention_heads ({num_heads}) is no multiple of "
            f"num_key_value_heads ({num_kv_heads})"
        )

    max_length = read_size(text, "max_position_embeddings")
    rope = read_decoder_rope(text, family, head_dim, max_length)
    if rope.frequencies.type == "yarn":
        # Qwen's instructions for long contexts add YaRN and leave max_position_embeddings alone.
        scaled_length = int(rope.frequencies.original_length * rope.frequencies.factor)
        max_length = max(max_length, scaled_length)

    experts = read_experts(text) if family.layers.experts else None
    sparse_layers = experts.sparse_layers if experts else ()
    has_dense_mlp = "intermediate_size" in text
    attention_bias = read_flag(text, "attention_bias")
    is_tied = any(read_flag(level, "tie_word_embeddings") for level in (sections.composite, text))
    architecture = _read_architecture(config, family)
    is_text_only = architecture.endswith("ForCausalLM")
    return ModelConfig(
        architecture=architecture,
        family=family,
        dtype=_read_dtype(sections) or family.default_dtype,
        vocab_size=read_size(text, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_size(text, "intermediate_size") if has_dense_mlp else 0,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        layers=read_layers(text, family, max_length, sparse_layers),
        max_length=max_length,
        rms_norm_eps=validation.positive("rms_norm_eps", text["rms_norm_eps"]),
        rope=rope,
        qkv_bias=family.qkv_bias or attention_bias,
        o_proj_bias=attention_bias,
        mlp_bias=read_flag(text, "mlp_bias"),
        linear_attention=read_linear_attention(text) if family.layers.linear_attention else None,
        experts=experts,
        tie_word_embeddings=is_tied,
        vision=None if is_text_only else read_vision(sections.composite, files, family),
        audio=read_audio(sections.composite, files, family),
        quantization=quantization,
    )


def _read_family(config: Mapping[str, Any]) -> Family:
    """Returns the config's family, or raises ValueError with a list of the supported ones."""
    family = find_family(config)
    if family is None:
        supported = [f"{known.model_types[0]} ({known.architectures[0]})" for known in FAMILIES]
        raise ValueError(
            f"model_type {config.get('model_type')!r} "
            f"(architectures {config.get('architectures')}) is not supported; "
            f"Turnout supports {', '.join(supported)}"
        )
    _refuse_other_architecture(config, family)
    return family


def _refuse_other_architecture(config: Mapping[str, Any], family: Family) -> None:
    """Refuses a checkpoint that has a family's `model_type`, but is another model."""
    architectures = config.get("architectures") or [""]
    architecture = str(architectures[0])
    known_architectures = [name.lower() for name in family.architectures]
    if not architecture or architecture.lower() in known_architectures:
        return
    custom_classes = validation.mapping("auto_map", config.get("auto_map"))
    if any(name.startswith("AutoModel") for name in custom_classes):
        raise ValueError(f"auto_map gives {architecture} code of its own, which Turnout never runs")
    if architecture.endswith(_OTHER_HEADS):
        raise ValueError(f"architectures names {architecture}, which does not generate text")


def _read_architecture(config: Mapping[str, Any], family: Family) -> str:
    """Returns the family's architecture that the config names, or else the family's first."""
    for architecture in family.architectures:
        if config.get("architectures") == [architecture]:
            return architecture
    return family.architectures[0]


def _read_dtype(sections: Sections) -> str | None:
    """Returns the outermost dtype that the config names."""
    for section in sections:
        name = section["dtype"] or section["torch_dtype"]
        if name:
            return DTYPES.get(str(name), str(name))
    return None
