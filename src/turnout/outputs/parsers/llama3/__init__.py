"""Replies in the format of Llama 3.1, 3.2 and 3.3, whose tool calls have no tags around them.

syntax.py lists the forms of a call, parser.py reads them, and grammar.py enforces them.
"""

from collections.abc import Collection, Sequence
from typing import Self

import tokenizers

from turnout.outputs.framing import AnswerKind, Framing
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.llama3.grammar import frame_reply
from turnout.outputs.parsers.llama3.parser import Llama3Parser
from turnout.outputs.parsers.llama3.syntax import PYTHON_TAG
from turnout.outputs.reply_format import ReplyFormat, Turn
from turnout.outputs.tagged.format import find_tags
from turnout.outputs.vocabulary import Vocabulary


class Llama3Format(ReplyFormat):
    """The format of a model that has Llama 3.1's tokens, and marks its turns with them."""

    tool_call_parser_names = ("llama3_json", "llama4_json", "pythonic", "llama4_pythonic")

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        python_tag_id: int,
        end_ids: Collection[int],
        parses_tool_calls: bool,
    ) -> None:
        super().__init__(tokenizer)
        self.parses_tool_calls = parses_tool_calls
        self.reserved_ids = (python_tag_id,)
        self._python_tag_id = python_tag_id
        self._end_ids = end_ids

    @classmethod
    def detect(cls, tokenizer: tokenizers.Tokenizer, chat_template: str) -> Self | None:
        tag_id, eom_id, eot_id = map(
            tokenizer.token_to_id, (PYTHON_TAG, "<|eom_id|>", "<|eot_id|>")
        )
        if tag_id is None or eom_id is None or eot_id is None:
            return None
        if "<|start_header_id|>" not in chat_template:
            return None
        if find_tags(tokenizer, "tool_call") or find_tags(tokenizer, "think"):
            return None  # a fine-tune that was taught Qwen's format
        # Other fine-tunes keep Llama's turns, and have a way of their own to call tools.
        asks_for_calls = "Environment: ipython" in chat_template or PYTHON_TAG in chat_template
        return cls(tokenizer, tag_id, (eom_id, eot_id), parses_tool_calls=asks_for_calls)

    def open_turn(self, prompt_token_ids: Sequence[int], options: ParseOptions) -> Turn | None:
        # No grammar enforces tool_choice "none", since a call begins as a valid answer does.
        if options.style != "chat" or not options.tools or options.forbid_calls:
            return None
        if not self.parses_tool_calls and not options.must_call:
            return None
        return _Llama3Turn(self._python_tag_id, options)

    def eos_token_ids(self, configured: frozenset[int]) -> frozenset[int]:
        """Adds <|eom_id|>, which ends a call, and <|eot_id|>. Some generation configs lack one."""
        return configured.union(self._end_ids)


class _Llama3Turn(Turn):
    def __init__(self, python_tag_id: int, options: ParseOptions) -> None:
        self._python_tag_id = python_tag_id
        self._options = options

    def make_parser(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> Llama3Parser:
        return Llama3Parser(self._python_tag_id, self._options, vocabulary, skip_special_tokens)

    def frame(self, answer: AnswerKind | None, special_ids: Collection[int]) -> Framing:
        return frame_reply(self._python_tag_id, self._options, answer)


FORMAT = Llama3Format
