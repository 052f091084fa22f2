"""What a checkpoint's generation config says: how replies end, what they never hold, and how to sample them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.sampling import SamplingParams

GENERATION_CONFIG = "generation_config.json"
# The keys that become defaults of SamplingParams, with their names there.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "skip_special_tokens": "skip_special_tokens",
}
_BANNING_KEYS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
HONOURED_KEYS = (*_SAMPLING_KEYS, *_BANNING_KEYS, "do_sample")
# transformers' keys that shape sampling and that Turnout does not apply, with the value that switches each off.
UNAPPLIED_KEYS = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    **dict.fromkeys(
        ("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(
        ("top_h", "max_time", "sequence_bias", "exponential_decay_length_penalty", "dola_layers")
    ),
    **dict.fromkeys(
        ("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")
    ),
    "watermarking_config": None,
}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BannedTokens:
    """What the model never writes."""

    words: tuple[tuple[int, ...], ...] = ()  # sequences of token ids, most often of one
    at_start: frozenset[int] = frozenset()  # as a reply's first token

    def __bool__(self) -> bool:
        return bool(self.words or self.at_start)


@dataclass(frozen=True)
class GenerationConfig:
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # arguments of SamplingParams
    banned: BannedTokens


def read_generation_config(
    files: ModelFiles,
    tokenizer_eos: int | None,
    source: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> GenerationConfig:
    """Reads generation_config.json, or config.json where there is none, as transformers does.

    A `source` of "vllm" keeps only the end-of-sequence tokens. `overrides` replace the file's keys.
    """
    has_own_file = (files.folder / GENERATION_CONFIG).is_file()
    name = GENERATION_CONFIG if has_own_file else "config.json"
    fallback = _flattened(files.json("config.json"))
    stored = _without_nulls(files.json(name)) if has_own_file else fallback

    # The id in config.json is often a stale default, so it counts only where nothing else can end a reply.
    eos_token_ids = _eos_token_ids(stored) | _eos_token_ids({"eos_token_id": tokenizer_eos})
    eos_token_ids = eos_token_ids or _eos_token_ids(fallback)

    settings = _usable_settings(stored, name) if source == "auto" else {}
    overrides = _without_nulls(overrides or {})
    defaults = _sampling_defaults(settings) | _sampling_defaults(overrides)
    return GenerationConfig(
        eos_token_ids, defaults, _banned_tokens(settings | overrides, eos_token_ids)
    )


def check_generation_overrides(overrides: Mapping[str, Any]) -> None:
    """Raises ValueError for a key or a value of `override_generation_config` that cannot be honoured."""
    for key, value in overrides.items():
        validation.one_of("the override_generation_config key", key, HONOURED_KEYS)
        if value is not None:
            _check_setting(key, value)


def _usable_settings(stored: Mapping[str, Any], file_name: str) -> dict[str, Any]:
    """Returns the keys that Turnout honours, and names those that would shape sampling in transformers."""
    unapplied = [
        key for key, off in UNAPPLIED_KEYS.items() if stored.get(key, off) not in (off, [], {})
    ]
    if unapplied:
        logger.warning(
            "%s sets %s, which Turnout does not apply", file_name, validation.listed(unapplied)
        )
    settings = {}
    for key in HONOURED_KEYS:
        if key not in stored:
            continue
        try:
            _check_setting(key, stored[key])
        except (
            ValueError
        ) as error:  # the model is still good, and a request may never use the default
            logger.warning("ignoring a value of %s: %s", file_name, error)
        else:
            settings[key] = stored[key]
    return settings


def _check_setting(key: str, value: Any) -> None:
    if key in _SAMPLING_KEYS:
        SamplingParams(**{_SAMPLING_KEYS[key]: value})
    elif key == "do_sample":
        validation.boolean(key, value)
    else:
        _banned_tokens({key: value}, frozenset())


def _sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: settings[key] for key, name in _SAMPLING_KEYS.items() if key in settings}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    elif settings.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    return defaults


def _banned_tokens(settings: Mapping[str, Any], eos_token_ids: frozenset[int]) -> BannedTokens:
    suppressed = _token_ids("suppress_tokens", settings.get("suppress_tokens", []))
    at_start = _token_ids("begin_suppress_tokens", settings.get("begin_suppress_tokens", []))
    listed_words = _list("bad_words_ids", settings.get("bad_words_ids", []))
    bad_words = [_token_ids("bad_words_ids", word) for word in listed_words]
    # As in transformers, a bad word cannot ban the end of a reply.
    ends = {(token,) for token in eos_token_ids}
    words = [(token,) for token in suppressed] + [
        word for word in bad_words if word and word not in ends
    ]
    return BannedTokens(tuple(words), frozenset(at_start))


def _eos_token_ids(config: Mapping[str, Any]) -> frozenset[int]:
    value = config.get("eos_token_id")
    if value is None:
        return frozenset()
    return frozenset(_token_ids("eos_token_id", value if isinstance(value, list) else [value]))


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(validation.integer(name, token, 0) for token in _list(name, value))


def _list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must hold lists of token ids, not {type(value).__name__}")
    return list(value)


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of config.json together with those of the decoder's own section. The outer ones win."""
    values = _without_nulls(config)
    for section in ("thinker_config", "text_config"):
        values = _without_nulls(values.get(section, {})) | values
    return values


def _without_nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
