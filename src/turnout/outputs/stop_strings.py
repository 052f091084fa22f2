"""Finds stop strings in a completion as it streams.

`StopStrings` searches the text. `SpecialStopReader` searches the tokens, for stop strings that hold
a special token or a tag, which the text may never show.
"""

from collections import deque
from collections.abc import Sequence
from typing import AnyStr, NamedTuple, Protocol

from turnout.config.sampling import SamplingParams
from turnout.outputs.delta import Delta, OutputToken
from turnout.outputs.vocabulary import Vocabulary


class _Match(NamedTuple):
    """Where a stop string is. The least match ends first, and is the longest of those that do."""

    end: int
    start: int


class StopStrings:
    """Passes text through, holding back an ending that may turn out to begin a stop string.

    The stop string that is completed first wins, and the longest of those completed together, so
    the result does not depend on how the text was cut into chunks.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._partial_match = ""  # the longest ending of the text that begins a stop string
        self._num_exempt: int | None = None  # None until `arm` is called

    def arm(self, exempt: int = 0) -> None:
        """Starts to match. A match must end after the next `exempt` characters."""
        self._num_exempt = exempt

    def would_stop(self, chunk: str) -> bool:
        """Returns whether adding this text would complete a stop string."""
        return self._first_match(self._partial_match + chunk) is not None

    def add(self, chunk: str) -> tuple[str, str | None]:
        """Returns the text that is now safe to show, and the stop string that ends it, if any."""
        text = self._partial_match + chunk
        match = self._first_match(text)
        if match:
            stop = text[match.start : match.end]
            if self._include_stop:  # nothing was held back
                return text[len(self._partial_match) : match.end], stop
            return text[: match.start], stop
        if self._num_exempt:
            self._num_exempt = max(0, self._num_exempt - len(chunk))
        safe_end = min(_partial_match_start(stop, text) for stop in self._stops)
        self._partial_match = text[safe_end:]
        shown = chunk if self._include_stop else text[:safe_end]
        return shown, None

    def rest(self) -> str:
        """Returns the text that `add` has held back."""
        return "" if self._include_stop else self._partial_match

    def _first_match(self, text: str) -> _Match | None:
        if self._num_exempt is None:
            return None
        min_end = len(self._partial_match) + self._num_exempt + 1
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, min_end - len(stop)))
            if start >= 0:
                matches.append(_Match(end=start + len(stop), start=start))
        return min(matches, default=None)


def _partial_match_start(stop: AnyStr, text: AnyStr) -> int:
    """Returns where the longest ending of `text` that begins `stop` starts. It may be empty."""
    initial = stop[:1]
    start = text.find(initial, max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(initial, start + 1)
    return start if start >= 0 else len(text)


class Reader(Protocol):
    """Turns one completion's tokens into deltas."""

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""

    @property
    def num_reasoning_tokens(self) -> int:
        """How many of the tokens so far are reasoning, without the markers around it."""

    def add(self, token: OutputToken, num_tokens: int, delta: Delta) -> str | None:
        """Writes to `delta` what is safe to show, and returns the stop string that it completes.

        `num_tokens` is the length of the completion with this token.
        """


def special_stops(vocabulary: Vocabulary, stops: Sequence[str]) -> list[str]:
    """Returns the stop strings that hold a whole special token or tag."""
    return [stop for stop in stops if any(marker in stop for marker in vocabulary.markers.values())]


class _HeldToken(NamedTuple):
    token: OutputToken
    num_tokens: int  # of the completion, up to and with this one
    text: bytes
    is_marker: bool


