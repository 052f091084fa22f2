"""Converting weights as they load: the `quantization` setting, memory and dummy weights."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support.described import setup_for
from tests.support.engines import greedy, prompt_logprobs_of, small_llm
from tests.support.kernels import DEVICE
from tests.support.memory import PeakBytes
from tests.support.quantization_configs import CONFIGS, weightless
from tests.support.quantized.formats import Recipe, preset
from tests.support.quantized.layers import read_tensors
from turnout.dispatch.layout import Layout
from turnout.dispatch.plan import Plan
from turnout.distributed.group import Group
from turnout.engine.startup.loading import find_weights, load_weights
from turnout.engine.startup.model_setup import build_model
from turnout.layers.quantization.online import ONLINE_SCHEMES
from turnout.layers.quantization.param import QuantizedParam
from turnout.layers.sharding import TPInfo
from turnout.models import loader
from turnout.ops.quantized_linear.format import dequantize

# No size is a multiple of 128.
RAGGED = dict(num_hidden_layers=1, intermediate_size=328, num_attention_heads=6, head_dim=32)
DEEP = dict(hidden_size=512, intermediate_size=512, num_hidden_layers=8)
DOWN = "model.layers.0.mlp.down_proj.weight"


def reference_setup(folder, **settings):
    return setup_for(folder, DEVICE.platform, kernels="reference", dtype="bfloat16", **settings)


def dequantized_shards(setup, tp):
    """Loads one rank, and returns each quantized layer's param with its dequantized weight."""
    builder = setup.requirements.fresh(device=DEVICE.torch, tp=tp)
    build_model(builder, setup.model_config, setup.media)
    files = find_weights(setup)
    if files:
        loader.load_checkpoint(files, builder.params, setup.model_config.family, lambda name: None)
    else:
        loader.load_dummy(builder.params, DEVICE.torch, split=tp.size > 1)
    return {
        name: (
            param,
            dequantize(param.destination, param.scheme.weight_type, param.group_size).cpu(),
        )
        for name, param in builder.params.items()
        if isinstance(param, QuantizedParam)
    }


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a tiny layer take several chunks."""
    monkeypatch.setattr("turnout.layers.quantization.param.CHUNK_VALUES", 1)
    monkeypatch.setattr("turnout.layers.stored.CHUNK_VALUES", 10_000)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("setting", "rows", "columns"),
    [
        ("fp8", 10_000, 10_000),
        ("fp8_per_tensor", 10_000, 10_000),
        ("fp8_per_channel", 1, 10_000),
        ("fp8_per_block", 128, 128),
        ("int8", 1, 64),
    ],
)
def test_each_weight_is_rounded_to_the_nearest_code(tiny, setting, rows, columns):
    folder = tiny("qwen3", **RAGGED)
    originals = read_tensors(folder)
    loaded = dequantized_shards(reference_setup(folder, quantization=setting), TPInfo())
    assert len(loaded) == 7
    for name, (param, weight) in loaded.items():
        original = originals[name].float()
        peaks = torch.empty_like(original)
        for peak_rows, original_rows in zip(peaks.split(rows), original.split(rows), strict=True):
            blocks = zip(peak_rows.split(columns, 1), original_rows.split(columns, 1), strict=True)
            for peak_block, block in blocks:
                peak_block.fill_(block.abs().max())

        scales = param.destination.scales.float().T.cpu()
        scales = scales.repeat_interleave(columns, dim=1)[:, : original.shape[1]]
        ratios = scales / (peaks / (127 if setting == "int8" else 448))
        assert 0.9999 < ratios.min() <= ratios.max() < 1.008  # bfloat16 scales are rounded up
        values = original / scales
        codes = values.round() if setting == "int8" else values.to(torch.float8_e4m3fn).float()
        assert torch.equal(weight, codes * scales)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("setting", ONLINE_SCHEMES)
def test_the_result_is_the_same_for_any_number_of_ranks(tiny, setting):
    setup = reference_setup(tiny("qwen3", **RAGGED), quantization=setting)
    whole = dequantized_shards(setup, TPInfo())
    for tp in [TPInfo(rank, size) for size in (2, 4) for rank in range(size)]:
        for name, (param, weight) in dequantized_shards(setup, tp).items():
            rows = param.output_shard
            columns = param.input_shard
            expected = torch.zeros_like(weight)
            shard = whole[name][1][rows.start : rows.stop, columns.start : columns.stop]
            expected[: rows.length, : columns.length] = shard
            assert torch.equal(weight, expected)


@pytest.mark.parametrize(("family", "setting"), [("llama", "int8"), ("gpt_oss", "fp8_per_block")])
def test_an_engine_runs_the_rounded_weights(tiny, tmp_path, family, setting):
    def logprobs(folder, **settings):
        llm = small_llm(folder, enforce_eager=True, kernels="reference", **settings)
        (output,) = llm.generate("The quick brown fox", greedy(1, prompt_logprobs=0))
        return prompt_logprobs_of(output)

    source = tiny(family)
    loaded = dequantized_shards(reference_setup(source, quantization=setting), TPInfo())
    rounded = {name: weight for name, (_, weight) in loaded.items()}
    twin = weightless(source, tmp_path, dict(quant_method="mxfp4") if family == "gpt_oss" else None)
    save_file(read_tensors(source) | rounded, twin / "model.safetensors")
    converted = logprobs(source, quantization=setting)
    assert converted == pytest.approx(logprobs(twin), abs=1e-4)
    assert converted != pytest.approx(logprobs(source), abs=1e-3)


@pytest.mark.parametrize("setting", ["fp8", "int8"])
def test_zeros_are_kept_and_an_infinite_weight_is_refused(tiny, tmp_path, setting):
    folder = weightless(tiny("qwen3"), tmp_path, None)
    weights = read_tensors(tiny("qwen3"))
    weights[DOWN] = torch.zeros_like(weights[DOWN])
    save_file(weights, folder / "model.safetensors")
    setup = reference_setup(folder, quantization=setting)
    _, loaded = dequantized_shards(setup, TPInfo())[DOWN]
    assert not loaded.any()

    weights[DOWN][-1, -1] = -torch.inf
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"tensor {DOWN} is damaged: .* not finite"):
        dequantized_shards(setup, TPInfo())


@pytest.fixture
def copying_layout(monkeypatch):
    """Gives every quantized layer a layout that makes new tensors. Returns its calls' specs."""
    specs = []

    def arrange(spec, weight):
        specs.append(spec)
        return (weight._replace(codes=weight.codes.clone(), scales=weight.scales.clone()),)

    layout = Layout(name="copying", arrange=arrange)
    monkeypatch.setattr(Plan, "layout", lambda plan, op, spec: layout)
    return specs


