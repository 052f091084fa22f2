"""Holds back the tool calls that a model begins without closing its think block."""

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.framing import TagPair
from turnout.outputs.tagged.call_syntax import CallParser, CallSyntax
from turnout.outputs.vocabulary import Vocabulary


class HeldCalls:
    """Tool calls inside the think block, while it is not known whether the reasoning goes on.

    It holds the tokens from a <tool_call> on, as long as they are only calls, blanks and </think>.
    """

    def __init__(
        self, syntax: CallSyntax, think_tags: TagPair, call_tags: TagPair, vocabulary: Vocabulary
    ) -> None:
        self.token_ids: list[int] = []
        self._think_tags = think_tags
        self._call_tags = call_tags
        self._syntax = syntax
        self._detokenizer = Detokenizer(vocabulary, vocabulary.lead_in, skip_special_tokens=True)
        self._bodies: list[list[str]] = []  # the text of each call, in chunks
        self._open_call: CallParser | None = None
        self._num_call_tokens = 0  # up to the end of the last call
        self._is_block_closed = False

    def add(self, token_id: int) -> bool:
        """Holds a token, or returns False if it shows that the held ones are not the turn's end."""
        in_call = self._open_call is not None
        in_string = self._open_call is not None and self._open_call.in_string
        if token_id == self._think_tags.close_id:
            fits = not self._is_block_closed and self._is_last_call_valid()
            self._open_call = None
            self._is_block_closed = True
            in_call = False
        elif token_id == self._call_tags.open_id and not in_string:
            fits = not self._is_block_closed and self._is_last_call_valid()
            self._open_call = self._syntax.make_parser(0)
            self._bodies.append([])
        elif token_id == self._call_tags.close_id and not in_string:
            fits = in_call and self._is_last_call_valid()
            self._open_call = None
        else:
            fits = self._add_text(self._detokenizer.add(token_id))
        if fits:
            self.token_ids.append(token_id)
            if in_call:
                self._num_call_tokens = len(self.token_ids)
        return fits

    def calls(self) -> list[ToolCallDelta]:
        """Returns the calls, or none unless all are whole. The last may lack its closing tag."""
        calls = []
        for index in range(len(self._bodies)):
            call = self._parse_call(index)
            if call is None:
                return []
            calls.append(call)
        return calls

    def call_token_ids(self) -> list[int]:
        """Returns the calls' tokens without what follows them, or none unless all are whole."""
        if self._open_call and not self._open_call.is_whole:
            return []
        return self.token_ids[: self._num_call_tokens] if self.calls() else []

    def _add_text(self, text: str) -> bool:
        """Adds text to the open call. Returns False if it is neither a call's text nor blank."""
        call = self._open_call
        if call is None or call.is_whole:
            return not text.strip()
        body = self._bodies[-1]
        if not body:
            text = text.lstrip()
            if not text.startswith(self._syntax.first_character):
                return not text  # prose about the tag must not stall the stream
        unread = call.add(text, Delta(0))
        body.append(text)
        return not unread

    def _is_last_call_valid(self) -> bool:
        """Returns whether the open call could end here. Earlier ones were checked as they ended."""
        return self._open_call is None or self._parse_call(len(self._bodies) - 1) is not None

    def _parse_call(self, index: int) -> ToolCallDelta | None:
        """Returns a call if its text is one whole call of a known tool, and nothing else."""
        call = self._syntax.make_parser(index)
        delta = Delta(0)
        call.add("".join(self._bodies[index]), delta)
        leftover = call.finish(delta)
        is_call = delta.tool_calls and call.is_whole and not leftover
        return delta.tool_calls[0] if is_call else None
