"""The envelope that OpenAI's chat and completion responses share: choices, usage and SSE lines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from turnout.outputs.processor import CompletionUpdate
from turnout.prompts.prompt import Prompt
from turnout.server.encoding import encode_json, sse_event
from turnout.server.errors import ApiError
from turnout.server.openai import protocol
from turnout.server.openai.logprobs import LogprobWriter
from turnout.server.output_collector import CompletionState
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel

# vLLM's clients read these from any whole response, so they are null unless they were asked for.
PROMPT_KEYS = ("prompt_logprobs", "prompt_token_ids")
_DONE = b"data: [DONE]\n\n"


class OpenAIRenderer(ABC):
    """A `Renderer` that writes the envelope, and leaves the entries of `choices` to a subclass."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, request: protocol.GenerationRequest) -> None:
        self.model = model
        self.request = request
        options = request.stream_options or protocol.StreamOptions()
        forces_usage = model.config.enable_force_include_usage
        self._has_usage_chunk = forces_usage or options.include_usage
        self._has_continuous_usage = forces_usage or (
            options.include_usage and options.continuous_usage_stats
        )
        self._first_chunk_fields: Json = {}
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{request.request_id}",
            "object": self.chunk_object if request.stream else self.response_object,
            "created": int(time.time()),
            "model": model.name,
        }
        if self._has_usage_chunk:
            self._envelope["usage"] = None

    def start(self, completions: Sequence[CompletionState]) -> bytes:
        """Returns nothing, as this API has no opening event."""
        self._first_chunk_fields = self.prompt_fields(completions[0])
        return b""

    def delta(self, completion: CompletionState, update: CompletionUpdate) -> bytes:
        events = b""
        opening = self.opening_choice(completion) if update.is_first else None
        if opening:
            events += self._chunk(completion, opening, num_tokens=0)
        for choice in self.chunk_choices(completion, update):
            events += self._chunk(completion, choice, update.token_range.stop)
        return events

    def finish(self, completions: Sequence[CompletionState]) -> bytes:
        if not self._has_usage_chunk:
            return _DONE
        chunk = {**self._envelope, "choices": [], "usage": _usage(completions)}
        return sse_event(chunk | self._metrics_field(completions)) + _DONE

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
            **self._metrics_field(completions),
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

    def opening_choice(self, completion: CompletionState) -> Json | None:
        """Returns the choice of a chunk that precedes a completion's tokens, if the API has one."""
        return None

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

    def prompt_text(self, prompt: Prompt) -> str:
        """Returns a prompt's text, which is decoded if the prompt came as token ids or was cut."""
        if prompt.text is None:
            return self.model.tokenizer.decode(prompt.token_ids)
        return prompt.text

    def make_logprob_writer(self) -> LogprobWriter:
        """Returns a writer that names tokens as the request asks, or else as the server does."""
        as_token_ids = self.request.return_tokens_as_token_ids
        if as_token_ids is None:
            as_token_ids = self.model.config.return_tokens_as_token_ids
        return LogprobWriter(self.model.vocabulary, as_token_ids=as_token_ids)

    def _metrics_field(self, completions: Sequence[CompletionState]) -> Json:
        """Returns the field of --enable-per-request-metrics, which describes one completion."""
        if not self.model.config.enable_per_request_metrics:
            return {}
        if len(completions) > 1:
            return {"metrics": None}
        timings = completions[0].metrics.timings(is_stream=self.request.stream)
        if self.request.stream:  # vLLM's chunks have no nulls
            timings = {name: value for name, value in timings.items() if value is not None}
        return {"metrics": timings}

    def _chunk(self, completion: CompletionState, choice: Json, num_tokens: int) -> bytes:
        """Returns the event for a choice that brings its completion to `num_tokens`."""
        chunk = {**self._envelope, "choices": [choice]}
        if self._has_continuous_usage:
            chunk["usage"] = _token_counts(len(completion.request.prompt.token_ids), num_tokens)
        if self._first_chunk_fields:
            chunk |= self._first_chunk_fields
            self._first_chunk_fields = {}
        return sse_event(chunk)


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
