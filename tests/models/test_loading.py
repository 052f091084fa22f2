import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2_5_VLVisionConfig

from tests.support.engines import PICTURES, greedy, small_llm, turn
from tests.support.tiny import make_tiny
from turnout.config.files import ModelFiles
from turnout.config.model import read_model_config
from turnout.models.builder import Builder
from turnout.models.checkpoint import load_dummy

NAME = "model.layers.2.self_attn.k_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def edit_weights(folder, **changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"lacks the tensor {NAME}"),
        (torch.zeros(192, 64), rf"{NAME} has shape \[192, 64\]; the config implies \[64, 192\]"),
        (torch.zeros(1, 192), rf"{NAME} has shape \[1, 192\]"),
        (torch.zeros(64, 192, dtype=torch.int8), f"{NAME} is I8; the config implies BF16 or F16 or F32"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(folder, tensor, message):
    edit_weights(folder, **{NAME: tensor})
    with pytest.raises(ValueError, match=message):
        small_llm(folder)


def test_a_tensor_that_the_config_does_not_explain_is_reported(folder, caplog):
    edit_weights(folder, **{"model.layers.0.mlp.up_proj.bias": torch.zeros(192), "lm_head.weight": torch.zeros(1)})
    small_llm(folder)
    assert "tensor model.layers.0.mlp.up_proj.bias\n" in caplog.text


def test_weights_that_are_wider_than_the_config_says_are_not_rounded_silently(folder, caplog, monkeypatch):
    monkeypatch.setattr("turnout.engine.precision.AVX512_BF16", "no CPU")  # such a one computes as a GPU does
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
    assert len(small_llm(folder, load_format="dummy").generate("Hi", greedy(3))[0].outputs[0].token_ids) == 3


@pytest.mark.parametrize("weight_map", [None, ["model.safetensors"], {NAME: 1}, {NAME: ["model.safetensors"]}])
def test_a_malformed_index_is_refused_by_name(tmp_path, weight_map):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=r"index\.json: weight_map must give"):
        ModelFiles.find(str(tmp_path)).weights()


def test_the_generation_config_gives_defaults_and_stop_tokens(folder):
    first = small_llm(folder).generate("Hi", greedy())[0].outputs[0].token_ids[0]
    settings = dict(temperature=0.6, top_k=1, top_p=0.95, eos_token_id=[first])
    (folder / "generation_config.json").write_text(json.dumps(settings))
    llm = small_llm(folder)
    defaults, reply = llm.get_default_sampling_params(), llm.generate("Hi")[0].outputs[0]
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 1, 0.95)
    assert (reply.token_ids, reply.text, reply.finish_reason, reply.stop_reason) == ([first], "", "stop", None)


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
    llm = small_llm(tiny(family), limit_mm_per_prompt=dict.fromkeys(off, 0), enforce_eager=True)
    loaded = {part for name in llm._pipeline.blueprint.survey.slots for part in name.split(".")}
    assert loaded & {"visual", "audio_tower"} == towers
    assert not caplog.records
    with pytest.raises(ValueError, match="switches images off"):
        llm.chat(turn("Hi", PICTURES[:1]))
    assert len(llm.chat(turn("Hi"), greedy(2))[0].outputs[0].token_ids) == 2


def test_dummy_weights_have_their_stated_spread():
    builder = Builder(torch.float32, 16, torch.device("cpu"))
    names = ["embed_tokens.weight", "q_proj.weight", "q_norm.weight", "norm1.bias"]
    embed, projection, norm, bias = (builder.weight(name, 100, 100) for name in names)
    load_dummy(builder.slots, builder.device)
    assert (embed.std(), projection.std()) == pytest.approx((4, 0.01), rel=0.03)
    assert (norm.unique().tolist(), bias.unique().tolist()) == ([1], [0])


def test_a_vision_config_may_leave_out_what_transformers_assumes(tmp_path):
    """Qwen2.5-VL-32B's does."""
    config = json.loads((make_tiny("qwen2_5_vl", tmp_path) / "config.json").read_text())

    def read(vision):
        (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": vision}))
        return read_model_config(ModelFiles.find(str(tmp_path))).vision

    assert read(dict(hidden_size=1280)) == read(Qwen2_5_VLVisionConfig(hidden_size=1280).to_dict())


def test_a_loaded_tower_s_unused_tensors_get_a_warning(tmp_path, caplog):
    config = json.loads((make_tiny("qwen3_vl", tmp_path) / "config.json").read_text())
    config["vision_config"]["depth"] -= 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    small_llm(tmp_path, enforce_eager=True)
    assert "gives no use to the checkpoint's tensor model.visual.blocks.4." in caplog.text
