"""Llama 3's tool calls: which models write them, how they are parsed, and their grammar."""

import json
import pickle
import random
from dataclasses import replace

import pytest

from tests.outputs.sample_tokenizers import byte_level, llama3
from tests.outputs.streams import fields, stream
from tests.structured_output.masked_models import MaskedModel
from tests.support.llama3 import LLAMA3_TEMPLATE
from turnout import StructuredOutputsParams
from turnout.outputs.parse_options import OFFLINE, ParseOptions, Tool
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.parsers.hermes import HermesFormat
from turnout.structured_output import bitmask

TOKENIZER = llama3()
TAG = "<|python_tag|>"
EOM = "<|eom_id|>"
EOT = "<|eot_id|>"
PROMPT = "<|start_header_id|>assistant<|end_header_id|>\n\n"
MODEL = MaskedModel(TOKENIZER, PROMPT, EOM, EOT, chat_template=LLAMA3_TEMPLATE)

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "é/"]}}, "required": ["a"]}
AUTO = ParseOptions("chat", (Tool("f", SCHEMA), Tool("get-time"), Tool("x/y.z")))
STRICT = replace(AUTO, tools=(Tool("f", SCHEMA, strict=True), *AUTO.tools[1:]))
SINGLE = replace(AUTO, parallel_calls=False)
REQUIRED = replace(AUTO, must_call=True)
NAMED = ParseOptions("chat", AUTO.tools[:1], must_call=True, parallel_calls=False)
ONLY_F = ParseOptions("chat", AUTO.tools[:1], shows_other_tools=True)
NONE = ParseOptions("chat", forbid_calls=True)
PERSON = {"json": {"properties": {"name": {"type": "string"}, "age": {"enum": [7]}}}}
ANY_OBJECT = {"json_object": True}

CALL = '{"name": "f", "parameters": {"a": 1}}'
BAD_CALL = '{"name": "f", "parameters": {"a": 2}}'
F = ("f", '{"a": 1}')
TIME = ("get-time", "{}")

