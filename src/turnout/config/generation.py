"""What a checkpoint says about generating: its end-of-sequence tokens, and the sampling that it recommends."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout.config import checks
from turnout.config.files import ModelFiles
from turnout.config.sampling import SamplingParams

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerationConfig:
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # arguments of SamplingParams


def read_generation_config(files: ModelFiles) -> GenerationConfig:
    config = _given(files.json("config.json"))
    config |= _given(config.get("thinker_config") or {})
    config |= _given(config.get("text_config") or {})
    generation = _given(files.json("generation_config.json"))
    eos_token_ids = _read_token_ids(config.get("eos_token_id")) | _read_token_ids(generation.get("eos_token_id"))
    return GenerationConfig(eos_token_ids, _read_sampling_defaults(generation))


def _given(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _read_token_ids(value: object) -> frozenset[int]:
    values = value if isinstance(value, list) else [] if value is None else [value]
    return frozenset(checks.integer("eos_token_id", token, 0) for token in values)


def _read_sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: generation[name] for name in names if name in generation}
    if "max_new_tokens" in generation:
        defaults["max_tokens"] = generation["max_new_tokens"]
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    elif generation.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    for name, value in list(defaults.items()):
        try:
            SamplingParams(**{name: value})
        except ValueError as error:  # the model is still good, and a request may never use the default
            logger.warning("ignoring a value of generation_config.json: %s", error)
            del defaults[name]
    return defaults
