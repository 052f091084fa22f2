"""What each rank holds, with no processes."""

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
from turnout.config.family import Family
from turnout.dispatch.kernel import reference_kernel
from turnout.engine.memory import plan_memory
from turnout.engine.setup import build_model
from turnout.layers.builder import Builder
from turnout.layers.linear import Linear
from turnout.layers.moe import FusedMoE
from turnout.layers.sharding import TPInfo, valid_tp_sizes
from turnout.models import loader
from turnout.models.decoder import Decoder
from turnout.models.hf_config import read_model_config
from turnout.ops.catalog import installed_catalog
from turnout.platforms.presets import PRESETS

H100 = PRESETS["h100"]
EVEN = dict(num_attention_heads=8, num_key_value_heads=4, head_dim=64, intermediate_size=256)


def builder_for(rank, count, dtype=torch.float32, experts="reference"):
    """Its sums are left to the test."""

    def bind(op, spec):
        kernels = {
            each.provider: each
            for each in installed_catalog().candidates(op, spec, DEVICE.platform)
        }
        return (kernels[experts] if op.name == "mxfp4_moe" else reference_kernel(op)).bind(
            spec, DEVICE
        )

    return Builder(dtype, 16, DEVICE.torch, bind, TPInfo(rank, count))


def fill(builder, file):
    loader.load_checkpoint([file], builder.params, Family(architectures=()), lambda done: None)


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(32, 8), (64, 8), (28, 4), (9, 3), (6, 2), (16, 1), (12, 12)]
)
def test_each_query_head_is_on_one_rank_with_its_kv_head(tiny, heads, kv_heads):
    model = replace(
        read_model_config(ModelFiles.find(str(tiny("llama")))),
        num_heads=heads,
        num_kv_heads=kv_heads,
    )
    for count in valid_tp_sizes(model):
        shares, held = [TPInfo(rank, count).heads(model) for rank in range(count)], []
        assert len({(own.width, kv.width) for own, kv in shares}) == 1
        for own, kv in shares:
            assert own.start < own.stop <= own.start + own.width
            for local, head in enumerate(range(own.start, own.stop)):
                held.append(head)
                assert kv.start + local // (own.width // kv.width) == head // (heads // kv_heads)
        assert held == list(range(heads))


@pytest.mark.parametrize(
    ("family", "size", "sizes"), [("qwen3", 3, "1, 2 or 4"), ("llama", 8, "1, 2, 4 or 6")]
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(
    tiny, monkeypatch, family, size, sizes
):
    monkeypatch.delattr("turnout.process.start_module")
    with pytest.raises(
        ValueError, match=f"tensor_parallel_size is {size}, .* only over {sizes} ranks"
    ):
        small_llm(tiny(family), tensor_parallel_size=size)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_split_linear_layers_add_bias_and_residual_once(tmp_path, count):
    shapes = {"up.weight": (7, 6), "up.bias": 7, "down.weight": (6, 7), "down.bias": 6, "x": (3, 6)}
    up, up_bias, down, down_bias, x = values = [
        torch.randn(each, device=DEVICE.torch) for each in shapes.values()
    ]
    save_file(dict(zip(shapes, values, strict=True)), tmp_path / "a.safetensors")
    parts = []
    for rank in range(count):
        builder = builder_for(rank, count)
        builder.tp = ranks = replace(builder.tp, sum=lambda part: parts.append(part) or sum(parts))
        first = Linear(builder, "up", {"up": ranks.share(7)}, 6, bias=True, activation="gelu")
        second = Linear(builder, "down", {"down": 6}, ranks.share(7), bias=True, residual=True)
        fill(builder, tmp_path / "a.safetensors")
        out = second(first(x), x)
    torch.testing.assert_close(
        out, torch.nn.functional.gelu(x @ up.T + up_bias) @ down.T + down_bias + x
    )


@pytest.mark.parametrize(
    ("provider", "dtype"),
    [
        ("reference", torch.float32),
        ("numba", torch.float32),
        pytest.param("triton", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("triton_hopper", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("count", "inner"), [(2, 1440), (4, 736), (8, 384)])
def test_experts_of_2880_split_on_whole_blocks(tiny, tmp_path, count, inner, provider, dtype):
    if provider == "triton_hopper" and DEVICE.platform.arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    if provider == "numba" and DEVICE.platform.kind != "cpu":
        pytest.skip("runs on a CPU")
    model = replace(
        read_model_config(ModelFiles.find(str(tiny("gpt_oss")))), intermediate_size=2880
    )
    weights, size = Weights(0), model.hidden_size
    weights.linear("mlp.router", 8, size, bias=True)
    weights.mxfp4("mlp.experts.gate_up_proj", 8, 2 * 2880, size, gain=5.0)
    weights.mxfp4("mlp.experts.down_proj", 8, size, 2880, gain=0.07)
    save_file(weights.tensors, tmp_path / "a.safetensors")
    x = torch.randn(37, size, dtype=dtype, device=DEVICE.torch)

    def part(rank, count, provider):
        layer = FusedMoE(
            builder := builder_for(rank, count, dtype, provider), model, model.experts, "mlp"
        )
        fill(builder, tmp_path / "a.safetensors")
        ((op, spec, own),) = builder.repackable
        assert spec.inner == (inner if count > 1 else 2880)
        (kernel,) = (
            each for each in installed_catalog().candidates(op, spec) if each.provider == provider
        )
        if kernel.layout:
            assert not any(map(kernel.layout.objection, own.values()))
            own.update(zip(list(own), kernel.layout.arrange(spec, *own.values()), strict=True))
        return torch.cat([layer(x[:1]), layer(x[1:])]).float()

    whole = part(0, 1, "reference")
    error = (
        sum(part(rank, count, provider) for rank in range(count)) - whole
    ).norm() / whole.norm()
    assert error < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_reads_and_holds_only_its_share(tiny, monkeypatch, family, count):
    sizes = (
        dict(EVEN, hidden_size=512) if family == "qwen2_5_vl" else EVEN
    )  # whose config has no head_dim
    made, read, opened = (
        setup_for(tiny(family, **sizes), DEVICE.platform),
        Counter(),
        loader._open_file,
    )

    class Counting:
        def __init__(self, file, name=None):
            self.file, self.name, self.offset_keys = file, name, file.offset_keys

        def get_slice(self, name):
            return Counting(self.file, name)

        def __getitem__(self, index):
            read[rank] += (piece := self.file.get_slice(self.name)[index]).nbytes
            return piece

    @contextmanager
    def counting(path):
        with opened(path) as file:
            yield Counting(file)

    monkeypatch.setattr(loader, "_open_file", counting)
    held = {}
    for rank in ("whole", *range(count)):
        builder = Builder(
            torch.bfloat16,
            16,
            DEVICE.torch,
            ranks=TPInfo() if rank == "whole" else TPInfo(rank, count),
        )
        build_model(builder, made.model, made.media)
        loader.load_checkpoint(
            made.files.weights(), builder.params, made.model.family, lambda done: None
        )
        storages = (slot.destination.untyped_storage() for slot in builder.params.values())
        held[rank] = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    most = (
        1.25 if made.model.vision else 1.05
    )  # a tiny tower has two heads, and a large part of it is its first layer
    for rank in range(count):
        assert read[rank] <= most * read["whole"] / count
        assert 1 <= held[rank] * count / held["whole"] <= most


@pytest.mark.parametrize(("count", "most"), [(2, 1.001), (4, 1.025), (8, 1.07)])
def test_gpt_oss_120b_divides_its_memory(tiny, tmp_path, count, most):
    sizes = dict(
        hidden_size=2880, intermediate_size=2880, num_attention_heads=64, num_key_value_heads=8, vocab_size=201088,
        num_hidden_layers=36, num_local_experts=128, layer_types=None, max_position_embeddings=131072,
    )  # fmt: skip
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tiny("gpt_oss") / "config.json").read_text()) | sizes)
    )
    whole, part = (setup_for(tmp_path, H100, tensor_parallel_size=each) for each in (1, count))
    assert 1 <= part.requirements.weight_bytes * count / whole.requirements.weight_bytes <= most
    one, each = (
        plan_memory(replace(b, config=replace(b.config, kv_cache_memory_bytes=1 << 30)), 78 << 30)
        for b in (whole, part)
    )
    assert each.blocks == pytest.approx(count * one.blocks, rel=0.01)


