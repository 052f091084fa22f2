"""How one request's tokens are chosen, and when it ends."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from turnout import validation
from turnout.config.structured import StructuredOutputsParams
from turnout.errors import InputError

MAX_N = 1024


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling settings, with vLLM's names and defaults. A bad value raises ValueError."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    seed: int | None = None  # -1 is None, as in vLLM
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    max_tokens: int | None = 16  # None runs until the context is full
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        self._check_choice()
        self._check_ending()
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                validation.integer(name, getattr(self, name), 0)
        for name in (
            "ignore_eos",
            "include_stop_str_in_output",
            "detokenize",
            "skip_special_tokens",
        ):
            validation.boolean(name, getattr(self, name))
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                raise InputError("structured_outputs must be a StructuredOutputsParams")
            self.structured_outputs = replace(self.structured_outputs)

    def clone(self) -> "SamplingParams":
        """An independent copy, checked again: fields may have been assigned since the last check."""
        return replace(self)

    def _check_choice(self) -> None:
        validation.integer("n", self.n, 1, MAX_N)
        validation.number("temperature", self.temperature, 0)
        validation.positive("top_p", self.top_p, 1)
        validation.integer("top_k", self.top_k, -1)
        validation.number("min_p", self.min_p, 0, 1)
        validation.number("presence_penalty", self.presence_penalty, -2, 2)
        validation.number("frequency_penalty", self.frequency_penalty, -2, 2)
        validation.number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.seed is not None and validation.integer("seed", self.seed) == -1:
            self.seed = None
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise InputError("logit_bias must map token ids to numbers")
            self.logit_bias = {
                validation.integer("a key of logit_bias", token, 0): validation.number(
                    "logit_bias", bias, -100, 100
                )
                for token, bias in self.logit_bias.items()
            }
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InputError("allowed_token_ids must not be empty")

    def _check_ending(self) -> None:
        validation.integer("min_tokens", self.min_tokens, 0)
        if (
            self.max_tokens is not None
            and validation.integer("max_tokens", self.max_tokens, 0) < self.min_tokens
        ):
            raise InputError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})"
            )
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        self.stop = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError("stop must be a non-empty string or a list of them")
        if self.stop and not self.detokenize:
            raise InputError("stop strings need detokenize=True")


def _listed(name: str, values: object) -> list[Any]:
    if values is not None and not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {values!r}")
    return [] if values is None else list(values)


def _token_ids(name: str, values: object) -> list[int]:
    return [validation.integer(f"each of {name}", token, 0) for token in _listed(name, values)]
