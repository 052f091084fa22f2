"""Replies with XML tool calls, from scripted and arbitrary tokens."""

import copy
import json
import pickle
import random
import re

import pytest

from tests.outputs.sample_tokenizers import byte_level, qwen
from tests.outputs.streams import fields, stream
from tests.support.xml_calls import XML_TEMPLATE, function, xml_call
from turnout import StructuredOutputsParams
from turnout.outputs.delta import Delta
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.parsers.hermes import HermesFormat
from turnout.outputs.parsers.qwen3_xml import Qwen3XmlFormat
from turnout.outputs.tagged.parameter_types import ParameterType
from turnout.outputs.vocabulary import vocabulary_of

TOKENIZER = qwen(xml_call(s="x", n=1))
END = "<|im_end|>"
ASK = f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n"
THINKING = ASK + "<think>\n"
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
OPTIONAL = {"anyOf": [STRING, {"type": "null"}]}
SCHEMA = {"properties": {"s": STRING, "n": INTEGER, "o": OPTIONAL}}
CHAT = ParseOptions("chat", (Tool("f", SCHEMA), Tool("天")))
CALLED = ("f", '{"s": "x"}')


def ids(text):
    return TOKENIZER.encode(text).ids


def run(reply, prompt=ASK, options=CHAT, **params):
    return stream(TOKENIZER, prompt, ids(reply), options, ids(END), XML_TEMPLATE, **params)


def parse(*reply, **settings):
    completion, _ = run(*reply, **settings)
    return fields(completion)


def arguments_of(reply, schema=SCHEMA):
    _, text, (_, arguments) = parse(reply + END, options=ParseOptions("chat", (Tool("f", schema),)))
    assert text == ""
    return arguments


def test_the_template_and_the_tags_decide_the_format():
    reply_format = pickle.loads(pickle.dumps(detect_reply_format(TOKENIZER, XML_TEMPLATE)))
    assert type(reply_format) is Qwen3XmlFormat
    assert reply_format.has_reasoning_parser("qwen3")
    assert [reply_format.reasoning_start_id] == ids("<think>")
    names = ["qwen3_coder", "qwen3_xml", "hermes"]
    assert list(map(reply_format.has_tool_call_parser, names)) == [True, True, False]
    assert type(detect_reply_format(TOKENIZER, "<function=NAME>{JSON}")) is HermesFormat
    assert type(detect_reply_format(byte_level(), XML_TEMPLATE)) is HermesFormat


