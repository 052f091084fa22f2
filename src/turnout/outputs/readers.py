"""Two ways to read a completion's tokens: as plain text, or through the parser of the model's format.

`add` writes to `delta` what is safe to show after token number `count`, and returns the stop string that ended the
completion, if one did.
"""

from collections.abc import Collection, Sequence
from functools import partial

import tokenizers

from turnout.config.sampling import SamplingParams
from turnout.outputs.delta import Delta, OutputToken
from turnout.outputs.detokenizer import REPLACEMENT, Detokenizer
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.harmony import Harmony, HarmonyParser
from turnout.outputs.parsers.hermes import Qwen, QwenParser
from turnout.outputs.special_stops import SpecialStopReader, special_stops
from turnout.outputs.stop_strings import StopStrings
from turnout.outputs.vocabulary import Vocabulary

_MAX_PEEK = 64  # byte tokens; a longer run is searched for stop strings once, when it ends, to keep the work linear


class PlainReader:
    """Tokens go through the detokenizer, then past the stop strings."""

    in_text = True

    def __init__(
        self, vocabulary: Vocabulary, prompt_token_ids: Sequence[int], params: SamplingParams
    ) -> None:
        self._params = params
        self._detokenizer = Detokenizer(vocabulary, prompt_token_ids, params.skip_special_tokens)
        self._stops = _stop_strings(params)

    def add(self, token: OutputToken, count: int, delta: Delta) -> str | None:
        detokenizer, stops, last = self._detokenizer, self._stops, token.finish_reason is not None
        if stops and count == self._params.min_tokens + 1:
            stops.arm(exempt=len(detokenizer.rest().rstrip(REPLACEMENT)))
        if token.token_id is not None and _is_shown(token, self._params):
            delta.text = detokenizer.add(token.token_id)
        # To SentencePiece a newline is a byte token, whose text waits. A stop string in it must not wait as well.
        if stops and 0 < detokenizer.waiting_bytes <= _MAX_PEEK:
            last = last or stops.would_stop(detokenizer.rest().rstrip(REPLACEMENT))
        if last:
            delta.text += detokenizer.rest()
        return _cut_at_stop(stops, delta, last) if stops else None


class ParsingReader:
    """Tokens go through the parser, and only the answer past the stop strings, which reasoning is apt to mention."""

    def __init__(
        self, parser: HarmonyParser | QwenParser, markers: Collection[int], params: SamplingParams
    ) -> None:
        """The parser gets one of `markers` even as a stop token."""
        self._parser, self._markers, self._params = parser, markers, params
        self._stops = _stop_strings(params)

    @property
    def in_text(self) -> bool:
        return self._parser.in_text

    def add(self, token: OutputToken, count: int, delta: Delta) -> str | None:
        stops, last = self._stops, token.finish_reason is not None
        if stops and count == self._params.min_tokens + 1:
            stops.arm()
        if token.token_id is not None and (
            _is_shown(token, self._params) or token.token_id in self._markers
        ):
            self._parser.add(token.token_id, delta)
        if last:
            self._parser.finish(delta, stopped=token.finish_reason == "stop")
        return _cut_at_stop(stops, delta, last) if stops else None


def make_readers(
    vocabulary: Vocabulary,
    prompt_token_ids: Sequence[int],
    params: SamplingParams,
    reading: ParseOptions,
) -> Sequence[PlainReader | ParsingReader | SpecialStopReader]:
    """Returns a reader for each completion."""
    readers = _format_readers(vocabulary, prompt_token_ids, params, reading)
    stops = special_stops(vocabulary, _stop_list(params))
    return (
        [SpecialStopReader(reader, vocabulary, stops, params) for reader in readers]
        if stops
        else readers
    )


def _format_readers(
    vocabulary: Vocabulary,
    prompt_token_ids: Sequence[int],
    params: SamplingParams,
    reading: ParseOptions,
) -> Sequence[PlainReader | ParsingReader]:
    """Whoever asks to see special tokens gets harmony as the model wrote it."""
    harmony = (
        Harmony.of(vocabulary.tokenizer)
        if params.skip_special_tokens and reading.style != "plain"
        else None
    )
    if harmony and (message := harmony.open_message(prompt_token_ids)) is not None:
        names = {tool.name for tool in reading.tools} if reading.style == "chat" else None
        new_harmony = partial(HarmonyParser, harmony, vocabulary, message, names)
        return [ParsingReader(new_harmony(), harmony.markers, params) for _ in range(params.n)]
    qwen = Qwen.of(vocabulary.tokenizer)
    if reading.style == "chat" and (
        qwen.think or (qwen.call and reading.tools) or reading.must_call
    ):
        place = qwen.place(prompt_token_ids)
        new_qwen = partial(QwenParser, qwen, vocabulary, place, reading, params.skip_special_tokens)
        return [ParsingReader(new_qwen(), (), params) for _ in range(params.n)]
    return [PlainReader(vocabulary, prompt_token_ids, params) for _ in range(params.n)]


def reads_tool_calls(tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether a call that is not forced can be told from an answer."""
    return Harmony.of(tokenizer) is not None or Qwen.of(tokenizer).call is not None


def _stop_list(params: SamplingParams) -> list[str]:
    return [params.stop] if isinstance(params.stop, str) else params.stop or []


def _stop_strings(params: SamplingParams) -> StopStrings | None:
    stops = _stop_list(params)
    return StopStrings(stops, params.include_stop_str_in_output) if stops else None


def _is_shown(token: OutputToken, params: SamplingParams) -> bool:
    return token.finish_reason != "stop" or params.include_stop_str_in_output


def _cut_at_stop(stops: StopStrings, delta: Delta, last: bool) -> str | None:
    delta.text, stop = stops.add(delta.text)
    if last and stop is None:
        delta.text += stops.rest()
    return stop
