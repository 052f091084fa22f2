"""Turns a completion's tokens into deltas: as plain text, or through its reply format's parser."""

from collections.abc import Collection, Sequence

from turnout.config.sampling import SamplingParams
from turnout.outputs.delta import Delta, OutputToken
from turnout.outputs.detokenizer import REPLACEMENT, Detokenizer
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.reply_format import Parser, ReplyFormat
from turnout.outputs.stop_strings import Reader, SpecialStopReader, StopStrings, special_stops
from turnout.outputs.vocabulary import Vocabulary, vocabulary_of

# A longer run of byte tokens is searched for stop strings only when it ends, to keep work linear.
_MAX_PEEKED_BYTES = 64


def make_readers(
    reply_format: ReplyFormat,
    prompt_token_ids: Sequence[int],
    params: SamplingParams,
    options: ParseOptions,
) -> Sequence[Reader]:
    """Returns a reader for each of a request's completions."""
    vocabulary = vocabulary_of(reply_format.tokenizer)
    options = options.with_answer(params.structured_outputs)
    turn = reply_format.open_turn(prompt_token_ids, options)

    def make_reader() -> Reader:
        if turn is not None:
            parser = turn.make_parser(vocabulary, params.skip_special_tokens)
            if parser is not None:
                return ParsingReader(parser, turn.parsed_stop_ids, params)
        return PlainReader(vocabulary, prompt_token_ids, params)

    readers = [make_reader() for _ in range(params.n)]
    stops = special_stops(vocabulary, _list_stops(params))
    if stops:
        return [SpecialStopReader(reader, vocabulary, stops, params) for reader in readers]
    return readers


class PlainReader:
    """Passes tokens through the detokenizer, and searches the text for stop strings."""

    in_text = True
    num_reasoning_tokens = 0

    def __init__(
        self, vocabulary: Vocabulary, prompt_token_ids: Sequence[int], params: SamplingParams
    ) -> None:
        self._params = params
        self._detokenizer = Detokenizer(vocabulary, prompt_token_ids, params.skip_special_tokens)
        self._stops = _make_stop_strings(params)

    def add(self, token: OutputToken, num_tokens: int, delta: Delta) -> str | None:
        """Writes to `delta` what is safe to show, and returns the stop string that it completes."""
        detokenizer = self._detokenizer
        stops = self._stops
        is_last = token.finish_reason is not None
        if stops and num_tokens == self._params.min_tokens + 1:
            stops.arm(exempt=len(self._held_text()))
        if token.token_id is not None and _is_shown(token, self._params):
            delta.text = detokenizer.add(token.token_id)
        # To SentencePiece a newline is a byte token, whose text is held back. A stop string in
        # that text must end the completion at once.
        if stops and 0 < detokenizer.num_held_bytes <= _MAX_PEEKED_BYTES:
            is_last = is_last or stops.would_stop(self._held_text())
        if is_last:
            delta.text += detokenizer.rest()
        return _cut_at_stop(stops, delta, is_last) if stops else None

    def _held_text(self) -> str:
        """Returns the whole characters that the detokenizer holds back."""
        return self._detokenizer.rest().rstrip(REPLACEMENT)


class ParsingReader:
    """Passes tokens through a parser, and searches the answer for stop strings.

    The reasoning is not searched, since it is apt to mention them.
    """

    def __init__(
        self, parser: Parser, parsed_stop_ids: Collection[int], params: SamplingParams
    ) -> None:
        self._parser = parser
        self._parsed_stop_ids = parsed_stop_ids
        self._params = params
        self._stops = _make_stop_strings(params)

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""
        return self._parser.in_text

    @property
    def num_reasoning_tokens(self) -> int:
        """How many of the tokens so far are reasoning, without the markers around it."""
        return self._parser.num_reasoning_tokens

    def add(self, token: OutputToken, num_tokens: int, delta: Delta) -> str | None:
        """Writes to `delta` what is safe to show, and returns the stop string that it completes."""
        stops = self._stops
        is_last = token.finish_reason is not None
        if stops and num_tokens == self._params.min_tokens + 1:
            stops.arm()
        is_parsed = _is_shown(token, self._params) or token.token_id in self._parsed_stop_ids
        if token.token_id is not None and is_parsed:
            self._parser.add(token.token_id, delta)
        if is_last:
            self._parser.finish(delta, stopped=token.finish_reason == "stop")
        return _cut_at_stop(stops, delta, is_last) if stops else None


def _list_stops(params: SamplingParams) -> list[str]:
    if isinstance(params.stop, str):
        return [params.stop]
    return params.stop or []


def _make_stop_strings(params: SamplingParams) -> StopStrings | None:
    stops = _list_stops(params)
    return StopStrings(stops, params.include_stop_str_in_output) if stops else None


def _is_shown(token: OutputToken, params: SamplingParams) -> bool:
    """Returns whether a token's text belongs in the output. A stop token's usually does not."""
    return token.finish_reason != "stop" or params.include_stop_str_in_output


def _cut_at_stop(stops: StopStrings, delta: Delta, is_last: bool) -> str | None:
    """Cuts the delta's text to what is safe to show, and returns the stop string that ends it."""
    delta.text, stop = stops.add(delta.text)
    if is_last and stop is None:
        delta.text += stops.rest()
    return stop
