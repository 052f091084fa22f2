"""`hf_overrides` gives the model that transformers gives for the same config."""

import json
import shutil

import pytest

from tests.support.engines import greedy, logprobs_of, small_llm
from tests.support.oracle import Oracle
from turnout.checkpoint.files import ModelFiles
from turnout.checkpoint.generation_config import read_generation_config
from turnout.models.hf_config import apply_hf_overrides, read_model_config

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
OLD_YARN = dict(type="yarn", factor=4.0, original_max_position_embeddings=64)


def read(folder, **overrides):
    return read_model_config(apply_hf_overrides(ModelFiles.find(str(folder)), overrides))


def edited_copy(source, folder, edit):
    """Returns a copy of a checkpoint, with `edit` applied to its decoder's config."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    edit(config.get("text_config", config))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_yarn(text):
    name = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    text[name] = (text[name] or {}) | YARN


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", dict(rope_scaling=YARN)),
        ("qwen3_5", dict(text_config=dict(rope_parameters=YARN))),
    ],
)
def test_yarn_gives_transformers_tokens(tiny, tmp_path, family, overrides):
    prompt = list(range(40, 140))
    expected = Oracle(edited_copy(tiny(family), tmp_path, add_yarn)).greedy(prompt, count=6)
    assert Oracle(tiny(family)).greedy(prompt, count=6).token_ids != expected.token_ids

    llm = small_llm(tiny(family), hf_overrides=overrides)
    (output,) = llm.generate({"prompt_token_ids": prompt}, greedy(6, logprobs=0))
    assert output.outputs[0].token_ids == expected.token_ids
    assert logprobs_of(output.outputs[0]) == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_text"])
def test_every_spelling_of_yarn_keeps_the_model_s_theta_and_sections(
    tiny, tmp_path, caplog, family
):
    expected = read(edited_copy(tiny(family), tmp_path, add_yarn))
    assert expected.rope.frequencies.type == "yarn"
    for name in ("rope_scaling", "rope_parameters"):
        for yarn in (YARN, OLD_YARN):
            assert read(tiny(family), **{name: yarn}) == expected
            assert read(tiny(family), text_config={name: yarn}) == expected
    assert caplog.messages == []


def test_a_length_that_yarn_gives_anyway_gets_no_warning(tiny, caplog):
    yarn = YARN | dict(original_max_position_embeddings=8192)
    model = read(tiny("qwen3"), max_position_embeddings=32768, rope_parameters=yarn)
    assert (model.max_length, caplog.messages) == (32768, [])


def test_a_scaling_can_be_changed_or_removed(tiny):
    frequencies = read(tiny("gpt_oss"), rope_scaling=dict(factor=2)).rope.frequencies
    assert (frequencies.type, frequencies.factor, frequencies.original_length) == ("yarn", 2, 256)
    frequencies = read(tiny("gpt_oss"), rope_scaling=None).rope.frequencies
    assert (frequencies.type, frequencies.theta) == ("default", 1000)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "qwen2_5_omni"])
def test_a_decoder_s_key_reaches_it_wherever_the_checkpoint_keeps_it(tiny, family):
    model = read(tiny(family), rope_theta=77.0, max_position_embeddings=99)
    assert (model.rope.frequencies.theta, model.max_length) == (77, 99)


def test_the_generation_config_sees_the_overrides(tiny, tmp_path, caplog):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    files = apply_hf_overrides(ModelFiles.find(str(tmp_path)), dict(eos_token_id=7))
    assert read_generation_config(files, None).eos_token_ids == {7}
    assert caplog.messages == []


def test_keys_that_change_nothing_are_named(tiny, caplog):
    read(tiny("qwen2"), sliding_window=4, use_cache=False, eos_token_id=7, hidden_act="silu")
    assert caplog.messages == [
        "hf_overrides: these have no effect on this model: sliding_window, use_cache, eos_token_id"
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(rope_scalling=YARN), "no key 'rope_scalling'; did you mean rope_scaling"),
        (dict(text_confg={}), "did you mean text_config"),
        (dict(text_config=dict(a=1), b=2), "no key 'text_config.a'\n.* no key 'b'"),
        (dict(vision_config=dict(vocab_size=1)), "no key 'vision_config.vocab_size'"),
        (dict(rope_parameters=dict(facter=4)), "no key 'facter'; did you mean factor"),
        (dict(rope_scaling=dict(factor=4)), "factor needs a rope_type that scales"),
        (dict(rope_scaling="yarn"), "rope_scaling must be a dict"),
        (
            dict(rope_scaling=dict(type="dynamic")),
            "with hf_overrides, .*'dynamic' is not supported",
        ),
        (dict(is_causal=False), "is_causal is false"),
        (dict(text_config=3), "text_config must be a dict"),
        (dict(architectures=["Qwen3ForSequenceClassification"]), "does not generate text"),
        (dict(architectures=3), "with hf_overrides"),
        (dict(model_type="mamba"), "model_type 'mamba' .* is not supported"),
    ],
)
def test_a_bad_override_is_refused_by_name(tiny, overrides, message):
    with pytest.raises(ValueError, match=message):
        read(tiny("qwen3_vl"), **overrides)


def test_explain_shows_the_overrides_and_plans_for_them(turnout, tiny):
    command = ["explain", tiny("qwen3"), "--no-trial"]
    flags = ["--hf-overrides", json.dumps(dict(rope_scaling=YARN))]
    plain = json.loads(turnout(*command, "--json")[1])
    overridden = json.loads(turnout(*command, "--json", *flags)[1])
    assert overridden["model"]["hf_overrides"] == dict(rope_scaling=YARN)
    assert overridden["key"] != plain["key"]
    assert '"rope_type": "yarn"' in " ".join(turnout(*command, *flags)[1].split())
