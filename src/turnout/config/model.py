"""What a checkpoint's config files say about its model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.audio import AudioConfig, read_audio
from turnout.config.engine import DTYPES
from turnout.config.experts import ExpertsConfig, read_experts
from turnout.config.family import Family
from turnout.config.rope import RopeConfig, read_decoder_rope
from turnout.config.schema import read_flag
from turnout.config.sections import Sections, read_sections
from turnout.config.vision import VisionConfig, read_vision
from turnout.models.families import FAMILIES, find_family

_OTHER_HEADS = ("Classification", "ForQuestionAnswering", "RewardModel", "ForScore")
_FULL = "full_attention"
_SLIDING = "sliding_attention"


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
    windows: tuple[
        int | None, ...
    ]  # for each layer, how many tokens it sees, itself included; None for all
    max_length: int
    norm_eps: float
    rope: RopeConfig
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    experts: ExpertsConfig | None
    tied_embeddings: bool  # by the config; a head that is stored and differs overrules it
    vision: VisionConfig | None
    audio: AudioConfig | None


def read_model_config(files: ModelFiles) -> ModelConfig:
    if not (files.folder / "config.json").is_file():
        files.refuse_adapter()
        raise ValueError(f"{files.name} has no config.json")
    config = files.json("config.json")
    try:
        return _read(config, files)
    except ValueError as error:
        raise ValueError(f"{files.name}: {error}") from error
    except (
        AttributeError,
        TypeError,
    ) as error:  # such as a number where a list or an object belongs
        raise ValueError(
            f"{files.name}: a config file holds a value of the wrong kind: {error}"
        ) from error


def _read(config: Mapping[str, Any], files: ModelFiles) -> ModelConfig:
    family = find_family(config)
    if family is None:
        raise ValueError(_unsupported(config))
    _check_architecture(config, family)
    sections = read_sections(config, family)
    text = sections.text
    _check_quantization(sections, family)
    if not family.mxfp4_experts:  # whose activation is their own, whatever the config says
        validation.one_of("hidden_act", text["hidden_act"], ["silu", "swish"])

    def size(key: str, if_null: int | None = None) -> int:
        value = text.get(key)
        return validation.integer(key, if_null if value is None else value, 1)

    hidden_size = size("hidden_size")
    num_heads = size("num_attention_heads")
    num_kv_heads = size("num_key_value_heads", if_null=num_heads)
    head_dim = size("head_dim", if_null=hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise ValueError(
            f"num_attention_heads ({num_heads}) is no multiple of num_key_value_heads ({num_kv_heads})"
        )
    max_length = size("max_position_embeddings")
    rope = read_decoder_rope(text, family, head_dim, max_length)
    if (
        rope.frequencies.type == "yarn"
    ):  # Qwen's instructions for long contexts add yarn and leave the length alone
        max_length = max(
            max_length, int(rope.frequencies.original_length * rope.frequencies.factor)
        )
    attention_bias = read_flag(text, "attention_bias")
    tied = read_flag(sections.composite, "tie_word_embeddings") or read_flag(
        text, "tie_word_embeddings"
    )
    named = [name for name in family.architectures if [name] == config.get("architectures")]
    return ModelConfig(
        architecture=(named or family.architectures)[0],
        family=family,
        dtype=_read_dtype(sections) or family.default_dtype,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_read_windows(text, size("num_hidden_layers"), max_length, family),
        max_length=max_length,
        norm_eps=validation.positive("rms_norm_eps", text["rms_norm_eps"]),
        rope=rope,
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=read_flag(text, "mlp_bias"),
        experts=read_experts(text) if family.mxfp4_experts else None,
        tied_embeddings=tied,
        vision=read_vision(sections.composite, files, family.vision, family.video)
        if family.vision
        else None,
        audio=read_audio(sections.composite, files, family.audio) if family.audio else None,
    )


def _unsupported(config: Mapping[str, Any]) -> str:
    """Returns the message for a config that belongs to no family."""
    model_type = config.get("model_type")
    architectures = config.get("architectures")
    supported = ", ".join(
        f"{family.model_types[0]} ({family.architectures[0]})" for family in FAMILIES
    )
    return f"model_type {model_type!r} (architectures {architectures}) is not supported; Turnout supports {supported}"


def _check_architecture(config: Mapping[str, Any], family: Family) -> None:
    """Refuses a checkpoint that shares a family's `model_type`, but is another model."""
    architecture = str((config.get("architectures") or [""])[0])
    if not architecture or architecture.lower() in (name.lower() for name in family.architectures):
        return
    custom_classes = validation.mapping("auto_map", config.get("auto_map"))
    if any(name.startswith("AutoModel") for name in custom_classes):
        raise ValueError(f"auto_map gives {architecture} code of its own, which Turnout never runs")
    if architecture.endswith(_OTHER_HEADS):
        raise ValueError(f"architectures names {architecture}, which does not generate text")


