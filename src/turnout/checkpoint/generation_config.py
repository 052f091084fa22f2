"""Reads a checkpoint's generation_config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.generation import (
    HONOURED_KEYS,
    SAMPLING_KEYS,
    BannedTokens,
    GenerationConfig,
    check_generation_setting,
    check_token_ids,
)

_FILE_NAME = "generation_config.json"

# The keys that shape sampling in transformers and that Turnout does not apply, each with the value
# that switches it off. Any other value gets a warning.
UNAPPLIED_KEYS = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "token_healing": 0,
    "top_h": None,
    "max_time": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "dola_layers": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "constraints": None,
    "watermarking_config": None,
}

logger = logging.getLogger(__name__)


def read_generation_config(
    files: ModelFiles,
    tokenizer_eos: int | None,
    source: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> GenerationConfig:
    """Reads generation_config.json, or config.json where there is none, as transformers does.

    A `source` of "vllm" keeps only the end-of-sequence tokens. `overrides` replace the file's keys.
    """
    model_config = _flatten(files.json("config.json"))
    if (files.folder / _FILE_NAME).is_file():
        file_name = _FILE_NAME
        stored = _without_nulls(files.json(_FILE_NAME))
    else:
        file_name = "config.json"
        stored = model_config

    eos_token_ids = _eos_token_ids(stored.get("eos_token_id")) | _eos_token_ids(tokenizer_eos)
    if not eos_token_ids:
        # The id in config.json is often a stale default, so it is the last resort.
        eos_token_ids = _eos_token_ids(model_config.get("eos_token_id"))

    settings = {}
    if source == "auto":
        _warn_of_unapplied_keys(stored, file_name)
        settings = _valid_settings(stored, file_name)
    overrides = _without_nulls(overrides or {})
    return GenerationConfig(
        eos_token_ids=eos_token_ids,
        sampling_defaults=_sampling_defaults(settings) | _sampling_defaults(overrides),
        banned=BannedTokens.from_settings(settings | overrides, eos_token_ids),
    )


def _warn_of_unapplied_keys(stored: Mapping[str, Any], file_name: str) -> None:
    keys = [key for key, off in UNAPPLIED_KEYS.items() if stored.get(key, off) not in (off, [], {})]
    if keys:
        logger.warning(
            "%s sets %s, which Turnout does not apply", file_name, validation.listed(keys)
        )


def _valid_settings(stored: Mapping[str, Any], file_name: str) -> dict[str, Any]:
    """Returns the keys that Turnout honours, without those whose values are bad.

    A bad value gets only a warning: the model is still good, and no request may need that default.
    """
    settings = {}
    for key in HONOURED_KEYS:
        if key not in stored:
            continue
        try:
            check_generation_setting(key, stored[key])
        except ValueError as error:
            logger.warning("ignoring a value of %s: %s", file_name, error)
        else:
            settings[key] = stored[key]
    return settings


def _sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a generation config's keys into arguments of SamplingParams."""
    defaults = {name: settings[key] for key, name in SAMPLING_KEYS.items() if key in settings}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    elif settings.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    return defaults


def _eos_token_ids(value: object) -> frozenset[int]:
    """Returns the ids in an `eos_token_id`, which is one id, a list of them or None."""
    if value is None:
        return frozenset()
    token_ids = value if isinstance(value, list) else [value]
    return frozenset(check_token_ids("eos_token_id", token_ids))


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of config.json together with the decoder's. The outer ones win."""
    values = _without_nulls(config)
    for section in ("thinker_config", "text_config"):
        values = _without_nulls(values.get(section, {})) | values
    return values


def _without_nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
