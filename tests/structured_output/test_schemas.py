"""Which documents a JSON schema lets a model write."""

import copy
import datetime
import enum
import itertools
import json
import pathlib
import re
import sys
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.outputs.sample_tokenizers import byte_level
from tests.structured_output.masked_models import MaskedModel
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.structured_output.schema_keywords import _WITHOUT_LOOKAHEAD

MODEL = MaskedModel(byte_level(), "Hi", "</s>")
INTEGER = {"type": "integer"}
A = {"type": "object", "properties": {"a": INTEGER}}
B = {"type": "object", "properties": {"b": INTEGER}}
AB = {"a": 1, "b": 2}


def allows(schema, document):
    return MODEL.allows(json.dumps(document) + "</s>", ParseOptions(), dict(json=schema))


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    ("schema", "valid", "invented"),
    [
        (A, {"a": 1}, AB),
        ({"properties": {}}, {}, AB),
        ({"properties": {"x": {"items": A}}}, {"x": [{"a": 1}]}, {"x": [AB]}),
        ({"prefixItems": [A], "items": B}, [{"a": 1}, {"b": 2}], [{"a": 1}, {"b": 2, "c": 3}]),
        ({"additionalProperties": A}, {"x": {"a": 1}}, {"x": AB}),
        ({"anyOf": [A, B, {"type": "null"}]}, {"b": 2}, AB),
        ({"items": ref("A"), "$defs": {"A": A}}, [{"a": 1}], [AB]),
        ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": A}}, {"a": 1}, AB),
        ({"items": {"$ref": "#/components/A"}, "components": {"A": A}}, [{"a": 1}], [AB]),
        (
            {"$id": "urn:x", "items": {"$ref": "#it"}, "$defs": {"A": A | {"$anchor": "it"}}},
            [{"a": 1}],
            [AB],
        ),
        ({"items": {"$ref": "a.json"}, "$defs": {"A": A | {"$id": "a.json"}}}, [{"a": 1}], [AB]),
        ({"properties": {"next": {"$ref": "#"}}}, {"next": {"next": {}}}, {"next": {"b": 2}}),
        (A | {"required": ["b"]}, AB, AB | {"c": 3}),
        (A | {"patternProperties": {"^b": INTEGER}}, AB, AB | {"c": 3}),
        (
            {"patternProperties": {"^[ab]": INTEGER}, "anyOf": [{"required": ["a"]}]},
            AB,
            AB | {"c": 3},
        ),
        (A | {"unevaluatedProperties": False}, {"a": 1}, AB),
        ({"allOf": [A, B]}, AB, AB | {"c": 3}),
        ({"allOf": [A, {"required": ["b"]}]}, AB, AB | {"c": 3}),
        ({"allOf": [A, {"patternProperties": {"^b": INTEGER}}]}, AB, AB | {"c": 3}),
        (ref("A") | B | {"$defs": {"A": A}}, AB, AB | {"c": 3}),
        (
            {"prefixItems": [{"allOf": [ref("A"), B]}, ref("A")], "$defs": {"A": A}},
            [AB, {"a": 1}],
            [AB, AB],
        ),
        (A | {"anyOf": [B, {"properties": {"c": INTEGER}}]}, AB, AB | {"c": 3}),
        (A | {"oneOf": [B | {"required": ["b"]}, {"properties": {"b": False}}]}, AB, AB | {"c": 3}),
        (
            {"allOf": [{"properties": {"x": A}}, {"properties": {"x": B}}]},
            {"x": AB},
            {"x": AB | {"c": 3}},
        ),
        ({"allOf": [{"items": A}, {"items": B}]}, [AB], [AB | {"c": 3}]),
        ({"properties": {"properties": INTEGER}}, {"properties": 1}, {"additionalProperties": 1}),
    ],
)
def test_an_object_that_lists_its_properties_takes_no_others(schema, valid, invented):
    before = copy.deepcopy(schema)
    assert allows(schema, valid)
    assert not allows(schema, invented)
    assert schema == before


