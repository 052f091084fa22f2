"""Stop strings that hold a special token or a tag, which the text of a reply may never show."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from turnout.config.sampling import SamplingParams
from turnout.outputs.delta import Delta, OutputToken
from turnout.outputs.vocabulary import Vocabulary


class Reader(Protocol):
    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""

    def add(self, token: OutputToken, count: int, delta: Delta) -> str | None: ...


class _Held(NamedTuple):
    token: OutputToken
    number: int  # among the completion's tokens, from 1
    text: bytes
    is_marker: bool


def special_stops(vocabulary: Vocabulary, stops: Sequence[str]) -> list[str]:
    """Returns the stop strings that hold a whole special token or tag."""
    return [stop for stop in stops if any(marker in stop for marker in vocabulary.markers.values())]


class SpecialStopReader:
    """Looks for such stop strings in the tokens as the model wrote them, before they reach a reader.

    It holds back the tokens that may begin one. A match must include a real special token or tag, so
    it counts in any part of the reply. Text that only spells one is left to the reader.
    """

    def __init__(
        self, reader: Reader, vocabulary: Vocabulary, stops: Sequence[str], params: SamplingParams
    ) -> None:
        self._reader = reader
        self._vocabulary = vocabulary
        self._stops = [stop.encode(errors="surrogatepass") for stop in stops]
        self._params = params
        self._held: deque[_Held] = deque()

    def add(self, token: OutputToken, count: int, delta: Delta) -> str | None:
        token_id = token.token_id
        text = b"" if token_id is None else self._vocabulary.bytes(token_id)
        self._held.append(_Held(token, count, text, token_id in self._vocabulary.markers))
        written = b"".join(held.text for held in self._held)

        match = self._first_match(written) if count > self._params.min_tokens else None
        if match:
            return self._stop_at(written, *match, delta)
        if token.finish_reason is not None:
            return self._release(len(self._held), delta)
        undecided = min(_start_of_unfinished(stop, written) for stop in self._stops)
        return self._release(self._tokens_within(undecided), delta)

    def _first_match(self, written: bytes) -> tuple[int, int] | None:
        """Returns the start and end of the stop string that the newest token completes first."""
        newest_start = len(written) - len(self._held[-1].text)
        matches = []
        for stop in self._stops:
            start = written.find(stop, max(0, newest_start + 1 - len(stop)))
            if start < 0:
                continue
            end = start + len(stop)
            if any(held.is_marker for held in list(self._held)[self._tokens_within(start) :]):
                matches.append((end, start))
        return min(matches)[::-1] if matches else None

    def _stop_at(self, written: bytes, start: int, end: int, delta: Delta) -> str:
        """Ends the reply at a match, and returns the stop string that ended it."""
        last = self._held[-1]
        # A token that the match begins inside is read whole, and its excess is then taken off.
        before = self._tokens_within(start)
        read = sum(len(held.text) for held in list(self._held)[:before])
        if read < start:
            read += len(self._held[before].text)
            before += 1
        earlier_stop = self._release(before, delta)

        include = self._params.include_stop_str_in_output
        in_text = self._reader.in_text
        kept = start
        if include and not in_text:  # the parser decides where it belongs
            earlier_stop = earlier_stop or self._release(len(self._held), delta)
            read = len(written)
            kept = end
        ending = OutputToken(None, "stop")
        earlier_stop = earlier_stop or self._read(ending, last.number, delta)
        if earlier_stop:
            return earlier_stop

        _remove_ending(delta, written[kept:read].decode(errors="replace"))
        stop = written[start:end].decode(errors="replace")
        if include and in_text:
            delta.text += stop
        return stop

    def _tokens_within(self, length: int) -> int:
        """Returns how many of the held tokens lie wholly within their first `length` bytes."""
        for count, held in enumerate(self._held):
            length -= len(held.text)
            if length < 0:
                return count
        return len(self._held)

    def _release(self, count: int, delta: Delta) -> str | None:
        """Gives the oldest tokens to the reader, and returns the stop string if it finds one."""
        for _ in range(count):
            held = self._held.popleft()
            stop = self._read(held.token, held.number, delta)
            if stop is not None:
                return stop
        return None

    def _read(self, token: OutputToken, count: int, delta: Delta) -> str | None:
        part = Delta(delta.index)
        stop = self._reader.add(token, count, part)
        delta.extend(part)
        return stop


def _start_of_unfinished(stop: bytes, written: bytes) -> int:
    starts = range(max(0, len(written) - len(stop) + 1), len(written))
    return next((start for start in starts if stop.startswith(written[start:])), len(written))


def _remove_ending(delta: Delta, ending: str) -> None:
    """Takes text off the field that ends in it. A parser may have dropped it already."""
    if delta.text.endswith(ending):
        delta.text = delta.text.removesuffix(ending)
    elif delta.reasoning.endswith(ending):
        delta.reasoning = delta.reasoning.removesuffix(ending)
    elif delta.tool_call and not delta.later_calls:
        delta.tool_call.arguments = delta.tool_call.arguments.removesuffix(ending)
