"""Expands a JSON schema's allOf, anyOf, oneOf and $ref into a flat list of alternatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from turnout.errors import InputError
from turnout.outputs.schema_refs import References, Schema, allows_anything, constants

JSON_TYPES = frozenset(["string", "integer", "number", "boolean", "null", "array", "object"])
# Tools that are written by hand often name Python's types.
_TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_MAX_STEPS = 50_000  # a small schema can have exponentially many alternatives


class Alternative(NamedTuple):
    """One way to fit a schema."""

    schemas: tuple[Schema, ...]  # a value fits them all; their compositions are already applied
    types: frozenset[str]  # "integer" is among them wherever "number" is
    constants: list[Any] | None  # the only values, if a `const` or an `enum` lists them


class _Choice(NamedTuple):
    """The branches of an anyOf or a oneOf."""

    branches: list[Any]


def find_alternatives(schemas: Sequence[Any], references: References) -> list[Alternative]:
    """Returns the ways to fit all of these schemas, less those that no type or constant is left in.

    A oneOf is taken for an anyOf. Raises InputError for a broken $ref, or too many alternatives.
    """
    alternatives = []
    # Each entry has the schemas that have been applied, and those that remain to be.
    stack: list[tuple[tuple[Schema, ...], Sequence[Any]]] = [((), schemas)]
    num_steps = 0
    while stack:
        applied, remaining = stack.pop()
        num_steps += 1 + len(applied) + len(remaining)
        if num_steps > _MAX_STEPS:
            raise InputError("it combines too many alternatives through anyOf, oneOf and $ref")
        if not remaining:
            alternatives.append(_intersect(applied))
            continue
        schema, *rest = remaining
        if isinstance(schema, _Choice):
            stack += [(applied, (branch, *rest)) for branch in reversed(schema.branches)]
        elif isinstance(schema, dict) and not any(schema is other for other in applied):
            stack.append(((*applied, schema), (*_parts(schema, references), *rest)))
        elif schema is not False:
            stack.append((applied, rest))
    return [alternative for alternative in alternatives if alternative.types]


def json_type(value: object) -> str:
    """Returns the name of a JSON value's type."""
    return _TYPE_NAMES[type(value)]


def is_among(value: object, values: Sequence[object]) -> bool:
    """Returns whether a JSON value equals one of these. Unlike in Python, true is not 1."""
    is_boolean = isinstance(value, bool)
    return any(value == other and is_boolean == isinstance(other, bool) for other in values)


def _parts(schema: Schema, references: References) -> list[Any]:
    """Returns the schemas and the choices that a schema is composed of."""
    parts = []
    if schema.get("$ref") is not None:
        parts.append(references.target(schema))
    if isinstance(schema.get("allOf"), list):
        parts += schema["allOf"]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            parts.append(_Choice(schema[keyword]))
    return parts


def _intersect(schemas: tuple[Schema, ...]) -> Alternative:
    types = JSON_TYPES.intersection(*map(_declared_types, schemas))
    listings = [listing for listing in map(constants, schemas) if listing is not None]
    if not listings:
        return Alternative(schemas, types, None)
    first, *others = listings
    values = []
    for value in first:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if json_type(value) in types and all(is_among(value, other) for other in others):
            values.append(value)
    return Alternative(schemas, frozenset(map(json_type, values)), values)


def _declared_types(schema: Schema) -> frozenset[str]:
    """Returns the types that a schema's `type` allows: all, unless it names only known ones."""
    if allows_anything(schema.get("not")):
        return frozenset()  # Zod writes this branch for a value that may be left out
    declared = schema.get("type")
    listed = declared if isinstance(declared, list) else [declared]
    names = [str(name).lower() for name in listed]  # Gemini's schemas have them in capitals
    types = frozenset(_TYPE_ALIASES.get(name, name) for name in names)
    if not types <= JSON_TYPES:
        return JSON_TYPES
    return types | {"integer"} if "number" in types else types
