"""Writes the grammar of an XML call's parameters from the tool's schema.

Whatever it allows, the reply's parser reads as arguments that fit the schema. So a string may be no
text that the parser would read as another type, or as the end of the value.

llguidance's lexer is greedy and never backtracks. Each string and literal is therefore one terminal
together with its closing tag, and no string may begin like the JSON that could stand in its place.
"""

import json
import re
import sys
from collections.abc import Collection, Sequence
from typing import Any

from turnout.errors import InputError
from turnout.outputs.schema_alternatives import Alternative, find_alternatives, is_among, json_type
from turnout.outputs.schema_refs import (
    COMPOSITIONS,
    References,
    Schema,
    mapping_under,
    required_names,
)
from turnout.outputs.tagged.parameter_types import (
    BRACKETS,
    LITERALS,
    ParameterType,
    ParameterTypes,
    value_schemas,
)
from turnout.outputs.tagged.xml_call import (
    AMBIGUOUS_LINE,
    FUNCTION_END,
    KEY,
    PARAMETER_END,
    PARAMETER_START,
)
from turnout.structured_output.schemas import compact_json
from turnout.structured_output.string_patterns import FORMAT_PATTERNS, whole_match_pattern

NO_TEXT_FITS = "NoExtensionBias"  # llguidance's only sign of it is this word in its error
_BLANKS = r"[ \t\r\n]*"
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# A negated terminal that ends in any bytes is seen at once to have failed. With /(?s:.*)/ there,
# llguidance would try every length up to a string's maxLength, and run out of fuel.
_ANY_BYTES = r"(~/[^\s\S]/)"
_TYPES_WRITTEN_AS_JSON = frozenset(["integer", "number", "array", "object"])
_DEFINITION_NAME = re.compile(r'"\$ref":"#/\$defs/(\d+)"')


def xml_arguments_lark(schema: Schema, rewritten: Schema) -> str:
    """Returns the grammar of all that follows `<function=NAME>`, or raises InputError.

    `rewritten` is the schema as llguidance would enforce it on JSON, and must be known to compile.
    """
    return _GrammarWriter(schema, rewritten).write()


