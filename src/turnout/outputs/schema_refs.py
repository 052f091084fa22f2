"""Reads a JSON schema: its keywords, its subschemas and the targets of its $refs."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from turnout.errors import InputError

Schema = dict[str, Any]

COMPOSITIONS = ("allOf", "anyOf", "oneOf")
ITEM_KEYWORDS = ("items", "prefixItems", "additionalItems")
# The keys of these are the user's names, which may spell keywords.
MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_OTHER_KEYWORDS = ("additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_PLAIN_REF_KEYWORDS = {"$ref", "$defs", "definitions", "$schema", "title", "description", "default"}
_SUBSCHEMA_KEYWORDS = (*COMPOSITIONS, *ITEM_KEYWORDS, *MAP_KEYWORDS, *_OTHER_KEYWORDS)
_ROOT_URI = "file:///"  # only a base for relative URIs: nothing is ever fetched


def subschemas(schema: Schema, *keywords: str) -> Iterator[Schema]:
    """Yields the schemas directly under these keywords, apart from `true` and `false`."""
    for keyword in keywords:
        value = schema.get(keyword)
        if keyword in MAP_KEYWORDS and isinstance(value, dict):
            value = list(value.values())
        children = value if isinstance(value, list) else [value]
        for child in children:
            if isinstance(child, dict):
                yield child


def allows_anything(schema: Any) -> bool:
    """Returns whether a schema is `true`, or plainly equal to it."""
    return schema is True or schema == {}


def constants(schema: Any) -> list[Any] | None:
    """Returns the values of a schema's `const` or `enum`, if it has either."""
    if not isinstance(schema, dict):
        return None
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def mapping_under(schema: Schema, keyword: str) -> dict[str, Any]:
    """Returns a keyword's value if that is an object, and else an empty one."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def required_names(schema: Schema) -> list[str]:
    """Returns the names of the properties that a schema requires."""
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


class References:
    """Resolves the $refs within one document: JSON pointers, anchors and $ids."""

    def __init__(self, root: Schema) -> None:
        self._base_uris: dict[int, str] = {}  # by the id() of each schema
        self._by_uri: dict[tuple[str, str], Schema] = {}  # by URI and anchor, which may be ""
        self._register(root, _ROOT_URI)
        self._root_uri = self._base_uris[id(root)]
        self._by_uri[self._root_uri, ""] = root

    def target(self, schema: Schema) -> Any:
        """Returns what the schema's $ref points to, or raises InputError."""
        reference = schema["$ref"]
        base_uri = self._base_uris.get(id(schema), self._root_uri)
        try:
            uri, fragment = _resolve_uri(base_uri, str(reference))
            if not fragment.startswith("/"):
                return self._by_uri[uri, fragment]
            target: Any = self._by_uri[uri, ""]
            for step in fragment.split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"the $ref {reference!r:.200} points to nothing in the schema"
            ) from None
        return target

    def follow(self, schema: Any) -> Any:
        """Returns the end of a chain of $refs that have nothing but annotations beside them."""
        seen = set()
        while _is_plain_ref(schema):
            if id(schema) in seen:
                raise InputError(f"the $ref {schema['$ref']!r:.200} leads only back to itself")
            seen.add(id(schema))
            schema = self.target(schema)
        return schema

    def _register(self, schema: Schema, base_uri: str) -> None:
        """Records the base URI, the $id and the $anchor of a schema and of all inside it."""
        draft_4_id = None if "$ref" in schema else schema.get("id")
        identifier = schema.get("$id", draft_4_id)
        if isinstance(identifier, str):
            base_uri, anchor = _resolve_uri(base_uri, identifier)
            self._by_uri.setdefault((base_uri, anchor), schema)
        if isinstance(schema.get("$anchor"), str):
            self._by_uri.setdefault((base_uri, schema["$anchor"]), schema)
        self._base_uris[id(schema)] = base_uri
        for child in subschemas(schema, *_SUBSCHEMA_KEYWORDS):
            self._register(child, base_uri)


def _is_plain_ref(schema: Any) -> bool:
    return isinstance(schema, dict) and "$ref" in schema and schema.keys() <= _PLAIN_REF_KEYWORDS


def _resolve_uri(base_uri: str, reference: str) -> tuple[str, str]:
    """Returns the absolute URI of a reference, and its fragment."""
    uri, _, fragment = reference.partition("#")
    try:
        absolute_uri = urljoin(base_uri, uri) if uri else base_uri
        return absolute_uri, unquote(fragment)
    except ValueError as error:
        raise InputError(f"the $id or $ref {reference!r:.200} is not a URI: {error}") from None
