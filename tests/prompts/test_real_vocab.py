"""Compares Turnout's tokenizer with tiktoken, on the real vocabularies of three families."""

import pytest

from tests.support.real_vocab import PATTERNS, RANK_FILES, read_ranks
from turnout.checkpoint.files import ModelFiles
from turnout.prompts.tokenizer import Tokenizer

pytestmark = pytest.mark.pypi
TEXTS = [
    "Why isn't the sky green in Zürich?",
    "東京は晴れ 🌦️, и в Москве дождь.",
    'def f(x):\n\treturn {"a": 1234567}  \r\n\r\n',
]


@pytest.mark.parametrize(
    ("family", "marker", "marker_id"),
    [
        ("qwen3", "</think>", 151668),
        ("gpt_oss", "<|call|>", 200012),
        ("llama", "<|eom_id|>", 128008),
    ],
)
def test_text_has_the_tokens_that_tiktoken_gives(real_vocab, family, marker, marker_id):
    tiktoken = pytest.importorskip("tiktoken")
    folder = real_vocab(family)
    ranks = read_ranks(folder / RANK_FILES[family].name)
    oracle = tiktoken.Encoding(
        family, pat_str=PATTERNS[family], mergeable_ranks=ranks, special_tokens={}
    )
    tokenizer = Tokenizer(ModelFiles.find(str(folder)))
    for text in TEXTS:
        assert tokenizer.encode(text) == oracle.encode(text)
        assert tokenizer.decode(oracle.encode(text)) == text
    assert tokenizer.encode(marker) == [marker_id]
