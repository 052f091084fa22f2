"""The Lark grammar of a whole reply: free reasoning, then the answer or calls as the model's format frames them.

The user's constraints are grammars of their own, so that each schema's $ref finds its own root: `@answer`, and
`@arguments0` and on for the tools.
"""

import json
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from turnout.errors import InputError
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.harmony import Harmony
from turnout.outputs.parsers.harmony_header import ROLE
from turnout.outputs.parsers.hermes import AFTER_THINK, Pair, Place, Qwen
from turnout.structured_output.constraints import BLANKS, Constraint

_CONTINUED = (
    "structured outputs and forced calls cannot continue an answer, as continue_final_message asks"
)
_HARMONY_NAME = re.compile(r"[\w./:-]{1,128}", re.ASCII)  # what a header can hold
_TERMINALS = {
    "TEXT": "/(?s:.+)/",
    "NEWLINES": r"/\n{1,2}/",
    "BLANKS": f"/{BLANKS}/",
    "MARGIN": r"/[ \t\r\n]{1,2}/",  # after a JSON document, and before a call's arguments
    "CONTENT_TYPE": r"/ ?[A-Za-z0-9_\/+-]{1,64}/",
}


class Framing(NamedTuple):
    """A reply's grammar, and what its masks must know about how the reply is parsed."""

    lark: str
    only_json: bool  # is constrained, so the masks can find its strings by their quotes
    think_tag: int | None = None  # it opens the reasoning if the reply begins with it
    call_tags: Pair | None = None  # they are never text, except in a string of a call
    has_json_parts: bool = False  # among other constrained text, so the masks must ask the matcher


def plain_framing(answer: Constraint) -> Framing:
    return Framing(
        _lark({"start": _answer_rule(answer)}), answer.is_json, has_json_parts=answer.has_json_parts
    )


def qwen_framing(
    qwen: Qwen,
    place: Place,
    reading: ParseOptions,
    answer: Constraint | None,
    free_special_ids: Collection[int],
) -> Framing:
    """`free_special_ids` are the special tokens that free text may hold, such as grounding tokens."""
    if place.part == "answer" and place.begun and (answer or reading.must_call):
        raise InputError(_CONTINUED)
    rules = {"text": _free(free_special_ids)}
    may_call = reading.tools and not reading.forbid_calls and (qwen.call or reading.must_call)
    if may_call:
        rules |= _qwen_call_rules(qwen, reading)

    # A pattern may itself begin with a newline, so the format's own must then be exact.
    is_exact = answer is not None and not answer.is_json and not reading.must_call

    def answer_after(newlines: int) -> str:
        """Returns the rule for the answer, where the format has that many newlines before it."""
        gap = "NEWLINES? " if newlines else ""
        if reading.must_call:
            return f"{gap}calls"
        if answer is None:
            return "text_and_calls" if may_call else "text"
        answer_gap = json.dumps("\n" * newlines) + " " if is_exact else gap
        return answer_gap + _answer_rule(answer) + (f" | {gap}calls" if may_call else "")

    start = answer_after(place.newlines)
    if qwen.think:
        thought = _free([*free_special_ids, qwen.think.open, *(qwen.call or ())])
        rules["thought"] = f"({thought}) <[{qwen.think.close}]> ({answer_after(len(AFTER_THINK))})"
        if place.part == "reasoning":
            start = "thought"
        elif place.part == "start" and reading.may_think:
            start += f" | {'' if is_exact else 'NEWLINES? '}<[{qwen.think.open}]> thought"

    think_tag = qwen.think.open if qwen.think and place.part == "start" else None
    call_tags = qwen.call if reading.tools or reading.forbid_calls else None
    return Framing(_lark(rules | {"start": start}), not is_exact, think_tag, call_tags)


