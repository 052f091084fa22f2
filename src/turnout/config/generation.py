"""A model's generation config: how replies end, which tokens they never hold, and how to sample.

The keys are those of transformers' generation_config.json. The user's `override_generation_config`
has the same keys, so both are checked here. `checkpoint/generation_config.py` reads the file.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout import validation
from turnout.config.sampling import SamplingParams

# The keys that become defaults of SamplingParams, with their names there.
SAMPLING_KEYS = {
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
HONOURED_KEYS = (*SAMPLING_KEYS, *_BANNING_KEYS, "do_sample")


@dataclass(frozen=True)
class BannedTokens:
    """The tokens that a model never writes."""

    words: tuple[tuple[int, ...], ...] = ()  # sequences of token ids, most often of one
    at_start: frozenset[int] = frozenset()  # banned only as a reply's first token

    @classmethod
    def from_settings(
        cls, settings: Mapping[str, Any], eos_token_ids: frozenset[int] = frozenset()
    ) -> "BannedTokens":
        """Collects the bans from a generation config's keys. A bad value raises ValueError."""
        suppressed = check_token_ids("suppress_tokens", settings.get("suppress_tokens", []))
        at_start = check_token_ids(
            "begin_suppress_tokens", settings.get("begin_suppress_tokens", [])
        )
        words: list[tuple[int, ...]] = [(token_id,) for token_id in suppressed]
        for entry in _check_list("bad_words_ids", settings.get("bad_words_ids", [])):
            word = check_token_ids("bad_words_ids", entry)
            # As in transformers, a bad word cannot ban the end of a reply.
            is_eos = len(word) == 1 and word[0] in eos_token_ids
            if word and not is_eos:
                words.append(word)
        return cls(tuple(words), frozenset(at_start))

    def __bool__(self) -> bool:
        return bool(self.words or self.at_start)


@dataclass(frozen=True)
class GenerationConfig:
    """What a model's files and the user's overrides set for every request."""

    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # arguments of SamplingParams
    banned: BannedTokens


def check_generation_overrides(overrides: Mapping[str, Any]) -> None:
    """Raises ValueError for an entry of `override_generation_config` that cannot be honoured."""
    for key, value in overrides.items():
        validation.one_of("the override_generation_config key", key, HONOURED_KEYS)
        if value is not None:
            check_generation_setting(key, value)


def check_generation_setting(key: str, value: Any) -> None:
    """Raises ValueError for a bad value of one of the `HONOURED_KEYS`."""
    if key in SAMPLING_KEYS:
        SamplingParams(**{SAMPLING_KEYS[key]: value})
    elif key in _BANNING_KEYS:
        BannedTokens.from_settings({key: value})
    else:
        validation.boolean(key, value)


def check_token_ids(name: str, value: object) -> tuple[int, ...]:
    """Returns a list of token ids as a tuple, or raises ValueError."""
    return tuple(validation.integer(name, token_id, low=0) for token_id in _check_list(name, value))


def _check_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must hold lists of token ids, not {type(value).__name__}")
    return list(value)
