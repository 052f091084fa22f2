"""Checks a request against an engine's limits, so that a bad one cannot affect any other."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from turnout.config.generation import BannedTokens
from turnout.config.sampling import SamplingParams
from turnout.errors import InputError
from turnout.prompts.context_length import ContextLength, OnOverflow
from turnout.prompts.prompt import Prompt


@dataclass(frozen=True, kw_only=True)
class RequestValidator:
    """The limits and defaults that one engine applies to every request.

    It holds no tensors, so the server's HTTP process checks requests with a copy of it.
    """

    vocab_size: int
    eos_token_ids: frozenset[int]
    context_length: ContextLength
    max_logprobs: int
    seed: int  # from which requests that bring no seed get theirs
    banned: BannedTokens = field(default_factory=BannedTokens)

    def check(
        self, prompt: Prompt, params: SamplingParams, on_overflow: OnOverflow = "clamp"
    ) -> None:
        """Raises InputError if the request cannot run.

        `on_overflow` says what happens to a `max_tokens` that does not fit in the context.
        """
        self.context_length.check_reply(len(prompt.token_ids), params, on_overflow)
        self._check_logprobs("logprobs", params.logprobs)
        self._check_logprobs("prompt_logprobs", params.prompt_logprobs)
        self._check_token_ids("stop_token_ids", params.stop_token_ids)
        self._check_token_ids("allowed_token_ids", params.allowed_token_ids)
        self._check_token_ids("logprob_token_ids", params.logprob_token_ids)
        self._check_token_ids("logit_bias", params.logit_bias)
        if params.min_tokens:
            self._check_min_tokens(params)

    def stop_token_ids(self, params: SamplingParams) -> frozenset[int]:
        """Returns the tokens that end a completion of this request."""
        requested = frozenset(params.stop_token_ids or ())
        return requested if params.ignore_eos else requested | self.eos_token_ids

    def _check_logprobs(self, name: str, count: int | None) -> None:
        if count is not None and count > self.max_logprobs:
            raise InputError(
                f"{name} is {count}, more than the engine's max_logprobs of {self.max_logprobs}"
            )

    def _check_token_ids(self, name: str, token_ids: Iterable[int] | None) -> None:
        largest = max(token_ids or (), default=0)
        if largest >= self.vocab_size:
            raise InputError(
                f"{name} has the token id {largest}, outside the vocabulary of {self.vocab_size}"
            )

    def _check_min_tokens(self, params: SamplingParams) -> None:
        """Raises InputError if masking the stop tokens would leave no token to choose."""
        stop_token_ids = self.stop_token_ids(params)
        allowed = params.allowed_token_ids or range(self.vocab_size)
        if all(token_id in stop_token_ids for token_id in allowed):
            which = "one of allowed_token_ids" if params.allowed_token_ids else "token"
            raise InputError(f"min_tokens cannot be met: every {which} is a stop token")