class SpecialStopReader:
    """Searches the tokens as the model wrote them for stop strings, before they reach a reader.

    It holds back the tokens that may begin one. A match must include a real special token or tag,
    so it counts in any part of the reply. Text that only spells one is left to the reader.
    """

    def __init__(
        self, reader: Reader, vocabulary: Vocabulary, stops: Sequence[str], params: SamplingParams
    ) -> None:
        self._reader = reader
        self._vocabulary = vocabulary
        self._stops = [stop.encode(errors="surrogatepass") for stop in stops]
        self._params = params
        self._held: deque[_HeldToken] = deque()

    @property
    def in_text(self) -> bool:
        """Whether the next token that the reader gets would be a part of the answer."""
        return self._reader.in_text

    @property
    def num_reasoning_tokens(self) -> int:
        """How many of the tokens so far are reasoning, without the markers around it."""
        return self._reader.num_reasoning_tokens

    def add(self, token: OutputToken, num_tokens: int, delta: Delta) -> str | None:
        """Writes to `delta` what is safe to show, and returns the stop string that it completes."""
        token_id = token.token_id
        text = b"" if token_id is None else self._vocabulary.bytes(token_id)
        self._held.append(_HeldToken(token, num_tokens, text, token_id in self._vocabulary.markers))
        held_text = b"".join(held.text for held in self._held)

        match = self._first_match(held_text) if num_tokens > self._params.min_tokens else None
        if match:
            return self._stop_at(held_text, match, delta)
        if token.finish_reason is not None:
            return self._release(len(self._held), delta)
        safe_end = min(_partial_match_start(stop, held_text) for stop in self._stops)
        return self._release(self._count_tokens_within(safe_end), delta)

    def _first_match(self, held_text: bytes) -> _Match | None:
        """Returns the stop string that the newest token completes first."""
        min_end = len(held_text) - len(self._held[-1].text) + 1
        matches = []
        for stop in self._stops:
            start = held_text.find(stop, max(0, min_end - len(stop)))
            if start < 0:
                continue
            matched_tokens = list(self._held)[self._count_tokens_within(start) :]
            if any(held.is_marker for held in matched_tokens):
                matches.append(_Match(end=start + len(stop), start=start))
        return min(matches, default=None)

    def _stop_at(self, held_text: bytes, match: _Match, delta: Delta) -> str:
        """Ends the reply at a match, and returns the stop string that ended it."""
        num_tokens = self._held[-1].num_tokens
        # A token that the match begins inside is released whole, and its excess is then taken off.
        num_before = self._count_tokens_within(match.start)
        released_end = sum(len(held.text) for held in list(self._held)[:num_before])
        if released_end < match.start:
            released_end += len(self._held[num_before].text)
            num_before += 1
        earlier_stop = self._release(num_before, delta)
        if earlier_stop:
            return earlier_stop

        include_stop = self._params.include_stop_str_in_output
        in_text = self._reader.in_text
        kept_end = match.start
        if include_stop and not in_text:  # the parser decides where the stop string belongs
            earlier_stop = self._release(len(self._held), delta)
            if earlier_stop:
                return earlier_stop
            released_end = len(held_text)
            kept_end = match.end
        earlier_stop = self._forward(OutputToken(None, "stop"), num_tokens, delta)
        if earlier_stop:
            return earlier_stop

        _remove_suffix(delta, held_text[kept_end:released_end].decode(errors="replace"))
        stop = held_text[match.start : match.end].decode(errors="replace")
        if include_stop and in_text:
            delta.text += stop
        return stop

    def _count_tokens_within(self, num_bytes: int) -> int:
        """Returns how many of the held tokens lie wholly within their first `num_bytes`."""
        end = 0
        for index, held in enumerate(self._held):
            end += len(held.text)
            if end > num_bytes:
                return index
        return len(self._held)

    def _release(self, count: int, delta: Delta) -> str | None:
        """Gives the oldest tokens to the reader, and returns the stop string if it finds one."""
        for _ in range(count):
            held = self._held.popleft()
            stop = self._forward(held.token, held.num_tokens, delta)
            if stop is not None:
                return stop
        return None

    def _forward(self, token: OutputToken, num_tokens: int, delta: Delta) -> str | None:
        """Gives one token to the reader, which needs an empty delta to write to."""
        token_delta = Delta(delta.index)
        stop = self._reader.add(token, num_tokens, token_delta)
        delta.extend(token_delta)
        return stop


def _remove_suffix(delta: Delta, suffix: str) -> None:
    """Takes text off the field that ends in it. A parser may have dropped it already."""
    if delta.text.endswith(suffix):
        delta.text = delta.text.removesuffix(suffix)
    elif delta.reasoning.endswith(suffix):
        delta.reasoning = delta.reasoning.removesuffix(suffix)
    elif len(delta.tool_calls) == 1:
        (call,) = delta.tool_calls
        call.arguments = call.arguments.removesuffix(suffix)