# A grammar can enforce these.
CALLS_WITH_HEADS = [
    (CALL, "", F),
    (TAG + CALL, "", F),
    (" " + CALL + "\n", "", F),
    ('{"name":"f","arguments":{"a":1}}', "", ("f", '{"a":1}')),
    (TAG + '{\n  "type": "function",\n  "name": "f",\n  "parameters": {"a": 1}\n}', "", F),
    ('{"name": "f", "type": "function", "parameters": {"a": 1}}', "", F),
    ('{"type": "function", "function": "f", "parameters": {"a": 1}}', "", F),
    (r'{"name": "f", "parameters": {"a": "\u00e9\/"}}', "", ("f", r'{"a": "\u00e9\/"}')),
    ('{"name": "x/y.z", "parameters": {}}', "", ("x/y.z", "{}")),
    (f"{CALL}; {CALL}\n{CALL}{TAG}{CALL}", "", F, F, F, F),
    ('<function=f>{"a": 1}</function><function=get-time>{}</function>', "", F, TIME),
]
CALLS_IN_FREE_TEXT = [
    (f'A 5" nail.\n\n{CALL}', 'A 5" nail.', F),
    ('5"\n\n' + r'{"name": "f", "parameters": {"a": "\u00e9/"}}', '5"', ("f", r'{"a": "\u00e9/"}')),
    (f"On it. {TAG}{CALL}", "On it.", F),
    (f"A ` mark.{TAG}{CALL}", "A ` mark.", F),
    (f"With `f`:\n```\n1\n```\n\n{CALL}", "With `f`:\n```\n1\n```", F),
    (f"{{it's}}\n\n{CALL}", "{it's}", F),
    ('On it: <<function=f>{"a": 1}</function>', "On it: <", F),
    ('[f({"a": 1}), get-time({})]', "", F, TIME),
]
OTHER_CALLS = [
    ('{"parameters": {"a": 1}, "name": "f"}', "", F),
    ('{"arguments": {"a": 1}, "type": "function", "name": "f"}; ' + CALL, "", F, F),
    ('{"name": "f", "parameters": {"a": 1}, "type": "function"}', "", F),
    (r'{"name": "x\/y.z", "parameters": {}}', "", ("x/y.z", "{}")),
    (r'{"name": "f", "parameters": "{\"a\": 1}"}', "", F),
    (r'{"name": "f", "parameters": "{\"a\": \"\ud83d\"}"}', "", ("f", r'{"a": "\ud83d"}')),
    ('{"name": "get-time", "parameters": null}', "", TIME),
    ('{"type": "function", "name": "get-time"}', "", TIME),
    (TAG + '{"name": "get-time"}', "", TIME),
    ("<function=get-time></function>", "", TIME),
    ('{"name": "f", "parameters": {"a": "}\\"\'{"}}', "", ("f", '{"a": "}\\"\'{"}')),
    (CALL + "\nDone.", "\nDone.", F),
    ("[f(a=1), get-time()]", "", F, TIME),
    (TAG + '[f(from=\'a, "b")\', b=[True, None, -1.5], c={"d": false},)]', "",
     ("f", r'{"from": "a, \"b\")", "b": [true, null, -1.5], "c": {"d": false}}')),
    ("[f(a='''it's\n]''', b='\\d', c='')]", "",
     ("f", r'''{"a": "it's\n]", "b": "\\d", "c": ""}''')),
    (TAG + 'f.call(query="1oz gold")', "", ("f", '{"query": "1oz gold"}')),
]  # fmt: skip
MALFORMED_CALLS = [
    (CALL[:-1], "", F),
    (CALL[:-3], "", ("f", '{"a": ')),
    (CALL + "}", "}", F),
    (CALL[:-1] + ', "id": 3}', ', "id": 3}', F),
    (CALL[:-3] + TAG + CALL, "", ("f", '{"a": '), F),
    (CALL + '; {"name": "g", "parameters": {}}', '; {"name": "g", "parameters": {}}', F),
    (TAG + "print(7)\n", "print(7)\n"),
]
TEXTS = [
    "",
    "\n  天空 is <b>blue</b>.\n\n",
    '{"name": "Ann", "age": 7}',
    '{"name": "f"}',
    '{"name": "f", "age": 7}',
    '{"name": ["f"], "parameters": {}}',
    '{"name": "g", "parameters": {}}',
    '{"name": "f", "description": "A tool", "parameters": {}}',
    '{"type": "song", "name": "f", "parameters": {}}',
    '{"answer": ' + CALL + "}",
    f"Send {CALL} to it.",
    f"Like so:\n```json\n{CALL}\n```",
    '{"name": "f", "param',
    '{"parameters": {"a": 1}, "name": "f"',
    '{"parameters": {"a": }, "name": "f"}',
    "{}",
    "<function=g>{}</function>",
    "[1, 2]",
]
QUOTED_CALLS = [
    f"Like so:\n```json\n{CALL}\n\n{CALL}\n```",
    "```python\nimport f\n\n[f(a=1)]\n```",
    'Write `<function=f>{"a": 1}</function>`.',
]
NOT_PYTHON_CALLS = [
    "[f(a=1" + "0" * 400 + "+1j)]",
    "f(a=1)",
    "[f(x) for x in xs]",
    "[f(a=1), g()]",
    "[f(a=b)]",
    "[f(a=1, a=2)]",
    "[f(a=1e999)]",
    "[f(a={1})]",
    "[f(a='cut",
    "[f(a=" + "[" * 2000 + "]" * 2000 + ")]",
    '{"name": "f", "parameters": [1]}',
]


def ids(text):
    return TOKENIZER.encode(text).ids


def parse(tokens, options=AUTO, **params):
    """Returns a reply's text and calls."""
    return fields(MODEL.parse(tokens, options, **params))[1:]


