"""Tool calls inside Qwen's think block, while it is not known whether the reasoning goes on after them."""

from collections.abc import Collection

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.parsers.json_call import JsonCall
from turnout.outputs.vocabulary import Vocabulary


class HeldCalls:
    """Holds the tokens from a <tool_call> on, as long as they are only calls, blanks and </think>."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        call_tags: tuple[int, int],
        think_close: int,
        names: Collection[str],
    ) -> None:
        self.tokens: list[int] = []
        self._call_open, self._call_close = call_tags
        self._think_close = think_close
        self._names = names
        self._detokenizer = Detokenizer(vocabulary, vocabulary.lead_in, skip_special_tokens=True)
        self._bodies: list[list[str]] = []  # the text of each call, in pieces
        self._open_call: JsonCall | None = None
        self._calls_end = 0  # the number of tokens up to the end of the last call
        self._block_closed = False

    def add(self, token_id: int) -> bool:
        """Holds a token, or returns False if it shows that the held ones are not the turn's end."""
        in_string = self._open_call is not None and self._open_call.in_string
        in_call = self._open_call is not None
        if token_id == self._think_close:
            fits = not self._block_closed and self._end_call()
            self._block_closed = True
            in_call = False
        elif token_id == self._call_open and not in_string:
            fits = not self._block_closed and self._end_call()
            self._open_call = JsonCall(0, self._names)
            self._bodies.append([])
        elif token_id == self._call_close and not in_string:
            fits = in_call and self._end_call()
        else:
            fits = self._add_text(self._detokenizer.add(token_id))
        if fits:
            self.tokens.append(token_id)
            if in_call:
                self._calls_end = len(self.tokens)
        return fits

    def calls(self) -> list[ToolCallDelta]:
        """Returns the calls, or none unless all are whole. The last may lack its closing tag."""
        calls = [self._read(index) for index in range(len(self._bodies))]
        return [call for call in calls if call] if all(calls) else []

    def call_tokens(self) -> list[int]:
        """Returns the tokens of the calls without what follows them, or none unless all are whole."""
        if self._open_call and not self._open_call.is_whole:
            return []
        return self.tokens[: self._calls_end] if self.calls() else []

    def _add_text(self, text: str) -> bool:
        call = self._open_call
        if call is None or call.is_whole:
            return not text.strip()
        body = self._bodies[-1]
        if not body:
            text = text.lstrip()
            if not text.startswith("{"):
                return not text  # prose about the tag must not stall the stream
        call.add(text, Delta(0))
        body.append(text)
        return True

    def _end_call(self) -> bool:
        """Ends the open call, if there is one, and returns whether it was a good one."""
        was_open = self._open_call is not None
        self._open_call = None
        return not was_open or self._read(len(self._bodies) - 1) is not None

    def _read(self, index: int) -> ToolCallDelta | None:
        """Returns a call if its text is one whole call of a known tool, and nothing else."""
        call = JsonCall(index, self._names)
        delta = Delta(0)
        call.add("".join(self._bodies[index]), delta)
        rest = call.finish(delta)
        return delta.tool_call if call.is_whole and not rest else None
