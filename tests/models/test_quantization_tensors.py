"""A quantized checkpoint's tensors: how they overrule its config, and which are refused."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support.described import setup_for
from tests.support.engines import greedy, logprobs_of, small_llm
from tests.support.quantization_configs import CONFIGS, products_by_role, weightless
from tests.support.quantized.formats import FORMATS, RAGGED, Recipe, preset
from tests.support.quantized.layers import read_config, read_tensors
from tests.support.tiny import write_json
from turnout.checkpoint.files import ModelFiles
from turnout.models.loader import sample_checkpoint

LAYER = "model.layers.0.self_attn.k_proj"


@pytest.fixture
def edited(quantized, tmp_path):
    """Returns a copy of a format's checkpoint, with changes to its config and to LAYER's tensors.

    Each of those is a function of the old tensor, and None removes it.
    """

    def copy(name, config=None, **changes):
        source = quantized(FORMATS[name]).folder
        folder = weightless(
            source, tmp_path, read_config(source)["quantization_config"] | (config or {})
        )
        tensors = read_tensors(source)
        for own_name, change in changes.items():
            old = tensors.pop(f"{LAYER}.{own_name}", None)
            if change:
                tensors[f"{LAYER}.{own_name}"] = change(old).contiguous()
        save_file(tensors, folder / "model.safetensors")
        return folder

    return copy


def start(folder, **settings):
    return small_llm(folder, kernels="reference", enforce_eager=True, **settings)


def reply(folder, **settings):
    (output,) = start(folder, **settings).generate("Hi", greedy(3))
    return logprobs_of(output.outputs[0])


def assert_refused(folder, message):
    with pytest.raises(ValueError, match=re.escape(message)) as refusal:
        start(folder)
    assert "\n" not in str(refusal.value)


def with_last(value):
    """Returns a function that sets a tensor's last value."""

    def change(tensor):
        values = tensor.to(torch.float64, copy=True)
        values.view(-1)[-1] = value
        return values.to(tensor.dtype)

    return change


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("fp8_block", "weight", torch.nan),
        ("fp8_block", "weight", -torch.nan),
        ("fp8_block", "weight_scale_inv", torch.inf),
        ("fp8_tensor", "weight_scale", torch.nan),
        ("fp8_tensor", "input_scale", torch.nan),
        ("ct_w8a8", "weight_scale", -torch.inf),
        ("ct_w4a16", "weight_scale", torch.nan),
        ("ct_nvfp4", "weight_scale", torch.nan),
        ("ct_nvfp4", "weight_global_scale", torch.inf),
        ("ct_nvfp4", "weight_global_scale", 0),
        ("ct_nvfp4", "input_global_scale", torch.nan),
        ("modelopt_nvfp4", "weight_scale_2", torch.nan),
        ("awq", "scales", torch.inf),
        ("gptq", "scales", torch.nan),
    ],
)
def test_a_value_that_is_not_finite(edited, name, tensor, value):
    assert_refused(edited(name, **{tensor: with_last(value)}), f"{LAYER}.{tensor} is damaged")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fp8_block", "weight"),
        ("fp8_block", "weight_scale_inv"),
        ("ct_fp8_static", "input_scale"),
        ("ct_w4a16", "weight_packed"),
        ("ct_w4a16_asymmetric", "weight_zero_point"),
        ("ct_nvfp4", "weight_global_scale"),
        ("modelopt_fp8", "weight_scale"),
        ("awq", "qzeros"),
        ("gptq", "scales"),
    ],
)
def test_a_missing_or_misshapen_tensor(edited, name, tensor):
    assert_refused(edited(name, **{tensor: None}), f"lacks the tensor {LAYER}.{tensor}")
    doubled = edited(name, **{tensor: lambda old: torch.stack([old, old])})
    assert_refused(doubled, f"tensor {LAYER}.{tensor} has shape [2")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "fp8_block",
            dict(weight=torch.Tensor.bfloat16),
            "weight is BF16; the config implies F8_E4M3",
        ),
        ("ct_w8a8", dict(weight=lambda old: old.view(torch.uint8)), "weight is U8; the config"),
        ("ct_w4a16", dict(weight_shape=lambda old: old + 1), "weight_shape is [65, 161]; the"),
        ("ct_w4a16", dict(weight_g_idx=lambda old: torch.arange(160)), "weight_g_idx, which the"),
        (
            "ct_w8a8",
            dict(weight_zero_point=lambda old: torch.ones(64, 1, dtype=torch.int8)),
            "weight_zero_point is not all zeros; the config implies symmetric weights",
        ),
        ("gptq", dict(qzeros=with_last(0)), "qzeros has zero points other than 8; the config"),
        ("gptq", dict(g_idx=with_last(1)), "g_idx reorders the groups; the config implies no"),
    ],
)
def test_a_tensor_that_disagrees_with_the_config(edited, name, changes, message):
    assert_refused(edited(name, **changes), f"{LAYER}.{message}")


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("fp8_block", dict(weight_block_size=[64, 64]), r"weight_scale_inv has shape \[\d, \d\]"),
        (
            "awq",
            dict(group_size=64),
            r"(qzeros|scales) has shape \[1, \d+\]; the config implies \[2",
        ),
        ("awq", dict(zero_point=False), "qzeros has zero points other than 8"),
        ("awq", CONFIGS["gptq"] | dict(version=None), "qweight has shape"),
        ("ct_w4a16_asymmetric", CONFIGS["ct_w4a16"], "weight_zero_point is I32"),
        ("ct_w8a8", CONFIGS["ct_fp8"], "weight is I8; the config implies F8_E4M3"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors(edited, name, config, message):
    with pytest.raises(ValueError, match=rf"tensor model\.layers\.0\.[\w.]+\.{message}"):
        start(edited(name, config))


def test_a_config_and_tensors_of_which_only_one_is_quantized(tiny, quantized, tmp_path):
    for source, config, message in [
        (tiny("qwen3"), CONFIGS["fp8_block"], "weight is BF16; the config implies F8_E4M3"),
        (tiny("qwen3"), CONFIGS["awq"], "lacks the tensor model.layers.0.self_attn.q_proj.qweight"),
        (
            quantized(FORMATS["fp8_block"]).folder,
            None,
            "weight is F8_E4M3; the config implies BF16",
        ),
    ]:
        folder = weightless(source, tmp_path, config)
        save_file(read_tensors(source), folder / "model.safetensors")
        assert_refused(folder, message)


def test_tensors_that_change_nothing_are_accepted_silently(edited, caplog):
    expected = reply(edited("ct_w8a8"))
    folder = edited(
        "ct_w8a8",
        weight_zero_point=lambda old: torch.zeros(64, 1, dtype=torch.int8),
        k_scale=lambda old: torch.tensor(torch.nan),  # for a KV cache of 8 bits
    )
    assert reply(folder) == expected
    assert not caplog.records


def test_gptq_v2_stores_its_zero_points_without_the_offset(edited):
    """GPTQModel subtracts it from whole words, where each zero point of 0 borrows from the next."""
    tensors = read_tensors(edited("gptq_asymmetric"))

    def reply_of(checkpoint_format, offset):
        folder = edited("gptq_asymmetric", dict(checkpoint_format=checkpoint_format))
        words = {name: tensors[name] for name in tensors if name.endswith("qzeros")}
        changed = {name: (words[name] & 0x0FF00FF0) - offset for name in words}
        save_file(tensors | changed, folder / "model.safetensors")
        return reply(folder)

    assert reply_of("gptq", 0x11111111) == reply_of("gptq_v2", 0)


def test_symmetric_gptq_may_leave_out_the_offset_without_saying_so(edited):
    """Qwen3.5's GPTQ checkpoints do."""
    expected = reply(edited("gptq"))
    assert reply(edited("gptq", qzeros=lambda old: old + 0x11111111)) == expected


@pytest.mark.parametrize("is_downloaded", [True, False])
def test_a_16_bit_checkpoint_that_kept_a_quantizer_s_file(
    tiny, tmp_path, monkeypatch, is_downloaded
):
    source = tiny("qwen3", **RAGGED)
    folder = weightless(source, tmp_path, None)
    save_file(read_tensors(source), folder / "model.safetensors")
    stale = dict(quant_algo="FP8", kv_cache_quant_algo="FP8")
    write_json(folder / "hf_quant_config.json", dict(quantization=stale))
    if not is_downloaded:
        monkeypatch.setattr(ModelFiles, "local_weights", lambda files: [])
    assert reply(folder) == reply(source)
    assert reply(folder, quantization="fp8") == reply(source, quantization="fp8") != reply(source)


@pytest.mark.parametrize(
    ("changes", "setting", "refusal"),
    [(dict(desc_act=True), None, "desc_act is true"), ({}, "int8", "is already quantized")],
)
def test_a_quantizer_s_file_is_grounds_for_refusal_only_beside_codes(
    tiny, quantized, tmp_path, changes, setting, refusal
):
    source = tiny("qwen3", **RAGGED)
    folder = weightless(source, tmp_path, None)
    write_json(folder / "quantize_config.json", dict(bits=4, group_size=128) | changes)
    save_file(read_tensors(source), folder / "model.safetensors")
    assert reply(folder, quantization=setting) == reply(source, quantization=setting)

    save_file(read_tensors(quantized(FORMATS["gptq"]).folder), folder / "model.safetensors")
    with pytest.raises(ValueError, match=refusal):
        setup_for(folder, quantization=setting)


def test_a_quantized_head_is_used_although_the_config_ties_it(quantized, tmp_path):
    source = quantized(Recipe("qwen3", RAGGED, preset("W4A16", ignore=()))).folder
    config = read_config(source)["quantization_config"]
    folder = weightless(source, tmp_path, config, tie_word_embeddings=True)
    save_file(read_tensors(source), folder / "model.safetensors")
    assert reply(folder) == reply(source)


@pytest.fixture
def mispredicted(edited):
    """A checkpoint whose config leaves its MLP in 16 bits, and whose k_proj has float32 scales."""
    return edited("fp8_block", dict(ignored_layers=["mlp"]), weight_scale_inv=torch.Tensor.float)


def test_local_files_are_read_before_the_plan_is_made(mispredicted):
    predicted = products_by_role(setup_for(mispredicted, load_format="dummy"))
    assert (predicted["qkv"].scale_dtype, "down" in predicted) == (torch.bfloat16, False)
    stored = products_by_role(setup_for(mispredicted))
    assert (stored["qkv"].scale_dtype, "down" in stored) == (torch.float32, True)


def test_a_download_is_planned_again_and_fits_a_saved_plan(mispredicted, turnout, monkeypatch):
    settings = ["--dtype", "float32", "--kernels", "reference", "--no-trial", "--json"]
    _, plan, _ = turnout("explain", mispredicted, *settings)
    (mispredicted / "plan.json").write_text(plan)
    local = start(mispredicted)._engine

    monkeypatch.setattr(ModelFiles, "local_weights", lambda files: [])
    for options in ({}, dict(plan=mispredicted / "plan.json")):
        downloaded = start(mispredicted, **options)._engine
        assert downloaded.setup.requirements.op_uses == local.setup.requirements.op_uses
        assert downloaded.memory == local.memory


def test_a_sample_tells_checkpoints_apart_by_their_scales(edited):
    def sample(folder):
        setup = setup_for(folder)
        params = setup.requirements.params
        return sample_checkpoint(setup.files.weights(), params, setup.model_config.family)

    assert sample(edited("modelopt_fp8")) != sample(
        edited("modelopt_fp8", weight_scale=with_last(2))
    )
