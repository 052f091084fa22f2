"""Describes a model for people, from the key `model` of `turnout explain --json`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

Json = Mapping[str, Any]


def describe_model(model: Json) -> str:
    """Returns a model's name, architecture, precision and size."""
    precision = model["dtype"]
    if model["quantization"]:
        precision += f", quantization {model['quantization']}"
    elif model["weight_dtype"] != model["dtype"]:
        precision += f" on {model['weight_dtype']} weights"
    size = f"{model['weight_bytes'] / 2**30:.1f} GiB"
    if model["tensor_parallel_size"] > 1:
        size += f" on each of {model['tensor_parallel_size']} ranks"
    return f"{model['name']} ({model['architecture']}, {precision}; {size})"


def describe_quantization(model: Json) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each thing that is quantized, and none for a 16-bit model."""
    formats = model["formats"]
    quantized = [layer_format for layer_format in formats if layer_format["quantized"]]
    if quantized:
        for text, roles in _roles_by_text(formats, _describe_weights).items():
            yield "Weights", f"{text}: {roles}"

    activations = _roles_by_text(quantized, partial(_describe_activations, dtype=model["dtype"]))
    for text, roles in activations.items():
        yield "Activations", f"{text}: {roles}" if len(activations) > 1 else text

    if quantized or model["kv_cache_dtype"] != model["dtype"]:
        yield "KV cache", model["kv_cache_dtype"]


def describe_state(model: Json) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for a hybrid model's recurrent state, and none for other models."""
    if model["recurrent_state_bytes"]:
        size = f"{model['recurrent_state_bytes'] / 2**20:.1f} MiB"
        where = ", on each rank" if model["tensor_parallel_size"] > 1 else ""
        yield "State", f"{size} of recurrent state for each sequence and each snapshot{where}"


def _roles_by_text(formats: Iterable[Json], describe: Callable[[Json], str]) -> dict[str, str]:
    """Returns each description that the formats get, with a comma list of the roles it fits."""
    roles_by_text: dict[str, list[str]] = {}
    for layer_format in formats:
        roles_by_text.setdefault(describe(layer_format), []).extend(layer_format["roles"])
    return {text: ", ".join(dict.fromkeys(roles)) for text, roles in roles_by_text.items()}


def _describe_weights(layer_format: Json) -> str:
    if not layer_format["quantized"]:
        return str(layer_format["weight_type"])
    rows = layer_format["block_rows"]
    group_size = layer_format["group_size"]
    if rows is None:
        unit = "tensor"
    elif group_size is None:
        unit = "output channel"
    elif rows == 1:
        unit = f"group of {group_size}"
    else:
        unit = f"block of {rows}×{group_size}"
    factors = "a scale and a zero point" if layer_format["zero_points"] else "a scale"
    return f"{layer_format['weight_type']}, with {factors} for each {unit}"


def _describe_activations(layer_format: Json, dtype: str) -> str:
    code_type = layer_format["activation_type"]
    min_tokens = layer_format["activation_min_tokens"]
    if code_type is None:
        return dtype
    if min_tokens is None:
        return f"{dtype}; the format's {code_type} activations are not used here"
    group_size = layer_format["activation_group_size"]
    unit = f"group of {group_size}" if group_size else "token"
    return (
        f"{dtype} in steps of up to {min_tokens - 1} tokens; "
        f"beyond that {code_type}, with a scale for each {unit}"
    )
