"""Replies in the format of Qwen2.5 and Qwen3, which vLLM calls hermes: each call is a JSON object.

This is also the format of every model that no other format detects. Without the tags, a reply is
plain text, and a forced call is a bare JSON object.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import tokenizers

from turnout.outputs.framing import TagPair, token_rule
from turnout.outputs.parse_options import Tool
from turnout.outputs.tagged.call_syntax import CallRules, CallSyntax
from turnout.outputs.tagged.format import TaggedFormat
from turnout.outputs.tagged.json_call import JsonCall


@dataclass(frozen=True)
class _JsonSyntax(CallSyntax):
    """Calls of the form `{"name": NAME, "arguments": {...}}`."""

    arguments_syntax = "json"
    first_character = "{"

    tool_names: tuple[str, ...]

    @classmethod
    def for_tools(cls, tools: Sequence[Tool]) -> Self:
        return cls(tuple(tool.name for tool in tools))

    def make_parser(self, index: int) -> JsonCall:
        return JsonCall(index, self.tool_names)

    def make_finder(self) -> "_WholeAnswerFinder":
        return _WholeAnswerFinder()

    def rules(self, tags: TagPair | None) -> CallRules:
        name_key = _json_string_rule("name")
        arguments_key = _json_string_rule("arguments")
        tools = [
            _with_blanks(_json_string_rule(name), '","', arguments_key, '":"', f"@arguments{i}")
            for i, name in enumerate(self.tool_names)
        ]
        call = _with_blanks('"{"', name_key, '":"', f"({' | '.join(tools)})", '"}"')
        if tags:
            call = _with_blanks(token_rule(tags.open_id), call, token_rule(tags.close_id))
        return CallRules(call, definitions={})


class _WholeAnswerFinder:
    """Takes the whole answer for a call, as it is when a model without the tags must make one."""

    held = ""

    def split(self, text: str) -> tuple[str, str]:
        return ("", text) if text.strip("\n") else (text, "")

    def flush(self) -> str:
        return ""


def _with_blanks(*rules: str) -> str:
    return " BLANKS? ".join(rules)


def _json_string_rule(text: str) -> str:
    return json.dumps(json.dumps(text, ensure_ascii=False))


class HermesFormat(TaggedFormat):
    """The tagged format whose calls are JSON."""

    priority = 0
    tool_call_parser_names = ("hermes",)
    call_syntax = _JsonSyntax

    @classmethod
    def detect(cls, tokenizer: tokenizers.Tokenizer, chat_template: str) -> Self:
        return cls(tokenizer)


FORMAT = HermesFormat
