"""How Qwen3.5's configs and tensors are read, and how its Gated DeltaNet layers are built."""

import shutil

import pytest
import torch

from tests.support.described import setup_for
from tests.support.engines import PICTURES, greedy, logprobs_of, small_llm, turn
from tests.support.quantization_configs import CONFIGS, weightless
from tests.support.quantized.formats import Recipe
from tests.support.quantized.layers import read_tensors, write_copy
from tests.support.quantized.published import published_fp8
from tests.support.sweep import ABSENT, edit_json
from turnout.checkpoint.files import ModelFiles
from turnout.layers.builder import Builder
from turnout.layers.gated_delta import GatedDeltaNet
from turnout.layers.quantization.online import ONLINE_SCHEMES
from turnout.layers.sharding import TPInfo
from turnout.models.decoder import Decoder
from turnout.models.hf_config import read_model_config
from turnout.models.loader import load_checkpoint, load_dummy

CPU = torch.device("cpu")
LAYER = "model.layers.0.linear_attn"


def config_of(folder):
    return read_model_config(ModelFiles.find(str(folder)))


def edited_config(source, folder, **changes):
    shutil.copy(source / "config.json", folder)
    edit_json(folder / "config.json", changes)
    return config_of(folder)


def plain_llm(folder, **settings):
    return small_llm(folder, kernels="reference", enforce_eager=True, **settings)


def reply(llm, pictures=()):
    (output,) = llm.chat(turn("Hi", pictures), greedy(3))
    return output.outputs[0].token_ids, logprobs_of(output.outputs[0])


def loaded_layer(folder, tp):
    """Returns one rank's first layer, in bfloat16."""
    config = config_of(folder)
    builder = Builder(torch.bfloat16, 16, CPU, tp=tp)
    layer = GatedDeltaNet(builder, config, LAYER)
    files = ModelFiles.find(str(folder)).weights()
    load_checkpoint(files, builder.params, config.family, on_loaded=lambda name: None)
    return layer


@pytest.mark.parametrize(
    ("family", "old_prefix", "new_prefix"),
    [
        ("qwen3_5_text", "model.", "model.language_model."),
        ("qwen3_5", "model.language_model.", "model.language_model."),
        ("qwen3_5", "model.language_model.", "model."),
    ],
)
@pytest.mark.parametrize("keeps_tower", [False, True])
def test_a_text_only_export_has_either_prefix_and_either_config(
    tiny, tmp_path, caplog, family, old_prefix, new_prefix, keeps_tower
):
    tensors = {
        name.replace(old_prefix, new_prefix): tensor
        for name, tensor in read_tensors(tiny(family)).items()
        if ".visual." not in name
    }
    if keeps_tower:
        tensors["model.visual.pos_embed.weight"] = torch.ones(36, 64)
    write_copy(tiny(family), tensors, tmp_path)
    edit_json(tmp_path / "config.json", dict(architectures=["Qwen3_5ForCausalLM"]))

    llm = plain_llm(tmp_path)
    assert reply(llm) == reply(plain_llm(tiny(family)))
    assert not caplog.records  # The tower and mtp.* are skipped without a warning.
    with pytest.raises(ValueError, match="this model takes only text"):
        llm.chat(turn("Hi", PICTURES[:1]))


def test_an_export_that_dropped_the_tower_but_kept_its_architecture(tiny, tmp_path):
    source = tiny("qwen3_5")
    tensors = {name: each for name, each in read_tensors(source).items() if ".visual." not in name}
    write_copy(source, tensors, tmp_path)
    edit_json(tmp_path / "config.json", dict(vision_config=ABSENT))
    for processor_file in tmp_path.glob("*processor_config.json"):
        processor_file.unlink()

    with pytest.raises(ValueError, match=r"lacks the tensor model\.visual\..*language_model_only"):
        plain_llm(tmp_path)
    assert reply(plain_llm(tmp_path, language_model_only=True)) == reply(plain_llm(source))


@pytest.mark.parametrize("repeats", [1, 2, 3])
def test_a_fine_tune_whose_prefixes_transformers_nested(tiny, tmp_path, caplog, repeats):
    def nested(name):
        name = name.replace("language_model.", "language_model." * repeats)
        return name.replace("model.visual.", "model.language_model.visual.")

    source = tiny("qwen3_5")
    tensors = {nested(name): tensor for name, tensor in read_tensors(source).items()}
    write_copy(source, tensors, tmp_path)
    assert reply(plain_llm(tmp_path), PICTURES[:1]) == reply(plain_llm(source), PICTURES[:1])
    assert not caplog.records


