"""Reads the values in a `quantization_config` that several formats have."""

import json
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from turnout import validation
from turnout.layers.quantization.scheme import LayerName


def supported(config: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """Returns a key's value, or raises ValueError if it is not allowed.

    A key that is absent is None, and strings are in lower case.
    """
    value = config.get(key)
    if isinstance(value, str):
        value = value.lower()
    if value in allowed:
        return value
    quoted = json.dumps(config.get(key))[: validation.MAX_REPR_LENGTH]
    choices = [json.dumps(choice) for choice in allowed if choice is not None] or ["null"]
    raise ValueError(
        f"{key} is {quoted}, but Turnout supports only {validation.listed(choices, 'or')}"
    )


def refuse_gptqmodel_extensions(config: Mapping[str, Any]) -> None:
    """Raises ValueError for what GPTQModel can add to the GPTQ and AWQ checkpoints it writes."""
    supported(config, "pack_dtype", "int32", None)
    supported(config, "adapter", None, {})
    supported(config, "rotation", None)


def read_group_size(config: Mapping[str, Any]) -> int | None:
    """Returns `group_size`, or None for -1, which means a whole row."""
    size = config.get("group_size")
    return None if size == -1 else validation.integer("group_size", size, low=1)


def read_block(config: Mapping[str, Any], key: str) -> tuple[int, int]:
    """Returns the outputs and the inputs of a block."""
    block = config.get(key)
    if not isinstance(block, list) or len(block) != 2:
        raise ValueError(f"{key} must be a list of two sizes, not {validation.short_repr(block)}")
    return validation.integer(key, block[0], low=1), validation.integer(key, block[1], low=1)


def read_names(config: Mapping[str, Any], *keys: str) -> list[str]:
    """Returns the layers' names or patterns in the lists under these keys."""
    names = []
    for key in keys:
        listed = config.get(key) or []
        if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
            raise ValueError(f"{key} must be a list of names, not {validation.short_repr(listed)}")
        names += listed
    return names


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Returns a config's regular expression, or raises ValueError."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error


def matches(layer: LayerName, pattern: re.Pattern[str]) -> bool:
    """Returns whether a regular expression matches the start of a layer's name."""
    return any(map(pattern.match, layer.spellings))


def is_listed(layer: LayerName, names: Sequence[str]) -> bool:
    """Returns whether a list names a layer or a module around it, perhaps with wildcards."""
    dotted = [f".{spelling}." for spelling in layer.spellings]
    joined = " ".join(dotted)
    for name in names:
        if f".{name.strip('.')}." in joined:
            return True
        if "*" in name and any(fnmatchcase(spelling, f"*.{name}.*") for spelling in dotted):
            return True
    return False