@pytest.mark.parametrize(
    ("prompt", "start", "reasoning"),
    [
        (THINKING, "Hm.\n</think>\n\n", "Hm."),
        (THINKING + "\n</think>\n\n", "", None),
        (ASK, "", None),
        (ASK, "<think>\nHm.\n</think>\n\n", "Hm."),
    ],
)
def test_a_reply_comes_apart_wherever_its_prompt_ends(prompt, start, reasoning):
    reply = f"{start}Wait.\n\n{xml_call(s='1', n=1)}\n{xml_call('天')}{END}"
    calls = [("f", '{"s": "1", "n": 1}'), ("天", "{}")]
    assert parse(reply, prompt) == (reasoning, "Wait.", *calls)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (STRING, "1", '"1"'),
        (STRING, "None", '"None"'),
        (STRING, '\n "a"\\ \n', '"\\n \\"a\\"\\\\ \\n"'),
        (STRING, "", '""'),
        (INTEGER, " -1 ", "-1"),
        (INTEGER, "one", '"one"'),
        (INTEGER, "None", "null"),
        (INTEGER, "", '""'),
        ({"type": "number"}, "1.10", "1.10"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "float"}, "1e400", "1e400"),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "boolean"}, "FALSE", "false"),
        (OPTIONAL, "None", "null"),
        (OPTIONAL, "null", "null"),
        (OPTIONAL, "none", '"none"'),
        (OPTIONAL, "None of it", '"None of it"'),
        (OPTIONAL, "1", '"1"'),
        ({"type": ["string", "integer"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "012", '"012"'),
        ({"type": ["string", "integer"]}, "1.5", '"1.5"'),
        ({"type": ["string", "array"]}, "[1]", "[1]"),
        ({"type": ["string", "array"]}, "[WIP] a", '"[WIP] a"'),
        ({"enum": ["1", "2", 3]}, "1", '"1"'),
        ({"enum": ["1", "2", 3]}, "3", "3"),
        ({"enum": ["True", 1]}, "True", '"True"'),
        ({"oneOf": [{"const": "None"}, {"const": "1"}]}, "None", '"None"'),
        ({"allOf": [{"type": ["string", "number"]}, STRING]}, "1", '"1"'),
        ({"anyOf": [{"not": {}}, STRING]}, "123", '"123"'),
        ({"type": "STRING"}, "123", '"123"'),
        ({"$ref": "#/$defs/text"}, "true", '"true"'),
        ({"$ref": "#/$defs/loop"}, "1", "1"),
        ({"$ref": "#/$defs/missing"}, "1", "1"),
        ({"type": "object"}, '{"a": [1,\n {"b": "None"}]}', '{"a": [1,\n {"b": "None"}]}'),
        ({"type": "object"}, '{"a": "x\ny"}', '{"a": "x\\ny"}'),
        ({"type": "array"}, "['it\\'s \"None\"', True]", '["it\'s \\"None\\"", true]'),
        ({"type": "array"}, "[1,", '"[1,"'),
        pytest.param({"type": "array"}, "[" * 2000, f'"{"[" * 2000}"', id="deep"),
        ({}, "1", "1"),
        ({}, "a", '"a"'),
        ({"type": [{}], "anyOf": 3, "enum": 1}, "[]", "[]"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, text, expected):
    definitions = {"text": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
    parameters = {"properties": {"a": schema}, "$defs": definitions}
    assert arguments_of(xml_call(a=text), parameters) == f'{{"a": {expected}}}'


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (None, 1),
        ({"properties": {"b": STRING}, "additionalProperties": False}, 1),
        ({"additionalProperties": STRING}, "1"),
        ({"patternProperties": {"^a": STRING}}, "1"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"a": STRING}}}}, "1"),
        ({"anyOf": [{"properties": {"b": INTEGER}}, {"properties": {"a": STRING}}]}, "1"),
        ({"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]}] * 40, "$id": "http://[x"}, 1),
        ({"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]}] * 40}, 1),
    ],
)
def test_a_parameter_is_found_anywhere_in_the_schema_or_else_read_as_json(schema, expected):
    assert json.loads(arguments_of(xml_call(a="1"), schema)) == {"a": expected}


@pytest.mark.parametrize(
    "value",
    [
        "a</parameter>b",
        "</parameter>",
        "a\n</parameter>\nb\n</parameter>",
        "<parameter=n>1</parameter></function>",
        "a\n<parameter=other>\nb",
        "<function>\n  <parameter>x</parameter>\n</function>",
        "<function=f>\n<tool_call></tool_call>\n</tool_call>",
        "<think></think> a < b <",
        "\n" * 300,
    ],
)
def test_a_value_may_hold_what_looks_like_a_tag(value):
    assert json.loads(arguments_of(xml_call(s=value, n=1))) == {"s": value, "n": 1}
    assert json.loads(arguments_of(xml_call(n=1, s=value))) == {"n": 1, "s": value}


@pytest.mark.parametrize(
    "body",
    [
        "<function=f><parameter=s>x</parameter><parameter=n>1</parameter></function></tool_call>",
        "\n<function=f>\n<parameter=s>\nx</parameter>\n<parameter=n>\n1</parameter>\n</function>",
        "\n<function=f>\n<parameter=s>\nx\n<parameter=n>\n1\n</function>\n</tool_call>",
        "\n<function=f>\n<parameter=s>\nx\n</parameter>\n\n<parameter=n>\n1\n</parameter>\n",
        "\n<function=f>\n<parameter=s>\nx\n<parameter=n>\n1\n</parameter>\n</tool_call>",
        "\n<function=f>\n<parameter=s>\nx\n<parameter=n>\n1\n</tool_call>",
    ],
)
def test_missing_tags_and_newlines_are_forgiven(body):
    assert arguments_of("<tool_call>" + body) == '{"s": "x", "n": 1}'


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Look.\n\n{function(s='x')}\n</tool_call>", ("Look.", CALLED)),
        (f"{function(s='x')}\nDone.", ("Done.", CALLED)),
        (f"{function(s='x')}\n{function(s='x')}", ("", CALLED, CALLED)),
        (f"<tool_call>\n{function(s='x')}\n{function(s='x')}\n</tool_call>", ("", CALLED, CALLED)),
        (f"<tool_call>\n{function(s='x')}\n{xml_call(s='x')}", ("", CALLED, CALLED)),
    ],
)
def test_a_line_that_opens_a_function_is_a_call_without_its_tag(reply, expected):
    assert parse(reply + END) == (None, *expected)


@pytest.mark.parametrize(
    "text",
    [
        xml_call("unknown", s="x"),
        function("unknown", s="x"),
        f"Write {function(s='x')}",
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        "<tool_call>\n<function=f",
        "<tool_call><tool_call>",
        "<funct",
    ],
)
def test_what_is_no_call_of_an_offered_tool_is_kept_as_text(text):
    assert parse(f"So:\n{text}") == (None, f"So:\n{text}")


def test_an_untagged_call_is_text_where_the_answer_is_constrained_or_has_no_tools():
    any_text = StructuredOutputsParams(regex="(?s).*")
    assert parse(function(), structured_outputs=any_text) == (None, function())
    assert parse(function(), options=ParseOptions("chat")) == (None, function())


def test_text_between_the_tags_of_a_call_is_kept():
    reply = xml_call(s="x").replace("<parameter", "Hm.\n<parameter")
    assert parse(reply) == (None, "Hm.", CALLED)


