import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.replies.sample_tokenizers import byte_level, sentence_piece
from tests.support.tiny import FAMILIES, write_tokenizer
from turnout.config.files import ModelFiles
from turnout.prompts.tokenizer import Tokenizer

TEXTS = [
    "",
    "the sky",
    " the  sky\n\n1. is  2345 ½ it's\t\r\n",
    "cafe\u0301 天空 🙂 \x00",
    "<|im_start|>user\n<think>the</think><|im_end|> the",
    "<s>the</s> sky</s>the",
]


def save(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | config))
    return ModelFiles.find(str(folder))


def assert_same_as_transformers(files):
    ours, theirs = Tokenizer(files), AutoTokenizer.from_pretrained(files.folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == theirs.decode(ids)
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
        tokens = theirs.convert_ids_to_tokens(ids)
        assert ours.convert_ids_to_tokens(ids) == tokens
        assert ours.convert_tokens_to_ids(tokens) == ids
    assert ours(TEXTS).input_ids == theirs(TEXTS).input_ids
    assert ours(TEXTS[1]) == {key: theirs(TEXTS[1])[key] for key in ("input_ids", "attention_mask")}
    assert (len(ours), ours.get_vocab()) == (len(theirs), theirs.get_vocab())
    assert ours.convert_tokens_to_ids("no such token") == theirs.convert_tokens_to_ids("no such token")
    for name in ("bos_token", "eos_token", "pad_token"):
        assert getattr(ours, name) == getattr(theirs, name)
        assert getattr(ours, f"{name}_id") == getattr(theirs, f"{name}_id")
    assert ours.chat_template == theirs.chat_template


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_tokenizes_as_in_transformers(family, tmp_path):
    write_tokenizer(family, tmp_path)
    assert_same_as_transformers(ModelFiles.find(str(tmp_path)))


@pytest.mark.hub
def test_smollm2_tokenizes_as_in_transformers(smollm2_files):
    assert_same_as_transformers(smollm2_files)


@pytest.mark.parametrize("config", [{}, {"legacy": False}, {"legacy": True}, {"add_bos_token": False}])
def test_llama_2_style_tokenizes_as_in_transformers(config, tmp_path):
    named = dict(bos_token="<s>", eos_token={"__type": "AddedToken", "content": "</s>"}, unk_token="<unk>")
    assert_same_as_transformers(save(tmp_path, sentence_piece(), tokenizer_class="LlamaTokenizer", **named, **config))


def test_tokens_listed_only_in_the_config_are_added(tmp_path):
    backend = byte_level()
    added = {backend.get_vocab_size(): dict(content="</think>", special=False, normalized=False)}
    assert_same_as_transformers(save(tmp_path, backend, added_tokens_decoder=added, eos_token="<|im_end|>"))


def test_special_tokens_map_is_read(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert Tokenizer(save(tmp_path, byte_level())).eos_token_id == 1


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_level()
    expected = backend.encode("the sky is blue").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    assert Tokenizer(save(tmp_path, backend)).encode("the sky is blue") == expected


def test_decoding_takes_single_ids_and_arrays(vl_tokenizer):
    assert vl_tokenizer.decode(97) == vl_tokenizer.convert_ids_to_tokens(np.int64(97)) == "a"
    assert vl_tokenizer.batch_decode(np.array([[97, 98], [99, 287]])) == ["ab", "c"]
    with pytest.raises(ValueError, match="token id"):
        vl_tokenizer.decode([-1])


def test_missing_or_corrupt_files_are_named(tmp_path):
    files = ModelFiles.find(str(tmp_path))
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        Tokenizer(files)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ValueError, match=r"cannot read .*tokenizer\.json"):
        Tokenizer(files)
    with pytest.raises(ValueError, match="wrong kind"):
        Tokenizer(save(tmp_path, byte_level(), added_tokens_decoder=[1]))
