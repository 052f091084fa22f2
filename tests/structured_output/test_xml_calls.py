"""The grammars of XML tool calls. llguidance's JSON grammar of a schema judges what comes out."""

import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.outputs.sample_tokenizers import qwen
from tests.outputs.streams import fields
from tests.structured_output.masked_models import MaskedModel
from tests.support.xml_calls import XML_TEMPLATE, function, xml_call
from turnout import SamplingParams
from turnout.outputs.parse_options import OFFLINE, ParseOptions, Tool
from turnout.structured_output import bitmask

END = "<|im_end|>"
PROMPT = f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n"
MODEL = MaskedModel(qwen(xml_call(s="x")), PROMPT, END, chat_template=XML_TEMPLATE)
THINKING = "<think>\n"
STRING = {"type": "string"}
NULL = {"type": "null"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = {"type": "object", "properties": {"name": STRING, "child": {"$ref": "#/$defs/tree"}}}


def parameters(required=None, **properties):
    required = list(properties) if required is None else required
    return {"properties": properties, "required": required, "$defs": {"tree": TREE}}


def forced(schema):
    return ParseOptions("chat", (Tool("f", schema),), must_call=True, parallel_calls=False)


SCHEMA = parameters(["n"], s=STRING, n=DIGIT)
STRICT = ParseOptions("chat", (Tool("f", SCHEMA, strict=True), Tool("loose", SCHEMA)))
REQUIRED = replace(STRICT, must_call=True)
CALL = xml_call(s="x", n=1)
WRONG = xml_call(s="x", n=10)


def fits(arguments, schema):
    text = json.dumps(json.loads(arguments), ensure_ascii=False)
    return MODEL.allows(text + END, OFFLINE, dict(json=schema))


# Each schema, with texts that it allows and texts that it does not.
VALUES = [
    (
        STRING,
        ["", "1", '"\\u00', "\n a\n", "a</parameter></function>", "<think>\n</tool_call>"],
        ["a\n</parameter>b", "\n<parameter=b>", "a\n</function>\n</tool_call>"],
    ),
    (STRING | {"minLength": 2, "maxLength": 5}, ["天地", "a\n", "\\u00e"], ["a", "\\u00e9"]),
    (STRING | {"minLength": 14}, ["a" * 14], ["a"]),
    (STRING | {"pattern": "^a|b$"}, ["ax", "x\nb"], ["xa", "bx"]),
    (STRING | {"pattern": r"(^\d+$)|(^[$^|(]/\$)"}, ["12", "|/$x"], ["12x", "x|/$"]),
    (STRING | {"pattern": "(?i)^(ab)(c)$"}, ["ABc"], ["abcd"]),
    (STRING | {"pattern": "a.c"}, ["xabcx"], ["ac"]),
    (STRING | {"format": "date-time"}, ["2025-01-31T23:59:00Z"], ["2025-02-31T23:59:00Z"]),
    (STRING | {"format": "duration"}, ["P1Y2MT3H", "P2W"], ["P", "PT"]),
    (STRING | {"format": "email"}, ["a.b+c@d.example"], ["a..b@c", "a@"]),
    (STRING | {"format": "ipv6"}, ["::", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    (STRING | {"format": "uri"}, ["https://u@a.example:80/b%20?c=/#d", "a:b"], ["a", "a:b c"]),
    (DIGIT, ["7"], ["10", "x", '"7"', "None"]),
    ({"type": "boolean"}, ["true", "False"], ["1", "TRUE"]),
    ({"anyOf": [DIGIT, NULL]}, ["7", "None", "null"], ["", "True"]),
    ({"type": ["string", "null"], "maxLength": 9}, ["None", "None\nof", "1"], [" None"]),
    ({"anyOf": [DIGIT, STRING]}, ["7", "10 a", "1.5", "07"], ["10", " 10", "10 "]),
    ({"anyOf": [{"type": "number"}, STRING | {"pattern": r"^\d+\.?$"}]}, ["1.5", "1."], ["a"]),
    ({"type": ["array", "string"], "items": DIGIT}, ["[1, 2]", "a[", "{"], ["[10]", "['a']"]),
    ({"enum": ["1", "a b", 2, True, None, [3]]}, ["1", "a b", "2", "True", "[3]"], ["3", "false"]),
    ({"enum": ["a", "bc"], "minLength": 2}, ["bc"], ["a"]),
    ({"oneOf": [{"const": "None"}, {"const": "é"}]}, ["None", "é"], ["null"]),
    ({"allOf": [{"type": ["string", "integer"]}, DIGIT]}, ["7"], ["a"]),
    (
        {"anyOf": [{"$ref": "#/$defs/tree"}, NULL]},
        ['{"name": "</parameter></function></tool_call>",\n "child": {}}', "None"],
        ['{"other": 1}', '{"child": 1}', "{'name': 'a'}"],
    ),
    ({"maxLength": 100_000, "minLength": 2}, ["a\n<b", "[1]"], ["a", "a\n<parameter=", " [a"]),
    ({"anyOf": [{"not": {}}, STRING]}, ["123", "[a"], []),
    ({"maxLength": 1}, ["a", "12", '{"a": []}', "True"], ["ab"]),
    ({}, ["[a", "1", "a"], []),
]


@pytest.mark.parametrize(("schema", "allowed", "refused"), VALUES)
def test_a_value_is_held_to_its_schema(schema, allowed, refused):
    schema = parameters(a=schema)
    for text in allowed:
        tokens = MODEL.tokenizer.encode(xml_call(a=text) + END).ids
        assert MODEL.allows(tokens, forced(schema)), text
        (call,) = MODEL.parse(tokens, forced(schema)).tool_calls
        assert fits(call.arguments, schema), text
    for text in refused:
        assert not MODEL.allows(xml_call(a=text) + END, forced(schema)), text


# Each schema, with the arguments that it allows and those that it does not.
OBJECTS = [
    (None, [{}], [dict(a=1)]),
    (SCHEMA, [dict(n=1), dict(s="", n=1)], [{}, dict(n=1, s=""), dict(n=1, x=1)]),
    (parameters([], a=False, b=DIGIT), [{}, dict(b=1)], [dict(a=1)]),
    (
        parameters([], a=STRING) | {"additionalProperties": DIGIT},
        [dict(a="10", b=1, c=2)],
        [dict(b=10), dict(b=1, a=1)],
    ),
    ({"type": "object", "required": ["a"]}, [dict(a="x", b=[1])], [dict(b=1)]),
    ({"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}, [dict(child={})], [dict(child=1)]),
    ({"allOf": [{"properties": {"a": DIGIT}}, {"required": ["a", "b"]}]}, [dict(a=1, b=1)], [{}]),
    (
        {
            "anyOf": [
                parameters(kind={"const": "n"}, a=DIGIT),
                parameters(kind={"const": "s"}, a=STRING),
            ],
            "$defs": {"tree": TREE},
        },
        [dict(kind="n", a=1), dict(kind="s", a="x")],
        [dict(kind="n", a="x"), dict(kind="s", a="1")],
    ),
]


@pytest.mark.parametrize(("schema", "allowed", "refused"), OBJECTS)
def test_the_parameters_are_held_to_the_schema(schema, allowed, refused):
    for values in allowed:
        tokens = MODEL.tokenizer.encode(xml_call(**values) + END).ids
        assert MODEL.allows(tokens, forced(schema)), values
        (call,) = MODEL.parse(tokens, forced(schema)).tool_calls
        assert json.loads(call.arguments) == values
    for values in refused:
        assert not MODEL.allows(xml_call(**values) + END, forced(schema)), values


@pytest.mark.parametrize(
    "no_string",
    [
        {"enum": ["a", "b"], "pattern": r"^\d+$"},
        STRING | {"format": "date", "maxLength": 9},
        STRING | {"pattern": "^<parameter="},
    ],
)
def test_a_parameter_that_no_string_fits_is_never_opened(no_string):
    options = forced(parameters([], a=no_string, n=DIGIT))
    assert MODEL.allows(xml_call(n=1) + END, options)
    assert not MODEL.allows("<tool_call>\n<function=f>\n<parameter=a", options)
    with pytest.raises(ValueError, match="cannot be enforced"):
        MODEL.compile(forced(parameters(a=no_string)))


FRAGMENTS = [
    *["\n</parameter>", "\n</function>", "\n</tool_call>", END, "\n</think>\n\n"] * 4,
    *["<tool_call>", "\n<function=f>", "<function=", "\n<parameter=a>\n", "\n<parameter=n>\n"],
    *["</parameter>", "</function>", "</tool_call>", "<parameter=s>", "<think>", "None", "true"],
    *[
        "abc",
        "b\n</parameter>",
        "1",
        "10",
        ".",
        "[",
        "]",
        "{",
        "}",
        '"',
        "\\u00e9",
        "\n",
        " ",
        "天",
        ">",
    ],
]


def walk(options, rng, structured=None, after=""):
    """Returns a random reply under the masks, which tries hard to mislead the parser.

    It writes as much of each fragment as it may, and any token if that is nothing.
    """
    mask = MODEL.compile(options, structured, after)()
    tokens = []
    while not tokens or tokens[-1] not in MODEL.eos_token_ids:
        length = len(tokens)
        assert length < 3000, MODEL.tokenizer.decode(tokens)
        for token in MODEL.tokenizer.encode(rng.choice(FRAGMENTS)).ids:
            if bitmask.is_allowed(mask(tokens), token):
                tokens.append(token)
            else:
                break
        if len(tokens) == length and rng.random() < 0.2:
            allowed = np.flatnonzero(bitmask.unpack(mask(tokens), MODEL.vocab_size))
            assert len(allowed), MODEL.tokenizer.decode(tokens)
            tokens.append(int(rng.choice(allowed)))
    return MODEL.parse(tokens, options, after)


def test_any_walk_gives_arguments_that_fit():
    rng = random.Random(0)
    schemas = [parameters(a=schema) for schema, _, _ in VALUES if "format" not in schema]
    schemas += [schema for schema, _, _ in OBJECTS if schema]
    for schema in schemas * 3:
        completion = walk(forced(schema), rng)
        (call,) = completion.tool_calls
        assert fits(call.arguments, schema), (schema, call)
        assert not completion.text


@pytest.mark.parametrize("after", ["", THINKING])
@pytest.mark.parametrize("parallel_calls", [False, True])
def test_any_walk_through_free_text_gives_strict_calls_that_fit(after, parallel_calls):
    rng = random.Random(0)
    options = replace(STRICT, parallel_calls=parallel_calls)
    completions = [walk(options, rng, after=after) for _ in range(25)]
    most_calls = max(len(completion.tool_calls) for completion in completions)
    assert most_calls > 1 if parallel_calls else most_calls == 1
    for completion in completions:
        for call in completion.tool_calls:
            assert call.name == "loose" or fits(call.arguments, SCHEMA)


def test_only_strict_or_forced_calls_are_held_to_their_schema():
    loose = xml_call("loose", n="[x", other=1)
    assert MODEL.allows(f"So:\n\n{CALL}\n{loose}{END}", STRICT)
    assert not MODEL.allows(WRONG, STRICT)
    assert not MODEL.allows(loose, REQUIRED)
    assert not MODEL.allows("So", REQUIRED)
    assert not MODEL.allows(xml_call("unknown"), STRICT)
    assert MODEL.compile(ParseOptions("chat", STRICT.tools[1:])) is None


def test_a_call_without_its_tag_is_held_to_its_schema_too():
    assert MODEL.allows(f"So:\n\n{function(n=1)}\n</tool_call>\n{function(n=2)}\nOK{END}", STRICT)
    assert MODEL.allows(f"Write {function(n=10)}{END}", STRICT)
    assert not MODEL.allows(f"So:\n{function(n=10)}", STRICT)
    assert not MODEL.allows(function(n=10), STRICT)


@pytest.mark.parametrize("opening", ["<tool_call>", "<function="])
def test_a_second_call_ends_a_reply_that_may_have_only_one(opening):
    single = replace(STRICT, parallel_calls=False)
    tokens = MODEL.tokenizer.encode(f"{CALL}\n{opening}{END}").ids
    assert MODEL.allows(tokens, single)
    assert bitmask.unpack(MODEL.compile(single)()(tokens[:-1]), MODEL.vocab_size).sum() == 1
    assert fields(MODEL.parse(tokens, single)) == (None, "", ("f", '{"s": "x", "n": 1}'))
    assert MODEL.allows(f"{CALL}\n{CALL}{END}", REQUIRED)
    assert not MODEL.allows(f"{CALL}\n{opening}", replace(REQUIRED, parallel_calls=False))


@pytest.mark.parametrize("options", [STRICT, REQUIRED])
def test_reasoning_is_free_and_may_end_in_calls_that_fit(options):
    assert MODEL.allows(f"Not {WRONG}.\n</think>\n\n{CALL}{END}", options, after=THINKING)
    for ending in ("", "\n</think>\n\n"):
        assert MODEL.allows(f"So.\n{CALL}{ending}{END}", options, after=THINKING)
        assert not MODEL.allows(f"So.\n{WRONG}{ending}{END}", options, after=THINKING)


def test_an_answer_beside_tools_has_json_s_escapes_and_a_call_has_none():
    answer = dict(json={"enum": ["é"]})
    options = ParseOptions("chat", (Tool("f", parameters(a={"enum": ['"é']}), strict=True),))
    assert MODEL.allows(f'Hm"\n</think>\n\n"\\u00e9"{END}', options, answer, THINKING)
    assert MODEL.allows(xml_call(a='"é') + END, options, answer)
    assert not MODEL.allows(xml_call(a='"\\u00e9'), options, answer)
    assert not MODEL.allows('"<tool_call>', options, dict(json=STRING))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"patternProperties": {"^a": STRING}}, "patternProperties and propertyNames are not"),
        (parameters([], a=STRING) | {"minProperties": 1}, "minProperties and maxProperties"),
        ({"enum": [{"a": 1}]}, "const and enum are not"),
        ({"properties": {"a>b": STRING}}, "the name 'a>b' cannot be written"),
        (parameters(a={"const": "\n</parameter>"}), "no arguments that fit it can be written"),
        (parameters(a={"oneOf": [STRING, STRING | {"maxLength": 1}]}), "oneOf"),
        (parameters(a=STRING | {"pattern": "(?=a)"}), "a pattern is not supported"),
        (parameters(a=STRING | {"minLength": "1"}), "minLength"),
        (parameters(a={"not": STRING}), "not is not supported"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_a_line(schema, message):
    with pytest.raises(ValueError, match=f"'f' cannot be enforced: .*{message}") as raised:
        MODEL.compile(forced(schema))
    assert "\n" not in str(raised.value)


def test_one_process_can_describe_a_grammar_and_another_compile_it():
    spec = MODEL.manager.describe(MODEL.tokenizer.encode(PROMPT).ids, SamplingParams(), REQUIRED)
    received = pickle.loads(pickle.dumps(spec))
    assert {received} == {spec}
    # The engine's process knows only the checkpoint's template, and the server may have another.
    make_mask = MaskedModel(MODEL.tokenizer, "", END).manager.compile_spec(received)
    assert bitmask.is_allowed(make_mask()(MODEL.tokenizer.encode(CALL).ids), *MODEL.eos_token_ids)
