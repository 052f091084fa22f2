"""The base of the tagged formats, and the grammar that frames their constrained replies."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import ClassVar

import tokenizers

from turnout.errors import InputError
from turnout.outputs.framing import (
    CANNOT_CONTINUE,
    AnswerKind,
    Framing,
    TagPair,
    answer_rule,
    free_text_rule,
    token_rule,
    write_lark,
)
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.reply_format import ReplyFormat, Turn
from turnout.outputs.tagged.call_syntax import CallSyntax
from turnout.outputs.tagged.parser import ParserConfig, TaggedParser
from turnout.outputs.tagged.position import NEWLINES_AFTER_THINK, TURN_START, find_position
from turnout.outputs.thinking_budget import Reasoning, count_after_last
from turnout.outputs.vocabulary import Vocabulary


class TaggedFormat(ReplyFormat):
    """A format with <think> and <tool_call> tags, for a tokenizer that may lack either pair."""

    reasoning_parser_names = ("qwen3", "deepseek_r1")
    call_syntax: ClassVar[type[CallSyntax]]

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        super().__init__(tokenizer)
        self.think_tags = find_tags(tokenizer, "think")
        self.call_tags = find_tags(tokenizer, "tool_call")
        self.reasoning_start_id = self.think_tags.open_id if self.think_tags else None
        self.reasoning_markers = ("<think>", "</think>") if self.think_tags else None
        self.parses_reasoning = self.think_tags is not None
        self.parses_tool_calls = self.call_tags is not None

    def open_turn(self, prompt_token_ids: Sequence[int], options: ParseOptions) -> Turn | None:
        if options.style != "chat":
            return None
        return _TaggedTurn(self, prompt_token_ids, options)

    def find_reasoning(
        self, prompt_token_ids: Sequence[int], options: ParseOptions
    ) -> Reasoning | None:
        return _TaggedTurn(self, prompt_token_ids, options).find_reasoning()


def find_tags(tokenizer: tokenizers.Tokenizer, name: str) -> TagPair | None:
    """Returns the ids of <name> and </name>, if both are tokens."""
    open_id = tokenizer.token_to_id(f"<{name}>")
    close_id = tokenizer.token_to_id(f"</{name}>")
    if open_id is None or close_id is None:
        return None
    return TagPair(open_id, close_id)


class _TaggedTurn(Turn):
    def __init__(
        self, reply_format: TaggedFormat, prompt_token_ids: Sequence[int], options: ParseOptions
    ) -> None:
        self.parses_tool_calls = reply_format.parses_tool_calls
        self.arguments_syntax = reply_format.call_syntax.arguments_syntax
        self._format = reply_format
        self._prompt_token_ids = prompt_token_ids
        self._options = options
        self._offers_tools = bool(options.tools) and not options.forbid_calls
        self._may_call = self._offers_tools and (self.parses_tool_calls or options.must_call)

    @cached_property
    def _config(self) -> ParserConfig:
        options = self._options
        think_tags = self._format.think_tags
        call_tags = self._format.call_tags
        syntax = self._format.call_syntax.for_tools(options.tools)
        if options.must_call:
            has_untagged_calls = call_tags is None
        else:
            has_free_text = not options.constrains_answer
            has_untagged_calls = syntax.has_optional_tags and self._may_call and has_free_text
        return ParserConfig(
            position=find_position(
                self._format.tokenizer, self._prompt_token_ids, think_tags is not None
            ),
            think_tags=think_tags,
            call_tags=call_tags if self._offers_tools else None,
            syntax=syntax,
            has_untagged_calls=has_untagged_calls,
            parallel_calls=options.parallel_calls,
        )

    def make_parser(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> TaggedParser | None:
        has_calls = self._options.must_call or (self._format.call_tags and self._options.tools)
        if not self._format.think_tags and not has_calls:
            return None
        return self._config.make_parser(vocabulary, skip_special_tokens)

    def find_reasoning(self) -> Reasoning | None:
        """Returns the think block that the reply may open, or that the prompt has left open."""
        think_tags = self._format.think_tags
        if think_tags is None or self._config.position.section == "answer":
            return None
        num_prompt_tokens = 0
        if self._config.position.section == "reasoning":
            num_prompt_tokens = count_after_last(self._prompt_token_ids, think_tags.open_id)
        return Reasoning(self._config.make_parser, ((think_tags.close_id,),), num_prompt_tokens)

    def frame(self, answer: AnswerKind | None, special_ids: Collection[int]) -> Framing:
        options = self._options
        position = self._config.position
        think_tags = self._format.think_tags
        call_tags = self._format.call_tags
        if position.section == "answer" and position.has_text and (answer or options.must_call):
            raise InputError(CANNOT_CONTINUE)
        # A pattern may itself begin with a newline, so the format's own must then be exact.
        is_exact = answer == "exact" and not options.must_call

        # Free text may hold the special tokens that mark no structure, such as grounding tokens.
        turn_start_id = self._format.tokenizer.token_to_id(TURN_START)
        structural_ids = {turn_start_id, *(think_tags or ()), *(call_tags or ())}
        free_ids = [token_id for token_id in special_ids if token_id not in structural_ids]
        rules = {"text": free_text_rule(free_ids), "NEWLINES": r"/\n{1,2}/"}
        if self._may_call:
            rules |= self._call_rules()
        rules["start"] = self._answer_or_calls_rule(answer, position.newlines_due)
        if think_tags:
            reasoning = free_text_rule([*free_ids, think_tags.open_id, *(call_tags or ())])
            after_think = self._answer_or_calls_rule(answer, NEWLINES_AFTER_THINK)
            rules["thought"] = f"({reasoning}) {token_rule(think_tags.close_id)} ({after_think})"
            if position.section == "reasoning":
                rules["start"] = "thought"
            elif position.section == "start" and options.may_think:
                gap = "" if is_exact else "NEWLINES? "
                rules["start"] += f" | {gap}{token_rule(think_tags.open_id)} thought"

        has_raw_calls = self.arguments_syntax != "json"
        return Framing(
            write_lark(rules),
            only_json=answer == "json" if has_raw_calls else not is_exact,
            think_tag=think_tags.open_id if think_tags and position.section == "start" else None,
            call_tags=call_tags if options.tools or options.forbid_calls else None,
            has_raw_calls=has_raw_calls,
            reasoning_calls=self._config if think_tags and self._config.call_tags else None,
        )

    def _answer_or_calls_rule(self, answer: AnswerKind | None, newlines: int) -> str:
        """Returns the rule for what follows the reasoning, after that many newlines."""
        gap = "NEWLINES? " if newlines else ""
        if self._options.must_call:
            return f"{gap}calls"
        if answer is None:
            return "text_and_calls" if self._may_call else "text"
        answer_gap = json.dumps("\n" * newlines) + " " if answer == "exact" else gap
        rule = answer_gap + answer_rule(answer)
        return f"{rule} | {gap}calls" if self._may_call else rule

    def _call_rules(self) -> dict[str, str]:
        """Returns the rule `calls` and, where calls have tags, the rule `text_and_calls`."""
        tags = self._format.call_tags
        call_rules = self._config.syntax.rules(tags)
        rules = call_rules.definitions | {"call": call_rules.call}
        if tags is None:
            return rules | {"calls": "call"}

        prose = "text"
        call = "call"
        opening = token_rule(tags.open_id)
        if call_rules.untagged:
            prose = call_rules.untagged.prose
            call = f"(call | {call_rules.untagged.call})"
            opening = f"({opening} | {call_rules.untagged.opening})"
        if self._options.parallel_calls:
            rules["calls"] = "(call NEWLINES?)+"
            rules["text_and_calls"] = f"{prose} ({call} {prose})*"
        else:
            rules["calls"] = "call NEWLINES?"
            # A model that begins a second call can only end its turn. With the tag masked, it
            # would write the call as text.
            rules["text_and_calls"] = f"{prose} ({call} {prose} {opening}?)?"
        return rules
