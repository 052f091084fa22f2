"""What is particular to gpt-oss. The tests that run on every family cover the rest."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.cases import sampled
from tests.support.described import GIB, H100, card, setup_for, without
from tests.support.engines import (
    TEXTS,
    assert_drained,
    assert_same,
    engine_of,
    greedy,
    small_llm,
    turn,
)
from tests.support.kernels import DEVICE, device_for
from tests.support.memory import PeakBytes
from tests.support.oracle import Oracle
from tests.support.ranks import split_llm
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.layout import Layout
from turnout.distributed.group import Group
from turnout.engine.startup.loading import find_weights, load_weights
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.model_setup import ModelSetup
from turnout.ops.mxfp4_moe import hopper
from turnout.ops.mxfp4_moe.op import MXFP4_MOE
from turnout.ops.rope.frequencies import yarn_limits

SCALES = "model.layers.2.mlp.experts.down_proj_scales"
SHALLOW = dict(
    num_hidden_layers=2, layer_types=None, num_experts_per_tok=2
)  # the interpreter is slow
PROVIDERS = ["reference", "numba", "triton", "triton_hopper"]


def through(provider):
    kernels = f"mxfp4_moe={provider},attention=triton" if "triton" in provider else provider
    return dict(kernels=kernels, device=device_for(provider).torch)


def experts_provider(plan):
    (choice,) = (each for each in plan.choices if each.kernel.op is MXFP4_MOE)
    return choice.kernel.provider


def edited(source, folder, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | config)
    )
    return folder


def with_one_scale(source, folder, scale):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    shard = (
        folder
        / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][SCALES]
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    tensors[SCALES][:, 7, 1] = scale
    save_file(tensors, shard, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def published(tiny, tmp_path_factory):
    """Configs with the sizes of the published models."""

    def config(layers, experts):
        sizes = dict(
            vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_attention_heads=64
        )
        sizes |= dict(
            num_key_value_heads=8,
            sliding_window=128,
            max_position_embeddings=131072,
            layer_types=None,
        )
        folder = tmp_path_factory.mktemp("published")
        return edited(
            tiny("gpt_oss"), folder, num_hidden_layers=layers, num_local_experts=experts, **sizes
        )

    return {"20b": config(24, 32), "120b": config(36, 128)}


@pytest.mark.parametrize("provider", sampled(PROVIDERS, "reference", "numba", "triton"))
def test_a_prompt_of_several_windows_through_each_provider(tiny, provider):
    interpreted = "triton" in provider and DEVICE.platform.kind == "cpu"
    folder, texts, count = (
        (tiny("gpt_oss", **SHALLOW), TEXTS[:1], 2) if interpreted else (tiny("gpt_oss"), TEXTS, 24)
    )
    llm, oracle = small_llm(folder, block_size=4, **through(provider)), Oracle(folder)
    assert experts_provider(llm._engine.setup.plan) == provider
    outputs = llm.chat([turn(text) for text in texts], greedy(count))
    assert len(outputs[0].prompt_token_ids) > 4 * 8
    for output, text in zip(outputs, texts, strict=True):
        assert_same(output, oracle.greedy(text, count=count))


def test_the_cpu_s_default_of_16_bit_weights_loses_nothing(tiny):
    llm = small_llm(tiny("gpt_oss"), dtype="auto", device="cpu")
    assert (
        llm._engine.setup.requirements.params["lm_head.weight"].destination.dtype == torch.bfloat16
    )
    assert_same(llm.chat(turn(TEXTS[2]), greedy(16))[0], Oracle(tiny("gpt_oss")).greedy(TEXTS[2]))


@pytest.mark.gpu
def test_what_a_card_without_bfloat16_would_run(tiny, monkeypatch):
    older = replace(card("sm_75", 16, 65536), backend="cuda")
    monkeypatch.setattr("turnout.distributed.devices.detect", lambda *_: older)
    llm = small_llm(tiny("gpt_oss"), dtype="auto")
    assert experts_provider(llm._engine.setup.plan) == "triton"
    assert_same(llm.chat(turn(TEXTS[2]), greedy(16))[0], Oracle(tiny("gpt_oss")).greedy(TEXTS[2]))


def test_sliding_layers_give_their_old_blocks_back_and_never_read_them(tiny, monkeypatch):
    """The cache holds little more than the full layers' 138 tokens. Free blocks hold NaN."""
    block_bytes = 2 * 2 * 2 * 4 * 64 * 4  # two layers' keys and values
    settings = dict(
        block_size=4,
        max_num_batched_tokens=8,
        kv_cache_memory_bytes=42 * block_bytes,
        max_model_len=140,
    )
    llm = small_llm(
        tiny("gpt_oss"), enable_prefix_caching=False, async_scheduling=False, **settings
    )
    engine = engine_of(llm)
    caches, step, pool = engine.runner.kv_caches, engine.step, engine.scheduler.kv_cache.pool

    @torch.inference_mode()
    def poisoning_step():
        for cache in caches:
            cache.keys[pool._empty_blocks] = cache.values[pool._empty_blocks] = torch.nan
        return step()

    monkeypatch.setattr(engine, "step", poisoning_step)
    (output,) = llm.chat(turn(TEXTS[2]), greedy(30))
    assert 2 * (len(output.prompt_token_ids) + 30) > 1.5 * pool.num_usable_blocks * 4
    assert_same(output, Oracle(tiny("gpt_oss")).greedy(TEXTS[2], count=30))
    assert_drained(llm)