def _qwen_call_rules(qwen: Qwen, reading: ParseOptions) -> dict[str, str]:
    def spaced(*parts: str) -> str:
        return " BLANKS? ".join(parts)

    def key(name: str) -> str:
        return json.dumps(json.dumps(name, ensure_ascii=False))

    tools = [
        spaced(key(tool.name), '","', key("arguments"), '":"', f"@arguments{index}")
        for index, tool in enumerate(reading.tools)
    ]
    body = spaced('"{"', key("name"), '":"', f"({' | '.join(tools)})", '"}"')
    if qwen.call is None:
        return {"calls": body}
    opening = f"<[{qwen.call.open}]>"
    rules = {"call": spaced(opening, body, f"<[{qwen.call.close}]>")}
    if reading.parallel_calls:
        return rules | {"calls": "(call NEWLINES?)+", "text_and_calls": "text (call text)*"}
    # A model that begins a second call can only end its turn. With the tag masked, it would write the call as text.
    return rules | {"calls": "call NEWLINES?", "text_and_calls": f"text (call text {opening}?)?"}


def harmony_framing(
    harmony: Harmony,
    open_message: Sequence[int],
    prompt: Sequence[int],
    reading: ParseOptions,
    answer: Constraint | None,
) -> Framing:
    rules = {f"_{name}": f"<[{token_id}]>" for token_id, name in harmony.markers.items()}
    rules["text"] = _free(())
    rules["next"] = f'_start "{ROLE}" turn'
    rules["aside"] = "text _end next"
    rules["type"] = '" json" | " code" | " "? _constrain CONTENT_TYPE'
    rules["final"] = (
        f"{_answer_rule(answer)} _end? _return" if answer else "text (_end? _return | _end next)"
    )
    rules["any_channel"] = '_channel ("analysis" | "commentary" | "final")'
    turns = ['_channel "analysis" type? _message aside']
    if not reading.must_call:
        turns.append('_channel "final" type? _message final')
        # Commentary with no type leads up to a call, and must not be forced into the answer's form.
        turns.append(f'_channel "commentary" {"type" if answer else "type?"} _message final')
    for index, tool in enumerate(() if reading.forbid_calls else reading.tools):
        if not _HARMONY_NAME.fullmatch(tool.name):
            raise InputError(
                f"the tool name {tool.name[:130]!r} must be 1 to 128 letters, digits or any of _-./:"
            )
        to = f'" to=functions.{tool.name}"'
        header = f"(any_channel {to} (any_channel {to}?)? | {to} (any_channel {to}?)?) type?"
        turns.append(f"{header} _message MARGIN? @arguments{index} MARGIN? _call")
    rules["turn"] = " | ".join(turns)

    written = harmony.tokenizer.decode(list(open_message), skip_special_tokens=False)
    header, in_text, text = written.removeprefix(f"<|start|>{ROLE}").partition("<|message|>")
    if not written:
        start = f'"{ROLE}" turn' if harmony.markers[prompt[-1]] == "start" else "next"
    elif not header and not in_text:
        start = "turn"
    elif in_text and header == "<|channel|>analysis":
        start = "aside"
    elif (
        in_text and header == "<|channel|>final" and not reading.must_call and not (answer and text)
    ):
        start = "final"
    else:
        raise InputError(
            _CONTINUED
            if in_text
            else "a reply cannot be constrained from inside a message's header"
        )
    only_json = answer is None or answer.is_json or reading.must_call
    return Framing(_lark(rules | {"start": start}), only_json)


def _answer_rule(answer: Constraint) -> str:
    """Returns the rule for the answer. JSON may begin with a space, which is part of most tokens that open it."""
    return '" "? @answer MARGIN?' if answer.is_json else "@answer"


def _free(special_ids: Collection[int]) -> str:
    return (
        f"TEXT? (<[{','.join(map(str, sorted(special_ids)))}]> TEXT?)*" if special_ids else "TEXT?"
    )


def _lark(rules: dict[str, str]) -> str:
    return "".join(f"{name}: {rule}\n" for name, rule in (rules | _TERMINALS).items())
