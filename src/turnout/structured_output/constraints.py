"""What a user's schemas, patterns and grammars become in llguidance's terms."""

import json
import logging
import re
from typing import Any, Literal, NamedTuple

from turnout.config.structured import StructuredOutputsParams, read_schema
from turnout.errors import InputError
from turnout.outputs.framing import JSON_WHITESPACE, AnswerKind, ArgumentsSyntax
from turnout.outputs.parse_options import Tool
from turnout.structured_output.schema_keywords import allows_type
from turnout.structured_output.schemas import compact_json, rewrite_schema
from turnout.structured_output.xml_arguments import xml_arguments_lark

_ALL_ESCAPES = {"json_allow_general_unicode_escapes": True}
_ESCAPE_OPTIONS = ("json_allowed_escapes", *_ALL_ESCAPES)
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(
    r"\\(?:u(?P<short>[0-9a-fA-F]{4})|U(?P<long>[0-9a-fA-F]{8})|(?P<bracket>[\[\]])|.)"
)
# Lark's strings, comments and regexes are matched only so that nothing is match inside them.
_LARK_PART = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|(?://|#).*|/(?:[^/\\\n]|\\.)++/?'
    r"|(?P<json>%json\s*+)(?=\{)|(?P<temperature>[\[,]\s*+temperature\s*+=)"
)
_ERROR_POSITION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
logger = logging.getLogger(__name__)


class Constraint(NamedTuple):
    """One constraint as the user gave it. It is cheap to make, to hash and to send."""

    label: str  # what errors call it
    kind: Literal["json", "arguments", "regex", "choice", "grammar"]
    source: str  # JSON, for a schema or a list of choices
    limits_escapes: bool = False  # the schema's x-guidance says which escapes it allows
    syntax: ArgumentsSyntax = "json"  # of a tool's arguments

    @property
    def is_schema(self) -> bool:
        """Whether its source is a JSON schema."""
        return self.kind in ("json", "arguments")

    @property
    def is_json(self) -> bool:
        """Whether it describes JSON that may be spelled in any way."""
        return self.is_schema and self.syntax == "json" and not self.limits_escapes

    @property
    def answer_kind(self) -> AnswerKind:
        """What a reply format must know about it to frame it as the answer."""
        return "json" if self.is_json else "exact"

    @property
    def has_json_parts(self) -> bool:
        """Whether it is a grammar that holds such JSON among other text."""
        if self.kind != "grammar" or any(option in self.source for option in _ESCAPE_OPTIONS):
            return False
        return "%json" in self.source


def answer_constraint(params: StructuredOutputsParams) -> Constraint:
    """Returns the constraint on a reply's answer."""
    if params.regex is not None:
        return Constraint("the regex", "regex", params.regex)
    if params.choice is not None:
        return Constraint("the choice", "choice", json.dumps(params.choice))
    if params.grammar is not None:
        return Constraint("the grammar", "grammar", params.grammar)
    label = "the JSON schema"
    schema = _ANY_OBJECT if params.json is None else read_schema(label, params.json)
    return _schema_constraint(label, "json", schema)


def arguments_constraint(tool: Tool, forced: bool, syntax: ArgumentsSyntax) -> Constraint:
    """Returns the constraint on a tool's arguments.

    They may be any object, unless the call is forced or the tool is strict.
    """
    label = f"the schema of the tool {tool.name!r}"
    schema: dict[str, Any] = _ANY_OBJECT
    if forced or tool.strict:
        schema = _NO_ARGUMENTS if tool.parameters is None else read_schema(label, tool.parameters)
    if not allows_type(schema, "object"):
        raise InputError(f"{label} must have the type object")
    return _schema_constraint(label, "arguments", schema)._replace(syntax=syntax)


def to_lark(constraint: Constraint) -> str:
    """Returns the constraint as a Lark grammar, or raises InputError."""
    match constraint.kind:
        case "regex":
            return _regex_to_lark(constraint.source)
        case "choice":
            choices = map(json.dumps, json.loads(constraint.source))
            return "start: CHOICE\nCHOICE: " + " | ".join(choices)
        case "grammar":
            return _grammar_to_lark(constraint.source)
    return _schema_to_lark(constraint)


