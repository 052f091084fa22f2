"""Turns the keywords of one JSON schema, without its subschemas, into those that llguidance has."""

import json
import sys
from typing import Any

from turnout.errors import InputError
from turnout.structured_output.schema_refs import COMPOSITIONS, ITEM_KEYWORDS, References, Schema

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_ENFORCED = {
    *("$ref", "type", "const", "enum", *COMPOSITIONS),
    *("properties", "patternProperties", "additionalProperties", "required"),
    *("minProperties", "maxProperties", "minItems", "maxItems", *ITEM_KEYWORDS),
    *("minLength", "maxLength", "pattern", "format"),
    *("multipleOf", *_LOWER_BOUNDS, *_UPPER_BOUNDS),
}
_FORMATS = (
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
)
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, which must then fit an int64

# Generators write these with look-ahead, which llguidance lacks. Each pair matches the same strings.
_WITHOUT_LOOKAHEAD = {
    # pydantic's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    # Zod's email()
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
}

# llguidance has no formats for keys, so these stand in for the ones that generators put there.
_DAYS = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|[12]\d)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_KEY_FORMATS = {
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "ipv4": rf"^{_OCTET}(\.{_OCTET}){{3}}$",
    "time": rf"^{_TIME}$",
    "date": rf"^\d{{4}}-({_DAYS})$",
    "date-time": rf"^\d{{4}}-({_DAYS})[tT]{_TIME}$",
}


def enforced_keywords(schema: Schema) -> Schema:
    """Returns the keywords that llguidance is to enforce, apart from `propertyNames`.

    Annotations, unknown keywords and unknown formats restrict nothing, and are dropped. A keyword
    that does restrict, and that llguidance lacks, raises InputError.
    """
    given = {name: value for name, value in schema.items() if value is not None or name == "const"}
    for keyword in given:
        if _restricts_beyond_llguidance(keyword, given):
            raise InputError(f"{keyword} is not supported")

    kept = {name: value for name, value in given.items() if name in _ENFORCED}
    if "unevaluatedProperties" in given and not _is_composed(given):
        kept.setdefault("additionalProperties", given["unevaluatedProperties"])
    if kept.get("format") not in _FORMATS:
        kept.pop("format", None)
    if isinstance(kept.get("pattern"), str):
        kept["pattern"] = _WITHOUT_LOOKAHEAD.get(kept["pattern"], kept["pattern"])
    _check_constants(kept)
    _limit_bounds(kept)
    return kept


def allows_anything(schema: Any) -> bool:
    """Returns whether a schema is `true`, or plainly equal to it."""
    return schema is True or schema == {}


def may_be(schema: Schema, kind: str) -> bool:
    """Returns whether the schema's `type` lets a value of this kind pass."""
    kinds = schema.get("type") or kind
    return kind in (kinds if isinstance(kinds, list) else [kinds])


def constants(schema: Any) -> list[Any] | None:
    """Returns the values of a schema's `const` or `enum`, if it has either."""
    if not isinstance(schema, dict):
        return None
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def property_names_schema(schema: Schema, references: References) -> Schema | None:
    """Returns a schema that does the work of `propertyNames`, or None if that restricts nothing.

    It is made of `patternProperties`, since `properties` would fix the order of the keys.
    """
    names = references.follow(schema.get("propertyNames"))
    if names is None or names is True or not may_be(schema, "object"):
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
    unsupported = InputError(
        "propertyNames is supported only as an enum, a pattern or bounds on length"
    )
    if not isinstance(names, dict):
        raise unsupported
    keywords = enforced_keywords(names)
    if len(keywords) == 1 and isinstance(keywords.get("anyOf") or keywords.get("allOf"), list):
        return _composed_name_pattern(keywords, unsupported)
    values = constants(keywords)
    if values and keywords.keys() <= {"type", "const", "enum"}:
        # pydantic gives the keys of an IntEnum as numbers.
        keys = [value if isinstance(value, str) else json.dumps(value) for value in values]
        return f"^({'|'.join(map(_literal_pattern, keys))})$"

    if not may_be(keywords, "string"):
        raise unsupported
    keywords.pop("type", None)
    if not keywords.get("minLength"):
        keywords.pop("minLength", None)
    if not keywords:
        return None
    if keywords.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}$"
    if "pattern" in keywords and keywords.keys() <= {"pattern", "format"}:
        return str(keywords["pattern"])  # Zod spells out the format in it
    if keywords.keys() == {"format"} and keywords["format"] in _KEY_FORMATS:
        return _KEY_FORMATS[keywords["format"]]
    raise unsupported


def _composed_name_pattern(keywords: Schema, unsupported: InputError) -> str | None:
    """Returns the pattern of the keys that fit an anyOf or an allOf, or None if every key does."""
    if "anyOf" in keywords:
        for_strings = [
            part
            for part in keywords["anyOf"]
            if not isinstance(part, dict) or may_be(part, "string")
        ]
        alternatives = [_name_pattern(part) for part in for_strings]
        if not alternatives:
            raise unsupported
        return (
            None if None in alternatives else "|".join(f"({pattern})" for pattern in alternatives)
        )
    patterns = [pattern for pattern in map(_name_pattern, keywords["allOf"]) if pattern is not None]
    if len(patterns) > 1:
        raise unsupported
    return patterns[0] if patterns else None


def _literal_pattern(text: str) -> str:
    return "".join(letter if letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)


def _is_composed(schema: Schema) -> bool:
    return any(keyword in schema for keyword in ("$ref", *COMPOSITIONS))


def _restricts_beyond_llguidance(keyword: str, schema: Schema) -> bool:
    value = schema[keyword]
    match keyword:
        case "$dynamicRef" | "$recursiveRef":
            return True
        case "not":
            return value is not False
        case "if":
            return not all(allows_anything(schema.get(branch, True)) for branch in ("then", "else"))
        case "uniqueItems":
            return may_be(schema, "array") and bool(value) and schema.get("maxItems") not in (0, 1)
        case "contains":
            return may_be(schema, "array") and (
                schema.get("minContains") != 0 or "maxContains" in schema
            )
        case "unevaluatedItems":
            all_are_evaluated = isinstance(schema.get("items"), dict | bool)
            return may_be(schema, "array") and not allows_anything(value) and not all_are_evaluated
        case "unevaluatedProperties":
            is_open = "additionalProperties" not in schema and may_be(schema, "object")
            return is_open and not allows_anything(value) and _is_composed(schema)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            demands = value.values() if isinstance(value, dict) else [value]
            is_idle = all(demand == [] or allows_anything(demand) for demand in demands)
            return may_be(schema, "object") and not is_idle
    return False


def _check_constants(schema: Schema) -> None:
    """Refuses an integer that llguidance would round to a different one."""
    for value in constants(schema) or ():
        if isinstance(value, int) and (abs(value) > _LARGEST_BOUND or float(value) != value):
            keyword = "const" if "const" in schema else "enum"
            raise InputError(
                f"{keyword} has the integer {value!s:.40}, which is too large to match exactly"
            )


def _limit_bounds(schema: Schema) -> None:
    """Draws in a bound that is too large for llguidance, and drops one that every double meets."""
    for keywords, sign in ((_LOWER_BOUNDS, -1), (_UPPER_BOUNDS, 1)):
        for keyword in keywords:
            bound = schema.get(keyword)
            if not isinstance(bound, int | float):
                continue
            if sign * bound >= sys.float_info.max:
                del schema[keyword]
            elif sign * bound > _LARGEST_BOUND:
                schema[keyword] = sign * _LARGEST_BOUND
