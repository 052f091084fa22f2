"""What each rank holds under tensor parallelism. These tests start no processes."""

import json
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.support.described import setup_for
from tests.support.engines import small_llm
from tests.support.kernels import DEVICE
from tests.support.tiny import FAMILIES
from tests.support.weights import Weights
from turnout.checkpoint.files import ModelFiles
from turnout.dispatch.kernel import reference_kernel
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.model_setup import build_model
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, RowParallelLinear
from turnout.layers.moe import GptOssMoE
from turnout.layers.sharding import TPInfo, valid_tp_sizes
from turnout.models import loader
from turnout.models.decoder import Decoder
from turnout.models.families import llama
from turnout.models.hf_config import read_model_config
from turnout.ops.catalog import installed_catalog
from turnout.platforms.presets import PRESETS

H100 = PRESETS["h100"]
# Sizes that divide evenly over four ranks.
EVEN = dict(num_attention_heads=8, num_key_value_heads=4, head_dim=64, intermediate_size=256)


def config_of(folder):
    return read_model_config(ModelFiles.find(str(folder)))


def find_kernel(op, spec, provider):
    candidates = installed_catalog().candidates(op, spec, DEVICE.platform)
    (kernel,) = (kernel for kernel in candidates if kernel.provider == provider)
    return kernel


def builder_for(tp, dtype=torch.float32, moe_provider="reference"):
    """Returns a builder that binds the reference kernels, and a provider's for the experts."""

    def bind(op, spec):
        is_moe = op.name == "mxfp4_moe"
        kernel = find_kernel(op, spec, moe_provider) if is_moe else reference_kernel(op)
        return kernel.bind(spec, DEVICE)

    return Builder(dtype, block_size=16, device=DEVICE.torch, bind=bind, tp=tp)


def load(builder, files, family=llama.FAMILY):
    loader.load_checkpoint(files, builder.params, family, on_loaded=lambda name: None)


@pytest.fixture
def no_worker_processes(monkeypatch):
    monkeypatch.delattr("turnout.distributed.tp_group.WorkerProcess")


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads"), [(32, 8), (64, 8), (28, 4), (9, 3), (6, 2), (16, 1), (12, 12)]
)
def test_each_query_head_is_on_one_rank_with_its_kv_head(tiny, num_heads, num_kv_heads):
    config = replace(config_of(tiny("llama")), num_heads=num_heads, num_kv_heads=num_kv_heads)
    for tp_size in valid_tp_sizes(config):
        shards = [TPInfo(rank, tp_size).heads(config) for rank in range(tp_size)]
        assert len({(query.padded_size, kv.padded_size) for query, kv in shards}) == 1
        all_heads = []
        for query, kv in shards:
            assert 0 < query.length <= query.padded_size
            for local_head, head in enumerate(range(query.start, query.stop)):
                all_heads.append(head)
                local_kv_head = local_head // (query.padded_size // kv.padded_size)
                assert kv.start + local_kv_head == head // (num_heads // num_kv_heads)
        assert all_heads == list(range(num_heads))