def assert_loads_in_little_memory(setup):
    """The margin is less than one of DEEP's decoder layers."""
    files = find_weights(setup)
    with PeakBytes() as counted:
        load_weights(setup, files, DEVICE, Group(), lambda done: None)
    assert 1 <= counted.peak / setup.requirements.weight_bytes < 1.1


@pytest.mark.usefixtures("small_chunks", "copying_layout")
@pytest.mark.parametrize("setting", ["fp8", "int8"])
def test_converting_takes_little_more_memory_than_the_quantized_weights(tiny, setting):
    assert_loads_in_little_memory(reference_setup(tiny("qwen3", **DEEP), quantization=setting))


@pytest.mark.usefixtures("small_chunks", "copying_layout")
def test_a_4_bit_checkpoint_is_never_expanded(quantized):
    checkpoint = quantized(Recipe("qwen3", DEEP, preset("W4A16_ASYM")))
    assert_loads_in_little_memory(reference_setup(checkpoint.folder))


def test_each_layer_is_repacked_before_the_next_is_read(tiny, copying_layout):
    setup = reference_setup(tiny("llama"), quantization="int8")
    repacked_by_progress = {}

    def progress(done):
        repacked_by_progress[done] = len(copying_layout)

    load_weights(setup, find_weights(setup), DEVICE, Group(), progress)
    assert max(repacked_by_progress) == 1
    assert set(repacked_by_progress.values()) == set(range(4 * 4 + 1))


@pytest.mark.parametrize("name", [*CONFIGS, "int8"])
def test_dummy_weights_have_their_stated_spread(tiny, tmp_path, name):
    folder = weightless(tiny("qwen3", **RAGGED), tmp_path, CONFIGS.get(name))
    setting = None if name in CONFIGS else name
    setup = reference_setup(folder, load_format="dummy", quantization=setting)
    loaded = dequantized_shards(setup, TPInfo())
    assert len(loaded) == 7
    for param, weight in loaded.values():
        assert weight.square().mean().sqrt() == pytest.approx(0.01, rel=0.03)
        if param.scheme.weight_type in ("int4", "fp4"):
            assert len(param.destination.codes.unique()) == 256


def test_ranks_that_share_a_kv_head_have_the_same_dummy_weights(tiny, tmp_path):
    folder = weightless(tiny("qwen3"), tmp_path, CONFIGS["awq"])
    setup = reference_setup(folder, load_format="dummy")
    name = "model.layers.1.self_attn.k_proj.weight"
    keys = [dequantized_shards(setup, TPInfo(rank, 4))[name][1] for rank in range(3)]
    assert torch.equal(keys[0], keys[1])
    assert not torch.equal(keys[0], keys[2])


def test_a_model_with_dummy_weights_generates(tiny, tmp_path):
    folder = weightless(tiny("qwen3_vl"), tmp_path, CONFIGS["fp8_block"])
    llm = small_llm(folder, load_format="dummy", enforce_eager=True, kernels="reference")
    (output,) = llm.generate("Hello", greedy(2, prompt_logprobs=0))
    assert torch.tensor(prompt_logprobs_of(output)).isfinite().all()
