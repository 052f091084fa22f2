"""What the engine core reports: each completion's new tokens, and the scheduler's load."""

from dataclasses import dataclass
from typing import NamedTuple

NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged, "
    "or it needs dtype bfloat16 or float32"
)


class TokenLogprobs(NamedTuple):
    """A token's log-probability and rank (from 1), and the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]
    requested: dict[int, float] | None = None  # those of the request's `logprob_token_ids`


@dataclass(slots=True)
class TokenEvent:
    """The tokens that one step has added to completion number `index` of a request."""

    request_id: str
    index: int
    token_ids: list[int]  # empty where max_tokens is 0, and at an error
    logprobs: list[TokenLogprobs] | None = None  # one for each token, if they were asked for
    # "stop" if the last token is a stop token, "length", or "error" if no token could be chosen.
    finish_reason: str | None = None
    stop_token_id: int | None = None  # the one of `stop_token_ids`; None at end-of-sequence

    # The rest are set on the first event of completion 0 only.
    prompt_logprobs: list[TokenLogprobs] | None = None  # from the prompt's second token on
    num_cached_tokens: int | None = None
    scheduled_at: float | None = None  # when it left the queue, by time.monotonic


class SchedulerStats(NamedTuple):
    """The engine's load after a step."""

    num_running: int
    num_waiting: int
    kv_cache_usage: float  # from 0 to 1
    num_preemptions: int  # since the engine was last reset
