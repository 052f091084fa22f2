"""What `LLM.generate` and `LLM.chat` return, with vLLM's names."""

from dataclasses import dataclass, field


@dataclass
class Logprob:
    """A token's log-probability at one position."""

    logprob: float
    rank: int | None = None  # 1 is the likeliest token
    decoded_token: str | None = None  # None with detokenize=False


@dataclass
class ToolCall:
    """A call of a tool that the model has written."""

    name: str
    arguments: str  # as the model wrote them: usually JSON, but not checked


@dataclass
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str  # the answer, without the reasoning and tool calls
    token_ids: list[int]
    cumulative_logprob: float | None
    # For each token: its own entry first, then those of the likeliest tokens at its position.
    logprobs: list[dict[int, Logprob]] | None
    # "stop", "length", or "error" if no token could be chosen, as when the logits are not finite.
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # the stop token or stop string; None at end-of-sequence
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int = 0  # of `token_ids`, without the markers around the reasoning

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestStateStats:
    """When a request passed each stage. The fields that end in `_ts` are by `time.monotonic`."""

    num_generation_tokens: int = 0  # of all its completions
    num_preemptions: int = 0
    arrival_time: float = 0.0  # by `time.time`
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0  # when it first left the queue
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # the seconds from its arrival to its first token
    is_corrupted: bool = False  # the logits were not finite


@dataclass
class RequestOutput:
    """A prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    # Nothing predicts the first token, so its entry is None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None = None
    metrics: RequestStateStats | None = field(default=None, compare=False)  # set by `LLM`