def _read_dtype(sections: Sections) -> str | None:
    """Returns the outermost dtype that the config names."""
    for section in sections:
        name = section["dtype"] or section["torch_dtype"]
        if name:
            return DTYPES.get(str(name), str(name))
    return None


def _check_quantization(sections: Sections, family: Family) -> None:
    given = [
        section["quantization_config"] for section in sections if section["quantization_config"]
    ]
    method = None
    if given:
        method = (
            validation.mapping("quantization_config", given[0]).get("quant_method")
            or "of an unnamed kind"
        )
    if family.mxfp4_experts and method != "mxfp4":
        found = f"quantization {method}" if method else "a checkpoint with expanded experts"
        raise ValueError(
            f"{found} is not supported; use the published checkpoint, whose quantization_config is for MXFP4"
        )
    if method and not family.mxfp4_experts:
        raise ValueError(
            f"quantization {method} is not supported; use a 16-bit or 32-bit checkpoint, with no quantization_config"
        )


def _read_windows(
    text: Mapping[str, Any], layers: int, max_length: int, family: Family
) -> tuple[int | None, ...]:
    """Returns each layer's sliding window, or None for a layer with full attention."""
    if family.sliding_layers == "none":
        _refuse_cache_windows(text, layers, max_length)
        return (None,) * layers

    window = text["sliding_window"]
    if family.sliding_layers == "even":
        sliding = [index % 2 == 0 for index in range(layers)]
    elif read_flag(text, "use_sliding_window") and window is not None:
        first = validation.integer("max_window_layers", text["max_window_layers"])
        sliding = [index >= first for index in range(layers)]
    else:
        sliding = [False] * layers
        window = None
    if text["layer_types"] is not None:
        sliding = _read_layer_types(text["layer_types"], layers)
    if not any(sliding):
        return (None,) * layers
    if window is None:
        raise ValueError(
            f"layer_types has {_SLIDING}, but sliding_window is null or use_sliding_window is off"
        )
    window = validation.integer("sliding_window", window, 1)
    return tuple(window if slides else None for slides in sliding)


def _read_layer_types(layer_types: Any, layers: int) -> list[bool]:
    """Returns whether each layer has a sliding window."""
    if not isinstance(layer_types, list) or len(layer_types) != layers:
        raise ValueError(f"layer_types must list one type for each of num_hidden_layers ({layers})")
    for kind in layer_types:
        validation.one_of("layer_types: layer type", kind, (_FULL, _SLIDING, "attention"))
    return [kind == _SLIDING for kind in layer_types]


def _refuse_cache_windows(text: Mapping[str, Any], layers: int, max_length: int) -> None:
    """Refuses a window for a family whose attention has none.

    transformers would attend to the whole prompt and then decode from a cache that has dropped
    all but the window, which is neither of the two models that the config could mean.
    """
    if text["layer_types"] is not None:
        if any(_read_layer_types(text["layer_types"], layers)):
            raise ValueError(
                f"layer_types has {_SLIDING}, but this architecture has no sliding_window"
            )
        return
    for key in ("sliding_window", "attention_chunk_size"):
        if text[key] is not None and validation.integer(key, text[key]) < max_length:
            raise ValueError(
                f"{key} is {text[key]}, but this architecture has only full attention; remove the key"
            )
