"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text through, holding back an ending that may turn out to begin a stop string.

    The stop string that is completed first wins, and the longest of those completed together, so the result does not
    depend on how the text was cut into pieces. Nothing matches until `arm` is called.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._open = ""  # the longest ending of the text that begins a stop string
        self._exempt: int | None = (
            None  # a match must end after this many characters of the text to come
        )

    def arm(self, exempt: int = 0) -> None:
        self._exempt = exempt

    def would_stop(self, piece: str) -> bool:
        return self._first_match(self._open + piece) is not None

    def add(self, piece: str) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that ended it, if one did."""
        text = self._open + piece
        if match := self._first_match(text):
            end, start = match
            return text[len(self._open) : end] if self._include_stop else text[:start], text[
                start:end
            ]
        if self._exempt:
            self._exempt = max(0, self._exempt - len(piece))
        safe = min(_start_of_unfinished(stop, text) for stop in self._stops)
        self._open = text[safe:]
        return piece if self._include_stop else text[:safe], None

    def rest(self) -> str:
        """The text that `add` has held back."""
        return "" if self._include_stop else self._open

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """Its end and start."""
        if self._exempt is None:
            return None
        first_end = len(self._open) + self._exempt + 1
        starts = ((text.find(stop, max(0, first_end - len(stop))), stop) for stop in self._stops)
        return min(
            ((start + len(stop), start) for start, stop in starts if start >= 0), default=None
        )


def _start_of_unfinished(stop: str, text: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
