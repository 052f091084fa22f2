"""The parsers and grammars of the reply formats, on the real vocabularies of Qwen3 and gpt-oss."""

import json
import random
from dataclasses import replace
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from tests.outputs.streams import fields, stream
from tests.structured_output.masked_models import MaskedModel
from tests.structured_output.spellings import spell
from tests.support.xml_calls import XML_TEMPLATE, xml_call
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.outputs.vocabulary import vocabulary_of
from turnout.structured_output.token_index import TokenIndex

pytestmark = pytest.mark.pypi


class Trip(BaseModel, strict=True):
    city: Literal["Zürich", "東京 大阪", "a/b"]
    code: str = Field(pattern="^Z.{1,6}$")
    note: str = Field(max_length=40, alias="résumé")
    cost: float


SCHEMA = Trip.model_json_schema()
CHAT = ParseOptions("chat")
STRICT = ParseOptions("chat", (Tool("trip", SCHEMA, strict=True), Tool("trip_log")))
REQUIRED = ParseOptions("chat", (Tool("trip", SCHEMA),), must_call=True)
NOTES = [
    "https://a.example/b?c=</d>",
    "é 😀 𝒳.",
    'a "b" C:\\users\\\n\tc.\n',
    "Straße, café",
    "\x00\x7f\u2028",
    "",
]
ARGUMENTS = '{"city": "Z\\u00fcrich", "code": "Z1", "résumé": "", "cost": 1e-05}'
END = "<|im_end|>"
NEXT = "<|end|><|start|>assistant"
THOUGHT = r'He said "5\" or \underline{é}, \ud83d, a\/b' + "\\"


def load(folder, prompt, *eos_tokens, **settings):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return MaskedModel(tokenizer, prompt, *eos_tokens, **settings)


@pytest.fixture(scope="module")
def qwen(real_vocab):
    prompt = f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n"
    return load(real_vocab("qwen3"), prompt, END, "<|endoftext|>")


@pytest.fixture(scope="module")
def gpt_oss(real_vocab):
    prompt = f"<|start|>user<|message|>Hi{NEXT}"
    return load(real_vocab("gpt_oss"), prompt, "<|return|>", "<|call|>", "<|endoftext|>")


def recite(model, reply, options, structured=None, **params):
    """Returns the fields of a reply, every token of which the masks must allow."""
    tokens = model.tokenizer.encode(reply).ids
    assert model.allows(tokens, options, structured), reply
    return fields(model.parse(tokens, options, **params))


def documents(count):
    rng = random.Random(0)
    for index in range(count):
        document = {
            "city": rng.choice(["Zürich", "東京 大阪", "a/b"]),
            "code": rng.choice(["Zürich", "Z/😀", 'Z"\\']),
            "résumé": NOTES[index % len(NOTES)],
            "cost": rng.choice([0, -1.5, 1e-5, 1e22]),
        }
        yield spell(document, rng)


def qwen_call(arguments=ARGUMENTS):
    return f'<tool_call>\n{{"name": "trip", "arguments": {arguments}}}\n</tool_call>'


def test_qwen_can_write_any_spelling_of_a_valid_document(qwen):
    thought = f"<think>\n{THOUGHT}\n</think>\n\n"
    for index, text in enumerate(documents(6)):
        structured = dict(json=SCHEMA) if index % 3 else dict(json_object=True)
        assert recite(qwen, thought + text + END, CHAT, structured) == (THOUGHT, text)
        options = STRICT if index % 2 else REQUIRED
        reply = thought + qwen_call(text) + END
        assert recite(qwen, reply, options) == (THOUGHT, "", ("trip", text.strip()))


def test_a_call_beside_a_choice_keeps_its_escapes(qwen, gpt_oss):
    arguments = r'{"city": "Zürich", "code": "Z\u00fc\/", "résumé": "\u00e9", "cost": 1}'
    choice = dict(choice=['say "no'])
    assert recite(qwen, qwen_call(arguments) + END, STRICT, choice)[-1] == ("trip", arguments)
    call = f"<|channel|>commentary to=functions.trip<|message|>{arguments}<|call|>"
    assert recite(gpt_oss, call, STRICT, choice)[-1] == ("trip", arguments)


def test_gpt_oss_can_write_any_spelling_of_a_valid_document(gpt_oss):
    thought = f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}"
    for index, text in enumerate(documents(6)):
        structured = dict(json=SCHEMA) if index % 3 else dict(json_object=True)
        answer = f"{thought}<|channel|>final<|message|>{text}<|return|>"
        assert recite(gpt_oss, answer, CHAT, structured) == (THOUGHT, text)
        header = "<|channel|>commentary to=functions.trip <|constrain|>json<|message|>"
        reply = f"{thought}{header}{text}<|call|>"
        options = STRICT if index % 2 else REQUIRED
        assert recite(gpt_oss, reply, options) == (THOUGHT, "", ("trip", text))


@pytest.mark.parametrize("family", ["qwen", "gpt_oss"])
def test_a_walk_through_tokens_with_backslashes_gives_a_call_that_fits(request, family):
    model = request.getfixturevalue(family)
    weights = np.ones(model.vocab_size)
    for spelling, token_id in model.tokenizer.get_vocab().items():
        if "\\" in spelling or '"' in spelling or spelling in ("u", "d", "0", "}", ","):
            weights[token_id] = 1000
    weights[list(model.tokenizer.get_added_tokens_decoder())] = 1e5
    options = replace(REQUIRED, parallel_calls=False)
    make_mask = model.compile(options)
    rng = np.random.default_rng(0)
    for _ in range(2):
        tokens = model.sample(make_mask(), weights, rng)
        completion, _ = stream(model.tokenizer, model.prompt, tokens, options, model.eos_token_ids)
        (call,) = completion.tool_calls
        Trip.model_validate(json.loads(call.arguments))


