"""One request's output, built from the engine's events."""

from collections.abc import Sequence

import tokenizers

from turnout.config.sampling import SamplingParams
from turnout.replies.detokenizer import REPLACEMENT, Detokenizer
from turnout.replies.events import Scored, TokenEvent
from turnout.replies.outputs import CompletionOutput, Logprob, RequestOutput
from turnout.replies.stops import StopStrings
from turnout.replies.vocabulary import Vocabulary, vocabulary_of

_MAX_PEEK = 64  # byte tokens; a longer run is searched for stop strings once, when it ends, to keep the work linear


class Reply:
    """`output` is updated in place. A completion's `text` is filled in when it finishes."""

    def __init__(
        self,
        request_id: str,
        prompt_text: str | None,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        tokenizer: tokenizers.Tokenizer,
    ) -> None:
        scored = params.logprobs is not None
        completions = [
            CompletionOutput(index, "", [], 0.0 if scored else None, [] if scored else None)
            for index in range(params.n)
        ]
        self.output = RequestOutput(request_id, prompt_text, list(prompt_token_ids), None, completions, False, 0)
        self._unfinished = params.n
        self._vocabulary = vocabulary = vocabulary_of(tokenizer) if params.detokenize else None
        self._texts = [_Text(vocabulary, prompt_token_ids, params) for _ in completions] if vocabulary else []

    def add(self, event: TokenEvent) -> str:
        """Record an event, and return the text of its completion that is now safe to show.

        A stop string finishes a completion that the engine is still running; its later events are ignored.
        """
        completion = self.output.outputs[event.index]
        if completion.finish_reason is not None:
            return ""
        if event.num_cached_tokens is not None:
            self.output.num_cached_tokens = event.num_cached_tokens
        if event.prompt_scores is not None:
            self.output.prompt_logprobs = [None, *map(self._logprobs, event.prompt_scores)]
        if event.token_id is not None:
            completion.token_ids.append(event.token_id)
        if event.scored is not None and completion.logprobs is not None:
            completion.logprobs.append(self._logprobs(event.scored))
            completion.cumulative_logprob = (completion.cumulative_logprob or 0.0) + event.scored.logprob

        piece, stop = self._texts[event.index].add(event, len(completion.token_ids)) if self._texts else ("", None)
        if stop is not None:
            self._finish(completion, "stop", stop)
        elif event.finish_reason is not None:
            self._finish(completion, event.finish_reason, event.stop_token_id)
        return piece

    def _finish(self, completion: CompletionOutput, finish_reason: str, stop_reason: int | str | None) -> None:
        completion.finish_reason, completion.stop_reason = finish_reason, stop_reason
        if self._texts:
            completion.text = "".join(self._texts[completion.index].pieces)
        self._unfinished -= 1
        self.output.finished = not self._unfinished

    def _logprobs(self, scored: Scored) -> dict[int, Logprob]:
        def entry(token_id: int, logprob: float, rank: int) -> Logprob:
            return Logprob(logprob, rank, self._vocabulary.text(token_id) if self._vocabulary else None)

        entries = {scored.token_id: entry(scored.token_id, scored.logprob, scored.rank)}
        for rank, (token_id, logprob) in enumerate(zip(scored.top_token_ids, scored.top_logprobs, strict=True), 1):
            entries[token_id] = entry(token_id, logprob, rank)  # the chosen token keeps its place, and ties one rank
        return entries


class _Text:
    """One completion's text: its tokens go through the detokenizer, then past the stop strings."""

    def __init__(self, vocabulary: Vocabulary, prompt_token_ids: Sequence[int], params: SamplingParams) -> None:
        self.pieces: list[str] = []
        self._params = params
        self._detokenizer = Detokenizer(vocabulary, prompt_token_ids, params.skip_special_tokens)
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None

    def add(self, event: TokenEvent, count: int) -> tuple[str, str | None]:
        """The new text after token number `count`, and the stop string that ended the completion, if one did."""
        detokenizer, stops, last = self._detokenizer, self._stops, event.finish_reason is not None
        if stops and count == self._params.min_tokens + 1:
            stops.arm(exempt=len(detokenizer.rest().rstrip(REPLACEMENT)))
        piece, stop = "", None
        if event.token_id is not None and (event.finish_reason != "stop" or self._params.include_stop_str_in_output):
            piece = detokenizer.add(event.token_id)
        # To SentencePiece a newline is a byte token, whose text waits. A stop string in it must not wait as well.
        if stops and 0 < detokenizer.waiting_bytes <= _MAX_PEEK:
            last = last or stops.would_stop(detokenizer.rest().rstrip(REPLACEMENT))
        if last:
            piece += detokenizer.rest()
        if stops:
            piece, stop = stops.add(piece)
            if last and stop is None:
                piece += stops.rest()
        self.pieces.append(piece)
        return piece, stop