class _GrammarWriter:
    """Writes one tool's grammar."""

    def __init__(self, schema: Schema, rewritten: Schema) -> None:
        self._root = rewritten
        self._references = References(rewritten)
        self._parameter_types = ParameterTypes(schema)  # as the parser has them
        self._names: dict[str, str] = {}  # of each rule and terminal, by its definition

    def write(self) -> str:
        """Returns the grammar."""
        alternatives = find_alternatives([self._root], self._references)
        rules = [rule for rule in map(self._object_rule, alternatives) if rule is not None]
        if not rules:
            raise InputError("no arguments that fit it can be written in XML")
        end = _literal(f"\n{FUNCTION_END}")
        start = " | ".join(f"{rule} {end}" for rule in rules)
        lines = [f"start: {start}", _unambiguous_definition()]
        lines += [f"{name}: {body}" for body, name in self._names.items()]
        return "\n".join(lines) + "\n"

    def _object_rule(self, alternative: Alternative) -> str | None:
        """Returns the rule for the parameters, in the schema's order, or None if none fit."""
        schemas = alternative.schemas
        listed = [name for schema in schemas for name in mapping_under(schema, "properties")]
        required = dict.fromkeys(name for schema in schemas for name in required_names(schema))
        names = dict.fromkeys([*listed, *required])
        unlisted_value = self._value_rule(alternative, None)
        max_count = len(names) if unlisted_value is None else None
        _check_enforceable(alternative, len(required), max_count)

        elements = []
        for name in names:
            value = self._value_rule(alternative, name)
            if value is None:
                if name in required:
                    return None
                continue
            if not re.fullmatch(KEY, name):
                raise InputError(f"the name {name!r:.200} cannot be written in an XML call")
            opening = _literal(f"\n{PARAMETER_START}{name}>\n")
            elements.append(f"{opening} {value}" if name in required else f"({opening} {value})?")
        if unlisted_value is not None:
            opening = self._unlisted_opening([*names, *sorted(self._parameter_types.names)])
            elements.append(f"({opening} {unlisted_value})*")
        return " ".join(elements)

    def _unlisted_opening(self, names: Sequence[str]) -> str:
        """Returns the terminal for the opening tag of a parameter with none of these names."""
        key = _regex(KEY)
        if names:
            key += f" & ~{_any_literal(names)}"
        before = _literal(f"\n{PARAMETER_START}")
        after = _literal(">\n")
        return self._define("KEY", f"{before} ({key}) {after}")

    def _value_rule(self, parent: Alternative, name: str | None) -> str | None:
        """Returns the rule for a parameter's value and closing tag, or None if no value fits."""
        schemas = value_schemas(parent, name)
        alternatives = find_alternatives(schemas, self._references)
        closing = _literal(f"\n{PARAMETER_END}")
        if any(map(_allows_any_value, alternatives)):
            return self._define("TEXT", f"UNAMBIGUOUS {closing}")

        parameter_type = self._parameter_types.of(name)
        texts: list[str] = []
        json_types: set[str] = set()
        for alternative in alternatives:
            texts += map(_literal, _literals_in(alternative))
            string = self._string_terminal(alternative, parameter_type)
            if string:
                texts.append(string)
            json_types |= alternative.types & _TYPES_WRITTEN_AS_JSON
        options = []
        if texts:
            options.append(self._define("TEXT", f"({' | '.join(texts)}) {closing}"))
        if json_types:
            options.append(f"{self._json_rule(schemas, json_types)} {closing}")
        return f"({' | '.join(options)})" if options else None

    def _string_terminal(
        self, alternative: Alternative, parameter_type: ParameterType
    ) -> str | None:
        """Returns the terminal for the strings that fit an alternative, or None if none does."""
        schemas = alternative.schemas
        min_length, max_length = _bounds(schemas, "minLength", "maxLength")
        lengths = range(min_length, sys.maxsize if max_length is None else max_length + 1)
        if "string" not in alternative.types or not lengths:
            return None
        if alternative.constants is None:
            conditions = ["UNAMBIGUOUS"]
            if max_length is not None:
                conditions.append(f"/(?s:.{{{min_length},{max_length}}})/")
            elif min_length:
                conditions.append(f"/(?s:.{{{min_length},}})/")
            if parameter_type.other_types:
                conditions.append("~" + _other_types_terminal(parameter_type.other_types))
        else:
            strings = [
                text
                for text in alternative.constants
                if _reads_back(text, parameter_type) and len(text) in lengths
            ]
            if not strings:
                return None
            conditions = [_any_literal(strings)]
        patterns = _patterns_in(schemas)
        conditions += [_regex(whole_match_pattern(pattern)) for pattern in patterns]
        terminal = f"({' & '.join(conditions)})"
        # A pattern may exclude all that the other conditions allow, which would be a dead end.
        return None if patterns and _matches_nothing(terminal) else terminal

    def _json_rule(self, schemas: list[Any], types: Collection[str]) -> str:
        """Returns the rule for the JSON that fits these schemas and has one of these types."""
        schema: Schema = {"allOf": [*schemas, {"type": sorted(types)}]}
        definitions = self._definitions_used_by(schema)
        if definitions:
            schema["$defs"] = definitions
        schema["x-guidance"] = self._root["x-guidance"]
        return self._define("json", f"%json {compact_json(schema)}")

    def _definitions_used_by(self, schema: Schema) -> Schema:
        """Returns the $defs that a schema leads to. All of them, for each value, could be huge."""
        definitions = mapping_under(self._root, "$defs")
        used: Schema = {}
        unread = [schema]
        while unread:
            for name in _DEFINITION_NAME.findall(compact_json(unread.pop())):
                if name in definitions and name not in used:
                    used[name] = definitions[name]
                    unread.append(definitions[name])
        return used

    def _define(self, prefix: str, body: str) -> str:
        """Returns the name of a rule or, with a prefix in capitals, of a terminal."""
        return self._names.setdefault(body, f"{prefix}_{len(self._names)}")


