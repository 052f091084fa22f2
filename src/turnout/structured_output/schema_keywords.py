"""Turns the keywords of one JSON schema, without its subschemas, into those that llguidance has."""

import json
import sys
from typing import Any

from turnout.errors import InputError
from turnout.outputs.schema_refs import (
    COMPOSITIONS,
    ITEM_KEYWORDS,
    References,
    Schema,
    allows_anything,
    constants,
)
from turnout.structured_output.string_patterns import FORMAT_PATTERNS, literal_pattern

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_ENFORCED_KEYWORDS = {
    *("$ref", "type", "const", "enum", *COMPOSITIONS),
    *("properties", "patternProperties", "additionalProperties", "required"),
    *("minProperties", "maxProperties", "minItems", "maxItems", *ITEM_KEYWORDS),
    *("minLength", "maxLength", "pattern", "format"),
    *("multipleOf", *_LOWER_BOUNDS, *_UPPER_BOUNDS),
}
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, which must then fit an int64

# Schema generators write these patterns with look-ahead, which llguidance lacks. Each replacement
# matches the same strings.
_WITHOUT_LOOKAHEAD = {
    # pydantic's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    # Zod's email()
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
}

_UNSUPPORTED_NAMES = "propertyNames is supported only as an enum, a pattern or bounds on length"


def enforced_keywords(schema: Schema) -> Schema:
    """Returns the keywords that llguidance is to enforce, apart from `propertyNames`.

    Annotations, unknown keywords and unknown formats restrict nothing, and are dropped. A keyword
    that does restrict, and that llguidance lacks, raises InputError.
    """
    # A null stands for a missing keyword, except as a const.
    present = {
        name: value for name, value in schema.items() if value is not None or name == "const"
    }
    for keyword in present:
        if _restricts_beyond_llguidance(keyword, present):
            raise InputError(f"{keyword} is not supported")

    kept = {name: value for name, value in present.items() if name in _ENFORCED_KEYWORDS}
    if "unevaluatedProperties" in present and not _is_composed(present):
        kept.setdefault("additionalProperties", present["unevaluatedProperties"])
    if str(kept.get("format")) not in FORMAT_PATTERNS:
        kept.pop("format", None)
    if isinstance(kept.get("pattern"), str):
        kept["pattern"] = _WITHOUT_LOOKAHEAD.get(kept["pattern"], kept["pattern"])
    _check_constants(kept)
    _clamp_bounds(kept)
    return kept


def allows_type(schema: Schema, type_name: str) -> bool:
    """Returns whether the schema's `type` lets a value of this type pass."""
    types = schema.get("type") or type_name
    return type_name in (types if isinstance(types, list) else [types])


def property_names_schema(schema: Schema, references: References) -> Schema | None:
    """Returns a schema that does the work of `propertyNames`, or None if that restricts nothing.

    It is made of `patternProperties`, since `properties` would fix the order of the keys.
    """
    names = references.follow(schema.get("propertyNames"))
    if names is None or names is True or not allows_type(schema, "object"):
        return None
    if names is False or constants(names) == []:
        return {"additionalProperties": False}
    pattern = _name_pattern(names)
    if pattern is None:
        return None
    if schema.get("patternProperties"):
        raise InputError("propertyNames is not supported beside patternProperties")
    result: Schema = {"patternProperties": {pattern: True}, "additionalProperties": False}
    values = constants(names)
    if values and "properties" not in schema and not _is_composed(schema):
        result["maxProperties"] = len(values)  # or a model could repeat the keys for ever
    return result