def enforcement_error(label: str, message: str, is_schema: bool) -> InputError:
    """Returns the error for a problem that llguidance reported.

    Its errors have no type or code, so this is where they are told apart by their text.
    """
    # What follows is advice to set an option that users lack.
    reason, _, _ = summarize_error(message).partition(". Enable '")
    is_about_pattern = reason.startswith(("regex parse error", "lookarounds"))
    if is_about_pattern and is_schema:
        reason = f"a pattern is not supported: {reason}"
    return InputError(f"{label} cannot be enforced: {reason}")


def summarize_error(message: str) -> str:
    """Returns an error of llguidance's as one short line.

    It follows an error with the whole grammar, and may quote any length of it. The reason why a
    regex is invalid comes on a later line.
    """
    first_line, *later_lines = message.strip().splitlines() or [""]
    summary = _ERROR_POSITION.sub("", first_line).removesuffix(":")
    for line in later_lines:
        if line.startswith("error: "):
            summary += line.removeprefix("error")
            break
    if len(summary) > 300:
        return f"{summary[:150]} ... {summary[-150:]}"
    return summary


def _schema_constraint(
    label: str, kind: Literal["json", "arguments"], schema: dict[str, Any]
) -> Constraint:
    options = schema.get("x-guidance")
    limits_escapes = isinstance(options, dict) and not options.keys().isdisjoint(_ESCAPE_OPTIONS)
    return Constraint(label, kind, compact_json(schema), limits_escapes)


def _schema_to_lark(constraint: Constraint) -> str:
    schema = json.loads(constraint.source)
    user_options = schema.get("x-guidance") or {}
    if not isinstance(user_options, dict):
        raise InputError(f"the x-guidance of {constraint.label} must be an object")
    options: dict[str, Any] = _ALL_ESCAPES.copy()
    if user_options.get("whitespace_flexible") is not False:
        options["whitespace_pattern"] = JSON_WHITESPACE
    try:
        rewritten = rewrite_schema(schema)
        if constraint.kind == "arguments":
            rewritten |= _ANY_OBJECT
        rewritten["x-guidance"] = options | user_options
        if constraint.syntax == "xml":
            return xml_arguments_lark(schema, rewritten)
    except InputError as error:
        raise InputError(f"{constraint.label} cannot be enforced: {error}") from None
    return "start: %json " + compact_json(rewritten)


def _regex_to_lark(regex: str) -> str:
    from llguidance import regex_to_lark

    num_last_backslashes = len(regex) - len(regex.rstrip("\\"))
    if num_last_backslashes % 2:  # the converter would drop the odd one
        raise InputError("the regex ends in a backslash that escapes nothing")
    return f"start: /{regex_to_lark(regex, '')}/" if regex else 'start: ""'


def _grammar_to_lark(grammar: str) -> str:
    """Returns a grammar in GBNF or in Lark as one in Lark."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if not _GBNF_RULE.search(grammar):
        return _adjust_lark(grammar)
    try:
        return gbnf_to_lark(_GBNF_ESCAPE.sub(_respell_gbnf_escape, grammar))
    except Exception as error:  # the converter raises nothing narrower
        raise InputError(
            f"the grammar is neither Lark nor GBNF: {summarize_error(str(error))}"
        ) from None


def _respell_gbnf_escape(escape: re.Match[str]) -> str:
    r"""Returns a GBNF escape in a spelling that survives conversion to Lark.

    The converter drops the leading zeros of a code point, and Lark's strings lack \[ and \].
    """
    digits = escape["short"] or escape["long"]
    if digits:
        code_point = int(digits, 16)
    elif escape["bracket"]:
        code_point = ord(escape["bracket"])
    else:
        return escape[0]
    if 0xD800 <= code_point <= 0xDFFF:
        return escape[0]
    return f"\\x{code_point:02x}" if code_point < 0x80 else chr(code_point)


def _adjust_lark(lark: str) -> str:
    """Returns the grammar with every \\u escape allowed in its %json parts.

    It also warns of a temperature in the grammar.
    """
    chunks = []
    position = 0
    has_temperature = False
    while match := _LARK_PART.search(lark, position):
        chunks.append(lark[position : match.end()])
        position = match.end()
        has_temperature |= bool(match["temperature"])
        if not match["json"]:
            continue
        try:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            schema["x-guidance"] = _ALL_ESCAPES | schema.get("x-guidance", {})
        except (ValueError, TypeError, RecursionError):
            return lark  # llguidance says what is wrong with it
        chunks.append(json.dumps(schema, separators=(",", ":")))
    if has_temperature:
        logger.warning("a grammar's temperature= has no effect: the request's temperature applies")
    return "".join(chunks) + lark[position:]
