"""Rewrites a user's JSON schema as the one that llguidance enforces.

An object that lists its properties is closed: the model can write no other key. Several schemas may
describe one object, through allOf, anyOf, oneOf and $ref. Each is then closed over the keys of all,
so every schema is rewritten together with its `siblings`, the others that apply to the same value.
"""

import json
from collections.abc import Iterable
from itertools import chain
from typing import Any

from turnout.errors import InputError
from turnout.outputs.schema_refs import (
    COMPOSITIONS,
    ITEM_KEYWORDS,
    References,
    Schema,
    allows_anything,
    constants,
    mapping_under,
    required_names,
    subschemas,
)
from turnout.structured_output.schema_keywords import (
    enforced_keywords,
    property_names_schema,
)

Siblings = tuple[Schema, ...]

_VALUE_KEYWORDS = ("properties", "patternProperties", "additionalProperties")
_SHAPING_KEYWORDS = (
    *_VALUE_KEYWORDS,
    *ITEM_KEYWORDS,
    "required",
    "minProperties",
    "unevaluatedProperties",
)
_MAX_STEPS = 200_000  # a small schema can apply its definitions in exponentially many combinations


def rewrite_schema(schema: Schema) -> Schema:
    """Returns the schema in the keywords that llguidance has, with its objects closed.

    Raises InputError, with the keyword's name, for a restriction that cannot be enforced.
    """
    return _Rewriter(schema).run()


def compact_json(value: Any) -> str:
    """Returns a schema, or a part of one, as JSON with no blanks."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class _Rewriter:
    """Rewrites one document."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._references = References(root)
        # The new $defs. A target has an entry for each set of siblings that it is used with.
        self._definitions: list[tuple[Any, Siblings]] = []
        # The index of each, by the id() of the target and of the siblings.
        self._definition_indices: dict[tuple[int, ...], int] = {}
        # Branches of a oneOf that were made to require their tag, by their id() and the tag.
        self._branches_with_tag: dict[tuple[int, str], Schema] = {}
        self._num_steps = 0

    def run(self) -> Schema:
        """Returns the rewritten document."""
        result = self._rewrite(self._references.follow(self._root), siblings=())
        definitions = {}
        for index, (target, siblings) in enumerate(self._definitions):  # the list grows meanwhile
            definitions[str(index)] = self._rewrite(target, siblings)
        if not isinstance(result, dict):
            result = {"allOf": [result]}
        if definitions:
            result["$defs"] = definitions
        return result

    def _rewrite(self, schema: Any, siblings: Siblings) -> Any:
        """Returns a schema and all inside it, rewritten."""
        if not isinstance(schema, dict):
            return schema  # true, false, or something for llguidance to refuse
        if allows_anything(schema.get("not")):
            return False
        self._count_steps(1 + len(siblings))
        result = enforced_keywords(schema)
        parts = self._parts(result, schema)
        self._rewrite_parts(result, schema, siblings, parts)

        if _shapes_value(result):
            others = (*siblings, *self._shaping_schemas(chain.from_iterable(parts.values())))
            self._rewrite_children(result, others)
            _close_object(result, [schema, *others])

        names_schema = property_names_schema(schema, self._references)
        all_of = result.get("allOf", [])
        if names_schema is not None and isinstance(all_of, list):
            result["allOf"] = [*all_of, names_schema]
        return result

    def _parts(self, keywords: Schema, schema: Schema) -> dict[str, list[Any]]:
        """Returns the schemas that a schema is composed of, by keyword."""
        parts = {
            name: keywords[name] for name in COMPOSITIONS if isinstance(keywords.get(name), list)
        }
        if "$ref" in keywords:
            parts["$ref"] = [self._references.target(schema)]
        return parts

    def _rewrite_parts(
        self, result: Schema, schema: Schema, siblings: Siblings, parts: dict[str, list[Any]]
    ) -> None:
        """Rewrites, in `result`, the schemas that `schema` is composed of."""
        if _shapes_value(schema) and not any(sibling is schema for sibling in siblings):
            siblings = (*siblings, schema)
        for keyword, group in parts.items():
            other_groups = [parts[name] for name in parts if name != keyword]
            shared = (*siblings, *self._shaping_schemas(chain.from_iterable(other_groups)))
            tagged_branches = None
            if keyword == "oneOf" and "anyOf" not in result:
                tagged_branches = self._tagged_branches(schema)

            if keyword == "$ref":
                result[keyword] = self._define(group[0], shared)
            elif keyword == "allOf":
                result[keyword] = self._rewrite_all_of(group, shared)
            elif tagged_branches:  # they exclude each other, so anyOf means the same
                del result[keyword]
                references = [self._define(branch, shared) for branch in tagged_branches]
                result["anyOf"] = [{"$ref": reference} for reference in references]
            else:  # alternatives are not each other's siblings
                result[keyword] = [self._rewrite(part, shared) for part in group]

    def _rewrite_all_of(self, parts: list[Any], siblings: Siblings) -> list[Any]:
        """Returns the parts of an allOf, each rewritten with the others as its siblings."""
        rewritten = []
        for index, part in enumerate(parts):
            others = self._shaping_schemas(parts[:index] + parts[index + 1 :])
            rewritten.append(self._rewrite(part, (*siblings, *others)))
        return rewritten

    def _rewrite_children(self, result: Schema, others: Siblings) -> None:
        """Rewrites, in `result`, the schemas of the properties and the items.

        `others` are the other schemas of the same value, whose children are these ones' siblings.
        """
        # A constant object or array decides all that is inside it.
        containers = [schema for schema in (result, *others) if _has_constant_container(schema)]

        def siblings_under(*keywords: str) -> Siblings:
            children = [child for other in others for child in subschemas(other, *keywords)]
            return self._shaping_schemas([*containers, *children])

        if isinstance(result.get("properties"), dict):
            for_any_key = siblings_under("patternProperties", "additionalProperties")
            properties = {}
            for name, child in result["properties"].items():
                namesakes = [mapping_under(other, "properties").get(name) for other in others]
                for_this_key = self._shaping_schemas(namesakes)
                properties[name] = self._rewrite(child, (*for_this_key, *for_any_key))
            result["properties"] = properties
        if isinstance(result.get("patternProperties"), dict):
            siblings = siblings_under(*_VALUE_KEYWORDS)
            patterns = result["patternProperties"].items()
            result["patternProperties"] = {
                pattern: self._rewrite(child, siblings) for pattern, child in patterns
            }
        for keyword in ("additionalProperties", *ITEM_KEYWORDS):
            if keyword not in result:
                continue
            related_keywords = ITEM_KEYWORDS if keyword in ITEM_KEYWORDS else _VALUE_KEYWORDS
            siblings = siblings_under(*related_keywords)
            if isinstance(result[keyword], list):
                result[keyword] = [self._rewrite(child, siblings) for child in result[keyword]]
            else:
                result[keyword] = self._rewrite(result[keyword], siblings)

    def _shaping_schemas(self, schemas: Iterable[Any]) -> Siblings:
        """Returns those of the schemas, and of all their parts, that shape a value."""
        shaping = []
        seen = set()
        stack = list(schemas)[::-1]
        while stack:
            schema = stack.pop()
            self._count_steps(1)
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            if _shapes_value(schema):
                shaping.append(schema)
            stack += reversed(list(subschemas(schema, *COMPOSITIONS)))
            if schema.get("$ref") is not None:
                stack.append(self._references.target(schema))
        return tuple(shaping)

    def _define(self, target: Any, siblings: Siblings) -> str:
        """Returns the $ref of the target as it is rewritten beside these siblings."""
        distinct = {id(sibling): sibling for sibling in siblings}
        key = (id(target), *distinct)
        if key not in self._definition_indices:
            self._definition_indices[key] = len(self._definitions)
            self._definitions.append((target, tuple(distinct.values())))
        return f"#/$defs/{self._definition_indices[key]}"

    def _tagged_branches(self, schema: Schema) -> list[Schema] | None:
        """Returns the branches of a oneOf if its `discriminator` tells them apart, else None.

        pydantic writes such unions. Its validator needs the tag even where that has a default, so
        each branch returned requires it.
        """
        tag = mapping_under(schema, "discriminator").get("propertyName")
        if not isinstance(tag, str):
            return None
        branches = []
        seen_spellings: set[str] = set()
        for branch in map(self._references.follow, schema["oneOf"]):
            if not isinstance(branch, dict) or branch.get("type") != "object" or "$ref" in branch:
                return None
            tag_schema = self._references.follow(mapping_under(branch, "properties").get(tag))
            spellings = {json.dumps(value) for value in constants(tag_schema) or ()}
            if not spellings or spellings & seen_spellings:
                return None
            seen_spellings |= spellings
            required = list(dict.fromkeys([*required_names(branch), tag]))
            # Definitions are found by id(), so a branch must give the same object each time.
            with_tag = branch | {"required": required}
            branches.append(self._branches_with_tag.setdefault((id(branch), tag), with_tag))
        return branches

    def _count_steps(self, steps: int) -> None:
        self._num_steps += steps
        if self._num_steps > _MAX_STEPS:
            raise InputError("it combines too many subschemas through allOf and $ref")