def test_the_published_rope_settings_are_not_rounded(tiny, tmp_path):
    yarn = dict(rope_type="yarn", factor=32.0, beta_fast=32.0, beta_slow=1.0, truncate=False)
    folder = edited(
        tiny("gpt_oss"),
        tmp_path,
        rope_theta=150000,
        rope_scaling=dict(yarn, original_max_position_embeddings=4096),
    )
    frequencies = setup_for(folder).model_config.rope.frequencies
    assert (*yarn_limits(frequencies, 64), frequencies.amplitude) == pytest.approx(
        (8.0928, 17.3980, 1.3466), abs=1e-4
    )


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_every_card_gets_a_whole_plan_with_no_flags(published, arch):
    platform = card(arch, 24)
    made = setup_for(published["20b"], platform)
    assert experts_provider(made.plan) == ("triton_hopper" if arch == "sm_90" else "triton")
    assert not made.plan.uncapturable
    assert [layer.window for layer in made.model_config.layers] == [128, None] * 12
    assert (made.dtype == torch.float32) == (arch == "sm_75")  # float16 would overflow
    assert made.requirements.weight_bytes == pytest.approx(
        13.76e9, rel=0.005
    )  # the checkpoint's size
    assert plan_memory(made, 23 * GIB).cache_length > 100000

    bare = setup_for(published["20b"], without(platform, "triton"))
    (choice,) = (each for each in bare.plan.choices if each.kernel.op is MXFP4_MOE)
    assert (choice.kernel.provider, bare.requirements.weight_bytes) == (
        "reference",
        made.requirements.weight_bytes,
    )
    assert dict(choice.rejected)["triton"] == "needs triton>=3.6, which is not installed"


def test_banning_triton_bans_the_hopper_kernel_too(published):
    assert experts_provider(setup_for(published["20b"], kernels="-triton").plan) == "reference"
    assert experts_provider(setup_for(published["20b"], kernels="-triton_hopper").plan) == "triton"
    assert (
        experts_provider(setup_for(published["20b"], kernels="-mxfp4_moe.triton").plan)
        == "triton_hopper"
    )


@pytest.mark.parametrize(
    ("name", "platform"),
    [("20b", card("sm_89", 15.6)), ("20b", card("sm_75", 14.6)), ("120b", card("sm_90", 79.2))],
)
def test_it_fits_the_cards_that_it_was_made_for(published, name, platform):
    limits = plan_memory(setup_for(published[name], platform), platform.memory - GIB // 4)
    assert limits.cache_length >= 4096
    assert any("memory is tight" in each for each in limits.warnings) == (name == "20b")


def test_a_context_that_the_user_asks_for_comes_before_the_size_of_a_batch(published):
    def context(**settings):
        return plan_memory(
            setup_for(published["20b"], card("sm_89", 15.6), **settings), int(15.35 * GIB)
        ).cache_length

    assert (
        context() < context(max_model_len=32768) == 32768 < context(max_model_len=131072) < 131072
    )


def test_keys_that_a_config_leaves_out_mean_what_they_do_to_transformers(tiny, tmp_path):
    config = json.loads((tiny("gpt_oss") / "config.json").read_text())
    absent = [
        "rope_theta",
        "rope_scaling",
        "sliding_window",
        "layer_types",
        "head_dim",
        "attention_bias",
        "swiglu_limit",
    ]
    folder = shutil.copytree(tiny("gpt_oss"), tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config if key not in absent})
    )
    text = TEXTS[2] * 2  # longer than the window
    assert_same(
        small_llm(folder).chat(turn(text), greedy(4))[0], Oracle(folder).greedy(text, count=4)
    )


def test_starting_leaves_pytorch_s_random_numbers_alone(tiny):
    expected = torch.rand(4, device=DEVICE.torch)
    torch.manual_seed(0)
    small_llm(tiny("gpt_oss"))
    assert torch.equal(torch.rand(4, device=DEVICE.torch), expected)


def test_pytorch_s_default_dtype_changes_nothing(tiny):
    expected = Oracle(tiny("gpt_oss")).greedy(TEXTS[0], count=4)
    torch.set_default_dtype(torch.bfloat16)
    try:
        outputs = [
            small_llm(tiny("gpt_oss"), kernels=each).chat(turn(TEXTS[0]), greedy(4))
            for each in ("", "reference")
        ]
    finally:
        torch.set_default_dtype(torch.float32)
    for (output,) in outputs:
        assert_same(output, expected)


