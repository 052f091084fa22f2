"""A constraint takes a valid JSON document however it is spelled, and nothing that is invalid."""

import json
import random
from typing import Any, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from tests.outputs.sample_tokenizers import byte_level, sentence_piece
from tests.structured_output.masked_models import MaskedModel
from tests.structured_output.spellings import spell
from turnout.outputs.parse_options import ParseOptions

PLAIN = ParseOptions("plain")
BYTES = MaskedModel(byte_level(), "Hi", "</s>")
SENTENCE_PIECE = MaskedModel(sentence_piece(), "the", "</s>")


class Entry(BaseModel, extra="forbid", strict=True):
    city: Literal["Zürich", "a/b", "😀", '"\\\n\x7f']
    code: str = Field(pattern="^Z.{1,2}$")
    word: str = Field(pattern="^[a-z/é天]{1,3}$")
    short: str = Field(min_length=1, max_length=2, alias="é/")
    counts: dict[Literal["ü", "u"], Any]


DOCUMENT = {
    "city": "😀",
    "code": "Zü/",
    "word": "天/é",
    "é/": "😀\x00",
    "counts": {"ü": "\x7f", "u": None},
}


@pytest.mark.parametrize("model", [BYTES, SENTENCE_PIECE])
def test_any_spelling_of_a_valid_document_is_allowed(model):
    rng = random.Random(0)
    for city in Entry.model_fields["city"].annotation.__args__ * 3:
        text = spell(DOCUMENT | {"city": city}, rng)
        Entry.model_validate_json(text)
        for structured in (dict(json=Entry.model_json_schema()), dict(json_object=True)):
            assert model.allows(text.lstrip() + "</s>", PLAIN, structured), text


def test_a_walk_that_favours_escapes_never_meets_a_dead_end_or_leaves_the_schema():
    make_mask = BYTES.compile(PLAIN, dict(json=Entry.model_json_schema()))
    rng = np.random.default_rng(0)
    weights = np.ones(BYTES.vocab_size)
    weights[[BYTES.tokenizer.token_to_id(letter) for letter in '\\"}ud/']] = 100
    for _ in range(8):
        tokens = BYTES.sample(make_mask(), weights, rng)
        Entry.model_validate_json(BYTES.tokenizer.decode(tokens))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"enum": ["é"]}, r'"\u00f'),
        ({"enum": ["é"]}, '"é\\'),
        ({"enum": ["😀"]}, r'"\ud83d\ude01'),
        ({"type": "string", "maxLength": 1}, '"\\/\\'),
        ({"type": "string"}, r'"\ud83d"'),
        ({"type": "string"}, r'"\udc'),
        ({"type": "string"}, '"\\u00\\'),
        ({"type": "string"}, r'"\x'),
        ({"type": "object"}, "\\"),
        ({"type": "array"}, "[\\"),
        ({"properties": {"a": {"type": "null"}}, "additionalProperties": True}, r'{"\u0061": 1'),
    ],
)
def test_an_escape_is_forbidden_as_soon_as_no_allowed_character_can_come_of_it(schema, text):
    tokens = [token for letter in text for token in BYTES.tokenizer.encode(letter).ids]
    assert BYTES.allows(tokens[:-1], PLAIN, dict(json=schema))
    assert not BYTES.allows(tokens, PLAIN, dict(json=schema))


def test_a_forced_letter_cannot_open_an_escape_but_a_free_one_can():
    assert not BYTES.allows('{"\\', PLAIN, dict(json={"properties": {"name": {}}}))
    for schema in ({"type": "string"}, {"pattern": "^.$"}, {"enum": ["A", "é"]}):
        assert BYTES.allows('"\\u0041"</s>', PLAIN, dict(json=schema))


def test_escapes_are_not_decoded_for_a_pattern_or_a_choice():
    assert not BYTES.allows('"\\/"', PLAIN, dict(choice=['"/"']))
    assert BYTES.allows('"\\u0041"</s>', PLAIN, dict(regex=r'"\\u0041"'))


@pytest.mark.parametrize("number", ["-0", "1E5", "1.50e-07", "-12.0", "1" + "0" * 30])
def test_a_number_without_bounds_can_take_any_form(number):
    assert BYTES.allows(f"[{number}]</s>", PLAIN, dict(json={"items": {"type": "number"}}))


CITY = {"type": "object", "properties": {"city": {"type": "string", "pattern": "^.+$"}}}


@pytest.mark.parametrize(
    ("structured", "before"),
    [
        (dict(json=CITY | {"x-guidance": {"whitespace_flexible": False}}), ""),
        (dict(grammar=f"start: %json {json.dumps(CITY)}"), ""),
        (
            dict(grammar=f'start: /[a-z"\\\\]+:/ answer\nanswer: %json {json.dumps(CITY)}'),
            'an"odd\\u:',
        ),
    ],
)
def test_escapes_are_kept_in_json_that_llguidance_reads_itself(structured, before):
    for city in (r"Z\u00fcrich", r"\ud83d\ude00\/\t", "Zürich"):
        assert BYTES.allows(before + '{"city":"' + city + '"}</s>', PLAIN, structured), city
    assert not BYTES.allows(before + r'{"city":"\ud83d"', PLAIN, structured)


def test_escapes_that_a_schema_forbids_stay_forbidden():
    structured = dict(json=CITY | {"x-guidance": {"json_allowed_escapes": '\\"'}})
    assert BYTES.allows('{"city":"ü"}</s>', PLAIN, structured)
    assert not BYTES.allows(r'{"city":"\u', PLAIN, structured)
