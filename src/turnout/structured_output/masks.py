"""The token masks of one completion, from a compiled grammar. Any thread may compute them."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from turnout.outputs.delta import Delta
from turnout.outputs.framing import Framing, ReasoningCalls
from turnout.outputs.vocabulary import Vocabulary
from turnout.structured_output.constraints import first_line
from turnout.structured_output.json_escapes import is_viable, scan
from turnout.structured_output.token_index import TokenIndex

if TYPE_CHECKING:
    from llguidance import LLMatcher

TokenMask = Callable[
    [list[int]], NDArray[np.bool_]
]  # from the output so far to the tokens that may come next
MaskFactory = Callable[[], TokenMask]  # each completion needs its own

_LONGEST_WITH_GIL = 0.0005  # seconds
_per_thread = threading.local()
logger = logging.getLogger(__name__)


class CompiledGrammar:
    """A matcher at the start of a reply, which each completion copies."""

    def __init__(self, matcher: "LLMatcher", index: TokenIndex, framing: Framing) -> None:
        self.matcher = matcher
        self.index = index
        self.framing = framing
        # Copies share one lexer behind a mutex, for which most calls would wait while holding the GIL.
        self.lock = threading.Lock()


class GrammarMask:
    """Follows one completion. After a failure it allows nothing, at which the engine ends the completion.

    The matcher is given the reply's text, which is not always its tokens: a tag such as <think> may
    stand for its letters, and JSON's escapes are respelled.
    """

    _matcher: "LLMatcher"

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._index = grammar.index
        self._framing = grammar.framing
        self._consumed: int | None = (
            None  # None before the first use: a waiting completion holds no matcher
        )
        self._mask_seconds = 0.0  # that the last mask took
        self._is_blank = True  # the reply has nothing but newlines
        self._last_special: int | None = None
        self._in_string = False
        self._unfinished_escape = b""  # which the matcher has not seen

    def __call__(self, output: list[int]) -> NDArray[np.bool_]:
        with self._grammar.lock:
            self._catch_up(output)
            start = time.perf_counter()
            bits = self._bits_inside_escape() if self._unfinished_escape else self._bits()
            self._mask_seconds = time.perf_counter() - start
            if (
                self._matcher.is_error()
            ):  # its mask is then the end of the sequence, which would pass for success
                logger.error(
                    "a completion's grammar failed: %s", first_line(self._matcher.get_error())
                )
                return np.zeros(self._index.vocab_size, np.bool_)
        return bits[: self._index.vocab_size]

    def accepts_reply(self, output: list[int]) -> bool:
        """Returns whether these tokens are a whole reply. The mask is of no use afterwards."""
        with self._grammar.lock:
            self._catch_up(output)
            return self._matcher.is_accepting()

    def _catch_up(self, output: list[int]) -> None:
        if self._consumed is None:
            self._matcher = self._grammar.matcher.deep_copy()
            self._consumed = 0
        for token_id in output[self._consumed :]:
            if token_id in self._index.special.names:
                self._take_special(token_id)
            else:
                self._take_text(token_id)
        self._consumed = len(output)

    def _take_special(self, token_id: int) -> None:
        self._consume(
            self._index.spell(self._unfinished_escape)
        )  # it was in free text, and no escape
        self._unfinished_escape = b""
        text_id = self._index.tag_text_ids.get(token_id)
        if text_id is not None and not self._matcher.validate_tokens([token_id]):
            self._take_text(text_id)
            return
        self._consume([token_id])
        self._is_blank = False
        self._last_special = token_id
        self._in_string = False

    def _take_text(self, token_id: int) -> None:
        written = self._index.token_bytes[token_id]
        self._is_blank = self._is_blank and not written.strip(b"\n")
        if self._framing.has_json_parts and not self._unfinished_escape:
            self._take_text_among_json_parts(token_id, written)
        elif self._framing.only_json or self._unfinished_escape:
            # In free text the quotes mean nothing. That does no harm, as it takes any spelling.
            self._take_json(written, [token_id])
        else:
            self._consume([token_id])

    def _take_text_among_json_parts(self, token_id: int, written: bytes) -> None:
        """Respells a token only from where it is in a JSON string whose escapes llguidance would bend."""
        self._in_string = self._bends_escapes(after=b"")
        before, backslash, rest = written.partition(b"\\")
        if self._in_string:
            self._take_json(written, [token_id])
        elif backslash and before and self._bends_escapes(after=before):
            self._consume(self._index.spell(before))
            self._in_string = True
            self._take_json(backslash + rest, self._index.spell(backslash + rest))
        else:
            self._consume([token_id])

    def _bends_escapes(self, after: bytes) -> bool:
        """Returns whether, after this text, the matcher would let an escape begin but only end as a control code."""
        return self._accepts(after + rb"\u00") and not self._accepts(after + rb"\u0041")

    def _take_json(self, written: bytes, token_ids: list[int]) -> None:
        """Gives the matcher the canonical spelling of some JSON text, whose own tokens are `token_ids`."""
        text = self._unfinished_escape + written
        canonical, self._in_string, self._unfinished_escape = scan(text, self._in_string)
        if canonical == written:
            self._consume(token_ids)
        elif self._accepts(canonical):
            self._consume(self._index.spell(canonical))
        else:  # llguidance allowed the token as it is written
            self._consume(self._index.spell(text.removesuffix(self._unfinished_escape)))

    def _consume(self, token_ids: list[int]) -> None:
        """Advances the matcher. A token can take as long as the mask that allowed it."""
        for token_id in token_ids:
            if self._mask_seconds < _LONGEST_WITH_GIL:
                self._matcher.consume_token(token_id)
            else:
                _consume_without_gil(self._matcher, token_id, self._index)

    def _accepts(self, text: bytes) -> bool:
        return not text or self._matcher.validate_tokens(self._index.spell(text)) == len(text)

    def _bits(self) -> NDArray[np.bool_]:
        if self._framing.has_json_parts:
            self._in_string = self._bends_escapes(after=b"")
        in_string = self._in_string if self._framing.only_json or self._in_string else None
        bits, undecided = self._index.expand(
            self._matcher.compute_bitmask(), in_string, self._structural_tags()
        )
        for token_id in undecided:
            if is_viable(scan(self._index.token_bytes[token_id], self._in_string), self._accepts):
                bits = bits.copy()
                bits[token_id] = True
        return bits

    def _bits_inside_escape(self) -> NDArray[np.bool_]:
        escape = self._unfinished_escape
        bits_before = self._index.unpack(self._matcher.compute_bitmask())
        if self._accepts(escape):
            ahead = self._matcher.deep_copy()
            ahead.consume_tokens(self._index.spell(escape))
            bits = self._index.unpack(ahead.compute_bitmask())
            self._index.allow_tags_as_text(bits, self._structural_tags())
        else:
            bits = np.zeros_like(bits_before)
        self._index.escapes.allow_inside_escape(bits, bits_before, escape, self._accepts)
        return bits

    def _structural_tags(self) -> tuple[int, ...]:
        """Returns the tags that the parser would not read as text if they came next."""
        tags: tuple[int, ...] = ()
        if self._is_blank and self._framing.think_tag is not None:
            tags += (self._framing.think_tag,)
        call_tags = self._framing.call_tags
        if call_tags and not (self._in_string and self._last_special == call_tags.open_id):
            tags += call_tags
        return tags


class ReasoningCallsMask:
    """Lets a reply end with calls inside its think block, but only if they fit the constraint.

    No grammar can do that: llguidance has one lexer, so the same tokens cannot be free reasoning
    and also a call. The reply's parser says when the reasoning ends in calls, and those are then
    checked as if they had followed the think block.
    """

    def __init__(
        self, grammar: CompiledGrammar, reasoning_calls: ReasoningCalls, vocabulary: Vocabulary
    ) -> None:
        self._grammar = grammar
        self._mask = GrammarMask(grammar)
        self._parser = reasoning_calls.make_parser(vocabulary)
        self._before_answer = reasoning_calls.answer_prefix
        self._parsed = 0

    def __call__(self, output: list[int]) -> NDArray[np.bool_]:
        allowed = self._mask(output)
        while self._parsed < len(output) and not self._parser.is_past_reasoning:
            self._parser.add(output[self._parsed], Delta(0))
            self._parsed += 1
        calls = self._parser.calls_in_reasoning()
        if calls and allowed.any():
            calls_fit = GrammarMask(self._grammar).accepts_reply(self._before_answer + calls)
            allowed = allowed.copy()
            allowed[list(self._grammar.index.special.eos_token_ids)] = calls_fit
        return allowed


def _consume_without_gil(matcher: "LLMatcher", token_id: int, index: TokenIndex) -> None:
    """Only llguidance's batched call releases the GIL, and only for two matchers or more."""
    from llguidance import LLExecutor, LLMatcher

    if not hasattr(_per_thread, "executor"):
        _per_thread.executor = LLExecutor(1)
        _per_thread.filler = LLMatcher(
            index.tokenizer, "", log_level=0
        )  # it has failed, and does nothing
    _per_thread.executor.consume_token_par([(matcher, token_id), (_per_thread.filler, token_id)])
