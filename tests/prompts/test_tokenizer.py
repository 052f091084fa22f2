"""Turnout's tokenizer gives the tokens of transformers', or refuses a setting by name."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from tests.outputs.sample_tokenizers import byte_level, sentence_piece
from tests.support.record import TOO_OLD
from tests.support.sweep import ABSENT, check_each, edit_json
from tests.support.tiny import FAMILIES, write_tokenizer
from turnout.checkpoint.files import ModelFiles
from turnout.prompts.tokenizer import Tokenizer

TEXTS = [
    "",
    "the sky",
    " the  sky\n\n1. is  2345 ½ it's\t\r\n",
    "cafe\u0301 天空 🙂 \x00",
    "<|im_start|>user\n<think>the</think><|im_end|> the",
    "<s>the</s> sky</s>the",
    "The sky <new> is <think> blue , <|endoftext|>a<new>b <other> .",
]


def save(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | config)
    )
    return ModelFiles.find(str(folder))


def transformers_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def assert_same_as_transformers(files):
    ours = Tokenizer(files)
    theirs = transformers_tokenizer(files.folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        bare_ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text) == ids
        assert ours.encode(text, add_special_tokens=False) == bare_ids
        assert ours.decode(ids) == theirs.decode(ids)
        bare_text = theirs.decode(ids, skip_special_tokens=True)
        assert ours.decode(ids, skip_special_tokens=True) == bare_text
        tokens = theirs.convert_ids_to_tokens(ids)
        assert ours.convert_ids_to_tokens(ids) == tokens
        assert ours.convert_tokens_to_ids(tokens) == ids
    assert ours(TEXTS).input_ids == theirs(TEXTS).input_ids
    assert ours(TEXTS[1]) == {key: theirs(TEXTS[1])[key] for key in ("input_ids", "attention_mask")}
    assert (len(ours), ours.get_vocab()) == (len(theirs), theirs.get_vocab())
    unknown = "no such token"
    assert ours.convert_tokens_to_ids(unknown) == theirs.convert_tokens_to_ids(unknown)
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


@pytest.mark.parametrize(
    "config", [{}, {"legacy": False}, {"legacy": True}, {"add_bos_token": False}]
)
def test_llama_2_style_tokenizes_as_in_transformers(config, tmp_path):
    named = dict(
        bos_token="<s>", eos_token={"__type": "AddedToken", "content": "</s>"}, unk_token="<unk>"
    )
    assert_same_as_transformers(
        save(tmp_path, sentence_piece(), tokenizer_class="LlamaTokenizer", **named, **config)
    )


def test_tokens_listed_only_in_the_config_are_added(tmp_path):
    backend = byte_level()
    added = {backend.get_vocab_size(): dict(content="</think>", special=False, normalized=False)}
    assert_same_as_transformers(
        save(tmp_path, backend, added_tokens_decoder=added, eos_token="<|im_end|>")
    )


def test_special_tokens_map_is_read(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text(
        json.dumps({"eos_token": {"content": "</s>"}})
    )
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


def unusual_byte_level():
    """Returns a tokenizer whose own steps differ from those of every tokenizer class."""
    backend = byte_level()
    backend.normalizer = normalizers.Lowercase()
    digits = pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [digits, pre_tokenizers.ByteLevel(add_prefix_space=True)]
    )
    return backend


@pytest.mark.parametrize("model_type", [None, "llama", "qwen2", "qwen3", "gpt_oss"])
def test_the_tokenizer_class_is_chosen_as_in_transformers(tmp_path, model_type):
    def check(name, place):
        files = save(
            tmp_path, unusual_byte_level(), tokenizer_class=name if place == "tokenizer" else None
        )
        config = dict(model_type=model_type, tokenizer_class=name if place == "model" else None)
        (tmp_path / "config.json").write_text(
            json.dumps({key: value for key, value in config.items() if value})
        )
        assert_same_as_transformers(files)

    names = ["Qwen2Tokenizer", "GPT2TokenizerFast", "PreTrainedTokenizerFast", "TokenizersBackend"]
    if not TOO_OLD:  # transformers 5.17 applies this class to a byte-level vocabulary too.
        names.append("LlamaTokenizerFast")
    cases = [(name, "tokenizer") for name in names] + [("GPT2Tokenizer", "model")]
    if model_type:
        cases.append((None, None))
    check_each(check, cases)


@pytest.mark.parametrize("declared", ["Qwen2Tokenizer", "Qwen3_5Tokenizer", None])
def test_qwen3_5_keeps_a_combining_mark_in_its_word(tmp_path, declared):
    """The published files declare Qwen2's class, which would split the word at the mark."""
    word = "q\u0301"  # which has no composed form
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([word], trainers.BpeTrainer(initial_alphabet=alphabet))
    files = save(tmp_path, backend, tokenizer_class=declared)
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="qwen3_5", text_config={})))
    assert len(Tokenizer(files).encode(word)) == 1
    if not TOO_OLD:  # transformers 5.17 may obey the declared class.
        assert transformers_tokenizer(tmp_path).encode(word) == Tokenizer(files).encode(word)
        assert_same_as_transformers(files)


