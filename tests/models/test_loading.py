"""Loading checkpoints: which files and tensors are read, and which are refused."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.described import setup_for
from tests.support.engines import PICTURES, assert_same, greedy, logprobs_of, small_llm, turn
from tests.support.oracle import Oracle
from tests.support.record import TOO_OLD
from tests.support.sweep import edit_json
from tests.support.tiny import VISION_FAMILIES, VOCAB, decoder_config, make_tiny
from turnout.checkpoint.files import ModelFiles
from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import RankInfo
from turnout.engine.startup.loading import find_weights, untie_if_trained
from turnout.engine.startup.model_setup import make_setup
from turnout.layers.builder import Builder
from turnout.models.hf_config import read_model_config
from turnout.models.loader import load_dummy

NAME = "model.layers.2.self_attn.k_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def read_weights(folder):
    return {
        name: tensor.clone()
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def write_weights(folder, tensors):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_weights(folder, **changes):
    """Replaces or adds tensors, and removes those that are None."""
    tensors = read_weights(folder) | changes
    write_weights(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})


def plain_llm(folder, **settings):
    """Returns an engine that compiles and captures nothing."""
    return small_llm(folder, kernels="reference", enforce_eager=True, **settings)


@pytest.fixture(scope="module")
def llama_reply(tiny):
    """The reply of the unchanged checkpoint."""
    return reply(tiny("llama"))


def reply(folder):
    (output,) = plain_llm(folder).chat(turn("Hi"), greedy(3))
    return output.prompt_token_ids, output.outputs[0].token_ids, logprobs_of(output.outputs[0])


def assert_as_transformers(folder):
    oracle = Oracle(folder)
    case = ("Hi", PICTURES[2:] if oracle.family in VISION_FAMILIES else [])
    (output,) = plain_llm(folder).chat(turn(*case), greedy(3))
    assert_same(output, oracle.greedy(*case, count=3))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"lacks the tensor {NAME}"),
        (torch.zeros(192, 64), rf"{NAME} has shape \[192, 64\]; the config implies \[64, 192\]"),
        (torch.zeros(1, 192), rf"{NAME} has shape \[1, 192\]"),
        (
            torch.zeros(64, 192, dtype=torch.int8),
            f"{NAME} is I8; the config implies BF16 or F16 or F32",
        ),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(folder, tensor, message):
    edit_weights(folder, **{NAME: tensor})
    with pytest.raises(ValueError, match=message):
        small_llm(folder)


@pytest.mark.parametrize(
    "name",
    ["model.layers.0.mlp.up_proj.bias", "v_head.summary.weight", "model.layers.9.norm.weight"],
)
def test_a_tensor_that_cannot_change_the_result_is_only_reported(llama_reply, folder, caplog, name):
    edit_weights(
        folder,
        **{name: torch.zeros(192), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)},
    )
    assert reply(folder) == llama_reply
    assert f"tensor {name}\n" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.norm.bias",
        "model.layers.0.mlp.up_proj.bias",
        "layers.1.self_attn.q_norm.weight",
        "model.layers.1.self_attn.q_proj.lora_A.weight",
        "model.layers.1.self_attn.q_proj.weight_scale",
    ],
)
def test_an_extra_tensor_in_a_layer_that_runs_is_refused_by_name(folder, name):
    edit_weights(folder, **{name: torch.ones(192)})
    with pytest.raises(
        ValueError, match=f"has the tensor {name}, which the model in config.json has no place for"
    ):
        small_llm(folder)


def test_one_tensor_under_two_names_is_refused(folder):
    edit_weights(folder, **{"norm.weight": torch.ones(192)})
    with pytest.raises(ValueError, match=r"two names: model\.norm\.weight and norm\.weight"):
        small_llm(folder)


def with_head(source, folder, family, last_row=None):
    """Returns a copy of a tied checkpoint that stores its head too, for Qwen3-VL in float32."""
    shutil.copytree(source, folder)
    tensors = read_weights(folder)
    (head,) = (tensor.clone() for name, tensor in tensors.items() if "embed_tokens" in name)
    if last_row is not None:
        head[-1] = last_row
    write_weights(
        folder, tensors | {"lm_head.weight": head.float() if family == "qwen3_vl" else head}
    )
    return folder


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_stored_head_that_differs_is_used_in_spite_of_the_config(tiny, tmp_path, family):
    """Only its last row differs, as where a fine-tune has trained one new token."""
    trained = with_head(tiny(family), tmp_path / "trained", family, last_row=1.0)
    assert_as_transformers(trained)
    assert reply(trained) != reply(tiny(family))


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_stored_head_takes_memory_only_if_it_differs(tiny, tmp_path, family):
    def weight_bytes(folder):
        return plain_llm(folder)._engine.setup.requirements.weight_bytes

    tied = weight_bytes(tiny(family))
    head_bytes = 4 * VOCAB * decoder_config(family)["hidden_size"]
    equal = with_head(tiny(family), tmp_path / "equal", family)
    trained = with_head(tiny(family), tmp_path / "trained", family, last_row=1.0)
    assert weight_bytes(equal) == tied
    assert weight_bytes(trained) == tied + head_bytes


def test_the_memory_limits_count_a_trained_head(tiny, tmp_path):
    trained = with_head(tiny("llama"), tmp_path / "trained", "llama", last_row=1.0)

    def mib_of_weights(folder):
        return float(plain_llm(folder)._engine.memory.summary.split()[0])

    head_mib = 4 * VOCAB * 192 / 2**20
    extra_mib = mib_of_weights(trained) - mib_of_weights(tiny("llama"))
    assert extra_mib == pytest.approx(head_mib, abs=0.011)


def test_every_rank_unties_a_head_that_differs_in_one_rank_s_shard(tiny, tmp_path):
    trained = with_head(tiny("llama"), tmp_path / "trained", "llama", last_row=1.0)
    for rank in range(2):
        setup = make_setup(
            EngineConfig(model=str(trained), device="cpu"),
            rank_info=replace(RankInfo.driver(2), rank=rank),
        )
        params = untie_if_trained(setup, find_weights(setup)).requirements.params
        assert params["lm_head.weight"].destination.shape == (VOCAB // 2, 192)


def test_a_stored_head_of_another_shape_is_refused(folder):
    edit_weights(folder, **{"lm_head.weight": torch.zeros(300, 192)})
    with pytest.raises(ValueError, match=r"lm_head.weight has shape \[300, 192\]"):
        small_llm(folder)


@pytest.mark.parametrize(
    ("family", "renames"),
    [
        ("llama", {r"model\.embed_tokens": "lm_head"}),
        ("llama", {r"^model\.": ""}),
        ("qwen3", {"^": "model."}),
        ("qwen3_vl", {r"^model\.": ""}),
        ("qwen3_vl", {r"model\.language_model\.embed_tokens": "lm_head"}),
        ("qwen2_5_vl", {r"^model\.": "language_model."}),
        (
            "qwen2_5_omni",
            {
                r"^thinker\.model": "thinker.model.language_model",
                r"^thinker\.vis": "thinker.model.vis",
            },
        ),
    ],
    ids=str,
)
def test_other_names_that_transformers_loads(tiny, tmp_path, family, renames):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    tensors = read_weights(folder)
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    write_weights(folder, tensors)
    if family == "qwen2_5_omni" and TOO_OLD:  # It has no such names.
        assert reply(folder) == reply(tiny(family))
    else:
        assert_as_transformers(folder)


def test_an_unknown_prefix_is_shown_in_the_refusal(folder):
    write_weights(
        folder, {f"_orig_mod.{name}": tensor for name, tensor in read_weights(folder).items()}
    )
    with pytest.raises(ValueError, match=r"lacks the tensor model\..*; it has _orig_mod\.model\."):
        small_llm(folder)


def test_float64_weights_are_read(llama_reply, folder):
    write_weights(folder, {name: tensor.double() for name, tensor in read_weights(folder).items()})
    assert reply(folder) == llama_reply


@pytest.mark.parametrize("explicit", [None, "other.safetensors", "model.safetensors.index.json"])
def test_of_several_saves_in_one_folder_the_one_that_transformers_reads_is_used(
    tiny, tmp_path, explicit
):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    for seed, name in enumerate(["model.safetensors", "other.safetensors"], 1):
        save_file(read_weights(tiny("qwen3", seed=seed)), folder / name, {"format": "pt"})
    edit_json(folder / "config.json", dict(transformers_weights=explicit))
    assert_as_transformers(folder)


def test_an_index_left_by_an_earlier_save_is_not_read(tiny, llama_reply, folder):
    shutil.copy(tiny("qwen3") / "model.safetensors.index.json", folder)
    assert reply(folder) == llama_reply


@pytest.mark.parametrize("name", ["../model/model.safetensors", "pytorch_model.bin", 3])
def test_transformers_weights_must_name_safetensors_in_the_folder(folder, name):
    edit_json(folder / "config.json", dict(transformers_weights=name))
    with pytest.raises(ValueError, match="transformers_weights must name"):
        small_llm(folder)


def test_an_adapter_is_refused_but_not_the_config_that_a_merge_left_behind(llama_reply, folder):
    (folder / "adapter_config.json").write_text("{}")
    assert reply(folder) == llama_reply
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(ValueError, match=r"PEFT adapter \(adapter_config\.json\)"):
        small_llm(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match=r"PEFT adapter \(adapter_config\.json\)"):
        small_llm(folder)


def test_a_distributed_checkpoint_is_refused_by_name(folder):
    (folder / "shard-00001-model-00001-of-00001.safetensors").touch()
    with pytest.raises(ValueError, match=r"shard-00001-.* is part of a distributed checkpoint"):
        small_llm(folder)


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_files_saved_on_windows_give_the_same_reply(tiny, tmp_path, family):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert reply(folder) == reply(tiny(family))


def test_json_as_powershell_saves_it_gives_the_same_reply(folder):
    expected = reply(folder)
    for path in folder.glob("*config.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-16")
    assert reply(folder) == expected


def test_a_file_in_another_encoding_is_named(folder):
    (folder / "chat_template.jinja").write_text("é", encoding="utf-16")
    with pytest.raises(ValueError, match=r"chat_template\.jinja as UTF-8"):
        small_llm(folder)


def test_rounding_is_reported_where_the_config_names_no_dtype(folder, caplog):
    edit_json(folder / "config.json", dict(torch_dtype=None))
    edit_weights(folder, **{NAME: torch.randn(64, 192).half()})
    find_weights(setup_for(folder))
    assert f"such as {NAME}, are rounded to torch.bfloat16" in caplog.text


def test_weights_that_are_wider_than_the_config_says_are_not_rounded_silently(
    folder, caplog, monkeypatch
):
    # A CPU with this feature would compute in bfloat16, as a GPU does.
    monkeypatch.setattr("turnout.engine.startup.precision.AVX512_BF16", "no CPU")
    small_llm(folder, dtype="auto", device="cpu")
    edit_weights(folder, **{NAME: torch.randn(64, 192)})
    small_llm(folder, dtype="float32", device="cpu")
    assert not caplog.records
    small_llm(folder, dtype="auto", device="cpu")
    assert f"such as {NAME}, are rounded to torch.bfloat16; dtype float32" in caplog.text


def test_a_truncated_or_absent_file_is_refused_by_name(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"cannot read .*model.safetensors"):
        small_llm(folder)
    weights.unlink()
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        small_llm(folder)
    (output,) = plain_llm(folder, load_format="dummy").generate("Hi", greedy(3))
    assert len(output.outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    "weight_map",
    [
        None,
        ["model.safetensors"],
        {NAME: 1},
        {NAME: "../model.safetensors"},
        {NAME: ["model.safetensors"]},
    ],
)
def test_a_malformed_index_is_refused_by_name(tmp_path, weight_map):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=r"index\.json: weight_map must give"):
        ModelFiles.find(str(tmp_path)).weights()


def test_the_generation_config_gives_defaults_and_stop_tokens(folder):
    first = plain_llm(folder).generate("Hi", greedy())[0].outputs[0].token_ids[0]
    settings = dict(temperature=0.6, top_k=1, top_p=0.95, eos_token_id=[first])
    (folder / "generation_config.json").write_text(json.dumps(settings))
    llm = plain_llm(folder)
    defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 1, 0.95)
    completion = llm.generate("Hi")[0].outputs[0]
    assert (completion.token_ids, completion.text) == ([first], "")
    assert (completion.finish_reason, completion.stop_reason) == ("stop", None)


@pytest.mark.parametrize(
    ("family", "off", "towers"),
    [
        ("qwen3_vl", ["image"], {"visual"}),
        ("qwen3_vl", ["image", "video"], set()),
        ("qwen2_5_vl", ["image", "video"], set()),
        ("qwen2_5_omni", ["image", "video"], {"audio_tower"}),
        ("qwen2_5_omni", ["image", "audio"], {"visual"}),
        ("qwen2_5_omni", ["image", "video", "audio"], set()),
    ],
)
def test_a_tower_that_no_allowed_kind_needs_is_not_loaded(tiny, caplog, family, off, towers):
    llm = plain_llm(tiny(family), limit_mm_per_prompt=dict.fromkeys(off, 0))
    loaded = {part for name in llm._engine.setup.requirements.params for part in name.split(".")}
    assert loaded & {"visual", "audio_tower"} == towers
    assert not caplog.records
    with pytest.raises(ValueError, match="switches images off"):
        llm.chat(turn("Hi", PICTURES[:1]))
    assert len(llm.chat(turn("Hi"), greedy(2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_language_model_only_leaves_every_tower_out(tiny, caplog, family):
    """As in vLLM, it overrules limit_mm_per_prompt."""
    llm = plain_llm(tiny(family), language_model_only=True, limit_mm_per_prompt=dict(image=2))
    loaded = {part for name in llm._engine.setup.requirements.params for part in name.split(".")}
    assert not loaded & {"visual", "audio_tower"}
    assert not caplog.records
    with pytest.raises(ValueError, match="an image, but language_model_only switches images off"):
        llm.chat(turn("Hi", PICTURES[:1]))
    (output,) = llm.chat(turn("Hi"), greedy(4))
    assert_same(output, Oracle(tiny(family)).greedy("Hi", count=4))


@pytest.mark.parametrize("settings", [dict(language_model_only=True), dict(load_format="dummy")])
def test_media_token_ids_must_be_the_tokenizers_only_if_a_tower_is_read(tiny, tmp_path, settings):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    edit_json(folder / "config.json", dict(image_token_id=270))
    with pytest.raises(ValueError, match=r"image_token_id is 270 .* <\|image_pad\|> is 261"):
        plain_llm(folder)
    (output,) = plain_llm(folder, **settings).chat(turn("Hi"), greedy(2))
    assert len(output.outputs[0].token_ids) == 2


def test_dummy_weights_have_their_stated_spread():
    builder = Builder(torch.float32, 16, torch.device("cpu"))
    names = ["embed_tokens.weight", "q_proj.weight", "q_norm.weight", "norm1.bias"]
    embed, projection, norm, bias = (builder.weight(name, 100, 100) for name in names)
    load_dummy(builder.params, builder.device)
    assert (embed.std(), projection.std()) == pytest.approx((4, 0.01), rel=0.03)
    assert (norm.unique().tolist(), bias.unique().tolist()) == ([1], [0])


def test_a_vision_config_may_leave_out_what_transformers_assumes(tmp_path):
    """Qwen2.5-VL-32B's does."""
    from transformers import Qwen2_5_VLVisionConfig

    config = json.loads((make_tiny("qwen2_5_vl", tmp_path) / "config.json").read_text())

    def read(vision):
        (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": vision}))
        return read_model_config(ModelFiles.find(str(tmp_path))).vision

    assert read(dict(hidden_size=1280)) == read(Qwen2_5_VLVisionConfig(hidden_size=1280).to_dict())


def test_a_loaded_tower_s_unused_tensors_get_a_warning(tmp_path, caplog):
    config = json.loads((make_tiny("qwen3_vl", tmp_path) / "config.json").read_text())
    config["vision_config"]["depth"] -= 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    plain_llm(tmp_path)
    assert "gives no use to the checkpoint's tensor model.visual.blocks.4." in caplog.text
