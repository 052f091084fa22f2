"""Loading experts: their layouts, formats and shards, dummy weights, and what is refused."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.support.described import GIB, H100, setup_for
from tests.support.kernels import DEVICE
from tests.support.memory import PeakBytes
from tests.support.quantization_configs import CONFIGS, weightless
from tests.support.quantized.experts import RECORDED_EXPERTS, block_fp8_recipe
from tests.support.quantized.formats import UNQUANTIZED, Recipe, compressed_tensors, preset
from tests.support.quantized.layers import read_tensors, write_copy
from tests.support.tiny_experts import LAYOUTS
from turnout.checkpoint.files import ModelFiles
from turnout.config.engine import EngineConfig
from turnout.distributed.group import Group
from turnout.distributed.rank_info import RankInfo
from turnout.engine.startup.loading import find_weights, load_weights
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.model_setup import make_setup, setup_as_json
from turnout.layers.quantization.online import ONLINE_SCHEMES
from turnout.layers.stored import LazyTensor, StoredModule
from turnout.ops.moe.format import dequantize
from turnout.ops.quantized_linear.format import dequantize as dequantize_linear

EXPERTS = "model.layers.0.mlp.experts"
# Four ranks can split the heads. The experts' 224 units are seven groups of 32, and no whole block.
ONE_LAYER = dict(num_hidden_layers=1, num_attention_heads=4, moe_intermediate_size=224)
MIXED_SCALES = {
    r"re:.*\.gate_proj": "FP8_BLOCK",
    r"re:.*\.up_proj": "FP8",
    r"re:.*\.down_proj": "FP8_DYNAMIC",
}
PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM", "NVFP4"]
FORMATS = {
    **{
        f"fp8_block-{layout}": block_fp8_recipe("qwen3_moe", **ONE_LAYER, experts_layout=layout)
        for layout in LAYOUTS
    },
    **{f"ct_{name}": Recipe("qwen3_moe", ONE_LAYER, preset(name)) for name in PRESETS},
    **RECORDED_EXPERTS,
    "other scales in each projection": Recipe(
        "qwen3_moe", ONE_LAYER, lambda source: compressed_tensors(source, MIXED_SCALES)
    ),
    # The library takes the stacks for no linear layers, and its config does not say so.
    "only the attention": Recipe(
        "qwen3_moe", ONE_LAYER | dict(experts_layout="stacked"), preset("W4A16")
    ),
    "a shared expert, and quantized routers": Recipe(
        "qwen3_5_moe_text",
        dict(num_hidden_layers=1, num_attention_heads=4, experts_layout="separate"),
        preset("FP8_DYNAMIC", ignore=["lm_head", "re:mtp"]),
    ),
}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """Makes a tiny layer's experts take several runs, and each expert several chunks of rows."""
    monkeypatch.setattr("turnout.layers.moe.param._RUN_VALUES", 150_000)
    monkeypatch.setattr("turnout.layers.quantization.param.CHUNK_VALUES", 1)


def load_block(folder, rank=0, world_size=1, **settings):
    """Loads one rank in this process, and returns its first layer's mixture of experts."""
    group = Group()  # whose all-reduce does nothing
    group.rank_info = replace(RankInfo.driver(world_size), rank=rank)
    settings = dict(dtype="float32", kernels="reference", device=str(DEVICE.torch)) | settings
    config = EngineConfig.from_arguments(folder, tensor_parallel_size=world_size, **settings)
    setup = make_setup(config, DEVICE.platform, group.rank_info)
    files = find_weights(setup)
    model = load_weights(setup.with_headers(files), files, DEVICE, group, lambda done: None)
    return model.decoder.layers[0].mlp


@torch.inference_mode()
def block_output(folder, world_size=1, **settings):
    """Returns the sum of the ranks' results, for enough tokens to reach every expert."""
    blocks = [load_block(folder, rank, world_size, **settings) for rank in range(world_size)]
    assert len({block.experts.spec for block in blocks}) == 1
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(40, blocks[0].experts.spec.hidden, generator=rng).to(DEVICE.torch)
    return sum(block(x) for block in blocks)


