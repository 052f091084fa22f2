"""What the engine reports about a request, in tokens."""

from dataclasses import dataclass
from typing import NamedTuple

NOT_FINITE = "the model's logits are not finite: its weights are damaged, or it needs dtype bfloat16 or float32"


class TokenLogprobs(NamedTuple):
    """A token's log-probability and rank (from 1), and the likeliest tokens at its place, best first."""

    token_id: int
    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class TokenEvent:
    """One more token of a request's completion number `index`."""

    request_id: str
    index: int
    token_id: int | None  # None where max_tokens is 0, and at an error
    scored: TokenLogprobs | None = None
    finish_reason: str | None = (
        None  # "stop" at a stop token, "length", or "error" if no token could be chosen
    )
    stop_token_id: int | None = (
        None  # the one of `stop_token_ids` that ended it; None at end-of-sequence
    )
    # Set on the first event of completion 0 only. The prompt's first token has no score, so it has no entry.
    prompt_scores: list[TokenLogprobs] | None = None
    num_cached_tokens: int | None = None
    scheduled_at: float | None = None  # when it left the queue, by time.monotonic
