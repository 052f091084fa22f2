"""The constraint of a structured output: a JSON schema, a regex, a choice or a grammar."""

import json
from dataclasses import dataclass, fields
from typing import Any

from turnout import validation
from turnout.errors import InputError

# Of objects and arrays inside each other in a schema's JSON. It allows 31 levels of "properties".
MAX_DEPTH = 64
MAX_SIZE = 100_000  # characters in one constraint
MAX_TOOLS_SIZE = 500_000  # characters in all the tools' schemas that one request enforces


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one constraint, with vLLM's names. A bad value raises ValueError."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None

    def __post_init__(self) -> None:
        if self.json_object is not None:
            validation.boolean("json_object", self.json_object)
        self._check_exactly_one()
        if self.json is not None:
            read_schema("the JSON schema", self.json)
        if self.regex is not None:
            _check_text("the regex", self.regex)
        if self.grammar is not None:
            _check_text("the grammar", self.grammar)
        if self.choice is not None:
            self.choice = _check_choice(self.choice)

    def _check_exactly_one(self) -> None:
        names = [field.name for field in fields(self)]
        names_set = [name for name in names if getattr(self, name) is not None]
        if self.json_object is False:
            names_set.remove("json_object")
        if len(names_set) != 1:
            raise InputError(
                f"structured_outputs takes exactly one of {', '.join(names)}, "
                f"but has {' and '.join(names_set) or 'none'}"
            )


def read_schema(name: str, schema: object) -> dict[str, Any]:
    """Returns a copy, in JSON's own types, of a schema that is a dict or the JSON text of one.

    Raises InputError if it is not JSON, or exceeds `MAX_DEPTH` or `MAX_SIZE`.
    """
    if isinstance(schema, str):
        schema = _parse_json(name, schema)
    if not isinstance(schema, dict):
        raise InputError(f"{name} must be a JSON object, not {type(schema).__name__}")
    _check_depth(name, schema)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    _check_text(name, text)
    copy: dict[str, Any] = json.loads(text)
    return copy


def _parse_json(name: str, text: str) -> object:
    _check_text(name, text)
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def _check_depth(name: str, schema: dict[str, Any]) -> None:
    """Walks a schema level by level, and raises InputError if it has more than `MAX_DEPTH`."""
    containers: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        # A Python object may appear in many places, so a level could grow exponentially.
        if sum(map(len, containers)) > MAX_SIZE:
            raise _too_long(name)
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if isinstance(child, dict | list | tuple)]
        if not containers:
            return
    raise _too_deep(name)


def _check_choice(choice: object) -> list[str]:
    options = list(choice) if isinstance(choice, list | tuple) else []
    if not options or not all(isinstance(option, str) for option in options):
        raise InputError("choice must be a non-empty list of strings")
    _check_text("the list of choices", "|".join(options))
    return options


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {type(text).__name__}")
    if len(text) > MAX_SIZE:
        raise _too_long(name)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} has a lone surrogate, which is not text") from None


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested more than {MAX_DEPTH} objects and arrays deep")


def _too_long(name: str) -> InputError:
    return InputError(f"{name} is longer than {MAX_SIZE:,} characters")