def assert_alike(output, expected):
    assert (output - expected).abs().max() < 1e-5 * expected.abs().max()


def dequantized_experts(block):
    """Returns the float32 gate_up and down weights of a block's experts."""
    spec = block.experts.spec
    return [
        torch.stack(
            [dequantize(weights, spec.weight_type, spec.group_size, e) for e in range(spec.experts)]
        ).cpu()
        for weights in block.experts.projections.values()
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "inner_size", [224, 80, 160], ids=["distinct", "square gate_up", "square down"]
)
def test_each_layout_is_found_by_its_names_and_shapes(tiny, layout, inner_size):
    sizes = ONE_LAYER | dict(moe_intermediate_size=inner_size)
    stored = read_tensors(tiny("qwen3_moe", **sizes, experts_layout="stacked"))
    folder = tiny("qwen3_moe", **sizes, experts_layout=layout)
    gate_up, down = dequantized_experts(load_block(folder))
    assert torch.equal(gate_up, stored[f"{EXPERTS}.gate_up_proj"].float())
    assert torch.equal(down, stored[f"{EXPERTS}.down_proj"].float())
    assert_alike(block_output(folder, world_size=4), block_output(folder))


def test_the_layout_is_found_after_a_download(tiny, monkeypatch):
    folder = tiny("qwen3_moe", **ONE_LAYER, experts_layout="transposed")
    expected = block_output(folder)
    monkeypatch.setattr(ModelFiles, "local_weights", lambda files: [])
    assert torch.equal(block_output(folder), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_the_shards_of_each_format_add_up_to_the_dequantized_layer(quantized, name):
    checkpoint = quantized(FORMATS[name])
    is_quantized = load_block(checkpoint.folder).experts.spec.weight_type is not None
    assert is_quantized == (name != "only the attention")
    expected = block_output(checkpoint.dequantized)
    for world_size in (1, 2) if name in RECORDED_EXPERTS else (1, 4):
        assert_alike(block_output(checkpoint.folder, world_size), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("setting", ["fp8", "fp8_per_channel", "fp8_per_block", "int8"])
def test_the_setting_quantizes_each_expert_as_it_does_a_linear_layer(tiny, setting, layout):
    folder = tiny("qwen3_moe", **ONE_LAYER, experts_layout=layout)
    block = load_block(folder, quantization=setting)
    assert block.router.product.weight.dtype == torch.float32

    scheme = ONLINE_SCHEMES[setting]

    def quantize(weight):
        stored = StoredModule({"weight": LazyTensor("", weight)}, DEVICE.torch)
        stored.largest_weight = weight.abs().max().float().to(DEVICE.torch)
        converted = scheme.read(stored, slice(0, len(weight)))
        return dequantize_linear(converted, scheme.weight_type, scheme.group_size).cpu()

    stacked = read_tensors(tiny("qwen3_moe", **ONE_LAYER, experts_layout="stacked"))
    gate_up, down = dequantized_experts(block)
    for expert, merged in enumerate(stacked[f"{EXPERTS}.gate_up_proj"]):
        parts = merged.chunk(2 if layout == "separate" else 1)
        assert torch.equal(gate_up[expert], torch.cat([quantize(part) for part in parts]))
        assert torch.equal(down[expert], quantize(stacked[f"{EXPERTS}.down_proj"][expert]))


@torch.inference_mode()
def test_fp8_experts_quantize_the_activations_of_large_steps_only(quantized, monkeypatch):
    sizes = ONE_LAYER | dict(hidden_size=128, moe_intermediate_size=256)
    folder = quantized(block_fp8_recipe("qwen3_moe", **sizes)).folder

    def block(has_fp8_tensor_cores):
        has_kernel = "turnout.engine.startup.precision._has_w8a8_kernel"
        monkeypatch.setattr(has_kernel, lambda *arguments: has_fp8_tensor_cores)
        return load_block(folder, dtype="bfloat16")

    w8a8 = block(True)
    weight_only = block(False)
    x = torch.randn(75, 128, dtype=torch.bfloat16, device=DEVICE.torch)  # 32.1 tokens an expert
    assert torch.equal(w8a8(x[:74]), weight_only(x[:74]))
    expected = weight_only(x).float()
    assert 0.01 < (w8a8(x) - expected).norm() / expected.norm() < 0.08


@pytest.mark.parametrize("setting", [None, "fp8_per_block", "int8"])
def test_gpt_oss_s_16_bit_experts_on_four_ranks(tiny, setting):
    folder = tiny("gpt_oss", quantization_config=None, num_hidden_layers=2, layer_types=None)
    whole = block_output(folder, quantization=setting)
    assert_alike(block_output(folder, world_size=4, quantization=setting), whole)
    error = (whole - block_output(folder)).norm() / whole.norm()
    assert 0 < error < 0.1 if setting else error == 0


@pytest.mark.parametrize("name", [None, "fp8_block", "ct_w4a16", "awq", "modelopt_nvfp4"])
def test_dummy_experts_have_the_stated_deviation_and_all_differ(tiny, tmp_path, name):
    weightless(
        tiny("qwen3_moe", **ONE_LAYER | dict(moe_intermediate_size=256)),
        tmp_path,
        CONFIGS.get(name),
    )
    blocks = [load_block(tmp_path, rank, 2, load_format="dummy") for rank in range(2)]
    assert (blocks[0].experts.spec.weight_type is None) == (name is None)
    assert torch.equal(*(block.router.product.weight for block in blocks))
    for ranks in zip(*map(dequantized_experts, blocks), strict=True):
        experts = torch.cat(ranks).flatten(1)
        assert experts.std(1).tolist() == pytest.approx([0.01] * len(experts), rel=0.05)
        assert len(experts.unique(dim=0)) == len(experts)


def test_loading_takes_little_more_memory_than_the_weights(tiny):
    folder = tiny("qwen3_moe", **ONE_LAYER, num_experts=96, experts_layout="transposed")
    setup = setup_for(folder, DEVICE.platform, kernels="reference", quantization="fp8")
    with PeakBytes() as counted:
        load_weights(setup, find_weights(setup), DEVICE, Group(), lambda done: None)
    weight_bytes = setup.requirements.weight_bytes
    assert weight_bytes <= counted.peak <= 1.25 * weight_bytes


@pytest.fixture
def published(tiny, tmp_path):
    """Returns the setup on an H100 of a model with Qwen3-30B-A3B's sizes."""
    sizes = dict(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        mlp_only_layers=[],
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    )

    def setup(quantization_config=None, **settings):
        folder = weightless(tiny("qwen3_moe"), tmp_path, quantization_config, **sizes)
        return setup_for(folder, H100, **settings)

    return setup


def test_a_published_size_is_counted_and_fits_one_card(published):
    setup = published()
    assert setup.requirements.weight_bytes == pytest.approx(2 * 30.53e9, rel=0.001)
    assert plan_memory(setup, H100.memory - GIB).cache_length == 8192


@pytest.mark.parametrize(("world_size", "inner_size"), [(1, 768), (2, 384), (4, 192), (8, 96)])
def test_block_fp8_needs_no_padding_on_any_number_of_ranks(published, world_size, inner_size):
    """Where a rank's units are no whole blocks, the scales are repeated for smaller groups."""
    setup = published(CONFIGS["fp8_block"], tensor_parallel_size=world_size)
    (spec,) = {use.spec for use in setup.requirements.op_uses if use.op.name == "moe"}
    assert (spec.inner, spec.block_scales) == (inner_size, world_size <= 2)
    formats = {
        role: each for each in setup_as_json(setup)["model"]["formats"] for role in each["roles"]
    }
    assert (formats["experts"]["weight_type"], formats["experts"]["group_size"]) == ("fp8", 128)
    assert not formats["router"]["quantized"]


def test_an_ignore_list_decides_before_the_download(published):
    ignored = ["model.layers.0.mlp.experts", "model.layers.1.mlp"]
    setup = published(CONFIGS["fp8_block"] | dict(modules_to_not_convert=ignored))
    uses = [use for use in setup.requirements.op_uses if use.op.name == "moe"]
    assert [use.spec.weight_type for use in uses[:3]] == [None, None, "fp8"]


def nan_like(tensor):
    return torch.full(tensor.shape, torch.nan).to(tensor.dtype)


UP = f"{EXPERTS}.5.up_proj.weight"
# Each has a format, the tensor that changes, the change, and the message.
DAMAGE = {
    "a code": ("fp8_block-separate", UP, nan_like, f"tensor {UP} is damaged"),
    "a scale": ("fp8_block-separate", f"{UP}_scale_inv", nan_like, f"{UP}_scale_inv is damaged"),
    "a missing expert": ("fp8_block-separate", UP, None, f"lacks the tensor {UP}$"),
    "one expert in 16 bits": (
        "fp8_block-separate",
        UP,
        torch.Tensor.bfloat16,
        rf"must all have one format, but {UP} is BF16 \[224, 160\] and .* is F8_E4M3",
    ),
    "a stack with too few experts": (
        "fp8_block-transposed",
        f"{EXPERTS}.down_proj",
        lambda stack: stack[1:],
        r"down_proj has shape \[6, 224, 160\]; the config implies \[7, 224, 160\]",
    ),
    "stacks of two layouts": (
        "fp8_block-stacked",
        f"{EXPERTS}.down_proj",
        lambda stack: stack.mT,
        r"down_proj has shape \[7, 224, 160\]; the config implies \[7, 160, 224\]",
    ),
    "a damaged stack": (
        "fp8_block-stacked",
        f"{EXPERTS}.down_proj",
        nan_like,
        "down_proj is damaged",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_faulty_tensor_is_refused_by_name(quantized, tmp_path, name):
    format_name, tensor_name, change, message = DAMAGE[name]
    source = quantized(FORMATS[format_name]).folder
    tensors = read_tensors(source)
    original = tensors.pop(tensor_name)
    if change:
        tensors[tensor_name] = change(original)
    write_copy(source, tensors, tmp_path)
    with pytest.raises(ValueError, match=message):
        load_block(tmp_path)


def test_projections_of_different_types_are_refused(quantized):
    recipe = Recipe("qwen3_moe", ONE_LAYER, preset("FP8", ignore=[*UNQUANTIZED, "re:.*down_proj"]))
    with pytest.raises(
        ValueError, match=r"one type of weight, but .*0\.down_proj is not quantized"
    ):
        load_block(quantized(recipe).folder)


def test_stacks_of_4_bit_experts_are_refused(tiny, tmp_path):
    weightless(tiny("qwen3_moe", **ONE_LAYER), tmp_path, CONFIGS["modelopt_nvfp4"])
    codes = torch.zeros(7, 160, 224, dtype=torch.uint8)
    save_file({f"{EXPERTS}.gate_up_proj": codes}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="reads 4-bit experts only from a checkpoint that stores"):
        load_block(tmp_path)


@pytest.mark.parametrize("name", ["gate_up_proj", "0.gate_proj.weight"])
def test_gpt_oss_s_experts_in_another_format_are_refused(tiny, tmp_path, name):
    weightless(tiny("gpt_oss"), tmp_path, CONFIGS["fp8_block"])
    codes = torch.zeros(8, 160).to(torch.float8_e4m3fn)
    save_file({f"{EXPERTS}.{name}": codes}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="gpt-oss's experts must be in MXFP4 or in 16 bits"):
        load_block(tmp_path)