def token_entry(content, **flags):
    defaults = dict(lstrip=False, rstrip=False, single_word=False, normalized=False, special=True)
    return dict(content=content) | defaults | flags


def tokenizer_file_changes(backend):
    """Returns pairs of a file and a change to it, for every field that can alter ids or text."""
    size = backend.get_vocab_size()
    listed = {
        str(token_id): token_entry(
            token.content, special=token.special, normalized=token.normalized
        )
        for token_id, token in backend.get_added_tokens_decoder().items()
    }
    last = max(listed, key=int)
    typed = dict(token_entry("<new>", lstrip=True), __type="AddedToken")
    in_config = [
        *(
            {key: value}
            for key in ("add_bos_token", "add_eos_token", "add_prefix_space")
            for value in (True, False)
        ),
        *(
            {key: value}
            for key in ("bos_token", "eos_token", "pad_token")
            for value in ("<new>", None, ABSENT)
        ),
        dict(legacy=True),
        dict(eos_token="<think>"),
        dict(pad_token="<other>", sep_token="<new>"),
        dict(pad_token=typed),
        dict(image_token="<new>"),
        dict(additional_special_tokens=["<other>", "<new>", "<think>"]),
        dict(extra_special_tokens=["<new>"], additional_special_tokens=["<other>"]),
        dict(extra_special_tokens={"image_token": "<new>"}),
        dict(added_tokens_decoder=listed | {str(size): token_entry("<new>", rstrip=True)}),
        dict(added_tokens_decoder=listed | {last: listed[last] | dict(lstrip=True, rstrip=True)}),
        dict(
            added_tokens_decoder=listed
            | {last: listed[last] | dict(special=not listed[last]["special"])}
        ),
        dict(added_tokens_decoder={key: listed[key] for key in listed if key != last}),
        dict(split_special_tokens=True),
        dict(fast_tokenizer_files=["tokenizer.4.0.0.json"]),
        dict(clean_up_tokenization_spaces=True),
        {
            "clean_up_tokenization_spaces": True,
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
        },
        dict(model_max_length=4, padding_side="left", truncation_side="left", errors="strict"),
        dict(fix_mistral_regex=True, use_default_system_prompt=True, unknown_to_all=1),
    ]
    in_map = [
        dict(eos_token="<new>"),
        dict(pad_token=token_entry("<new>", lstrip=True)),
        dict(additional_special_tokens=["<new>"]),
        dict(extra_special_tokens=["<new>"]),
    ]
    return [
        *(("tokenizer_config.json", change) for change in in_config),
        *(("special_tokens_map.json", change) for change in in_map),
        ("added_tokens.json", {"<other>": size + 1, "<new>": size}),
    ]


@pytest.mark.parametrize(
    "name", ["PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizer"]
)
def test_each_field_gives_transformers_tokens_or_a_refusal_that_names_it(tmp_path, name):
    backend = sentence_piece() if name == "LlamaTokenizer" else byte_level()

    def check(file, change):
        for path in tmp_path.iterdir():
            path.unlink()
        files = save(tmp_path, backend, tokenizer_class=name, bos_token="<s>", eos_token="</s>")
        edit_json(tmp_path / file, change)
        try:
            Tokenizer(files)
        except ValueError as refusal:
            assert next(iter(change)) in str(refusal)
        else:
            assert_same_as_transformers(files)

    check_each(check, tokenizer_file_changes(backend))


def test_code_llama_puts_no_space_after_a_special_token(tmp_path):
    files = save(tmp_path, sentence_piece(), tokenizer_class="CodeLlamaTokenizer")
    theirs = transformers_tokenizer(tmp_path)
    ours = Tokenizer(files)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_a_byte_order_mark_is_no_part_of_a_template(tmp_path, name):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / name).write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert Tokenizer(save(tmp_path, byte_level())).chat_template == "one\ntwo"


def test_a_template_in_the_processor_s_config_is_read(tmp_path):
    edit_json(tmp_path / "processor_config.json", dict(chat_template="processor"))
    files = save(tmp_path, byte_level(), chat_template="tokenizer")
    assert Tokenizer(files).chat_template == "processor"
