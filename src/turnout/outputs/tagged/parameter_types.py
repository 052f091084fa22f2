"""Gives the values of an XML call their JSON types, by the tool's schema.

Strings are written without quotes, so only the schema tells "1" from 1. Where it allows a string
and another type, a text that spells a value of the other type is that value.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from turnout.errors import InputError
from turnout.outputs.schema_alternatives import (
    JSON_TYPES,
    Alternative,
    find_alternatives,
    is_among,
    json_type,
)
from turnout.outputs.schema_refs import References, Schema, mapping_under

# Qwen3.5's chat template writes these values as Python does, and Qwen3.6's as JSON.
LITERALS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
BRACKETS = {"array": "[", "object": "{"}
_BLANKS = " \t\r\n"
_NUMBER_START = re.compile(r"-?[0-9]*(\.[0-9]*)?([eE][+-]?[0-9]*)?")
_STRING_OR_LITERAL = re.compile(
    r""""(?:[^"\\]|\\.)*+"?|'(?P<single_quoted>(?:[^'\\]|\\.)*+)(?P<closed>')?|True|False|None""",
    re.DOTALL,
)
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


class ParameterType(NamedTuple):
    """The values that one parameter may have, as far as reading its text goes."""

    types: frozenset[str]  # every value of these is read as such
    constants: tuple[Any, ...] = ()  # and so are these numbers, booleans and null

    @property
    def other_types(self) -> frozenset[str]:
        """The types other than string that some text is read as."""
        return self.types.union(map(json_type, self.constants)) - {"string"}

    def is_surely_string(self, start: str) -> bool:
        """Returns whether every text that begins so is read as a string."""
        if "string" not in self.types:
            return False
        other_types = self.other_types
        start = start.strip(_BLANKS)
        if any(start.startswith(BRACKETS[name]) for name in other_types & BRACKETS.keys()):
            return False
        if other_types & {"integer", "number"} and _NUMBER_START.fullmatch(start):
            return False
        words = [word for word, value in LITERALS.items() if json_type(value) in other_types]
        return not any(word.startswith(start) for word in words) and bool(start or not other_types)

    def to_json(self, text: str) -> str:
        """Returns a whole text as JSON. One that fits no type is still kept, at worst as a string.

        Numbers keep the model's spelling, which parsing and writing them again would not.
        """
        spelling = text.strip(_BLANKS)
        may_be_string = "string" in self.types
        if not may_be_string and spelling.lower() in LITERALS:
            spelling = spelling.lower()
        spelling = _STRING_OR_LITERAL.sub(_respell_as_json, spelling)
        try:
            value = json.loads(spelling, parse_constant=_refuse_constant)
        except (ValueError, RecursionError):
            return json.dumps(text, ensure_ascii=False)
        fits = json_type(value) in self.types - {"string"} or is_among(value, self.constants)
        return spelling if fits or not may_be_string else json.dumps(text, ensure_ascii=False)


_ANY = ParameterType(JSON_TYPES)


class ParameterTypes:
    """The types of one tool's parameters. Where the schema is silent or broken, any is allowed."""

    def __init__(self, schema: Schema) -> None:
        self._types: dict[str | None, ParameterType] = {}
        self._objects: list[Alternative] = []
        try:
            self._references = References(schema)
            self._objects = find_alternatives([schema], self._references)
        except InputError:
            pass
        self.names = frozenset(
            name
            for alternative in self._objects
            for part in alternative.schemas
            for name in mapping_under(part, "properties")
        )

    def of(self, name: str | None) -> ParameterType:
        """Returns a parameter's type. None stands for any name that the schema does not list."""
        if name not in self.names:
            name = None
        if name not in self._types:
            self._types[name] = self._find_type(name)
        return self._types[name]

    def _find_type(self, name: str | None) -> ParameterType:
        branches = []
        for alternative in self._objects:
            schemas = value_schemas(alternative, name)
            if schemas:
                branches.append({"allOf": schemas})
        if not branches:
            return _ANY
        try:
            alternatives = find_alternatives([{"anyOf": branches}], self._references)
        except InputError:
            return _ANY
        return _union(alternatives) if alternatives else _ANY


def value_schemas(alternative: Alternative, name: str | None) -> list[Any]:
    """Returns the schemas that describe one property of an object, or with None an unlisted one.

    No pattern is run, since a user's could take any time. An unlisted name may match any of them.
    """
    found = []
    for schema in alternative.schemas:
        properties = mapping_under(schema, "properties")
        if name is not None and name in properties:
            found.append(properties[name])
            continue
        candidates = list(mapping_under(schema, "patternProperties").values())
        additional = schema.get("additionalProperties")
        if additional is None:
            additional = schema.get("unevaluatedProperties")
        if additional not in (None, True, {}):
            candidates.append(additional)
        if candidates:
            found.append(candidates[0] if len(candidates) == 1 else {"anyOf": candidates})
    return found


def _union(alternatives: Iterable[Alternative]) -> ParameterType:
    types: set[str] = set()
    constants = []
    for alternative in alternatives:
        if alternative.constants is None:
            types |= alternative.types
            continue
        for value in alternative.constants:
            if isinstance(value, str | list | dict):
                types.add(json_type(value))
            else:
                constants.append(value)
    return ParameterType(frozenset(types), tuple(constants))


def _respell_as_json(match: re.Match[str]) -> str:
    """Returns a string or a literal, which may be spelled as in Python, as JSON spells it."""
    text = match[0]
    if text in LITERALS:
        return json.dumps(LITERALS[text])
    if match["closed"]:
        escapes = {"\\'": "'", '"': '\\"'}
        inside = match["single_quoted"]
        inside = _ESCAPE_OR_QUOTE.sub(lambda found: escapes.get(found[0], found[0]), inside)
        text = f'"{inside}"'
    return _CONTROL_CHARACTER.sub(lambda found: json.dumps(found[0])[1:-1], text)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