@pytest.mark.parametrize(
    ("schema", "document"),
    [
        ({"type": "object"}, AB),
        ({"type": "object", "required": ["a"]}, AB),
        (A | {"additionalProperties": True}, AB),
        (A | {"additionalProperties": INTEGER}, AB),
        (A | {"unevaluatedProperties": True}, AB),
        ({"allOf": [A, {"additionalProperties": INTEGER}]}, AB),
        ({"properties": {"a": INTEGER}, "required": ["a"], "minProperties": 2}, AB),
        ({"properties": {"x": A}, "const": {"x": AB}}, {"x": AB}),
        ({"const": A}, A),
        (
            {"enum": [{"not": A, "format": "x", "$ref": "y"}]},
            {"not": A, "format": "x", "$ref": "y"},
        ),
        ({"type": "object", "default": {"$ref": "missing"}, "examples": [{"not": A}]}, AB),
        (
            {"properties": {"not": INTEGER, "format": INTEGER, "$ref": INTEGER}},
            {"not": 1, "format": 2, "$ref": 3},
        ),
    ],
)
def test_open_objects_and_data_that_looks_like_a_schema_are_left_alone(schema, document):
    assert allows(schema, document)


def test_a_tools_arguments_are_closed_too():
    required = ParseOptions("chat", (Tool("f", ref("A") | {"$defs": {"A": A}}),), must_call=True)
    assert MODEL.allows('{"name": "f", "arguments": {"a": 1}}</s>', required)
    assert not MODEL.allows('{"name": "f", "arguments": {"a": 1,', required)


@pytest.mark.parametrize(
    "keywords",
    [
        {"propertyNames": {"type": "string"}},
        {"propertyNames": {"type": "string", "format": "path", "minLength": 0, "title": "Key"}},
        {"propertyNames": True},
        {"uniqueItems": False},
        {"uniqueItems": True, "type": "object"},
        {"uniqueItems": True, "maxItems": 1},
        {"format": "colour"},
        {"contains": INTEGER, "minContains": 0},
        {"maxContains": 1},
        {"if": INTEGER},
        {"then": False},
        {"not": False},
        {"dependentRequired": {"a": []}, "dependentSchemas": {"a": {}}, "dependencies": {}},
        {"unevaluatedItems": {}, "unevaluatedProperties": True},
        {"deprecated": True, "contentSchema": INTEGER, "$dynamicAnchor": "a", "x-order": 1},
        {"$schema": "https://example.com/schema", "$defs": {"unused": {"not": INTEGER}}},
        {"required": None, "enum": None, "format": None, "$ref": None},
        {"minimum": -sys.float_info.max, "maximum": sys.float_info.max},
    ],
)
def test_a_keyword_that_restricts_nothing_is_dropped(keywords):
    schema = {"type": "array", "items": {"additionalProperties": INTEGER} | keywords}
    assert allows(schema, [AB])
    assert not allows(schema, [{"a": "x"}])


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": INTEGER}, "not"),
        ({"if": INTEGER, "else": False}, "if"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"contains": {}}, "contains"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"dependencies": {"a": B}}, "dependencies"),
        ({"prefixItems": [A], "unevaluatedItems": False}, "unevaluatedItems"),
        ({"anyOf": [A, B], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"$dynamicRef": "#a"}, "dynamicRef"),
        ({"pattern": "(?=a)"}, "a pattern"),
        ({"const": 2**53 + 1}, "const"),
        ({"oneOf": [A, B], "discriminator": {"propertyName": "a"}}, "oneOf"),
    ],
)
def test_a_restriction_that_cannot_be_enforced_is_refused_by_name(schema, keyword):
    with pytest.raises(ValueError, match=f"JSON schema cannot be enforced: .?{keyword}"):
        allows({"items": ref("A"), "$defs": {"A": schema}}, [])


def test_a_schema_whose_combinations_multiply_is_refused():
    levels = {
        str(level): {"anyOf": [ref(level + 1) | {"required": [name]} for name in "ab"]}
        for level in range(40)
    }
    with pytest.raises(ValueError, match="too many subschemas"):
        allows(ref(0) | {"$defs": levels | {"40": A}}, {})


class Colour(enum.Enum):
    RED = "red"
    DOTTED = "a.b"


class Level(enum.IntEnum):
    LOW = 1


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Gap(BaseModel):
    kind: Literal["gap"] = "gap"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    children: list[Annotated["Branch | Leaf | Gap", Field(discriminator="kind")]]