def _close_object(result: Schema, schemas: list[Schema]) -> None:
    """Forbids the keys that no schema of the object names, unless one of them asks for more."""
    lists_keys = isinstance(result.get("properties", result.get("patternProperties")), dict)
    if not lists_keys or "additionalProperties" in result:
        return
    names = [name for schema in schemas for name in mapping_under(schema, "properties")]
    names += [name for schema in schemas for name in required_names(schema)]
    patterns = mapping_under(result, "patternProperties")
    for schema in schemas:
        if _allows_other_keys(schema) or _has_constant_container(schema):
            return
        if mapping_under(schema, "patternProperties").keys() - patterns.keys():
            return
        min_properties = schema.get("minProperties")
        if isinstance(min_properties, int) and min_properties > len(set(names)) and not patterns:
            return

    properties = mapping_under(result, "properties")
    result["properties"] = properties | {name: True for name in names if name not in properties}
    if patterns:  # llguidance relates the two keywords only if no composition comes between them
        result["patternProperties"] = result.pop("patternProperties")
    result["additionalProperties"] = False


def _allows_other_keys(schema: Schema) -> bool:
    keywords = ("additionalProperties", "unevaluatedProperties")
    return any(schema.get(keyword) not in (None, False) for keyword in keywords)


def _shapes_value(schema: Schema) -> bool:
    """Returns whether a schema says anything about the keys of a value, or of one inside it."""
    has_keyword = any(keyword in schema for keyword in _SHAPING_KEYWORDS)
    return has_keyword or _has_constant_container(schema)


def _has_constant_container(schema: Schema) -> bool:
    """Returns whether a schema's const or enum holds an object or an array."""
    return any(isinstance(value, dict | list) for value in constants(schema) or ())
