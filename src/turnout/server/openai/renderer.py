"""The envelope that OpenAI's chat and completion responses share: choices, usage and SSE lines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from turnout.outputs.processor import CompletionUpdate
from turnout.server.encoding import encode_json, sse_event
from turnout.server.errors import ApiError
from turnout.server.openai import protocol
from turnout.server.output_collector import CompletionState
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel

_DONE = b"data: [DONE]\n\n"


class OpenAIRenderer(ABC):
    """A `Renderer` that writes the envelope, and leaves the entries of `choices` to a subclass."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, request: protocol.GenerationRequest) -> None:
        self.model = model
        self.request = request
        self._stream_options = request.stream_options or protocol.StreamOptions()
        self._first_chunk_fields: Json = {}
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{request.request_id}",
            "object": self.chunk_object if request.stream else self.response_object,
            "created": int(time.time()),
            "model": model.name,
        }
        if self._stream_options.include_usage:
            self._envelope["usage"] = None

    def start(self, completions: Sequence[CompletionState]) -> bytes:
        """Returns nothing, as this API has no opening event."""
        self._first_chunk_fields = self.prompt_fields(completions[0])
        return b""

    def delta(self, completion: CompletionState, update: CompletionUpdate) -> bytes:
        events = b""
        for choice in self.chunk_choices(completion, update):
            chunk = {**self._envelope, "choices": [choice]}
            if self._stream_options.continuous_usage_stats:
                num_prompt_tokens = len(completion.request.prompt.token_ids)
                chunk["usage"] = _token_counts(num_prompt_tokens, update.token_range.stop)
            if self._first_chunk_fields:
                chunk |= self._first_chunk_fields
                self._first_chunk_fields = {}
            events += sse_event(chunk)
        return events

    def finish(self, completions: Sequence[CompletionState]) -> bytes:
        if not self._stream_options.include_usage:
            return _DONE
        chunk = {**self._envelope, "choices": [], "usage": _usage(completions)}
        return sse_event(chunk) + _DONE

    def error(self, error: ApiError) -> bytes:
        return sse_event(error.as_json()) + _DONE

    def collect(self, completion: CompletionState, update: CompletionUpdate) -> None:  # noqa: B027
        """Notes nothing, because the finished output has all that a choice needs."""

    def whole(self, completions: Sequence[CompletionState]) -> bytes:
        body = {
            **self._envelope,
            "choices": [self.whole_choice(completion) for completion in completions],
            "usage": _usage(completions),
            **self.prompt_fields(completions[0]),
        }
        return encode_json(body)

    @abstractmethod
    def whole_choice(self, completion: CompletionState) -> Json:
        """Returns the choice of a finished completion."""

    @abstractmethod
    def chunk_choices(
        self, completion: CompletionState, update: CompletionUpdate
    ) -> Iterator[Json]:
        """Yields a choice for each chunk of an update, and none if it has nothing to show."""

    def prompt_fields(self, completion: CompletionState) -> Json:
        """Returns the response's fields about the prompt. A stream has them in its first chunk."""
        return {}

    def base_choice(
        self, completion: CompletionState, token_range: range, *, is_last: bool
    ) -> Json:
        """Returns the fields that a choice has in both APIs, for the tokens in `token_range`."""
        output = completion.output
        choice: Json = {"index": completion.index, "logprobs": None, "finish_reason": None}
        if is_last:
            called_tools = output.tool_calls and output.finish_reason == "stop"
            choice["finish_reason"] = "tool_calls" if called_tools else output.finish_reason
            choice["stop_reason"] = output.stop_reason
        if self.request.return_token_ids:
            choice["token_ids"] = output.token_ids[token_range.start : token_range.stop]
        return choice


def _usage(completions: Sequence[CompletionState]) -> Json:
    """Returns the usage of a whole response. A prompt counts once, whatever its `n`."""
    num_prompt_tokens = 0
    num_cached_tokens = 0
    num_completion_tokens = 0
    num_reasoning_tokens = 0
    for completion in completions:
        num_completion_tokens += len(completion.output.token_ids)
        num_reasoning_tokens += completion.output.num_reasoning_tokens
        if completion.output.index == 0:
            num_prompt_tokens += len(completion.request_output.prompt_token_ids)
            num_cached_tokens += completion.request_output.num_cached_tokens or 0
    usage = _token_counts(num_prompt_tokens, num_completion_tokens)
    usage["prompt_tokens_details"] = {"cached_tokens": num_cached_tokens}
    usage["completion_tokens_details"] = {"reasoning_tokens": num_reasoning_tokens}
    return usage


def _token_counts(num_prompt_tokens: int, num_completion_tokens: int) -> Json:
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_completion_tokens,
        "total_tokens": num_prompt_tokens + num_completion_tokens,
    }