def _check_enforceable(alternative: Alternative, min_count: int, max_count: int | None) -> None:
    """Refuses what restricts the set of parameters by other means than listing them.

    The counts are the fewest and the most parameters that the grammar would allow.
    """
    where = "at the top level of a tool that is called in XML"
    if alternative.constants is not None:
        raise InputError(f"const and enum are not supported {where}")
    if any(schema.get("patternProperties") for schema in alternative.schemas):
        raise InputError(f"patternProperties and propertyNames are not supported {where}")
    lowest, highest = _bounds(alternative.schemas, "minProperties", "maxProperties")
    may_have_too_many = highest is not None and (max_count is None or max_count > highest)
    if min_count < lowest or may_have_too_many:
        raise InputError(f"minProperties and maxProperties are not supported {where}")


def _bounds(schemas: Sequence[Schema], lower: str, upper: str) -> tuple[int, int | None]:
    """Returns the tightest of the schemas' bounds under these two keywords."""
    lowest = max((int(schema.get(lower, 0)) for schema in schemas), default=0)
    highest = min((int(schema[upper]) for schema in schemas if upper in schema), default=None)
    return lowest, highest


def _unambiguous_definition() -> str:
    """Returns the line that defines UNAMBIGUOUS: any text in which the parser finds no end."""
    ambiguous = rf'({_ANY_BYTES} "\n")? {_regex(AMBIGUOUS_LINE)} {_ANY_BYTES}'
    return f"UNAMBIGUOUS: /(?s:.*)/ & ~({ambiguous})"


def _patterns_in(schemas: Sequence[Schema]) -> list[str]:
    """Returns the patterns that a string must match, those of its formats included."""
    patterns = []
    for schema in schemas:
        patterns += [schema.get("pattern"), FORMAT_PATTERNS.get(schema.get("format", ""))]
    return [pattern for pattern in patterns if pattern]


def _matches_nothing(terminal: str) -> bool:
    """Returns whether llguidance finds that no text matches a terminal."""
    from llguidance import LLMatcher, LLTokenizer

    lark = f'start: TEXT\nTEXT: {terminal} "."\n{_unambiguous_definition()}\n'
    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0)
    matcher.compute_bitmask()
    return NO_TEXT_FITS in matcher.get_error()


def _allows_any_value(alternative: Alternative) -> bool:
    return all(schema.keys() <= {"$ref", *COMPOSITIONS} for schema in alternative.schemas)


def _literals_in(alternative: Alternative) -> list[str]:
    """Returns the spellings of those of true, false and null that fit an alternative."""
    return [
        word
        for word, value in LITERALS.items()
        if json_type(value) in alternative.types
        and (alternative.constants is None or is_among(value, alternative.constants))
    ]


def _reads_back(constant: object, parameter_type: ParameterType) -> bool:
    """Returns whether a constant is a string that the parser reads as itself."""
    if not isinstance(constant, str) or re.search(f"(?m)^(?:{AMBIGUOUS_LINE})", constant):
        return False
    return bool(json.loads(parameter_type.to_json(constant)) == constant)


def _other_types_terminal(types: frozenset[str]) -> str:
    """Returns the terminal for the texts that are, or begin like, a value of one of these types."""
    wholes = [word for word, value in LITERALS.items() if json_type(value) in types]
    starts = [re.escape(bracket) for name, bracket in BRACKETS.items() if name in types]
    if types & {"integer", "number"}:
        number = _NUMBER if "number" in types else _INTEGER
        wholes.append(number)
        starts.append(rf"{number}[ \t\r]*\n")
    options = [_regex(whole + _BLANKS) for whole in wholes]
    options += [f"{_regex(start)} {_ANY_BYTES}" for start in starts]
    return f"({_regex(_BLANKS)} ({' | '.join(options)}))"


def _any_literal(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(_literal, dict.fromkeys(texts)))})"


def _literal(text: str) -> str:
    return json.dumps(text)


def _regex(pattern: str) -> str:
    """Returns a pattern as a terminal, in which \\d and \\w are ASCII, as they are in a schema."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
