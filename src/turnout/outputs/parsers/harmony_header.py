"""The header of a harmony message, which says whom the message is for.

    <|start|>assistant [to=RECIPIENT]<|channel|>CHANNEL [to=RECIPIENT] [[<|constrain|>]TYPE]<|message|>

A header is sampled like any other text, so a part of it may be missing, repeated or mixed with other words.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

ROLE = "assistant"
_NAMES = {"start": (ROLE,), "channel": ("analysis", "commentary", "final"), "constrain": ()}
_NOT_TOOLS = (ROLE, "user", "all")
_RECIPIENT = re.compile(r"\bto=([\w./:-]+)")
_TYPE = re.compile(r"\s*[\w/+-]+")

# A complete header ends at <|message|>. An open one runs into its message's text. A cut one stops anywhere, even
# inside a word, because the reply ended or another message began.
Ending = Literal["complete", "open", "cut"]


@dataclass(slots=True)
class Section:
    """The text that follows one of the header's special tokens."""

    marker: str
    text: str = ""


class Header(NamedTuple):
    channel: str | None  # "" if it is not one of harmony's
    tool: str | None
    stray: str  # text that is no field


def read_header(sections: Sequence[Section], ending: Ending) -> Header:
    channel: str | None = None
    tool: str | None = None
    strays = []
    for section in sections:
        name, rest = _take_name(section)
        if section.marker == "channel":
            channel = name or channel or ""
        # Without <|message|> the fields run into the message's own text, where "to=" may be prose.
        found = _RECIPIENT.search(rest)
        if (
            found
            and (ending == "complete" or not rest[: found.start()].strip())
            and tool in (None, found[1])
        ):
            tool = None if found[1] in _NOT_TOOLS else found[1]
            rest = rest[: found.start()] + rest[found.end() :]
        if section is sections[-1]:
            may_have_type = ending == "complete" or (ending == "cut" and tool)
            is_type = may_have_type and rest[:1].isspace() and _TYPE.fullmatch(rest.rstrip())
            if is_type or (ending == "cut" and _begins_a_field(section, rest)):
                break
        if rest.strip():
            strays.append(rest if channel is None and tool is None else rest.lstrip())
    return Header(channel, tool, " ".join(strays))


def _take_name(section: Section) -> tuple[str, str]:
    """The role, channel or type that the section starts with, and the text after it."""
    is_recipient = _RECIPIENT.match(section.text.lstrip())
    if section.marker == "constrain" and not is_recipient and (found := _TYPE.match(section.text)):
        return found[0], section.text[found.end() :]
    text = section.text.lstrip()
    name = next(filter(text.startswith, _NAMES[section.marker]), "")
    return name, text.removeprefix(name) if name else section.text


def _begins_a_field(section: Section, rest: str) -> bool:
    return " to=".startswith(rest) or any(
        name.startswith(section.text) for name in _NAMES[section.marker]
    )
