"""What `LLM.generate` and `LLM.chat` return, with vLLM's names."""

from dataclasses import dataclass, field


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # 1 is the likeliest token
    decoded_token: str | None = None  # None with detokenize=False


@dataclass
class ToolCall:
    name: str
    arguments: str  # as the model wrote them: usually JSON, but not checked


@dataclass
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str  # the answer, without the reasoning and tool calls
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: (
        list[dict[int, Logprob]] | None
    )  # for each token: itself first, then the likeliest at its place
    finish_reason: str | None = (
        None  # "stop", "length", or "error" if the logits were not finite or a grammar failed
    )
    stop_reason: int | str | None = None  # the stop token or stop string; None at end-of-sequence
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: (
        list[dict[int, Logprob] | None] | None
    )  # nothing predicts the first token, so its entry is None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None = None