@pytest.mark.usefixtures("no_worker_processes")
@pytest.mark.parametrize(
    ("family", "tp_size", "valid_sizes"), [("qwen3", 3, "1, 2 or 4"), ("llama", 8, "1, 2, 4 or 6")]
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(tiny, family, tp_size, valid_sizes):
    message = f"tensor_parallel_size is {tp_size}, .* only over {valid_sizes} ranks"
    with pytest.raises(ValueError, match=message):
        small_llm(tiny(family), tensor_parallel_size=tp_size)


@pytest.mark.parametrize("tp_size", [1, 2, 3, 8])
def test_parallel_linear_layers_add_bias_and_residual_once(tmp_path, tp_size):
    shapes = {"up.weight": (7, 6), "up.bias": (7,), "down.weight": (6, 7), "down.bias": (6,)}
    weights = {name: torch.randn(shape, device=DEVICE.torch) for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    x = torch.randn(3, 6, device=DEVICE.torch)

    partial_sums = []

    def all_reduce(partial_sum):
        """The ranks run in turn, so only the last gets the whole sum."""
        partial_sums.append(partial_sum)
        return sum(partial_sums)

    for rank in range(tp_size):
        tp = TPInfo(rank, tp_size, all_reduce)
        builder = builder_for(tp)
        up = ColumnParallelLinear(
            builder, 6, {"up": tp.shard(7)}, role="up", bias=True, activation="gelu"
        )
        down = RowParallelLinear(
            builder, "down", tp.shard(7), 6, role="down", bias=True, residual=True
        )
        load(builder, [tmp_path / "model.safetensors"])
        output = down(up(x), residual=x)

    intermediate = torch.nn.functional.gelu(x @ weights["up.weight"].T + weights["up.bias"])
    expected = intermediate @ weights["down.weight"].T + weights["down.bias"] + x
    torch.testing.assert_close(output, expected)


@pytest.fixture(scope="module")
def wide_experts(tiny, tmp_path_factory):
    """The config and the weights file of a MoE layer with gpt-oss's intermediate size."""
    config = config_of(tiny("gpt_oss"))
    config = replace(config, experts=replace(config.experts, intermediate_size=2880))
    weights = Weights(seed=0)
    weights.linear("mlp.router", 8, config.hidden_size, bias=True)
    weights.mxfp4("mlp.experts.gate_up_proj", 8, 2 * 2880, config.hidden_size, gain=5.0)
    weights.mxfp4("mlp.experts.down_proj", 8, config.hidden_size, 2880, gain=0.07)
    path = tmp_path_factory.mktemp("experts") / "model.safetensors"
    save_file(weights.tensors, path)
    return config, path


@pytest.mark.parametrize(
    ("provider", "dtype"),
    [
        ("reference", torch.float32),
        ("numba", torch.float32),
        pytest.param("triton", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("triton_hopper", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("tp_size", "shard_size"), [(2, 1440), (4, 736), (8, 384)])
def test_experts_of_2880_split_on_whole_blocks(wide_experts, tp_size, shard_size, provider, dtype):
    if provider == "triton_hopper" and DEVICE.platform.arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    if provider == "numba" and DEVICE.platform.kind != "cpu":
        pytest.skip("runs on a CPU")
    config, path = wide_experts
    x = torch.randn(37, config.hidden_size, dtype=dtype, device=DEVICE.torch)

    def partial_sum(tp, provider):
        builder = builder_for(tp, dtype, provider)
        layer = GptOssMoE(builder, config, "mlp")
        load(builder, [path])
        ((op, spec, weights, _),) = builder.repackable
        assert spec.inner == (shard_size if tp.size > 1 else 2880)
        layout = find_kernel(op, spec, provider).layout
        if layout:
            assert not any(map(layout.objection, weights.values()))
            repacked = layout.arrange(spec, *weights.values())
            weights.update(zip(list(weights), repacked, strict=True))
        return torch.cat([layer(x[:1]), layer(x[1:])]).float()

    expected = partial_sum(TPInfo(), "reference")
    total = sum(partial_sum(TPInfo(rank, tp_size), provider) for rank in range(tp_size))
    assert (total - expected).norm() / expected.norm() < 8 * torch.finfo(dtype).eps


class CountingFile:
    """Wraps an open safetensors file, and adds the bytes that are read from it to a counter."""

    def __init__(self, file, counter, name=None):
        self.file = file
        self.counter = counter
        self.name = name
        self.offset_keys = file.offset_keys

    def get_slice(self, name):
        return CountingFile(self.file, self.counter, name)

    def __getitem__(self, index):
        tensor = self.file.get_slice(self.name)[index]
        self.counter["bytes"] += tensor.nbytes
        return tensor


def bytes_read_and_held(setup, tp):
    """Loads one rank's weights, and returns the bytes that it read and that it keeps."""
    counter = Counter()
    safe_open = loader.safe_open

    @contextmanager
    def counting_open(*arguments, **options):
        with safe_open(*arguments, **options) as file:
            yield CountingFile(file, counter)

    builder = Builder(torch.bfloat16, block_size=16, device=DEVICE.torch, tp=tp)
    build_model(builder, setup.model_config, setup.media)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "safe_open", counting_open)
        load(builder, setup.files.weights(), setup.model_config.family)
    storages = [param.destination.untyped_storage() for param in builder.params.values()]
    sizes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return counter["bytes"], sum(sizes_by_address.values())


@pytest.mark.parametrize("tp_size", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_reads_and_holds_only_its_shard(tiny, family, tp_size):
    # Qwen2.5-VL's config has no head_dim, so its hidden size must give it.
    sizes = dict(EVEN, hidden_size=512) if family == "qwen2_5_vl" else EVEN
    if family == "qwen3_5":
        sizes = dict(EVEN, linear_num_key_heads=4, linear_num_value_heads=32)
    setup = setup_for(tiny(family, **sizes), DEVICE.platform)
    # A tiny tower has two heads, and its replicated first layer is a large part of it.
    max_ratio = 1.25 if setup.model_config.vision else 1.05
    whole_read, whole_held = bytes_read_and_held(setup, TPInfo())
    for rank in range(tp_size):
        read, held = bytes_read_and_held(setup, TPInfo(rank, tp_size))
        assert read * tp_size / whole_read <= max_ratio
        assert 1 <= held * tp_size / whole_held <= max_ratio


@pytest.mark.parametrize(("tp_size", "max_ratio"), [(2, 1.001), (4, 1.025), (8, 1.07)])
def test_gpt_oss_120b_divides_its_memory(tiny, tmp_path, tp_size, max_ratio):
    config = json.loads((tiny("gpt_oss") / "config.json").read_text())
    config.update(
        hidden_size=2880,
        intermediate_size=2880,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=201088,
        num_hidden_layers=36,
        num_local_experts=128,
        layer_types=None,
        max_position_embeddings=131072,
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    whole = setup_for(tmp_path, H100, kv_cache_memory_bytes=1 << 30)
    shard = setup_for(tmp_path, H100, kv_cache_memory_bytes=1 << 30, tensor_parallel_size=tp_size)
    ratio = shard.requirements.weight_bytes * tp_size / whole.requirements.weight_bytes
    assert 1 <= ratio <= max_ratio
    whole_blocks = plan_memory(whole, 78 << 30).num_blocks
    shard_blocks = plan_memory(shard, 78 << 30).num_blocks
    assert shard_blocks == pytest.approx(tp_size * whole_blocks, rel=0.01)


def test_the_ranks_dummy_weights_form_one_model(tiny):
    """Of the four ranks, the first has no block of the experts, and two hold each KV head."""
    config = config_of(tiny("gpt_oss"))
    params_by_rank = []
    for rank in range(4):
        builder = builder_for(TPInfo(rank, 4))
        Decoder(builder, config)
        loader.load_dummy(builder.params, DEVICE.torch, split=True)
        params_by_rank.append(builder.params)

    def num_distinct_shards(name):
        return len({params[name].destination.sum().item() for params in params_by_rank})

    assert num_distinct_shards("model.layers.3.mlp.router.weight") == 1
    assert num_distinct_shards("model.layers.3.self_attn.k_proj.weight") == 2
    assert num_distinct_shards("lm_head.weight") == 4


def test_a_sample_tells_fine_tunes_apart(tiny):
    def sample(folder):
        setup = setup_for(folder, DEVICE.platform)
        params = setup.requirements.params
        return loader.sample_checkpoint(setup.files.weights(), params, setup.model_config.family)

    original = sample(tiny("gpt_oss"))
    assert sample(tiny("gpt_oss", seed=0)) == original
    assert sample(tiny("gpt_oss", seed=1)) != original


def test_a_plan_file_is_for_one_size(tiny, turnout, tmp_path):
    command = ["explain", tiny("qwen3"), "--platform", "h100"]
    plan_file = tmp_path / "plan.json"
    _, plan, _ = turnout(*command, "-tp", 2, "--json")
    plan_file.write_text(plan)
    status, _, _ = turnout(*command, "-tp", 2, "--plan", plan_file)
    assert status == 0
    _, _, errors = turnout(*command, "--plan", plan_file)
    assert "it is for a tensor_parallel_size of 2, not 1" in errors


@pytest.mark.usefixtures("no_worker_processes")
def test_explain_shows_one_rank_and_starts_no_other(tiny, turnout):
    command = ["explain", tiny("qwen3"), "-tp", 4, "--platform", "h100"]
    _, text, _ = turnout(*command)
    assert "GiB on each of 4 ranks" in " ".join(text.split())
    _, as_json, _ = turnout(*command, "--json")
    report = json.loads(as_json)
    assert report["model"]["tensor_parallel_size"] == 4
    attention_specs = [op["spec"] for op in report["ops"] if op["op"] == "attention"]
    assert {(spec["heads"], spec["kv_heads"]) for spec in attention_specs} == {(1, 1)}
