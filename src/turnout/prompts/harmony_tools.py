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
    functions = [_check_function(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    declarations = map(_write_declaration, functions)
    blocks = [
        "# Tools",
        "## functions",
        "namespace functions {",
        *declarations,
        "} // namespace functions",
    ]
    return "\n\n".join(blocks)


def _check_function(tool: Json, param: str) -> Json:
    """Returns a tool's function without its null fields, or raises FieldError."""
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


def _write_declaration(function: Json) -> str:
    lines = re.split(r"\r?\n", function.get("description", ""))
    if not lines[-1]:
        lines.pop()
    argument = ""
    if "parameters" in function:
        argument = "_: " + _write_type(function["parameters"], indent="")
    return _write_comments(lines, indent="") + f"type {function['name']} = ({argument}) => any;"


def _write_type(schema: object, indent: str) -> str:
    if not isinstance(schema, dict):
        return "any"
    variants = _get(schema, "oneOf", list)
    if variants is not None:
        lines = []
        for variant in variants:
            lines.append(_write_variant(variant, indent, _description(variant), quote_enum=True))
        return "".join(lines)
    match schema.get("type"):
        case list(names) if _strings(names):
            return " | ".join("number" if name == "integer" else name for name in _strings(names))
        case "object":
            return _write_object(schema, indent)
        case "array" if "items" in schema:
            return _write_type(schema["items"], indent) + "[]"
        case "array":
            return "Array<any>"
        case "string":
            choices = [f'"{choice}"' for choice in _strings(schema.get("enum"))]
            return " | ".join(choices) or "string"
        case "integer" | "number":
            return "number"
        case "boolean":
            return "boolean"
    return "any"


def _write_nullable_type(schema: object, indent: str) -> str:
    written = _write_type(schema, indent)
    if _get(schema, "nullable", bool) and "null" not in written:
        return f"{written} | null"
    return written


def _write_object(schema: Json, indent: str) -> str:
    required = set(_strings(schema.get("required")))
    written = [_write_comments([_description(schema)], indent), "{\n"]
    properties = _get(schema, "properties", dict) or {}
    for name, member in properties.items():
        label = f"{indent}{name}:" if name in required else f"{indent}{name}?:"
        written.append(_write_property(label, member if isinstance(member, dict) else {}, indent))
    return "".join([*written, indent, "}"])


def _write_property(label: str, schema: Json, indent: str) -> str:
    """Returns a property with its comments. `label` is its indented name and colon."""
    heading = _write_heading(schema, indent)
    if _get(schema, "oneOf", list) is not None:
        return heading + _write_union_property(label, schema, indent)
    written_type = _write_nullable_type(schema, indent + _PROPERTY_INDENT)
    default = None if "oneOf" in schema else _default_note(schema)
    trailer = "" if default is None else f" // {default}"
    return f"{heading}{label} {written_type},{trailer}\n"


def _write_heading(schema: Json, indent: str) -> str:
    """Returns the comments above a property: its title, description and examples."""
    title = _get(schema, "title", str)
    heading = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    notes: list[str | None] = []
    if "oneOf" not in schema:
        notes.append(_description(schema))
    if _get(schema, "examples", list):
        notes.append("Examples:")
        notes += [f'- "{example}"' for example in _strings(schema["examples"])]
    return heading + _write_comments(notes, indent)


def _write_union_property(label: str, schema: Json, indent: str) -> str:
    """Returns a property that has `oneOf`, with a line for each variant."""
    variants = schema["oneOf"]
    description = _description(schema)
    repeats_first_variant = bool(variants) and description == _description(variants[0])
    notes = [None if repeats_first_variant else description, _default_note(schema)]
    written = [_write_comments(notes, indent), label]
    for index, variant in enumerate(variants):
        variant_description = _description(variant)
        if description is not None and (index == 0 or variant_description == description):
            variant_description = None
        written.append(_write_variant(variant, indent, variant_description, quote_enum=False))
    return "".join([*written, f"\n{indent},\n"])


def _write_variant(schema: object, indent: str, description: str | None, quote_enum: bool) -> str:
    """Returns the line for one variant of a `oneOf`."""
    default = _default_note(schema, quote_enum)
    notes = [note for note in (description, default) if note is not None]
    trailer = " // " + " ".join(notes) if notes else ""
    return f"\n{indent} | {_write_nullable_type(schema, indent + _VARIANT_INDENT)}{trailer}"


def _default_note(schema: object, quote_enum: bool = False) -> str | None:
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


def _write_comments(lines: Sequence[str | None], indent: str) -> str:
    return "".join(f"{indent}// {line}\n" for line in lines if line is not None)


def _description(schema: object) -> str | None:
    description: str | None = _get(schema, "description", str)
    return description


def _get(schema: object, keyword: str, value_type: type) -> Any:
    """Returns a keyword's value if it is of this type, and otherwise None."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, value_type) else None


def _strings(values: object) -> list[str]:
    """Returns the strings in a list, and none for any other value."""
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []
