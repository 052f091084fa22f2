"""Replies in the format of Qwen3-Coder and Qwen3.5: each call is written in XML-like tags.

These models have the tokens of the hermes format, so only their chat template tells them apart.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import tokenizers

from turnout.outputs.framing import TagPair, token_rule
from turnout.outputs.parse_options import Tool
from turnout.outputs.tagged.call_syntax import CallRules, CallSyntax, UntaggedRules
from turnout.outputs.tagged.format import TaggedFormat, find_tags
from turnout.outputs.tagged.xml_call import FUNCTION_START, PARAMETER_START, XmlCall

_UP_TO_A_CALL = rf"(?s:.*\n)?{FUNCTION_START}"


@dataclass(frozen=True)
class _XmlSyntax(CallSyntax):
    """Calls of the form `<function=NAME>`, then the parameters, then `</function>`."""

    arguments_syntax = "xml"
    first_character = "<"
    has_optional_tags = True

    schemas: tuple[tuple[str, str], ...]  # each tool's name, and its parameters' schema as JSON

    @classmethod
    def for_tools(cls, tools: Sequence[Tool]) -> Self:
        return cls(tuple((tool.name, json.dumps(tool.parameters or {})) for tool in tools))

    def make_parser(self, index: int) -> XmlCall:
        return XmlCall(index, dict(self.schemas))

    def make_finder(self) -> "_FunctionFinder":
        return _FunctionFinder()

    def rules(self, tags: TagPair | None) -> CallRules:
        assert tags
        opening = token_rule(tags.open_id)
        closing = token_rule(tags.close_id)
        functions = [
            f"{json.dumps(name + '>', ensure_ascii=False)} @arguments{index}"
            for index, (name, _) in enumerate(self.schemas)
        ]
        definitions = {
            "function": " | ".join(functions),
            "PROSE": f"/(?s:.+)/ & ~/{_UP_TO_A_CALL}(?s:.*)/",
            "UNTAGGED": f"/{_UP_TO_A_CALL}/ & ~/{_UP_TO_A_CALL}(?s:.+)/",
        }
        untagged = UntaggedRules(
            prose="PROSE?", opening="UNTAGGED", call=f"UNTAGGED function (NEWLINES? {closing})?"
        )
        call = rf'{opening} "\n{FUNCTION_START}" function "\n" {closing}'
        return CallRules(call, definitions, untagged)


class _FunctionFinder:
    """Finds a line that begins with `<function=`. Qwen3-Coder often leaves out the tag before."""

    def __init__(self) -> None:
        self.held = ""
        self._is_at_line_start = True

    def split(self, text: str) -> tuple[str, str]:
        text = self.held + text
        self.held = ""
        # With the character before the text, every line in it follows a newline.
        padded = ("\n" if self._is_at_line_start else " ") + text
        call_start = padded.find("\n" + FUNCTION_START)
        if call_start >= 0:
            self._is_at_line_start = False
            return text[:call_start], text[call_start:]
        _, newline, last_line = padded.rpartition("\n")
        self._is_at_line_start = bool(newline) and FUNCTION_START.startswith(last_line)
        if self._is_at_line_start:
            self.held = last_line
        return text.removesuffix(self.held), ""

    def flush(self) -> str:
        held = self.held
        if held:
            self.held = ""
            self._is_at_line_start = False
        return held


class Qwen3XmlFormat(TaggedFormat):
    """The tagged format whose calls are XML."""

    tool_call_parser_names = ("qwen3_coder", "qwen3_xml")
    call_syntax = _XmlSyntax

    @classmethod
    def detect(cls, tokenizer: tokenizers.Tokenizer, chat_template: str) -> Self | None:
        writes_xml = FUNCTION_START in chat_template and PARAMETER_START in chat_template
        return cls(tokenizer) if writes_xml and find_tags(tokenizer, "tool_call") else None


FORMAT = Qwen3XmlFormat