def test_what_the_user_has_set_does_not_give_way(published):
    t4 = card("sm_75", 14.6)
    for settings in (dict(gpu_memory_utilization=0.9), dict(max_num_seqs=256)):
        with pytest.raises(ValueError, match="does not fit"):
            plan_memory(setup_for(published["20b"], t4, **settings), t4.memory - GIB // 4)


def test_vllm_s_quantization_argument_must_agree_with_the_checkpoint(tiny):
    assert (
        setup_for(tiny("gpt_oss"), quantization="mxfp4").plan.key
        == setup_for(tiny("gpt_oss")).plan.key
    )
    with pytest.raises(ValueError, match=r"quantization is mxfp4, but .* is not stored that way"):
        setup_for(tiny("llama"), quantization="mxfp4")


def test_float16_is_warned_against(published, caplog):
    assert setup_for(published["20b"], H100, dtype="float16").dtype == torch.float16
    assert "can overflow float16" in caplog.text


@pytest.mark.parametrize("provider", PROVIDERS)
def test_experts_stay_packed_while_they_load(tiny, provider):
    folder, device = (
        tiny("gpt_oss", num_local_experts=32, intermediate_size=512),
        device_for(provider),
    )
    made = setup_for(
        folder, device.platform, kernels=through(provider)["kernels"], dtype="bfloat16"
    )
    tensors = {
        name: tensor for path in find_weights(made) for name, tensor in load_file(path).items()
    }
    experts, everything = (
        sum(each.nbytes for name, each in tensors.items() if part in name)
        for part in ("experts", "")
    )
    with PeakBytes() as counted:
        load_weights(made, find_weights(made), device, Group(), lambda done: None)
    assert everything <= counted.peak <= everything + 0.1 * experts


def test_a_scale_that_is_nan_is_refused_by_name(tiny, tmp_path):
    with pytest.raises(ValueError, match=f"tensor {SCALES} is damaged: it holds the scale 255"):
        small_llm(with_one_scale(tiny("gpt_oss"), tmp_path, 255))


@pytest.mark.parametrize("scale", [3, 145])
def test_the_hopper_layout_gives_way_to_one_that_holds_the_scales(
    tiny, tmp_path, monkeypatch, caplog, scale
):
    device_for("triton_hopper")
    folder = with_one_scale(tiny("gpt_oss"), tmp_path, scale)
    with pytest.raises(
        ValueError, match=f"triton_hopper is not possible .* cannot represent {SCALES[:-7]}"
    ):
        small_llm(folder, **through("triton_hopper"))

    # With no GPU, the interpreter stands in for one.
    unsupported = Kernel.unsupported

    def as_if_forced(kernel, spec, platform, forced=False):
        return unsupported(kernel, spec, platform, forced=kernel is hopper.KERNEL)

    monkeypatch.setattr(Kernel, "unsupported", as_if_forced)
    # The next layout pads the weights, as FlashInfer's does.
    padding = {Layout(name="padded", arrange=None): 1 << 30}
    monkeypatch.setattr(
        ModelSetup, "padding", property(lambda setup: padding if setup.plan.refused_layouts else {})
    )
    llm = small_llm(folder)
    assert llm._engine.memory.summary.startswith("1.0 GiB of weights")
    assert experts_provider(llm._engine.setup.plan) == (
        "numba" if DEVICE.platform.kind == "cpu" else "triton"
    )
    assert (
        f"the Hopper layout cannot represent {SCALES[:-7]}: its scales lie outside" in caplog.text
    )
    assert_same(llm.chat(turn(TEXTS[0]), greedy(8))[0], Oracle(folder).greedy(TEXTS[0], count=8))


@pytest.mark.gpu
def test_a_scale_that_one_rank_holds_takes_the_layout_from_both(tiny, tmp_path, caplog):
    device_for("triton_hopper")
    llm = split_llm(folder := with_one_scale(tiny("gpt_oss"), tmp_path, 3))
    assert experts_provider(llm._engine.setup.plan) == "triton"
    assert "loading again for a slower kernel: the Hopper layout cannot represent" in caplog.text
    assert_same(llm.chat(turn(TEXTS[0]), greedy(8))[0], Oracle(folder).greedy(TEXTS[0], count=8))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            dict(quantization_config={"quant_method": "bitsandbytes"}),
            "quantization bitsandbytes is not supported",
        ),
        (dict(intermediate_size=100), "blocks of 32 weights, but intermediate_size is 100"),
        (dict(num_experts_per_tok=9), "num_experts_per_tok must be an integer from 1 to 8"),
        (dict(num_local_experts=7), r"has shape \[8, .*the config implies \[7, "),
    ],
)
def test_other_forms_of_the_checkpoint_are_refused_with_the_cause(tiny, tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        small_llm(edited(tiny("gpt_oss"), tmp_path, **config))


def test_dummy_experts_use_every_code_and_two_scales(tiny):
    made = setup_for(tiny("gpt_oss"), DEVICE.platform, load_format="dummy", kernels="reference")
    _, down = (
        load_weights(made, [], DEVICE, Group(), lambda done: None)
        .decoder.layers[0]
        .mlp.experts.projections.values()
    )
    assert down.scales.unique().tolist() == [118, 119]
    assert all(len(each.unique()) == 256 for each in down.blocks.view(-1, 8).T)
