"""One request's output, built from the engine's events."""

from collections.abc import Sequence

import tokenizers

from turnout.config.sampling import SamplingParams
from turnout.outputs.delta import Delta, OutputToken
from turnout.outputs.events import TokenEvent, TokenLogprobs
from turnout.outputs.parse_options import OFFLINE, ParseOptions
from turnout.outputs.readers import make_readers
from turnout.outputs.request_output import CompletionOutput, Logprob, RequestOutput, ToolCall
from turnout.outputs.vocabulary import vocabulary_of


class RequestState:
    """`output` is updated in place. A completion's text, reasoning and tool calls are filled in when it ends."""

    def __init__(
        self,
        request_id: str,
        prompt_text: str | None,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        tokenizer: tokenizers.Tokenizer,
        reading: ParseOptions = OFFLINE,
    ) -> None:
        scored = params.logprobs is not None
        completions = [
            CompletionOutput(index, "", [], 0.0 if scored else None, [] if scored else None)
            for index in range(params.n)
        ]
        self.output = RequestOutput(
            request_id, prompt_text, list(prompt_token_ids), None, completions, False, 0
        )
        self._unfinished = params.n
        self._vocabulary = vocabulary = vocabulary_of(tokenizer) if params.detokenize else None
        self._readers = (
            make_readers(vocabulary, prompt_token_ids, params, reading) if vocabulary else []
        )
        self._fields = [_Fields() for _ in completions]

    def add(self, event: TokenEvent) -> Delta:
        """Record an event, and return what more of its completion is now safe to show.

        A stop string finishes a completion that the engine is still running; its later events are ignored.
        """
        completion, delta = self.output.outputs[event.index], Delta(event.index)
        if completion.finish_reason is not None:
            return delta
        if event.num_cached_tokens is not None:
            self.output.num_cached_tokens = event.num_cached_tokens
        if event.prompt_logprobs is not None:
            self.output.prompt_logprobs = [None, *map(self._logprobs, event.prompt_logprobs)]
        completion.token_ids += event.token_ids
        token_id = event.token_ids[0] if event.token_ids else None
        token = OutputToken(token_id, event.finish_reason)
        if event.logprobs and completion.logprobs is not None:
            completion.logprobs.append(self._logprobs(event.logprobs[0]))
            completion.cumulative_logprob = (completion.cumulative_logprob or 0.0) + event.logprobs[
                0
            ].logprob

        stop = (
            self._readers[event.index].add(token, len(completion.token_ids), delta)
            if self._readers
            else None
        )
        self._fields[event.index].add(delta)
        if stop is not None:
            self._finish(completion, "stop", stop)
        elif event.finish_reason is not None:
            self._finish(completion, event.finish_reason, event.stop_token_id)
        return delta

    def _finish(
        self, completion: CompletionOutput, finish_reason: str, stop_reason: int | str | None
    ) -> None:
        completion.finish_reason, completion.stop_reason = finish_reason, stop_reason
        self._fields[completion.index].fill(completion)
        self._unfinished -= 1
        self.output.finished = not self._unfinished

    def _logprobs(self, scored: TokenLogprobs) -> dict[int, Logprob]:
        def entry(token_id: int, logprob: float, rank: int) -> Logprob:
            return Logprob(
                logprob, rank, self._vocabulary.text(token_id) if self._vocabulary else None
            )

        entries = {scored.token_id: entry(scored.token_id, scored.logprob, scored.rank)}
        for rank, (token_id, logprob) in enumerate(
            zip(scored.top_token_ids, scored.top_logprobs, strict=True), 1
        ):
            entries[token_id] = entry(
                token_id, logprob, rank
            )  # the chosen token keeps its place, and ties one rank
        return entries


class _Fields:
    """One completion's deltas, kept in pieces so that adding them up is linear."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []

    def add(self, delta: Delta) -> None:
        if delta.text:
            self._text.append(delta.text)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
        if call := delta.tool_call:
            if call.name is not None:
                self._calls.append((call.name, []))
            self._calls[call.index][1].append(call.arguments)
            self._calls += [(later.name or "", [later.arguments]) for later in delta.later_calls]

    def fill(self, completion: CompletionOutput) -> None:
        completion.text = "".join(self._text)
        completion.reasoning = "".join(self._reasoning) or None
        completion.tool_calls = [ToolCall(name, "".join(pieces)) for name, pieces in self._calls]