@pytest.mark.parametrize(
    ("annotation", "valid", "invalid"),
    [
        (pathlib.Path, "/a b", 1),
        (pydantic.SecretStr, "x", None),
        (bytes, "x", 1),
        (dict[Literal["a", "b"], int], {"b": 1, "a": 2}, {"c": 1}),
        (dict[Literal["a"], int], {"a": 1}, {"a": "x"}),
        (dict[Colour, int], {"a.b": 1}, {"axb": 1}),
        (dict[Level, int], {"1": 1}, {"2": 1}),
        (dict[pathlib.Path, int], {"/a": 1}, {"/a": "x"}),
        (dict[uuid.UUID, int], {str(uuid.UUID(int=5)): 1}, {"a": 1}),
        (dict[datetime.date, int], {"2024-02-29": 1}, {"2024-04-31": 1}),
        (dict[datetime.datetime, int], {"2024-02-29T10:00:00Z": 1}, {"2024-02-29T25:00:00Z": 1}),
        (dict[Annotated[str, Field(min_length=2)], int], {"a\n": 1}, {"a": 1}),
        (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 9 * 10**18, 2**63),
        (Annotated[float, Field(gt=0, le=1e30)], 2.5, 0),
        (Annotated[int, Field(deprecated=True)], 1, "x"),
        (
            Branch,
            {"children": [{"kind": "branch", "children": [{"kind": "gap"}]}]},
            {"children": [{}]},
        ),
    ],
)
def test_the_schemas_that_pydantic_writes_are_enforced(annotation, valid, invalid):
    model = pydantic.create_model("Outer", value=(annotation, ...))
    model.model_validate_json(json.dumps({"value": valid}))
    with pytest.raises(pydantic.ValidationError):
        model.model_validate_json(json.dumps({"value": invalid}))
    assert allows(model.model_json_schema(), {"value": valid})
    assert not allows(model.model_json_schema(), {"value": invalid})


def test_the_strict_schema_of_openais_client_is_enforced():
    openai = pytest.importorskip("openai")
    model = pydantic.create_model(
        "Outer", path=(pathlib.Path, ...), tree=(Branch, Field(description="A tree"))
    )
    schema = openai.pydantic_function_tool(model)["function"]["parameters"]
    tree = {"kind": "branch", "children": [{"kind": "leaf"}]}
    assert allows(schema, {"path": "a", "tree": tree})
    assert not allows(schema, {"path": "a", "tree": tree | {"children": [{"kind": "twig"}]}})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            {"propertyNames": {"type": "string", "enum": ["a", "b"]}, "required": ["a", "b"]},
            AB,
            {"a": 1},
        ),
        (
            {"propertyNames": {"type": "string", "pattern": r"^-?\d+(?:\.\d+)?$"}},
            {"1.5": 1},
            {"a": 1},
        ),
        ({"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A"),
        ({"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "string"}]}}, ["a"], [1]),
        (
            {"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38},
            1.5,
            10**39,
        ),
        ({"type": "string", "pattern": list(_WITHOUT_LOOKAHEAD)[1]}, "a.b@c.de", "a..b@c.de"),
        (
            {"properties": {"x": A, "y": {"$ref": "#/properties/x"}}},
            {"y": {"a": 1}},
            {"y": {"a": "b"}},
        ),
    ],
)
def test_the_schemas_that_zod_writes_are_enforced(schema, valid, invalid):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | schema
    assert allows(schema, valid)
    assert not allows(schema, invalid)


def test_a_dict_with_few_possible_keys_cannot_go_on_for_ever():
    schema = {"propertyNames": {"enum": ["a", "b"]}}
    assert not MODEL.allows('{"a": 1, "b": 2,', ParseOptions(), dict(json=schema))


@pytest.mark.parametrize(("original", "replacement"), _WITHOUT_LOOKAHEAD.items())
def test_a_pattern_without_its_lookahead_matches_the_same_strings(original, replacement):
    starts = [
        "".join(letters)
        for length in range(6)
        for letters in itertools.product("0.+'a", repeat=length)
    ]
    texts = [start + ending for start in starts for ending in ("", "@a.bc", "@a..bc")]
    matches = [text for text in texts if re.search(original, text)]
    assert matches
    assert matches == [text for text in texts if re.search(replacement, text)]