def random_tokens(text, rng):
    """Returns the tokens of a text that is cut at random places, though not inside the tag."""
    tokens = []
    for part in text.split(TAG):
        cuts = sorted(rng.choices(range(len(part) + 1), k=len(part) // 2))
        for start, end in zip([0, *cuts], [*cuts, len(part)], strict=True):
            tokens += ids(part[start:end])
        tokens += ids(TAG)
    return tokens[:-1]


@pytest.mark.parametrize(
    "case",
    CALLS_WITH_HEADS
    + CALLS_IN_FREE_TEXT
    + OTHER_CALLS
    + MALFORMED_CALLS
    + [(text, text) for text in TEXTS + QUOTED_CALLS + NOT_PYTHON_CALLS],
    ids=lambda case: case[0][:60],
)
def test_a_reply_is_parsed_alike_however_it_is_tokenized_and_ends(case):
    reply, *expected = case
    rng = random.Random(reply)
    for ending in (EOM, EOT, ""):
        assert list(parse(random_tokens(reply, rng) + ids(ending))) == expected


@pytest.mark.parametrize("case", CALLS_WITH_HEADS[:1] + OTHER_CALLS[:1] + OTHER_CALLS[12:13])
def test_a_reply_that_is_cut_off_anywhere_loses_nothing(case):
    reply = case[0]
    for end in range(len(reply)):
        text, *calls = parse(ids(reply[:end]))
        if calls:
            assert (text, *calls) == ("", ("f", reply[reply.index('{"a"') : end][: len(F[1])]))
        else:
            assert text == reply[:end]


def test_arguments_and_an_answer_in_json_stream():
    def deltas(reply):
        tokens = ids(reply + EOT)
        return stream(TOKENIZER, PROMPT, tokens, AUTO, ids(EOT), LLAMA3_TEMPLATE)[1][:-1]

    assert sum(bool(delta.tool_calls) for delta in deltas(CALL)) > 2
    for start in ('{"answer":', '{"name": "Ann",', "[1", "<b", "{% if"):
        assert "".join(delta.text for delta in deltas(start)) == start
    for start in ("", CALL[:-1] + ","):
        assert "".join(delta.text for delta in deltas(start + "\n" * 40)).count("\n") > 20


def test_random_replies_parse_alike_however_they_are_tokenized_and_lose_no_word():
    pieces = [
        *(TAG, CALL, CALL[:-1], '{"name": "f", ', '"parameters": ', '"name": "f"', "[f(", "f("),
        *("<function=f>", "</function>", "a=", "\n\n", " ", *"{}[]()'\"\\`,;:<"),
        *["天7"] * 4,
    ]
    rng = random.Random(0)
    for _ in range(300):
        reply = "".join(rng.choices(pieces, k=rng.randint(1, 10)))
        text, *calls = parse(ids(reply))
        assert parse(random_tokens(reply, rng)) == (text, *calls)
        kept = text + "".join(arguments for _, arguments in calls)
        assert kept.count("天7") == reply.count("天7")
        assert calls or text == reply.replace(TAG, "")


def test_a_stop_string_applies_only_to_the_text():
    assert parse(ids(f"So.\n\n{CALL}{EOM}"), stop=["name", "1"]) == ("So.", F)
    assert parse(ids(f"So.\n\n{CALL}{EOM}"), stop=["."]) == ("So",)


def test_the_tag_is_shown_on_request_unless_a_call_follows():
    assert parse(ids(TAG + CALL), skip_special_tokens=False) == ("", F)
    assert parse(ids(TAG + "1+1"), skip_special_tokens=False) == (TAG + "1+1",)


@pytest.mark.parametrize("options", [OFFLINE, ParseOptions("plain"), ParseOptions("chat"), NONE])
def test_a_call_is_text_where_no_tool_may_be_called(options):
    assert parse(ids(TAG + CALL + EOM), options) == (CALL,)


def test_the_tokens_and_the_template_together_decide_the_format():
    reply_format = pickle.loads(pickle.dumps(detect_reply_format(TOKENIZER, LLAMA3_TEMPLATE)))
    assert all(map(reply_format.has_tool_call_parser, ["llama3_json", "llama4_json", "pythonic"]))
    assert not reply_format.has_tool_call_parser("hermes")
    assert reply_format.eos_token_ids(frozenset([7])) == {7, *ids(EOM + EOT)}

    with_call_tags = llama3()
    with_call_tags.add_tokens(["<tool_call>", "</tool_call>"])
    for tokenizer, template in [
        (TOKENIZER, None),  # a base model
        (TOKENIZER, "{{ tools }}<|im_start|>assistant"),  # Hermes 3
        (TOKENIZER, "<｜Assistant｜><think>"),  # DeepSeek's distillations
        (byte_level(), LLAMA3_TEMPLATE),  # Llama 3.0
        (with_call_tags, LLAMA3_TEMPLATE),
    ]:
        assert type(detect_reply_format(tokenizer, template)) is HermesFormat


def test_a_fine_tune_with_calls_of_its_own_has_only_forced_ones_parsed():
    template = "<|start_header_id|>{{ tools }}<TOOLCALL>"
    model = MaskedModel(TOKENIZER, PROMPT, EOT, chat_template=template)
    assert not detect_reply_format(TOKENIZER, template).parses_tool_calls
    assert model.compile(STRICT) is None
    assert model.parse(ids(CALL), AUTO).text == CALL
    assert model.allows(CALL + EOT, REQUIRED)
    assert fields(model.parse(ids(CALL), REQUIRED))[1:] == ("", F)


def check_allowed(case, options, structured=None):
    reply, *expected = case
    assert MODEL.allows(reply + EOM, options, structured)
    constraint = structured and StructuredOutputsParams(**structured)
    assert list(parse(ids(reply + EOM), options, structured_outputs=constraint)) == expected


@pytest.mark.parametrize("case", CALLS_WITH_HEADS, ids=lambda case: case[0])
def test_every_grammar_allows_a_valid_call(case):
    check_allowed(case, STRICT)
    check_allowed(case, REQUIRED)
    check_allowed(case, STRICT, PERSON)
    check_allowed(case, STRICT, ANY_OBJECT)


@pytest.mark.parametrize("case", CALLS_IN_FREE_TEXT + [(text, text) for text in TEXTS])
def test_a_strict_tool_leaves_the_text_free(case):
    check_allowed(case, STRICT)


@pytest.mark.parametrize(
    ("answer", "structured"),
    [
        ('{"name": "Ann", "age": 7}', PERSON),
        ('{\n  "name": "f",\n  "age": 7\n}', PERSON),
        ('{"name": "<function=f>{}"}', PERSON),
        ('{"type": "function", "name": "f"}', ANY_OBJECT),
        ('{"name": "g", "parameters": {"a": [\n\n' + BAD_CALL + "]}}", ANY_OBJECT),
        ('{"parameters": {"a": 2}, "name": "f"}', ANY_OBJECT),
        (BAD_CALL, {"regex": ".*"}),
        ("yes", {"choice": ["yes", "no"]}),
    ],
)
def test_a_constrained_answer_beside_tools_is_not_taken_for_a_call(answer, structured):
    check_allowed((answer, answer), STRICT, structured)
    check_allowed((TAG + CALL, "", F), STRICT, structured)


@pytest.mark.parametrize(
    ("reply", "options", "structured"),
    [
        (BAD_CALL, STRICT, None),
        (TAG + BAD_CALL, STRICT, None),
        ("So.\n\n" + BAD_CALL, STRICT, None),
        (f"{CALL}; {BAD_CALL}", STRICT, None),
        ('So <function=f>{"a": 2}', STRICT, None),
        ("[f(a=2)]", STRICT, None),
        (CALL[:-1] + EOM, STRICT, None),
        (BAD_CALL, STRICT, ANY_OBJECT),
        ('{"name": "Ann", "age": 8}', STRICT, PERSON),
        ("Hi", AUTO, PERSON),
        (BAD_CALL, REQUIRED, None),
        ("Hi", REQUIRED, None),
        (EOT, REQUIRED, None),
        ('{"name": "Ann"', REQUIRED, PERSON),
        ('{"name": "get-time"', NAMED, None),
        (CALL + ";", NAMED, None),
        (CALL + "\n{", SINGLE, None),
        ('[f({"a": 1}),', SINGLE, None),
        (TAG + '{"name": "get-time"', ONLY_F, None),
    ],
)
def test_the_grammar_forbids(reply, options, structured):
    assert not MODEL.allows(reply, options, structured)


def test_tool_choice_none_leaves_the_reply_free():
    assert MODEL.compile(NONE, ignore_eos=True, allowed_token_ids=ids("{}")) is None


def test_other_grammars_allow_what_they_should():
    check_allowed((BAD_CALL, "", ("f", '{"a": 2}')), SINGLE)
    check_allowed((TAG + CALL, "", F), NAMED)
    check_allowed((TAG + BAD_CALL, "", ("f", '{"a": 2}')), ONLY_F)
    check_allowed(('{"age": 7}', '{"age": 7}'), NONE, PERSON)


@pytest.mark.parametrize("options", [REQUIRED, NAMED])
def test_random_forced_replies_are_valid_calls(options):
    for completion in MODEL.walks(options):
        assert completion.tool_calls
        assert not completion.text
        for call in completion.tool_calls:
            valid = [{"a": 1}, {"a": "é/"}] if call.name == "f" else [{}]
            assert json.loads(call.arguments) in valid


@pytest.mark.parametrize("structured", [None, ANY_OBJECT, {"regex": "(?s:.*)"}])
def test_no_reply_that_the_grammar_allows_is_parsed_as_a_call_that_it_forbids(structured):
    pieces = [
        *(TAG, "\n\n", " ", ";", "So", '"', "{", "}", "[", ")]", "</function>", CALL, BAD_CALL),
        *('{"a": 1}', '{"a": 2}', '{"name": "f", "parameters": ', "<function=f>", "[f(", "f("),
        *(r'{"name": "\u0066", "parameters": {"a": 2}}', '{"parameters": {"a": 2}, "name": "f"}'),
        *("[f(a=2)]", '{"name": "f", "parameters": null}', "<function=f></function>"),
    ]
    options = replace(STRICT, parallel_calls=False)
    make_mask = MODEL.compile(options, structured)
    constraint = structured and StructuredOutputsParams(**structured)
    rng = random.Random(0)
    num_calls = 0
    for _ in range(300):
        mask = make_mask()
        tokens = []
        for token in ids("".join(rng.choices(pieces, k=4))):
            if not bitmask.is_allowed(mask(tokens), token):
                break
            tokens.append(token)
        _, *calls = parse(tokens, options, structured_outputs=constraint)
        assert len(calls) <= 1
        assert all("2" not in arguments and arguments != "{}" for _, arguments in calls)
        num_calls += len(calls)
    assert num_calls