@pytest.mark.parametrize(
    ("interval", "attention_layers"), [(ABSENT, [3, 7]), (3, [2, 5, 8]), (1, list(range(9)))]
)
def test_without_layer_types_the_interval_places_attention(
    tiny, tmp_path, interval, attention_layers
):
    changes = dict(num_hidden_layers=9, layer_types=ABSENT, full_attention_interval=interval)
    layers = edited_config(tiny("qwen3_5_text"), tmp_path, **changes).layers
    is_attention = [layer.mixer == "attention" for layer in layers]
    assert is_attention == [index in attention_layers for index in range(9)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(layer_types=["linear_attention"] * 4), "layer_types gives full_attention to none"),
        (dict(layer_types=None, full_attention_interval=5), "full_attention_interval gives"),
        (dict(layer_types=None, full_attention_interval=0), "full_attention_interval must"),
        (dict(layer_types=["sliding_attention"] * 4), "layer_types: .*sliding_attention"),
        (dict(output_gate_type="sigmoid"), 'output_gate_type is "sigmoid"'),
        (dict(linear_num_value_heads=7), r"linear_num_value_heads \(7\) is no multiple"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_key(tiny, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        edited_config(tiny("qwen3_5_text"), tmp_path, **changes)


@pytest.mark.parametrize(
    ("family", "stored_dtype"),
    [("qwen3_5_text", torch.float32), ("qwen3_5_moe_text", torch.bfloat16)],
)
def test_the_decay_and_the_norm_lose_no_bit_in_a_16_bit_model(tiny, family, stored_dtype):
    stored = read_tensors(tiny(family))
    weights = loaded_layer(tiny(family), TPInfo()).weights
    for name, loaded in [("A_log", weights.a_log), ("norm.weight", weights.norm)]:
        assert stored[f"{LAYER}.{name}"].dtype == stored_dtype
        assert torch.equal(loaded.double(), stored[f"{LAYER}.{name}"].double())


@pytest.mark.parametrize("tp_size", [2, 4])
def test_ranks_split_q_k_and_v_separately(tiny, tp_size):
    """Two ranks pad the three key heads, and one of four ranks has only padding."""
    stored = read_tensors(tiny("qwen3_5_text"))
    layers = [loaded_layer(tiny("qwen3_5_text"), TPInfo(rank, tp_size)) for rank in range(tp_size)]
    spec = layers[0].spec
    sizes = [spec.key_size, spec.key_size, spec.output_size]
    shards = {
        "conv1d": [layer.weights.conv for layer in layers],
        "in_proj_qkv": [layer.in_projections.in_proj.product.weight for layer in layers],
    }
    for name, weights in shards.items():
        runs = zip(*(weight[: spec.channels].split(sizes) for weight in weights), strict=True)
        joined = torch.cat([shard for run in runs for shard in run])
        without_padding = joined[joined.any(dim=1)]
        assert torch.equal(without_padding, stored[f"{LAYER}.{name}.weight"].flatten(1))


def input_products(folder, **settings):
    """Returns the ops that compute Gated DeltaNet's inputs on an H100, by their role."""
    ops_by_role = {}
    for use in setup_for(folder, dtype="bfloat16", **settings).requirements.op_uses:
        if use.role in ("qkvz and ba", "qkvz", "ba"):
            ops_by_role.setdefault(use.role, set()).add(use.op.name)
    return ops_by_role


def test_b_and_a_join_the_other_projections_if_they_have_their_format(tiny, quantized, tmp_path):
    folder = tiny("qwen3_5_text", hidden_size=256)
    fp8_ops = {"quantized_linear", "w8a8_linear"}
    assert input_products(folder) == {"qkvz and ba": {"linear"}}
    all_in_fp8 = weightless(folder, tmp_path, CONFIGS["ct_fp8"])
    assert input_products(all_in_fp8) == {"qkvz and ba": fp8_ops}
    published = quantized(Recipe("qwen3_5_text", dict(hidden_size=256), published_fp8))
    assert input_products(published.folder) == {"qkvz": fp8_ops | {"quantize"}, "ba": {"linear"}}


@pytest.mark.parametrize("setting", ONLINE_SCHEMES)
def test_the_quantization_setting_leaves_b_and_a_in_16_bits(tiny, setting):
    products = input_products(tiny("qwen3_5_text", hidden_size=256), quantization=setting)
    assert "quantized_linear" in products["qkvz"]
    assert products["ba"] == {"linear"}


def test_dummy_norms_multiply_by_one(tiny):
    builder = Builder(torch.float32, 16, CPU)
    Decoder(builder, config_of(tiny("qwen3_5_text")))
    load_dummy(builder.params, CPU)
    norms = {name: param for name, param in builder.params.items() if "norm" in name}
    assert len(norms) == 14
    for name, param in norms.items():
        is_unit_offset = ".linear_attn." not in name
        assert param.destination.unique().tolist() == [0 if is_unit_offset else 1], name


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_dummy_weights_give_finite_logprobs(tiny, family):
    _, logprobs = reply(plain_llm(tiny(family), load_format="dummy"))
    assert torch.tensor(logprobs).isfinite().all()