def test_a_call_that_is_cut_off_anywhere_has_valid_arguments_and_shows_no_tag():
    reply = xml_call(s='a"\\b', n=12, o="None")
    for end in range(reply.index("\n<parameter"), reply.index("</tool_call>")):
        _, text, (_, arguments) = parse(reply[:end])
        assert isinstance(json.loads(arguments), dict)
        assert "<" not in text + arguments
        if "12" in reply[:end]:
            assert json.loads(arguments)["n"] == 12
    assert parse(reply[: reply.index("b\n")]) == (None, "", ("f", '{"s": "a\\"\\\\"}'))


@pytest.mark.parametrize("key", ["s", "o"])
def test_a_string_streams_as_it_comes(key):
    _, deltas = run(f"<tool_call>\n<function=f>\n<parameter={key}>\nNot a < b\nc{END}")
    streamed = [call for delta in deltas[:-1] for call in delta.tool_calls]
    assert streamed[0].name == "f"
    assert "".join(call.arguments for call in streamed) == f'{{"{key}": "Not a < b\\nc'


def test_a_value_whose_type_stays_open_is_not_read_again_at_every_token(monkeypatch):
    lengths = []
    is_surely_string = ParameterType.is_surely_string

    def record(self, start):
        lengths.append(len(start))
        return is_surely_string(self, start)

    monkeypatch.setattr(ParameterType, "is_surely_string", record)
    value = "1" * 2000 + "x"
    assert json.loads(arguments_of(xml_call(unlisted=value))) == {"unlisted": value}
    assert max(lengths) < 300


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>\n\n"])
def test_calls_that_end_the_turn_inside_the_think_block_are_calls(ending):
    reply = f"Not {xml_call('天')}, but:\n\n{xml_call(s='x')}\n{xml_call(s='x')}{ending}{END}"
    assert parse(reply, THINKING) == (f"Not {xml_call('天')}, but:", "", CALLED, CALLED)


@pytest.mark.parametrize(
    "reasoning",
    [f"{xml_call()}\nOr not.", xml_call("unknown"), function(), xml_call(s="x")[:-30]],
)
def test_any_other_call_inside_the_think_block_stays_reasoning(reasoning):
    assert parse(reasoning + END, THINKING) == (reasoning, "")


def test_a_stop_string_applies_to_the_answer_or_to_a_tag():
    assert parse(f"{xml_call(s='x')}axb", stop="x") == (None, "a", CALLED)
    assert parse(f"{xml_call(s='x')}\n{xml_call()}", stop="</tool_call>") == (None, "", CALLED)


TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FRAGMENTS = [
    *TAGS,
    *["<tool_call>\n<function=f>\n", "\n<function=f>", "<function=", "<function=g>"] * 2,
    *["<parameter=s>\n", "<parameter=n>", "\n<parameter=o>\n", "<parameter=x>", "<parameter="] * 2,
    *["\n</parameter>\n", "</parameter>", "</function>", "\n</function>\n"] * 2,
    *["None", "[", "<", ">", '"', "\\", "天", "\n", "\n\n", " ", " " * 20, "7", "7", "7"],
]


class Chunks:
    """A tokenizer in which any text can be a token, so that a reply can be split anywhere."""

    def __init__(self):
        self.texts = {TOKENIZER.token_to_id(tag): tag for tag in TAGS}

    def add(self, text):
        token_id = TOKENIZER.token_to_id(text) if text in TAGS else 10_000 + len(self.texts)
        self.texts[token_id] = text
        return token_id

    def id_to_token(self, token_id):
        return self.texts.get(token_id)

    def decode(self, token_ids, skip_special_tokens):
        return "".join(self.texts.get(token_id, "a") for token_id in token_ids)


def parse_chunks(chunks, prompt):
    """Returns the reasoning, the text and the calls of a reply whose tokens are these texts."""
    vocabulary = copy.copy(vocabulary_of(TOKENIZER))
    vocabulary.tokenizer = Chunks()
    vocabulary.lead_in = []
    turn = Qwen3XmlFormat(TOKENIZER).open_turn(ids(prompt), CHAT)
    parser = turn.make_parser(vocabulary, skip_special_tokens=True)
    delta = Delta(0)
    for chunk in chunks:
        parser.add(vocabulary.tokenizer.add(chunk), delta)
    parser.finish(delta, stopped=True)
    return delta


def test_any_reply_is_parsed_alike_however_it_is_split_and_loses_no_words():
    rng = random.Random(0)
    num_calls = 0
    for _ in range(400):
        reply = "".join(rng.choices(FRAGMENTS, k=rng.randrange(30)))
        prompt = rng.choice([ASK, ASK, THINKING])
        runs = [run for run in re.split(f"({'|'.join(TAGS)})", reply) if run]
        whole = parse_chunks(runs, prompt)
        for max_length in (1, 9):
            chunks = []
            for run in runs:
                while run:
                    length = len(run) if run in TAGS else rng.randint(1, max_length)
                    chunks.append(run[:length])
                    run = run[length:]
            assert parse_chunks(chunks, prompt) == whole, reply
        assert str(whole).count("7") == reply.count("7"), reply
        assert all(isinstance(json.loads(call.arguments), dict) for call in whole.tool_calls)
        num_calls += len(whole.tool_calls)
    assert num_calls > 200
