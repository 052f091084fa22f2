"""The token masks of one completion, from a compiled grammar. Any thread may compute them."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from turnout.logs import current_request_id, logging_for_request
from turnout.outputs.delta import Delta
from turnout.outputs.framing import Framing, ReasoningCalls
from turnout.outputs.vocabulary import Vocabulary
from turnout.structured_output import bitmask
from turnout.structured_output.bitmask import Bitmask
from turnout.structured_output.constraints import summarize_error
from turnout.structured_output.json_escapes import is_viable, scan_json
from turnout.structured_output.token_index import TokenIndex

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Takes a completion's tokens so far, and returns those that may come next. A mask that it has
# returned is never changed, neither by it nor by its caller.
MaskFn = Callable[[list[int]], Bitmask]
MaskFnFactory = Callable[[], MaskFn]  # each completion needs its own

_MAX_SECONDS_WITH_GIL = 0.0005
_ONLY_IN_PROSE = b"\x00"  # JSON never has this byte
_per_thread = threading.local()
logger = logging.getLogger(__name__)


class CompiledGrammar:
    """A matcher at the start of a reply, which each completion copies."""

    def __init__(self, matcher: "LLMatcher", index: TokenIndex, framing: Framing) -> None:
        self.matcher = matcher
        self.index = index
        self.framing = framing
        # Copies share one lexer behind a mutex, for which most calls would wait holding the GIL.
        self.lock = threading.Lock()


class GrammarMask:
    """Follows one completion through a grammar.

    After a failure it allows nothing, at which the engine ends the completion.

    The matcher is given the reply's text, which is not always its tokens: a tag such as <think> may
    stand for its letters, and JSON's escapes are respelled.
    """

    _matcher: "LLMatcher"  # copied at the first use, so that a waiting completion holds none

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._index = grammar.index
        self._framing = grammar.framing
        self._request_id = current_request_id.get()
        self._num_consumed: int | None = None  # None before the first use
        self._last_mask_seconds = 0.0
        self._is_blank = True  # the reply has nothing but newlines
        self._last_special_id: int | None = None
        self._in_prose = grammar.framing.begins_as_prose and grammar.framing.only_json
        self._in_string = False
        self._unfinished_escape = b""  # the matcher has not seen it

    def __call__(self, output: list[int]) -> Bitmask:
        """Returns the tokens that may follow `output`, which must extend that of the last call."""
        with self._grammar.lock:
            self._catch_up(output)
            start = time.perf_counter()
            if self._unfinished_escape:
                mask = self._mask_inside_escape()
            else:
                mask = self._mask_between_characters()
            self._last_mask_seconds = time.perf_counter() - start
            # A failed matcher allows the end of the sequence, which would pass for success.
            if self._matcher.is_error():
                reason = summarize_error(self._matcher.get_error())
                with logging_for_request(self._request_id):
                    logger.error("a completion's grammar failed: %s", reason)
                return np.zeros_like(mask)
        return mask

    def accepts_reply(self, output: list[int]) -> bool:
        """Returns whether these tokens are a whole reply. The mask is of no use afterwards."""
        with self._grammar.lock:
            self._catch_up(output)
            return self._matcher.is_accepting()

    def _catch_up(self, output: list[int]) -> None:
        if self._num_consumed is None:
            self._matcher = self._grammar.matcher.deep_copy()
            self._num_consumed = 0
        for token_id in output[self._num_consumed :]:
            if token_id in self._index.special.names:
                self._add_special(token_id)
            else:
                self._add_text(token_id)
        self._num_consumed = len(output)

    def _add_special(self, token_id: int) -> None:
        # What looked like the start of an escape was free text.
        self._consume(self._index.spell(self._unfinished_escape))
        self._unfinished_escape = b""
        text_id = self._index.tag_text_ids.get(token_id)
        if text_id is not None and not self._matcher.validate_tokens([token_id]):
            self._add_text(text_id)
            return
        self._consume([token_id])
        self._is_blank = False
        self._last_special_id = token_id
        self._in_prose = False
        self._in_string = False

    def _add_text(self, token_id: int) -> None:
        written = self._index.token_bytes[token_id]
        self._is_blank = self._is_blank and not written.strip(b"\n")
        if self._is_in_raw_call():
            self._consume([token_id])
        elif self._in_prose:
            self._add_prose(token_id, written)
        elif self._framing.has_json_parts and not self._unfinished_escape:
            self._add_text_among_json_parts(token_id, written)
        elif self._framing.only_json or self._unfinished_escape:
            # In free text the quotes mean nothing. That does no harm, as it takes any spelling.
            self._add_json(written, [token_id])
        else:
            self._consume([token_id])

    def _add_prose(self, token_id: int, written: bytes) -> None:
        """Adds a token of free text, whose quotes count only from where it turns into JSON."""
        for end, byte in enumerate(written, start=1):
            is_whole_character = byte < 0x80
            if is_whole_character and not self._accepts(written[:end] + _ONLY_IN_PROSE):
                self._in_prose = False
                self._consume(self._index.spell(written[:end]))
                self._add_json(written[end:], self._index.spell(written[end:]))
                return
        self._consume([token_id])

    def _add_text_among_json_parts(self, token_id: int, written: bytes) -> None:
        """Adds a token, respelled only from where it is in a constrained JSON string."""
        self._in_string = self._is_in_constrained_string(after=b"")
        before, backslash, rest = written.partition(b"\\")
        if self._in_string:
            self._add_json(written, [token_id])
        elif backslash and before and self._is_in_constrained_string(after=before):
            self._consume(self._index.spell(before))
            self._in_string = True
            self._add_json(backslash + rest, self._index.spell(backslash + rest))
        else:
            self._consume([token_id])

    def _is_in_call(self) -> bool:
        call_tags = self._framing.call_tags
        return call_tags is not None and self._last_special_id == call_tags.open_id

    def _is_in_raw_call(self) -> bool:
        """Returns whether the reply is in a call whose backslashes and quotes are plain text."""
        return self._framing.has_raw_calls and self._is_in_call()

    def _is_in_constrained_string(self, after: bytes) -> bool:
        """Returns whether this text leaves the matcher in a key, an enum or a pattern of JSON.

        Only there does it let an escape begin, but end only as a control character.
        """
        return self._accepts(after + rb"\u00") and not self._accepts(after + rb"\u0041")

    def _add_json(self, written: bytes, token_ids: list[int]) -> None:
        """Gives the matcher the canonical spelling of JSON text that was written as `token_ids`."""
        text = self._unfinished_escape + written
        scan = scan_json(text, self._in_string)
        self._in_string = scan.in_string
        self._unfinished_escape = scan.unfinished
        if scan.canonical == written:
            self._consume(token_ids)
        elif self._accepts(scan.canonical):
            self._consume(self._index.spell(scan.canonical))
        else:  # llguidance allowed the token as it is written
            self._consume(self._index.spell(text.removesuffix(scan.unfinished)))

    def _consume(self, token_ids: list[int]) -> None:
        """Advances the matcher. A token can take as long as the mask that allowed it."""
        for token_id in token_ids:
            if self._last_mask_seconds < _MAX_SECONDS_WITH_GIL:
                self._matcher.consume_token(token_id)
            else:
                _consume_without_gil(self._matcher, token_id, self._index)

    def _accepts(self, text: bytes) -> bool:
        """Returns whether the matcher would take this text next."""
        return not text or self._matcher.validate_tokens(self._index.spell(text)) == len(text)

    def _mask_between_characters(self) -> Bitmask:
        is_raw = self._is_in_raw_call()
        if self._framing.has_json_parts and not is_raw:
            self._in_string = self._is_in_constrained_string(after=b"")
        is_json = (self._framing.only_json or self._in_string) and not is_raw
        mask, undecided_ids = self._index.expand(
            self._matcher.compute_bitmask(),
            self._in_string if is_json else None,
            self._structural_tags(),
        )
        for token_id in undecided_ids:
            scan = scan_json(self._index.token_bytes[token_id], self._in_string)
            if is_viable(scan, self._accepts):
                mask = mask.copy()
                bitmask.allow(mask, [token_id])
        return mask

    def _mask_inside_escape(self) -> Bitmask:
        escape = self._unfinished_escape
        mask_at_backslash = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        if self._accepts(escape):
            ahead = self._matcher.deep_copy()
            ahead.consume_tokens(self._index.spell(escape))
            mask = np.frombuffer(ahead.compute_bitmask(), np.int32).copy()
            self._index.allow_tags_as_text(mask, self._structural_tags())
        else:
            mask = np.zeros_like(mask_at_backslash)
        self._index.escapes.allow_inside_escape(mask, mask_at_backslash, escape, self._accepts)
        return bitmask.truncate(mask, self._index.vocab_size)

    def _structural_tags(self) -> tuple[int, ...]:
        """Returns the tags that the parser would not read as text if they came next."""
        tags: tuple[int, ...] = ()
        if self._is_blank and self._framing.think_tag is not None:
            tags += (self._framing.think_tag,)
        # In a raw call, the grammar takes a tag's letters only where the parser does.
        in_string_of_call = self._is_in_raw_call() or (self._in_string and self._is_in_call())
        if self._framing.call_tags and not in_string_of_call:
            tags += self._framing.call_tags
        return tags


class ReasoningCallsMask:
    """Lets a reply end with calls inside its reasoning, but only if they fit the constraint.

    No grammar can do that: llguidance has one lexer, so the same tokens cannot be free reasoning
    and also a call. The reply's parser says when the reasoning ends in calls, and those are then
    checked as if they had followed the reasoning.
    """

    def __init__(
        self, grammar: CompiledGrammar, reasoning_calls: ReasoningCalls, vocabulary: Vocabulary
    ) -> None:
        self._grammar = grammar
        self._grammar_mask = GrammarMask(grammar)
        self._parser = reasoning_calls.make_parser(vocabulary)
        self._answer_prefix = reasoning_calls.answer_prefix
        self._num_parsed = 0

    def __call__(self, output: list[int]) -> Bitmask:
        """Returns the tokens that may follow `output`, which must extend that of the last call."""
        mask = self._grammar_mask(output)
        while self._num_parsed < len(output) and not self._parser.is_past_reasoning:
            self._parser.add(output[self._num_parsed], Delta(0))
            self._num_parsed += 1
        call_token_ids = self._parser.calls_in_reasoning()
        if not call_token_ids or not mask.any():
            return mask

        mask = mask.copy()
        eos_token_ids = self._grammar.index.special.eos_token_ids
        if GrammarMask(self._grammar).accepts_reply(self._answer_prefix + call_token_ids):
            bitmask.allow(mask, eos_token_ids)
        else:
            bitmask.forbid(mask, eos_token_ids)
        return mask


def _consume_without_gil(matcher: "LLMatcher", token_id: int, index: TokenIndex) -> None:
    """Advances a matcher while other threads run.

    Only llguidance's batched call releases the GIL, and only for two matchers or more.
    """
    from llguidance import LLExecutor, LLMatcher

    if not hasattr(_per_thread, "executor"):
        _per_thread.executor = LLExecutor(1)
        # A matcher with no grammar has failed, and does nothing.
        _per_thread.filler = LLMatcher(index.tokenizer, "", log_level=0)
    _per_thread.executor.consume_token_par([(matcher, token_id), (_per_thread.filler, token_id)])
