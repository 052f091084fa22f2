"""A checkpoint's generation config ends and bans what it does in transformers."""

import json
import shutil

import pytest
import torch

from tests.support.engines import greedy, small_llm
from tests.support.sweep import ABSENT, edit_json
from tests.support.tiny import EOS, PAD
from turnout import SamplingParams, StructuredOutputsParams
from turnout.checkpoint.files import ModelFiles
from turnout.checkpoint.generation_config import UNAPPLIED_KEYS, read_generation_config
from turnout.config.generation import HONOURED_KEYS

PROMPT = list(b"Hello there, 12 friends.")
COUNT = 8
# transformers' keys that choose no token. They are for what it returns and how it computes, for the
# details of beam search, and for speculative decoding.
NO_EFFECT_KEYS = """
    _from_model_config _commit_hash transformers_version pad_token_id bos_token_id eos_token_id
    max_length decoder_start_token_id use_cache cache_implementation cache_config max_cache_len
    compile_config disable_compile low_memory prefill_chunk_size continuous_batching_config
    renormalize_logits remove_invalid_values output_attentions output_scores output_hidden_states
    output_logits return_dict_in_generate early_stopping length_penalty diversity_penalty
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens use_mtp max_matching_ngram_size assistant_early_exit
    assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type
"""


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.fixture(scope="module")
def free_reply(tiny):
    return reply(small_llm(tiny("llama"))).token_ids


def configure(folder, **settings):
    edit_json(folder / "generation_config.json", settings)


def read(folder, tokenizer_eos=None, **options):
    return read_generation_config(ModelFiles.find(str(folder)), tokenizer_eos, **options)


def reply(llm, **settings):
    params = SamplingParams(temperature=0, max_tokens=COUNT, **settings)
    return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0]


def transformers_reply(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    (token_ids,) = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=COUNT)
    return token_ids[len(PROMPT) :].tolist()


def test_every_key_that_transformers_knows_is_honoured_named_or_without_effect():
    from transformers import GenerationConfig

    known = set(vars(GenerationConfig()))
    assert known - {*HONOURED_KEYS, *UNAPPLIED_KEYS, *NO_EFFECT_KEYS.split()} == set()


@pytest.mark.parametrize("generation_eos", [[EOS, PAD], ABSENT])
def test_a_stale_end_token_in_the_model_s_config_ends_no_reply(folder, free_reply, generation_eos):
    edit_json(folder / "config.json", dict(eos_token_id=free_reply[3]))
    configure(folder, eos_token_id=generation_eos)
    assert reply(small_llm(folder)).token_ids == free_reply == transformers_reply(folder)


def test_without_a_generation_config_the_model_s_config_serves_as_one(folder, free_reply):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", dict(eos_token_id=free_reply[3], top_k=3))
    llm = small_llm(folder)
    assert reply(llm).token_ids == free_reply[:4] == transformers_reply(folder)
    assert llm.get_default_sampling_params().top_k == 3


def test_the_model_s_config_gives_the_end_token_where_nothing_else_does(folder):
    configure(folder, eos_token_id=ABSENT)
    assert read(folder).eos_token_ids == {EOS}
    assert read(folder, tokenizer_eos=PAD).eos_token_ids == {PAD}


@pytest.mark.parametrize(
    "bans",
    [
        lambda free: dict(suppress_tokens=[free[2], 10**6]),
        lambda free: dict(begin_suppress_tokens=[free[0]]),
        lambda free: dict(bad_words_ids=[[free[1]], [EOS]]),
        lambda free: dict(bad_words_ids=[free[2:5], [free[0], free[5]]]),
        lambda free: dict(bad_words_ids=[[*PROMPT[-2:], *free[:2]]]),
    ],
)
def test_banned_tokens_are_those_of_transformers(folder, free_reply, bans):
    configure(folder, **bans(free_reply))
    tokens = reply(small_llm(folder, async_scheduling=True)).token_ids
    assert tokens == transformers_reply(folder)
    assert tokens != free_reply


def test_a_ban_gives_way_to_a_request_that_allows_nothing_else(folder):
    configure(folder, suppress_tokens=list(b"ab"))
    llm = small_llm(folder)
    assert reply(llm, allowed_token_ids=list(b"abc")).text == "c" * COUNT
    assert reply(llm, allowed_token_ids=list(b"a")).text == "a" * COUNT
    assert reply(llm, structured_outputs=StructuredOutputsParams(regex="[bc]a")).text == "ca"


def test_the_model_s_stop_strings_end_a_reply_that_has_none_of_its_own(folder):
    configure(folder, stop_strings="b", presence_penalty=1.5, do_sample=False)
    llm = small_llm(folder)
    only_b = list(b"b")
    assert reply(llm, allowed_token_ids=only_b).stop_reason == "b"
    assert reply(llm, allowed_token_ids=only_b, stop="d").text == "b" * COUNT
    assert reply(llm, structured_outputs=StructuredOutputsParams(regex="abcd")).text == "abcd"
    assert len(llm.generate(PROMPT, greedy(3, detokenize=False))[0].outputs[0].token_ids) == 3
    assert llm.get_default_sampling_params() == SamplingParams(
        temperature=0, presence_penalty=1.5, stop="b"
    )


def test_the_user_may_override_the_model_s_settings_or_set_them_aside(folder):
    configure(folder, do_sample=False, top_k=20, suppress_tokens=[5])
    overridden = read(folder, overrides=dict(temperature=0.1, max_new_tokens=9, suppress_tokens=[]))
    assert overridden.sampling_defaults == dict(temperature=0.1, top_k=20, max_tokens=9)
    assert not overridden.banned
    aside = read(folder, source="vllm")
    assert aside.sampling_defaults == {}
    assert not aside.banned
    assert aside.eos_token_ids == {EOS, PAD}


def test_keys_that_shape_sampling_and_are_not_applied_are_named(folder, caplog):
    configure(
        folder,
        num_beams=1,
        typical_p=1.0,
        sequence_bias=[],
        min_length=0,
        use_cache=True,
        token_healing=False,
    )
    read(folder)
    assert not caplog.text
    configure(folder, num_beams=4, no_repeat_ngram_size=3, forced_bos_token_id=0)
    read(folder)
    keys = "num_beams, no_repeat_ngram_size and forced_bos_token_id"
    assert f"sets {keys}, which Turnout does not apply" in caplog.text


@pytest.mark.parametrize(
    "bad", [dict(top_p=0), dict(bad_words_ids=[5]), dict(suppress_tokens="5")], ids=json.dumps
)
def test_a_bad_value_is_named_and_left_out(folder, caplog, bad):
    configure(folder, top_k=5, **bad)
    config = read(folder)
    assert (config.sampling_defaults, bool(config.banned)) == ({"top_k": 5}, False)
    assert f"generation_config.json: {next(iter(bad))} must" in caplog.text
