"""What a reply must look like: a schema, a pattern, a choice or a grammar."""

import json
from dataclasses import dataclass, fields
from typing import Any

from turnout import validation
from turnout.errors import InputError

MAX_DEPTH = (
    64  # objects and arrays inside each other, in a schema's JSON: 31 levels of "properties"
)
MAX_SIZE = 100_000  # characters
MAX_TOOLS_SIZE = 500_000  # of the schemas that one request enforces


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
        names = [field.name for field in fields(self)]
        given = [name for name in names if getattr(self, name) is not None]
        if self.json_object is False:
            given.remove("json_object")
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise InputError(
                f"structured_outputs takes exactly one of {', '.join(names)}, but has {found}"
            )
        if self.json is not None:
            read_schema("the JSON schema", self.json)
        for name in ("regex", "grammar"):
            if (text := getattr(self, name)) is not None:
                _check_text(f"the {name}", text)
        if self.choice is not None:
            is_list = isinstance(self.choice, list | tuple)
            if (
                not is_list
                or not self.choice
                or not all(isinstance(text, str) for text in self.choice)
            ):
                raise InputError("choice must be a non-empty list of strings")
            self.choice = list(self.choice)
            _check_text("the list of choices", "|".join(self.choice))


def read_schema(name: str, given: object) -> dict[str, Any]:
    """A copy of the schema in JSON's own types, if it is within the limits."""
    too_deep = f"{name} is nested more than {MAX_DEPTH} objects and arrays deep"
    try:
        if isinstance(given, str):
            _check_text(name, given)
            given = json.loads(given)
        if not isinstance(given, dict):
            raise InputError(f"{name} must be a JSON object, not {type(given).__name__}")
        level: list[Any] = [given]
        for _ in range(MAX_DEPTH):
            if (
                sum(map(len, level)) > MAX_SIZE
            ):  # parts that Python objects share could multiply without end
                raise InputError(f"{name} is longer than {MAX_SIZE:,} characters")
            children = (
                child
                for node in level
                for child in (node.values() if isinstance(node, dict) else node)
            )
            level = [child for child in children if isinstance(child, dict | list | tuple)]
        if level:
            raise InputError(too_deep)
    except RecursionError:
        raise InputError(too_deep) from None
    except InputError:
        raise
    except ValueError as error:  # from json.loads
        raise InputError(f"{name} is not valid JSON: {error}") from None
    try:
        text = json.dumps(given, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    _check_text(name, text)
    schema: dict[str, Any] = json.loads(text)
    return schema


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {type(text).__name__}")
    if len(text) > MAX_SIZE:
        raise InputError(f"{name} is longer than {MAX_SIZE:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} has a lone surrogate, which is not text") from None
