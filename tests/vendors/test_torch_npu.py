"""The torch_npu adapter, against stand-ins for two of its versions."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.support.described import setup_for
from tests.support.kernels import copied
from tests.vendors.machine import choices, distance, plan_of, reasons, scores
from turnout.config.rope import Frequencies
from turnout.layers import attention
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.rope.torch_npu import KERNEL
from turnout.platforms.presets import preset_platform

HOST = torch.device("cpu")
# Without cache_mode, and with it.
OLD = "2.9.0"
NEW = "2.14.0"
PLAIN = RopeSpec(
    dtype=torch.bfloat16,
    heads=7,
    kv_heads=1,
    head_dim=128,
    rotary_dim=128,
    frequencies=Frequencies(1e4),
)
CHUNKED = replace(PLAIN, sections=(16, 24, 24))
INTERLEAVED = replace(PLAIN, sections=(24, 20, 20), interleaved=True)


def calls():
    return sys.modules["torch_npu"].CALLS


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize(
    ("spec", "mode"),
    [
        (PLAIN, "plain"),
        (replace(PLAIN, dtype=torch.float16, rotary_dim=32, adjacent=True), "plain"),
        (CHUNKED, "default"),
        (
            replace(CHUNKED, head_dim=96, rotary_dim=64, sections=(8, 12, 12), adjacent=True),
            "default",
        ),
        (INTERLEAVED, "interleave"),
        (replace(CHUNKED, interleaved=True), "interleave"),
        (replace(INTERLEAVED, norm_eps=1e-6, cache_block=16), "interleave"),
        (replace(INTERLEAVED, norm_eps=1e-6, norm_unit_offset=True, gated_q=True), "interleave"),
    ],
    ids=[
        "plain",
        "partial",
        "chunked",
        "adjacent",
        "interleaved",
        "overlong-sections",
        "fusions",
        "gates",
    ],
)
def test_rotation_matches_the_reference(machine, version, spec, mode):
    ascend = machine("ascend-910b").with_torch_npu(version)
    error, reference_error = ascend.errors(ROPE, spec, "torch_npu", ROPE.awkward(spec, 131, HOST))
    assert error <= 3 * reference_error
    assert calls() == {"plain" if (mode, version) == ("interleave", OLD) else mode: 1}


@pytest.mark.parametrize("shape", [(5,), (3, 5)])
def test_views_are_rotated_in_place_at_any_position(machine, shape):
    spec = replace(INTERLEAVED, dtype=torch.float32)
    ascend = machine("ascend-910b").with_torch_npu()
    actual = torch.randn(5, 9, 128)
    positions = torch.randint(10**7, shape, dtype=torch.int32)
    expected = copied(actual)
    for provider, qkv in (("torch_npu", actual), ("reference", expected)):
        ascend.bind(ROPE, spec, provider)(qkv[:, :7], qkv[:, 7:8], positions)
    torch.testing.assert_close(actual, expected)
    assert calls() == {"plain" if len(shape) == 1 else "interleave": 1}


@pytest.mark.parametrize(
    ("spec", "arch", "reason"),
    [
        (
            replace(PLAIN, sections=(32, 16, 16)),
            "ascend910b3",
            "does not handle sections=(32, 16, 16)",
        ),
        (
            replace(PLAIN, rotary_dim=64, sections=(16, 16, 0)),
            "ascend910b3",
            "does not handle sections=(16, 16, 0)",
        ),
        (replace(PLAIN, rotary_dim=48), "ascend910b3", "does not handle rotary_dim=48"),
        (
            replace(PLAIN, head_dim=80, rotary_dim=64),
            "ascend910_9391",
            "does not handle head_dim=80",
        ),
        (PLAIN, "ascend310p3", "is not made for ascend310p3"),
    ],
)
def test_what_the_manual_does_not_allow_is_refused(spec, arch, reason):
    platform = replace(preset_platform("ascend-910b", add=["torch_npu"]), arch=arch)
    assert KERNEL.objection(spec, platform) == reason


def test_a_model_with_other_sections_gets_the_reference(tiny):
    plan = setup_for(tiny("qwen3_vl"), preset_platform("ascend-910b", add=["torch_npu"])).plan
    assert {choice.kernel.provider for choice in choices(plan, "rope")} == {"reference"}
    assert "does not handle sections=(12, 10, 10)" in reasons(plan, "rope", "torch_npu")


@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_language_model_runs_through_npu_mrope(machine, gpt_oss, baseline, version):
    exact, reference_error = baseline(gpt_oss)  # whose YaRN also scales the table
    llm = machine("ascend-910b").with_torch_npu(version).llm(gpt_oss)
    calls().clear()
    assert distance(scores(llm), exact) <= 3 * reference_error
    assert list(calls()) == ["plain"]


@pytest.mark.parametrize(
    ("sections", "interleaved", "version", "mode"),
    [
        ([16, 24, 24], False, OLD, "default"),
        ([16, 24, 24], False, NEW, "default"),
        ([24, 20, 20], True, OLD, "plain"),
        ([24, 20, 20], True, NEW, "interleave"),
    ],
)
def test_a_vision_model_runs_through_npu_mrope(
    machine, monkeypatch, tiny, baseline, sections, interleaved, version, mode
):
    folder = tiny(
        "qwen3_vl", head_dim=128, rope_scaling=dict(rope_type="default", mrope_section=sections)
    )
    # Qwen3-VL is interleaved whatever its config says. Chunked, it turns its heads as Qwen2.5-VL
    # does.
    monkeypatch.setattr(
        attention, "RopeSpec", lambda **fields: RopeSpec(**fields | dict(interleaved=interleaved))
    )
    exact, _ = baseline(folder, "float32", pictures=True)
    llm = machine("ascend-910b").with_torch_npu(version).llm(folder, dtype="float32")
    assert "torch_npu" in {choice.kernel.provider for choice in choices(plan_of(llm), "rope")}
    calls().clear()
    torch.testing.assert_close(scores(llm, pictures=True), exact, rtol=0, atol=1e-4)
    assert mode in calls()
