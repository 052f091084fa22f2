"""How one request's tokens are chosen, and when it ends."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from turnout import validation
from turnout.config.settings import check_settings, setting
from turnout.config.structured import StructuredOutputsParams
from turnout.errors import InputError

MAX_N = 1024
MAX_BAD_WORDS = 128
MAX_BAD_WORD_LENGTH = 256  # in characters
MAX_LOGPROB_TOKEN_IDS = 256
# A request's priority is a 32-bit integer, as in vLLM.
MIN_PRIORITY = -(2**31)
MAX_PRIORITY = 2**31 - 1


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling settings, with vLLM's names and defaults. A bad value raises ValueError."""

    n: int = setting(1, minimum=1, maximum=MAX_N)
    temperature: float = setting(1.0, minimum=0)  # 0 is greedy.
    top_p: float = setting(1.0, positive=True, maximum=1)
    top_k: int = setting(0, minimum=-1)  # 0 or -1 keeps every token.
    min_p: float = setting(0.0, minimum=0, maximum=1)
    seed: int | None = setting(None)  # -1 is None, as in vLLM.
    presence_penalty: float = setting(0.0, minimum=-2, maximum=2)
    frequency_penalty: float = setting(0.0, minimum=-2, maximum=2)
    repetition_penalty: float = setting(1.0, minimum=0.001, maximum=1000)
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = setting(16, minimum=0)  # None runs until the context is full.
    min_tokens: int = setting(0, minimum=0)
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = setting(False)
    include_stop_str_in_output: bool = setting(False)
    logprobs: int | None = setting(None, minimum=0)
    logprob_token_ids: list[int] | None = None  # are reported in place of the likeliest tokens
    prompt_logprobs: int | None = setting(None, minimum=0)
    detokenize: bool = setting(True)
    skip_special_tokens: bool = setting(True)
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = setting(None, minimum=-1)  # -1 is None, as in vLLM.

    def __post_init__(self) -> None:
        check_settings(self)
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})"
            )

        # The containers are copied as they are checked, so the caller's cannot change them later.
        if self.logit_bias is not None:
            self.logit_bias = _check_logit_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _check_token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InputError("allowed_token_ids must not be empty")
        self.bad_words = _check_bad_words(self.bad_words)
        self.logprob_token_ids = _check_logprob_token_ids(self.logprob_token_ids, self.logprobs)
        if self.logprob_token_ids:
            self.logprobs = 0
        self.stop_token_ids = _check_token_ids("stop_token_ids", self.stop_token_ids)
        self.stop = _check_stop_strings(self.stop)
        if self.stop and not self.detokenize:
            raise InputError("stop strings need detokenize=True")
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                raise InputError("structured_outputs must be a StructuredOutputsParams")
            self.structured_outputs = replace(self.structured_outputs)

    def clone(self) -> "SamplingParams":
        """Returns an independent copy. It is checked again, since fields may have been assigned."""
        return replace(self)


def _check_logit_bias(logit_bias: object) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise InputError("logit_bias must map token ids to numbers")
    checked = {}
    for key, bias in logit_bias.items():
        token_id = validation.integer("a key of logit_bias", key, low=0)
        checked[token_id] = validation.number("logit_bias", bias, low=-100, high=100)
    return checked


def _check_bad_words(bad_words: object) -> list[str]:
    """Returns the distinct words."""
    words = _as_list("bad_words", bad_words)
    if isinstance(bad_words, str) or not all(isinstance(word, str) and word for word in words):
        raise InputError("bad_words must be a list of non-empty strings")
    words = list(dict.fromkeys(words))
    if len(words) > MAX_BAD_WORDS:
        raise InputError(f"bad_words has {len(words)} words, but the most is {MAX_BAD_WORDS}")
    if any(len(word) > MAX_BAD_WORD_LENGTH for word in words):
        raise InputError(f"each of bad_words may have at most {MAX_BAD_WORD_LENGTH} characters")
    return words


def _check_logprob_token_ids(values: object, logprobs: int | None) -> list[int] | None:
    """Returns the token ids, or None if there are none. vLLM lets `logprobs` be their count."""
    token_ids = _check_token_ids("logprob_token_ids", values)
    if len(token_ids) > MAX_LOGPROB_TOKEN_IDS:
        raise InputError(
            f"logprob_token_ids has {len(token_ids)} ids, but the most is {MAX_LOGPROB_TOKEN_IDS}"
        )
    if token_ids and logprobs not in (None, 0, len(token_ids)):
        raise InputError(
            f"logprob_token_ids replaces the likeliest tokens, so logprobs cannot be {logprobs}"
        )
    return token_ids or None


def _check_stop_strings(stop: object) -> list[str]:
    stop_strings = [stop] if isinstance(stop, str) else _as_list("stop", stop)
    if not all(isinstance(text, str) and text for text in stop_strings):
        raise InputError("stop must be a non-empty string or a list of them")
    return stop_strings


def _check_token_ids(name: str, values: object) -> list[int]:
    return [validation.integer(f"each of {name}", value, low=0) for value in _as_list(name, values)]


def _as_list(name: str, values: object) -> list[Any]:
    """Returns an iterable's items, and an empty list for None."""
    if values is None:
        return []
    if not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {values!r}")
    return list(values)