def test_dummy_weights_are_one_model(tiny):
    model, slots = read_model_config(ModelFiles.find(str(tiny("gpt_oss")))), []
    for rank in range(
        4
    ):  # of which the first has no block of the experts, and two hold each KV head
        Decoder(builder := builder_for(rank, 4), model)
        loader.load_dummy(builder.params, DEVICE.torch, split=True)
        slots.append(builder.params)
    distinct = lambda name: len({each[name].destination.sum().item() for each in slots})  # noqa: E731
    names = (
        "model.layers.3.mlp.router.weight",
        "model.layers.3.self_attn.k_proj.weight",
        "lm_head.weight",
    )
    assert list(map(distinct, names)) == [1, 2, 4]


def test_a_sample_tells_fine_tunes_apart(tiny):
    def sample(folder):
        made = setup_for(folder, DEVICE.platform)
        return loader.sample_checkpoint(
            made.files.weights(), made.requirements.params, made.model.family
        )

    assert (
        sample(tiny("gpt_oss"))
        == sample(tiny("gpt_oss", seed=0))
        != sample(tiny("gpt_oss", seed=1))
    )


def test_a_plan_file_is_for_one_size(tiny, turnout, tmp_path):
    command = "explain", tiny("qwen3"), "--platform", "h100"
    (tmp_path / "plan.json").write_text(turnout(*command, "-tp", 2, "--json")[1])
    assert turnout(*command, "-tp", 2, "--plan", tmp_path / "plan.json")[0] == 0
    assert (
        "it is for a tensor_parallel_size of 2, not 1"
        in turnout(*command, "--plan", tmp_path / "plan.json")[2]
    )


def test_explain_shows_one_rank_and_starts_no_other(tiny, turnout, monkeypatch):
    monkeypatch.delattr("turnout.process.start_module")
    command = "explain", tiny("qwen3"), "-tp", 4, "--platform", "h100"
    assert "GiB on each of 4 ranks" in " ".join(turnout(*command)[1].split())
    report = json.loads(turnout(*command, "--json")[1])
    assert report["model"]["tensor_parallel_size"] == 4
    assert {
        (op["spec"]["heads"], op["spec"]["kv_heads"])
        for op in report["ops"]
        if op["op"] == "attention"
    } == {(1, 1)}