def _name_pattern(names: Any) -> str | None:
    """Returns the pattern of the keys that fit a schema, or None if every key does."""
    if not isinstance(names, dict):
        raise InputError(_UNSUPPORTED_NAMES)
    keywords = enforced_keywords(names)
    if len(keywords) == 1 and isinstance(keywords.get("anyOf") or keywords.get("allOf"), list):
        return _composed_name_pattern(keywords)
    values = constants(keywords)
    if values and keywords.keys() <= {"type", "const", "enum"}:
        # pydantic gives the keys of an IntEnum as numbers.
        keys = [value if isinstance(value, str) else json.dumps(value) for value in values]
        return f"^({'|'.join(map(literal_pattern, keys))})$"

    if not allows_type(keywords, "string"):
        raise InputError(_UNSUPPORTED_NAMES)
    keywords.pop("type", None)
    if not keywords.get("minLength"):
        keywords.pop("minLength", None)
    if not keywords:
        return None
    if keywords.keys() <= {"minLength", "maxLength"}:
        min_length = keywords.get("minLength", 0)
        max_length = keywords.get("maxLength", "")
        return rf"^[\s\S]{{{min_length},{max_length}}}$"
    if "pattern" in keywords and keywords.keys() <= {"pattern", "format"}:
        return str(keywords["pattern"])  # Zod spells out the format in it
    if keywords.keys() == {"format"} and keywords["format"] in FORMAT_PATTERNS:
        return FORMAT_PATTERNS[keywords["format"]]
    raise InputError(_UNSUPPORTED_NAMES)


def _composed_name_pattern(keywords: Schema) -> str | None:
    """Returns the pattern of the keys that fit an anyOf or an allOf, or None if every key does."""
    if "anyOf" in keywords:
        string_parts = [
            part
            for part in keywords["anyOf"]
            if not isinstance(part, dict) or allows_type(part, "string")
        ]
        alternatives = [_name_pattern(part) for part in string_parts]
        if not alternatives:
            raise InputError(_UNSUPPORTED_NAMES)
        if None in alternatives:
            return None
        return "|".join(f"({pattern})" for pattern in alternatives)
    patterns = [pattern for pattern in map(_name_pattern, keywords["allOf"]) if pattern is not None]
    if len(patterns) > 1:
        raise InputError(_UNSUPPORTED_NAMES)
    return patterns[0] if patterns else None


def _is_composed(schema: Schema) -> bool:
    return any(keyword in schema for keyword in ("$ref", *COMPOSITIONS))


def _restricts_beyond_llguidance(keyword: str, schema: Schema) -> bool:
    """Returns whether llguidance lacks a keyword, and its value here forbids some document."""
    value = schema[keyword]
    match keyword:
        case "$dynamicRef" | "$recursiveRef":
            return True
        case "not":
            return value is not False
        case "if":
            return not all(allows_anything(schema.get(branch, True)) for branch in ("then", "else"))
        case "uniqueItems":
            can_repeat = allows_type(schema, "array") and schema.get("maxItems") not in (0, 1)
            return can_repeat and bool(value)
        case "contains":
            has_bound = schema.get("minContains") != 0 or "maxContains" in schema
            return allows_type(schema, "array") and has_bound
        case "unevaluatedItems":
            is_open = not isinstance(schema.get("items"), dict | bool)
            return is_open and allows_type(schema, "array") and not allows_anything(value)
        case "unevaluatedProperties":
            is_open = "additionalProperties" not in schema and allows_type(schema, "object")
            return is_open and not allows_anything(value) and _is_composed(schema)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            demands = value.values() if isinstance(value, dict) else [value]
            demands_nothing = all(demand == [] or allows_anything(demand) for demand in demands)
            return allows_type(schema, "object") and not demands_nothing
    return False


def _check_constants(schema: Schema) -> None:
    """Refuses an integer that llguidance would round to a different one."""
    for value in constants(schema) or ():
        if isinstance(value, int) and (abs(value) > _LARGEST_BOUND or float(value) != value):
            keyword = "const" if "const" in schema else "enum"
            raise InputError(
                f"{keyword} has the integer {value!s:.40}, which is too large to match exactly"
            )


def _clamp_bounds(schema: Schema) -> None:
    """Clamps a bound that is too large for llguidance, and drops one that every double meets."""
    for keywords, sign in ((_LOWER_BOUNDS, -1), (_UPPER_BOUNDS, 1)):
        for keyword in keywords:
            bound = schema.get(keyword)
            if not isinstance(bound, int | float):
                continue
            if sign * bound >= sys.float_info.max:
                del schema[keyword]
            elif sign * bound > _LARGEST_BOUND:
                schema[keyword] = sign * _LARGEST_BOUND
