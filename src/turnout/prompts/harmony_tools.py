"""Writes tools in the TypeScript-like notation that gpt-oss was trained on.

The output equals openai-harmony 0.0.8's, quirks included. That library knows `type`, `properties`,
`required`, `items`, `oneOf`, `nullable`, an `enum` of strings, and the annotations `title`,
`description`, `examples` and `default`. It ignores other keywords and values of the wrong type.
"""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from turnout.prompts.conversation import Json, function_of
from turnout.prompts.errors import FieldError

_FUNCTION_FIELDS = {
    "name": str,
    "description": str,
    "parameters": dict,
    "strict": bool,
    "type": str,
}
_PROPERTY_INDENT = " " * 4
_VARIANT_INDENT = " " * 3


def write_tools(tools: Sequence[Json]) -> str:
    """Returns the "# Tools" section of the developer message."""
    functions = [_checked_function(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    declarations = map(_declaration, functions)
    blocks = [
        "# Tools",
        "## functions",
        "namespace functions {",
        *declarations,
        "} // namespace functions",
    ]
    return "\n\n".join(blocks)


def _checked_function(tool: Json, param: str) -> Json:
    if tool.get("type", "function") != "function":
        raise FieldError.at(f"{param}.type", "a tool must be a function")
    function = {key: value for key, value in function_of(tool).items() if value is not None}
    if not function.get("name"):
        raise FieldError.at(f"{param}.function.name", "a function needs a name")
    for key, value in function.items():
        field = f"{param}.function.{str(key)[:100]}"
        if key not in _FUNCTION_FIELDS:
            raise FieldError.at(field, "gpt-oss is shown only a name, a description and parameters")
        if not isinstance(value, _FUNCTION_FIELDS[key]):
            raise FieldError.at(field, f"it must be a {_FUNCTION_FIELDS[key].__name__}")
    return function


def _declaration(function: Json) -> str:
    lines = re.split(r"\r?\n", function.get("description", ""))
    if not lines[-1]:
        lines.pop()
    argument = f"_: {_type(function['parameters'], '')}" if "parameters" in function else ""
    return _comments(lines, "") + f"type {function['name']} = ({argument}) => any;"


def _type(schema: object, indent: str) -> str:
    if not isinstance(schema, dict):
        return "any"
    variants = _get(schema, "oneOf", list)
    if variants is not None:
        lines = []
        for variant in variants:
            lines.append(_variant(variant, indent, _description(variant), quote_enum=True))
        return "".join(lines)
    match schema.get("type"):
        case list(names) if _strings(names):
            return " | ".join("number" if name == "integer" else name for name in _strings(names))
        case "object":
            return _object(schema, indent)
        case "array":
            return _type(schema["items"], indent) + "[]" if "items" in schema else "Array<any>"
        case "string":
            return " | ".join(f'"{choice}"' for choice in _strings(schema.get("enum"))) or "string"
        case "integer" | "number":
            return "number"
        case "boolean":
            return "boolean"
    return "any"


def _nullable_type(schema: object, indent: str) -> str:
    written = _type(schema, indent)
    if _get(schema, "nullable", bool) and "null" not in written:
        return f"{written} | null"
    return written


def _object(schema: Json, indent: str) -> str:
    required = set(_strings(schema.get("required")))
    written = [_comments([_description(schema)], indent), "{\n"]
    for name, member in (_get(schema, "properties", dict) or {}).items():
        label = f"{indent}{name}:" if name in required else f"{indent}{name}?:"
        written.append(_property(label, member if isinstance(member, dict) else {}, indent))
    return "".join([*written, indent, "}"])


def _property(label: str, schema: Json, indent: str) -> str:
    notes: list[str | None] = []
    title = _get(schema, "title", str)
    heading = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    if "oneOf" not in schema:
        notes.append(_description(schema))
    if _get(schema, "examples", list):
        notes += ["Examples:", *(f'- "{example}"' for example in _strings(schema["examples"]))]
    heading += _comments(notes, indent)
    if _get(schema, "oneOf", list) is not None:
        return heading + _union_property(label, schema, indent)
    default = None if "oneOf" in schema else _default(schema)
    trailer = "" if default is None else f" // {default}"
    return f"{heading}{label} {_nullable_type(schema, indent + _PROPERTY_INDENT)},{trailer}\n"


def _union_property(label: str, schema: Json, indent: str) -> str:
    """Writes a property that has `oneOf`, with a line for each variant."""
    variants = schema["oneOf"]
    description = _description(schema)
    repeats_first = bool(variants) and description == _description(variants[0])
    written = [_comments([None if repeats_first else description, _default(schema)], indent), label]
    for place, variant in enumerate(variants):
        own = _description(variant)
        is_hidden = description is not None and (place == 0 or own == description)
        written.append(_variant(variant, indent, None if is_hidden else own, quote_enum=False))
    return "".join([*written, f"\n{indent},\n"])


def _variant(schema: object, indent: str, description: str | None, quote_enum: bool) -> str:
    notes = [note for note in (description, _default(schema, quote_enum)) if note is not None]
    trailer = " // " + " ".join(notes) if notes else ""
    return f"\n{indent} | {_nullable_type(schema, indent + _VARIANT_INDENT)}{trailer}"


def _default(schema: object, quote_enum: bool = False) -> str | None:
    """Returns the note on a default. A string is not escaped, and an enum's may be bare or JSON."""
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value = schema["default"]
    if isinstance(value, str) and not _get(schema, "enum", list):
        return f'default: "{value}"'
    if isinstance(value, str) and not quote_enum:
        return f"default: {value}"
    return f"default: {_compact_json(value)}"


def _compact_json(value: object) -> str:
    """Returns JSON as Rust's serde_json writes it, which differs from Python's in its numbers."""
    if isinstance(value, dict):
        members = (
            f"{_compact_json(str(key))}:{_compact_json(item)}" for key, item in value.items()
        )
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_compact_json, value)) + "]"
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        value = float(Decimal(value))
    if isinstance(value, float) and math.isfinite(value):
        digits, _, exponent = repr(value).partition("e")
        if exponent == "-05":
            return format(Decimal(repr(value)), "f")
        return f"{digits}e{int(exponent)}" if exponent else digits
    return json.dumps(value, ensure_ascii=False)


def _comments(lines: Sequence[str | None], indent: str) -> str:
    return "".join(f"{indent}// {line}\n" for line in lines if line is not None)


def _description(schema: object) -> str | None:
    description: str | None = _get(schema, "description", str)
    return description


def _get(schema: object, keyword: str, kind: type) -> Any:
    """Returns a keyword's value if it is of this kind, and otherwise None."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _strings(values: object) -> list[str]:
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []
