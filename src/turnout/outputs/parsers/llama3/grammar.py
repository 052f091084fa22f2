"""Writes the grammar of a Llama 3 reply whose tool calls or answer are constrained."""

import json
from collections.abc import Sequence

from turnout.outputs.framing import AnswerKind, Framing, answer_rule, token_rule, write_lark
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.llama3.syntax import (
    ARGUMENTS_KEYS,
    FUNCTION_END,
    NAME_KEYS,
    SEPARATORS,
)


def frame_reply(python_tag_id: int, options: ParseOptions, answer: AnswerKind | None) -> Framing:
    """Returns the grammar of a whole reply. `answer` is None if the answer is free text."""
    names = [tool.name for tool in options.tools]
    tag = token_rule(python_tag_id)
    rules = _call_rules(names)
    rules["more_calls"] = "MARGIN?"
    if options.parallel_calls:
        rules["more_calls"] = f"(SEPARATOR? {tag}? call)* MARGIN?"
    rules["calls"] = "call more_calls"

    if options.must_call:
        rules["start"] = f'({tag} | " ")? calls'
    elif answer is None:
        rules |= _prose_rules(names, options.parallel_calls)
        rules["start"] = f"prose ({tag} calls)? | prose_and_call more_calls"
    elif options.answer_is_pattern:
        rules["start"] = f"{answer_rule(answer)} | {tag} calls"
    else:
        rules["start"] = f'{answer_rule(answer)} | ({tag} | " ")? calls'
    return Framing(
        write_lark(rules),
        only_json=answer != "exact" or options.must_call,
        begins_as_prose=answer is None and not options.must_call,
    )


def _call_rules(names: Sequence[str]) -> dict[str, str]:
    """Returns the rule `call`, for a call that begins where no free text can.

    A JSON answer may begin there too. llguidance has one greedy lexer, so the head is cut into
    the same lexemes as that answer, and both stay possible. ARGUMENTS_KEY alone is longer, by its
    colon. That rules out the answer, at the point where the parser takes the text for a call.
    """
    json_tools = []
    function_tools = []
    for index, name in enumerate(names):
        arguments = f"BLANKS? @arguments{index}"
        json_tools.append(f"{_string_rule(name)} comma type? ARGUMENTS_KEY {arguments}")
        function_tools.append(f"{json.dumps(f'<function={name}>')} {arguments}")
    name_key = " | ".join(map(_string_rule, NAME_KEYS))
    return {
        "call": "json_call | function_call",
        "json_call": f'"{{" BLANKS? type? ({name_key}) colon json_tool BLANKS? "}}"',
        "json_tool": " | ".join(json_tools),
        "function_call": f'({" | ".join(function_tools)}) BLANKS? "{FUNCTION_END}"',
        "type": f"{_string_rule('type')} colon {_string_rule('function')} comma",
        "colon": 'BLANKS? ":" BLANKS?',
        "comma": 'BLANKS? "," BLANKS?',
        "ARGUMENTS_KEY": f'({" | ".join(map(_string_rule, ARGUMENTS_KEYS))}) BLANKS? ":"',
        "SEPARATOR": f"/[{SEPARATORS}]/ MARGIN? | MARGIN",
    }


def _prose_rules(names: Sequence[str], parallel_calls: bool) -> dict[str, str]:
    """Returns the rules `prose`, and `prose_and_call` for prose that turns into a call with no tag.

    A lazy lexeme ends as soon as it matches. One takes the text up to where a head has its name.
    Either a tool's own lexeme follows, with the rest of the head, or the prose goes on.
    """
    blanks = r"[ \t\r\n]*"
    type_member = f'({blanks}"type"{blanks}:{blanks}"function"{blanks},)?{blanks}'
    before_name = rf'\{{{type_member}"({"|".join(NAME_KEYS)})"{blanks}:{blanks}"'
    after_name = f'"{blanks},{type_member}"({"|".join(ARGUMENTS_KEYS)})"{blanks}:'
    rules = {
        "leading_json[lazy]": f"/{blanks}{before_name}/",
        "leading_list[lazy]": rf"/{blanks}\[/",
        "up_to_json[lazy]": rf"/(?s:.*)\n\n{before_name}/",
        "up_to_list[lazy]": r"/(?s:.*)\n\n\[/",
        "up_to_function[lazy]": "/(?s:.*)<function=/",
        "openings": "(leading_json | leading_list)? (up_to_json | up_to_list | up_to_function)*",
        "prose": "openings TEXT?",
        "AFTER_NAME": f"/{after_name}/",
    }
    for form, ending in [("json", "AFTER_NAME"), ("list", '"("'), ("function", '">"')]:
        tools = []
        for index, name in enumerate(names):
            rules[f"{form}_name{index}[lazy]"] = f"{json.dumps(name, ensure_ascii=False)} {ending}"
            tools.append(f"{form}_name{index} BLANKS? @arguments{index} BLANKS?")
        rules[f"{form}_rest"] = " | ".join(tools)

    # There is no grammar for keyword arguments, so those of a Python call are one JSON object.
    more_items = '("), " list_rest)*' if parallel_calls else ""
    calls = [
        '(leading_json | openings up_to_json) json_rest "}"',
        f'(leading_list | openings up_to_list) list_rest {more_items} ")]"',
        f'openings up_to_function function_rest "{FUNCTION_END}"',
    ]
    return rules | {"prose_and_call": " | ".join(calls)}


def _string_rule(text: str) -> str:
    """Returns the rule for a JSON string with this text."""
    return json.dumps(json.dumps(text, ensure_ascii=False))
