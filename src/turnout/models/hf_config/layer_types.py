"""Reads what each of the decoder's layers consists of: its mixer, its window and its MLP."""

from collections.abc import Collection, Mapping
from typing import Any

from turnout import validation
from turnout.config.family import Family
from turnout.config.model import LayerConfig, LinearAttentionConfig
from turnout.models.hf_config.sections import read_flag, read_size

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_LINEAR = "linear_attention"


def read_layers(
    text: Mapping[str, Any], family: Family, max_length: int, sparse_layers: Collection[int]
) -> tuple[LayerConfig, ...]:
    """Returns a description of each layer. `sparse_layers` are those that have experts."""
    num_layers = read_size(text, "num_hidden_layers")
    windows: tuple[int | None, ...]
    if family.layers.linear_attention:
        is_linear = _read_linear_layers(text, num_layers)
        windows = (None,) * num_layers
    else:
        is_linear = [False] * num_layers
        windows = _read_windows(text, family, num_layers, max_length)
    return tuple(
        LayerConfig(
            mixer="linear_attention" if is_linear[index] else "attention",
            window=windows[index],
            mlp="sparse" if index in sparse_layers else "dense",
        )
        for index in range(num_layers)
    )


def read_linear_attention(text: Mapping[str, Any]) -> LinearAttentionConfig:
    """Returns the sizes of a hybrid model's linear attention."""
    num_key_heads = read_size(text, "linear_num_key_heads")
    num_value_heads = read_size(text, "linear_num_value_heads")
    if num_value_heads % num_key_heads:
        raise ValueError(
            f"linear_num_value_heads ({num_value_heads}) is no multiple of "
            f"linear_num_key_heads ({num_key_heads})"
        )
    return LinearAttentionConfig(
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        key_head_dim=read_size(text, "linear_key_head_dim"),
        value_head_dim=read_size(text, "linear_value_head_dim"),
        conv_kernel_size=read_size(text, "linear_conv_kernel_dim"),
    )


def _read_linear_layers(text: Mapping[str, Any], num_layers: int) -> list[bool]:
    """Returns whether each layer of a hybrid model has linear attention."""
    if text["layer_types"] is None:
        key = "full_attention_interval"
        interval = read_size(text, key)
        is_linear = [(index + 1) % interval != 0 for index in range(num_layers)]
    else:
        key = "layer_types"
        layer_types = _read_layer_types(text, num_layers, choices=(_FULL, _LINEAR))
        is_linear = [layer_type == _LINEAR for layer_type in layer_types]
    if all(is_linear):
        raise ValueError(
            f"{key} gives {_FULL} to none of num_hidden_layers ({num_layers}), "
            "but Turnout needs at least one such layer"
        )
    return is_linear


def _read_windows(
    text: Mapping[str, Any], family: Family, num_layers: int, max_length: int
) -> tuple[int | None, ...]:
    """Returns each layer's sliding window, or None for a layer with full attention."""
    if family.sliding_layers == "none":
        _refuse_cache_windows(text, num_layers, max_length)
        return (None,) * num_layers
    if family.sliding_layers == "all":
        return (_read_common_window(text, num_layers, max_length),) * num_layers

    window = text["sliding_window"]
    if family.sliding_layers == "even":
        is_sliding = [index % 2 == 0 for index in range(num_layers)]
    elif read_flag(text, "use_sliding_window") and window is not None:
        first_sliding = validation.integer("max_window_layers", text["max_window_layers"])
        is_sliding = [index >= first_sliding for index in range(num_layers)]
    else:
        is_sliding = [False] * num_layers
        window = None
    if text["layer_types"] is not None:
        is_sliding = _read_sliding_layers(text, num_layers)

    if not any(is_sliding):
        return (None,) * num_layers
    if window is None:
        raise ValueError(
            f"layer_types has {_SLIDING}, but sliding_window is null or use_sliding_window is off"
        )
    window = validation.integer("sliding_window", window, low=1)
    return tuple(window if layer_slides else None for layer_slides in is_sliding)


def _read_common_window(text: Mapping[str, Any], num_layers: int, max_length: int) -> int | None:
    """Returns the window of a family in which `use_sliding_window` applies to every layer."""
    if not read_flag(text, "use_sliding_window") or text["sliding_window"] is None:
        _refuse_cache_windows({**text, "sliding_window": None}, num_layers, max_length)
        return None
    if text["layer_types"] is not None and not all(_read_sliding_layers(text, num_layers)):
        raise ValueError(
            f"layer_types has {_FULL}, but use_sliding_window applies to every layer of this "
            "architecture"
        )
    return validation.integer("sliding_window", text["sliding_window"], low=1)


def _read_sliding_layers(text: Mapping[str, Any], num_layers: int) -> list[bool]:
    """Returns whether `layer_types` gives each layer a sliding window."""
    layer_types = _read_layer_types(text, num_layers, choices=(_FULL, _SLIDING, "attention"))
    return [layer_type == _SLIDING for layer_type in layer_types]


def _read_layer_types(
    text: Mapping[str, Any], num_layers: int, choices: tuple[str, ...]
) -> list[str]:
    """Returns `layer_types`, which must have one of the choices for each layer."""
    layer_types = text["layer_types"]
    if not isinstance(layer_types, list) or len(layer_types) != num_layers:
        raise ValueError(
            f"layer_types must list one type for each of num_hidden_layers ({num_layers})"
        )
    for layer_type in layer_types:
        validation.one_of("layer_types: layer type", layer_type, choices)
    return layer_types


def _refuse_cache_windows(text: Mapping[str, Any], num_layers: int, max_length: int) -> None:
    """Refuses a window for a family whose attention has none.

    transformers would attend to the whole prompt and then decode from a cache that has dropped
    all but the window, which is neither of the two models that the config could mean.
    """
    if text["layer_types"] is not None:
        if any(_read_sliding_layers(text, num_layers)):
            raise ValueError(
                f"layer_types has {_SLIDING}, but this architecture has no sliding_window"
            )
        return
    for key in ("sliding_window", "attention_chunk_size"):
        if text[key] is not None and validation.integer(key, text[key]) < max_length:
            raise ValueError(
                f"{key} is {text[key]}, but this architecture has only full attention; "
                "remove the key"
            )
