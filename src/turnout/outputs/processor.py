"""Turns the engine's token events into text, for `LLM` and the server alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from turnout.config.sampling import SamplingParams
from turnout.outputs.delta import Delta, OutputToken
from turnout.outputs.events import TokenEvent, TokenLogprobs
from turnout.outputs.parse_options import OFFLINE, ParseOptions
from turnout.outputs.readers import make_readers
from turnout.outputs.reply_format import ReplyFormat
from turnout.outputs.request_output import CompletionOutput, Logprob, RequestOutput, ToolCall
from turnout.outputs.vocabulary import vocabulary_of


class CompletionId(NamedTuple):
    """Identifies one of a request's `n` completions."""

    request_id: str
    completion_index: int


@dataclass(slots=True)
class CompletionUpdate:
    """What one event has added to a completion."""

    request_output: RequestOutput
    delta: Delta
    token_range: range  # the indices of the new tokens in the completion's `token_ids`
    finish_reason: str | None  # set on the completion's last update
    scheduled_at: float | None  # set on one update of each request, as in `TokenEvent`

    @property
    def is_first(self) -> bool:
        return self.token_range.start == 0


class ProcessedOutputs(NamedTuple):
    """The result of processing one step's events."""

    updates: list[CompletionUpdate]
    # Completions that have ended here, at a stop string or by a failure, but that the engine runs.
    to_abort: list[CompletionId]
    failures: dict[str, Exception]  # by request id


