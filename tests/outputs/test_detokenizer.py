"""The incremental detokenizer, beside decoding all tokens at once."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.outputs.sample_tokenizers import CORPUS, byte_level, sentence_piece, word_level
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.vocabulary import Vocabulary, vocabulary_of

TOKENIZERS = {make.__name__: make() for make in (byte_level, sentence_piece, word_level)}


def stream(vocabulary, prompt, ids, skip=True):
    detokenizer = Detokenizer(vocabulary, prompt, skip)
    return [*map(detokenizer.add, ids), detokenizer.rest()]


@pytest.mark.parametrize("kind", TOKENIZERS)
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    data=st.data(), skip=st.booleans(), prompt_text=st.sampled_from(["<s>", "the sky", "the</s>"])
)
def test_streamed_text_equals_decoding_at_once(kind, data, skip, prompt_text):
    tokenizer = TOKENIZERS[kind]
    words = st.text(CORPUS + "\ufffd", max_size=8).map(lambda text: tokenizer.encode(text).ids)
    any_ids = st.lists(st.integers(0, tokenizer.get_vocab_size() + 3), max_size=8)
    runs = data.draw(st.lists(words | words.map(lambda ids: ids[:-1]) | any_ids, max_size=12))
    prompt = tokenizer.encode(prompt_text).ids
    ids = [token for run in runs for token in run]
    streamed = "".join(stream(vocabulary_of(tokenizer), prompt, ids, skip))
    assert tokenizer.decode(prompt, skip) + streamed == tokenizer.decode(prompt + ids, skip)


def test_a_character_appears_with_its_last_byte():
    tokenizer = TOKENIZERS["byte_level"]
    ids = tokenizer.encode("a€").ids
    assert stream(vocabulary_of(tokenizer), [0], ids) == ["a", "", "", "€", ""]
    assert stream(vocabulary_of(tokenizer), [0], ids[:-1]) == ["a", "", "", "\ufffd"]


def test_the_first_word_keeps_its_space_only_after_text():
    tokenizer = TOKENIZERS["sentence_piece"]
    start, the, sky = tokenizer.encode("the sky").ids
    assert stream(vocabulary_of(tokenizer), [start, the], [sky]) == [" sky", ""]
    assert stream(vocabulary_of(tokenizer), [start], [sky]) == ["sky", ""]


def test_a_cut_character_in_the_prompt_stays_out_of_the_reply():
    tokenizer = TOKENIZERS["byte_level"]
    prompt = tokenizer.encode("€").ids[:2]
    assert stream(vocabulary_of(tokenizer), prompt, tokenizer.encode("a").ids) == ["a", ""]


@pytest.mark.parametrize("kind", ["byte_level", "sentence_piece"])
@pytest.mark.parametrize("text", ["the", "€", "</s>"])
def test_work_is_linear_even_for_runs_of_invalid_bytes_or_skipped_tokens(kind, text):
    tokenizer = TOKENIZERS[kind]
    decoded_lengths = []

    def decode(ids, **options):
        decoded_lengths.append(len(ids))
        return tokenizer.decode(ids, **options)

    vocabulary = Vocabulary(tokenizer)
    vocabulary.tokenizer = SimpleNamespace(decode=decode, id_to_token=tokenizer.id_to_token)
    stream(vocabulary, [0], tokenizer.encode(text).ids[-1:] * 500)
    assert sum(decoded_lengths) < 15 * 500
