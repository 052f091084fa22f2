"""What a reply format needs to write the Lark grammar of a whole reply.

Such a grammar frames the user's constraints: free reasoning, then the answer or the tool calls. The
constraints are grammars of their own, so that each schema's $ref finds its own root. The frame
refers to them as `@answer`, and as `@arguments0` and on for the tools.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Literal, NamedTuple, Protocol

from turnout.outputs.delta import Delta
from turnout.outputs.vocabulary import Vocabulary

# A constrained answer is JSON that may be spelled in any way, or text that must match exactly.
AnswerKind = Literal["json", "exact"]
# A call's arguments are one JSON object, or a <parameter=KEY> element for each.
ArgumentsSyntax = Literal["json", "xml"]

CANNOT_CONTINUE = (
    "structured outputs and forced calls cannot continue an answer, as continue_final_message asks"
)

# What may stand between two of JSON's tokens. With no bound, a model can run on in blanks.
_LINE_BREAK = r"(\x0D?\x0A){1,2}[\x20\x09]{0,64}"
JSON_WHITESPACE = rf"[\x20\x09]{{1,8}}({_LINE_BREAK})?|{_LINE_BREAK}"

# The terminals that every frame may use.
_TERMINALS = {
    "TEXT": "/(?s:.+)/",
    "BLANKS": f"/{JSON_WHITESPACE}/",
    "MARGIN": r"/[ \t\r\n]{1,2}/",  # after a JSON document, and before a call's arguments
}


class TagPair(NamedTuple):
    """The token ids of an opening and a closing tag, such as <think> and </think>."""

    open_id: int
    close_id: int


class ReasoningCallParser(Protocol):
    """A parser that can tell when the reasoning so far ends in tool calls."""

    @property
    def is_past_reasoning(self) -> bool:
        """Whether the answer has begun."""

    def add(self, token_id: int, delta: Delta) -> None:
        """Reads the completion's next token."""

    def calls_in_reasoning(self) -> list[int]:
        """Returns the tokens of the calls that the reasoning would yield if the turn ended here."""


class ReasoningCalls(Hashable, Protocol):
    """Describes a reply that may end in calls inside its reasoning. It is hashed and pickled."""

    @property
    def answer_prefix(self) -> list[int]:
        """The fewest tokens that take the grammar to where a call can begin."""

    def make_parser(self, vocabulary: Vocabulary) -> ReasoningCallParser:
        """Returns a parser for one completion."""


class Framing(NamedTuple):
    """A reply's grammar, and what its masks must know about how the reply is parsed."""

    lark: str
    # All constrained text is JSON, so the masks can find its strings by their quotes.
    only_json: bool
    # JSON stands among other constrained text, so the masks must ask the matcher where it is.
    has_json_parts: bool = False
    # The reply begins as free text, which may turn into JSON with no token to mark the place.
    begins_as_prose: bool = False
    # This tag opens the reasoning if the reply begins with it.
    think_tag: int | None = None
    # These tags are never text, except in a string of a call.
    call_tags: TagPair | None = None
    # A call's strings have no quotes or escapes, whatever the fields above say of the answer.
    has_raw_calls: bool = False
    reasoning_calls: ReasoningCalls | None = None


def plain_framing(answer: AnswerKind) -> Framing:
    """Returns the grammar of a reply that is nothing but the answer."""
    return Framing(write_lark({"start": answer_rule(answer)}), only_json=answer == "json")


def answer_rule(answer: AnswerKind) -> str:
    """Returns the rule for a constrained answer.

    JSON may begin with a space, which is a part of most tokens that open it.
    """
    return '" "? @answer MARGIN?' if answer == "json" else "@answer"


def free_text_rule(special_ids: Collection[int] = ()) -> str:
    """Returns the rule for any text, which may hold these special tokens."""
    if not special_ids:
        return "TEXT?"
    return f"TEXT? ({token_rule(*sorted(special_ids))} TEXT?)*"


def token_rule(*token_ids: int) -> str:
    """Returns the rule for any one of these tokens."""
    return f"<[{','.join(map(str, token_ids))}]>"


def write_lark(rules: Mapping[str, str]) -> str:
    """Returns the grammar with these rules and terminals, by name, and the shared terminals."""
    return "".join(f"{name}: {rule}\n" for name, rule in {**rules, **_TERMINALS}.items())