@pytest.mark.parametrize("options", [STRICT, REQUIRED])
@pytest.mark.parametrize(
    "reply",
    [
        f"<think>\nSo.\n</think>\n\n{qwen_call()}\n",
        f"\n<think>\nSo.\n</think>\n{qwen_call()}",
        f"<think>So.</think>{qwen_call()}",
        f"<think>\nSo.\n</think>\n\n"
        f'<tool_call>{{"name":"trip","arguments":{ARGUMENTS}}}</tool_call>',
        f"<think>\nSo.\n</think>\n\n"
        f'<tool_call>\n{{\n  "name": "trip",\n  "arguments": {ARGUMENTS}\n}}\n</tool_call>',
        f"<think>\nSo.\n{qwen_call()}",
        f"<think>\nSo.\n\n{qwen_call()}\n</think>\n\n",
    ],
)
def test_qwen_s_call_comes_through_in_any_layout(qwen, reply, options):
    assert recite(qwen, reply + END, options) == ("So.", "", ("trip", ARGUMENTS))


def test_qwen_s_free_text_keeps_its_grounding_tokens_and_tags(qwen):
    text = "<|box_start|>(1,2)<|box_end|> <tool_response> </think>"
    options = ParseOptions("chat", forbid_calls=True)
    assert recite(qwen, text + END, options, skip_special_tokens=False) == (None, text)


@pytest.mark.parametrize("options", [STRICT, REQUIRED])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.trip <|constrain|>json",
        "<|channel|>analysis to=functions.trip code",
        "<|channel|>analysis to=functions.trip",
        "<|channel|>commentary to=functions.trip<|constrain|> JSON",
        "<|channel|>final to=functions.trip json",
        " to=functions.trip<|channel|>analysis json",
        " to=functions.trip<|channel|>commentary to=functions.trip",
        "<|channel|>commentary to=functions.trip<|channel|>commentary <|constrain|>json",
        " to=functions.trip",
    ],
)
def test_gpt_oss_s_call_comes_through_on_any_channel_and_fits(gpt_oss, header, options):
    start = f"<|channel|>analysis<|message|>So.{NEXT}{header}<|message|>"
    reply = f"{start}{ARGUMENTS}<|call|>"
    assert recite(gpt_oss, reply, options) == ("So.", "", ("trip", ARGUMENTS))
    assert not gpt_oss.allows(start + '{"city": "Oslo"', options)


@pytest.mark.parametrize(
    ("reply", "structured", "text"),
    [
        ("<|channel|>final <|constrain|>Trip<|message|>{}<|return|>", dict(json_object=True), "{}"),
        ("<|channel|>commentary json<|message|>{}<|end|><|return|>", dict(json_object=True), "{}"),
        ("<|channel|>commentary<|message|>Yes.<|return|>", None, "Yes."),
        (f"<|channel|>final<|message|>A{NEXT}<|channel|>final<|message|>B<|return|>", None, "A\nB"),
    ],
)
def test_gpt_oss_s_answer_comes_through_in_any_form(gpt_oss, reply, structured, text):
    assert recite(gpt_oss, reply, STRICT, structured) == (None, text)


def test_a_stop_string_can_begin_inside_a_token_and_run_through_a_special_one(qwen, gpt_oss):
    reply = "<think>\nSo.\n</think>\n\nYes.\n<|im_start|>username"
    assert recite(qwen, reply.partition("<|")[0] + END, STRICT, stop="\n" + END) == ("So.", "Yes.")
    tokens = qwen.tokenizer.encode(reply).ids
    completion, _ = stream(qwen.tokenizer, qwen.prompt, tokens, CHAT, stop="\n<|im_start|>user")
    assert fields(completion) == ("So.", "Yes.")
    reply = f"<|channel|>final<|message|>Yes!.{NEXT}<|channel|>final<|message|>No<|return|>"
    assert recite(gpt_oss, reply, STRICT, stop=".<|end|><|start|>") == (None, "Yes!")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen", "gpt_oss"])
def test_the_grammar_sees_each_token_as_llguidance_would_read_it(request, family):
    from llguidance import LLTokenizer

    model = request.getfixturevalue(family)
    description = json.loads(model.tokenizer.to_str())
    description["model"]["merges"] = []
    theirs = LLTokenizer(json.dumps(description))
    token_bytes = vocabulary_of(model.tokenizer).all_bytes()
    ours = TokenIndex(model.manager.special_tokens, token_bytes).tokenizer
    for token_id in range(theirs.vocab_size):
        assert ours.decode_bytes([token_id]) == theirs.decode_bytes([token_id])
        assert ours.is_special_token(token_id) == theirs.is_special_token(token_id)


def test_xml_calls_are_enforced_and_read_although_tokens_cross_their_tags(real_vocab, qwen):
    prompt = qwen.prompt + "<think>\n"
    model = load(real_vocab("qwen3"), prompt, END, chat_template=XML_TEMPLATE)
    page = {"type": ["string", "null"], "maxLength": 100_000, "pattern": r"\S"}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"page": page}}
    options = ParseOptions("chat", (Tool("trip", schema, strict=True),))
    for note in NOTES:
        values = dict(city="東京 大阪", code="Z1", résumé=note, cost=1e-05)
        values["page"] = "<a>\n  <parameter>1</parameter>\n</a>"
        reply = f"{THOUGHT}\n</think>\n\nSo:\n\n{xml_call('trip', **values)}{END}"
        arguments = json.dumps(values, ensure_ascii=False)
        assert recite(model, reply, options) == (THOUGHT, "So:", ("trip", arguments))