class OutputProcessor:
    """Holds the state of every open request, and applies each step's events to it."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._reply_format = reply_format
        self._states: dict[str, RequestState] = {}

    def add_request(
        self,
        request_id: str,
        prompt_text: str | None,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        parse_options: ParseOptions = OFFLINE,
    ) -> RequestOutput:
        """Opens a request, and returns its output, which later steps update in place."""
        state = RequestState(
            request_id, prompt_text, prompt_token_ids, params, self._reply_format, parse_options
        )
        self._states[request_id] = state
        return state.output

    def abort_request(self, request_id: str) -> list[CompletionId]:
        """Drops a request if it is open, and returns the completions that the engine must abort."""
        state = self._states.pop(request_id, None)
        if state is None:
            return []
        return [
            CompletionId(request_id, completion.index)
            for completion in state.output.outputs
            if not completion.finished()
        ]

    def reset(self) -> None:
        """Drops every request."""
        self._states.clear()

    def process_outputs(self, events: Iterable[TokenEvent]) -> ProcessedOutputs:
        """Applies a step's events to their requests. A request that finishes or fails is dropped.

        The engine runs on until an abort reaches it, so late events are expected, and ignored.
        """
        updates: list[CompletionUpdate] = []
        to_abort: list[CompletionId] = []
        failures: dict[str, Exception] = {}
        for event in events:
            state = self._states.get(event.request_id)
            if state is None:
                continue
            output = state.output
            try:
                completion = output.outputs[event.index]
                if completion.finish_reason is not None:
                    continue
                start = len(completion.token_ids)
                delta = state.add(event)
            except Exception as error:  # it must not take the other requests with it
                failures[event.request_id] = error
                to_abort += self.abort_request(event.request_id)
                continue

            token_range = range(start, len(completion.token_ids))
            reason: str | None = completion.finish_reason
            updates.append(CompletionUpdate(output, delta, token_range, reason, event.scheduled_at))
            if reason is not None:
                if event.finish_reason is None:  # the engine does not see stop strings
                    to_abort.append(CompletionId(event.request_id, event.index))
                if output.finished:
                    del self._states[event.request_id]
        return ProcessedOutputs(updates, to_abort, failures)


class RequestState:
    """Builds one request's `output` from its events.

    Token ids and log-probabilities are added as they come. A completion's text, reasoning and tool
    calls are filled in when it finishes.
    """

    def __init__(
        self,
        request_id: str,
        prompt_text: str | None,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        reply_format: ReplyFormat,
        parse_options: ParseOptions = OFFLINE,
    ) -> None:
        self.output = RequestOutput(
            request_id=request_id,
            prompt=prompt_text,
            prompt_token_ids=list(prompt_token_ids),
            prompt_logprobs=None,
            outputs=[_empty_completion(index, params) for index in range(params.n)],
            finished=False,
            num_cached_tokens=0,
        )
        self._num_unfinished = params.n
        self._buffers = [_DeltaBuffer() for _ in range(params.n)]
        self._vocabulary = None
        self._readers = None
        if params.detokenize:
            self._vocabulary = vocabulary_of(reply_format.tokenizer)
            self._readers = make_readers(reply_format, prompt_token_ids, params, parse_options)

    def add(self, event: TokenEvent) -> Delta:
        """Records an event, and returns the part of its completion that has become safe to show.

        A stop string finishes the completion at the token that completes it. The event's remaining
        tokens are dropped, and so are later events.
        """
        completion = self.output.outputs[event.index]
        if completion.finish_reason is not None:
            return Delta(event.index)
        if event.num_cached_tokens is not None:
            self.output.num_cached_tokens = event.num_cached_tokens
        if event.prompt_logprobs is not None:
            self.output.prompt_logprobs = [None, *map(self._logprobs_dict, event.prompt_logprobs)]

        # An event has any number of tokens, though a plain decode step gives one.
        delta = Delta(event.index)
        stop_string = self._add_token(completion, event, 0, delta)
        position = 1
        while position < len(event.token_ids) and stop_string is None:
            next_delta = Delta(event.index)  # a reader takes a fresh delta for each token
            stop_string = self._add_token(completion, event, position, next_delta)
            delta.extend(next_delta)
            position += 1
        self._buffers[event.index].add(delta)

        if stop_string is not None:
            self._finish(completion, "stop", stop_string)
        elif event.finish_reason is not None:
            self._finish(completion, event.finish_reason, event.stop_token_id)
        return delta

    def _add_token(
        self, completion: CompletionOutput, event: TokenEvent, position: int, delta: Delta
    ) -> str | None:
        """Adds the event's token at `position`, and returns the stop string that it completes."""
        token_ids = event.token_ids
        if token_ids:
            token_id = token_ids[position]
            completion.token_ids.append(token_id)
            if event.logprobs:
                self._add_logprobs(completion, event.logprobs[position])
            is_last = position == len(token_ids) - 1
            token = OutputToken(token_id, event.finish_reason if is_last else None)
        else:
            # The completion ends without a token, and the reader must release what it held back.
            token = OutputToken(None, event.finish_reason)
        if self._readers is None:
            return None
        return self._readers[event.index].add(token, len(completion.token_ids), delta)

    def _add_logprobs(self, completion: CompletionOutput, logprobs: TokenLogprobs) -> None:
        if completion.logprobs is None or completion.cumulative_logprob is None:
            return
        completion.logprobs.append(self._logprobs_dict(logprobs))
        completion.cumulative_logprob += logprobs.logprob

    def _logprobs_dict(self, logprobs: TokenLogprobs) -> dict[int, Logprob]:
        """Returns the entries of the chosen token and of the likeliest tokens, in that order.

        A chosen token that is among the likeliest stays first, and takes its rank from that list,
        so that tied tokens do not share a rank. Tokens that were requested by id have no rank.
        """
        chosen = logprobs.token_id
        entries = {chosen: Logprob(logprobs.logprob, logprobs.rank, self._token_text(chosen))}
        likeliest = zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True)
        for rank, (token_id, logprob) in enumerate(likeliest, start=1):
            entries[token_id] = Logprob(logprob, rank, self._token_text(token_id))
        if logprobs.requested:
            for token_id, logprob in logprobs.requested.items():
                entries.setdefault(token_id, Logprob(logprob, None, self._token_text(token_id)))
        return entries

    def _token_text(self, token_id: int) -> str | None:
        return self._vocabulary.text(token_id) if self._vocabulary else None

    def _finish(
        self, completion: CompletionOutput, finish_reason: str, stop_reason: int | str | None
    ) -> None:
        completion.finish_reason = finish_reason
        completion.stop_reason = stop_reason
        self._buffers[completion.index].write_to(completion)
        if self._readers is not None:
            completion.num_reasoning_tokens = self._readers[completion.index].num_reasoning_tokens
        self._num_unfinished -= 1
        self.output.finished = self._num_unfinished == 0


def _empty_completion(index: int, params: SamplingParams) -> CompletionOutput:
    has_logprobs = params.logprobs is not None
    return CompletionOutput(
        index=index,
        text="",
        token_ids=[],
        cumulative_logprob=0.0 if has_logprobs else None,
        logprobs=[] if has_logprobs else None,
    )


class _DeltaBuffer:
    """Collects a completion's deltas, to join them once and so in linear time."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._call_names: list[str] = []
        self._call_arguments: list[list[str]] = []

    def add(self, delta: Delta) -> None:
        if delta.text:
            self._text.append(delta.text)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
        for call in delta.tool_calls:
            if call.name is not None:
                self._call_names.append(call.name)
                self._call_arguments.append([])
            self._call_arguments[call.index].append(call.arguments)

    def write_to(self, completion: CompletionOutput) -> None:
        completion.text = "".join(self._text)
        completion.reasoning = "".join(self._reasoning) or None
        completion.tool_calls = [
            ToolCall(name, "".join(arguments))
            for name, arguments in zip(self._call_names, self._call_arguments, strict=True)
        ]
