"""The five failures of other engines that Turnout exists to end. All of them run in `make test`."""

import itertools
import json
import random
from dataclasses import replace

import pytest
import torch

from tests.support.cases import sampled
from tests.support.described import setup_for
from tests.support.engines import PICTURES, assert_same, greedy, small_llm, turn
from tests.support.oracle import Oracle
from tests.support.planted import plant
from tests.support.plugins import install, pretend
from tests.support.quantized.checkpoint import QuantizedCheckpoint
from tests.support.quantized.formats import FORMATS
from tests.support.trials import (
    fill_store,
    norm_plan,
    plan_of,
    reasons,
    stand_in_children,
    trial_of,
    winners,
)
from turnout.bench.compare.comparison import Comparison
from turnout.dispatch.candidates import MaxBatch, OpUse
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.ops.catalog import installed_catalog
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec
from turnout.platforms.backends import detect
from turnout.platforms.presets import PRESETS, preset_platform


@pytest.mark.parametrize("preset", ["h100", "mi300x"])
def test_1_triton_mrope_is_the_default_and_a_missing_triton_is_a_reason_not_a_crash(tiny, preset):
    assert winners(setup_for(tiny("qwen3_vl"), PRESETS[preset]).plan, "rope") == {"triton"}
    plan = setup_for(tiny("qwen3_vl"), preset_platform(preset, remove=["triton"])).plan
    assert winners(plan, "rope") == {"reference"}
    assert reasons(plan, "rope")["triton"] == "needs triton>=3.6, which is not installed"


def use_noisy_clock(monkeypatch, gain):
    """Times `bench compare` by a made-up clock, on which side b's steps take `gain` times as long.

    Every engine has a pace of its own, and a few steps are far slower than the rest.
    """
    rng = random.Random(0)
    start_engine = Comparison.start_engine
    now = 0.0

    def start_noisy_engine(comparison, side):
        engine = start_engine(comparison, side)
        step = engine.step
        pace = rng.gauss(1, 0.005) * (gain if side == "b" else 1)

        def noisy_step():
            nonlocal now
            now += pace * (5 if rng.random() < 0.02 else rng.gauss(1, 0.02))
            return step()

        engine.step = noisy_step
        return engine

    monkeypatch.setattr(Comparison, "start_engine", start_noisy_engine)
    monkeypatch.setattr("turnout.bench.compare.rounds.perf_counter", lambda: now)


@pytest.mark.parametrize(("gain", "verdict"), [(1, "no detectable difference"), (0.9, "faster")])
def test_1_one_command_tells_through_the_noise_whether_a_kernel_helps(
    tiny, turnout, monkeypatch, gain, verdict
):
    use_noisy_clock(monkeypatch, gain)
    sides = ["--a=attention=reference", "--b=default"]
    sizes = ["--num-prompts=1", "--input-len=8", "--output-len=3"]
    flags = ["--no-trial", "--device=cpu", "--no-quality", "--json"]
    _, out, _ = turnout("bench", "compare", tiny("qwen3_vl"), *sides, *sizes, *flags)
    report = json.loads(out)
    differences = [(entry["op"], entry["a"], entry["b"]) for entry in report["kernels"]]
    assert differences == [("attention", "reference", "numba")]
    assert report["metrics"]["ttft"]["low"] < gain < report["metrics"]["ttft"]["high"]
    assert report["verdict"] == verdict
    assert report["outputs"]["differing_tokens"] == 0


def test_2_mrope_on_xpu_never_inherits_a_plain_rotary_kernel(tiny, monkeypatch, tmp_path):
    source = """
        from turnout.dispatch import ANY, Kernel
        from turnout.ops import ROPE

        fields = ["dtype", "heads", "kv_heads", "head_dim", "rotary_dim", "frequencies"]
        handles = dict.fromkeys(fields, ANY)
        PLUGIN = Kernel(
            op=ROPE, provider="plain", build=None, handles=handles, platforms=["xpu"], priority=99
        )
    """
    install(monkeypatch, tmp_path, source)
    assert winners(setup_for(tiny("qwen3"), PRESETS["xpu"]).plan, "rope") == {"plain"}
    plan = setup_for(tiny("qwen3_vl"), PRESETS["xpu"]).plan
    assert winners(plan, "rope") == {"triton"}
    reason = reasons(plan, "rope")["plain"]
    assert reason == "does not handle sections=(12, 10, 10), interleaved=True"


@pytest.mark.usefixtures("store")
def test_3_an_mrope_kernel_that_kills_the_process_on_ascend_does_not_stop_the_start(
    tiny, monkeypatch, tmp_path
):
    folder = tiny("qwen3_vl")
    ascend = pretend(monkeypatch, tmp_path, "ascend-910b")
    fill_store(lambda: small_llm(folder, device=ascend, trial=True))

    plant(monkeypatch, tmp_path, "crashing_mrope")
    llm = small_llm(folder, device=ascend, trial=True)
    assert "crashed the process (SIGABRT" in reasons(plan_of(llm), "rope")["crashing_mrope"]
    (output,) = llm.chat(turn("Hi", PICTURES[:1]), greedy(4))
    assert_same(output, Oracle(folder).greedy("Hi", PICTURES[:1], 4))


@pytest.mark.parametrize(
    ("preset", "with_flashinfer"), [("b200", "flashinfer"), ("rtx-pro-6000", "triton")]
)
def test_4_every_blackwell_has_a_4_bit_path_with_no_flag(tiny, preset, with_flashinfer):
    """tests/vendors runs these plans."""
    plan = setup_for(tiny("gpt_oss"), PRESETS[preset]).plan
    assert winners(plan, "mxfp4_moe") == {"triton"}
    plan = setup_for(tiny("gpt_oss"), preset_platform(preset, ["flashinfer"])).plan
    assert winners(plan, "mxfp4_moe") == {with_flashinfer}


def quantized_folder(tiny, tmp_path, name):
    recipe = FORMATS[name]
    source = tiny(recipe.family, **recipe.sizes)
    return QuantizedCheckpoint(source, recipe.quantize(source), tmp_path).folder


@pytest.mark.parametrize("name", sampled(FORMATS, "modelopt_fp8", "modelopt_nvfp4", "awq"))
def test_4_every_device_has_a_path_for_every_weight_format_with_any_library_missing(
    tiny, tmp_path, name
):
    folder = quantized_folder(tiny, tmp_path, name)
    for preset, platform in PRESETS.items():
        library = {"cpu": "numba", "npu": None}.get(platform.kind, "triton")
        if library:
            plan = setup_for(folder, platform).plan
            assert "reference" not in winners(plan, "quantized_linear"), preset
            assert "reference" not in winners(plan, "w8a8_linear"), preset
            platform = preset_platform(preset, remove=[library])
        # Without a kernel for 8-bit activations, the weight-only reference takes every batch.
        plan = setup_for(folder, platform).plan
        assert winners(plan, "quantized_linear") == {"reference"}, preset
        assert winners(plan, "w8a8_linear") == set(), preset


@pytest.mark.usefixtures("store", "in_process")
def test_a_quantized_kernel_gets_no_format_that_it_does_not_list_and_is_checked_on_the_others(
    monkeypatch, tmp_path
):
    source = """
        from turnout.dispatch import ANY, Kernel
        from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR

        def build(spec, device):
            reference = QUANTIZED_LINEAR.reference(spec, device)
            flip = lambda weight: weight._replace(scales=weight.scales.flip(0))
            return lambda x, weight, *rest: reference(x, flip(weight))

        handles = dict.fromkeys(["dtype", "outputs", "inputs", "weight_type", "group_size"], ANY)
        PLUGIN = Kernel(
            op=QUANTIZED_LINEAR, provider="flips", build=build, handles=handles, platforms=ANY
        )
    """
    install(monkeypatch, tmp_path, source)
    catalog = installed_catalog()
    overrides = read_overrides("-numba", catalog)

    def tried_plan(**fields):
        shape = dict(dtype=torch.float32, outputs=8, inputs=64)
        spec = QuantizedLinearSpec(**shape, weight_type="int4", **fields)
        uses = [OpUse(QUANTIZED_LINEAR, spec, "qkv")]
        platform = detect("cpu", catalog.libraries)
        return trial_of(make_plan(uses, platform, catalog, overrides, MaxBatch(16))).plan

    reason = reasons(tried_plan(zero_points=True), "quantized_linear")["flips"]
    assert reason == "does not handle zero_points=True"
    plan = tried_plan(group_size=32)
    assert winners(plan, "quantized_linear") == {"reference"}
    assert "returns wrong numbers" in reasons(plan, "quantized_linear")["flips"]


def mi355x_plan(folder, aiter_version, **settings):
    platform = preset_platform("mi355x", [f"aiter=={aiter_version}"])
    return setup_for(folder, platform, **settings).plan


@pytest.mark.usefixtures("store")
def test_5_stored_verdicts_follow_aiter_s_version_with_no_list_of_variables(tiny, monkeypatch):
    """tests/vendors runs the versions that have no bias argument."""

    def kernels_tried(aiter_version):
        """Returns the kernels that a start has to check, because the store has no verdict."""
        tasks = stand_in_children(monkeypatch, itertools.repeat(0))
        trial_of(mi355x_plan(tiny("gpt_oss"), aiter_version))
        return {f"{task.op}.{task.providers[0]}" for task in tasks if not task.timed}

    assert {"linear.aiter", "linear.triton"} <= kernels_tried("0.1.5")
    assert kernels_tried("0.1.5") == set()
    assert kernels_tried("0.1.20") == {"linear.aiter"}

    # The switch changes which kernels are eligible, so no stored verdict can bring AITER back.
    monkeypatch.setenv("VLLM_ROCM_USE_AITER_TRITON_GEMM", "0")
    plan = trial_of(mi355x_plan(tiny("gpt_oss"), "0.1.5")).plan
    assert reasons(plan, "linear")["aiter"] == "banned by the kernels setting"


def test_5_the_plan_key_follows_aiter_s_version_and_its_switch(tiny, monkeypatch):
    with_aiter = mi355x_plan(tiny("gpt_oss"), "0.1.5").key
    with_newer_aiter = mi355x_plan(tiny("gpt_oss"), "0.1.20").key
    banned = mi355x_plan(tiny("gpt_oss"), "0.1.5", kernels="-aiter").key
    assert len({with_aiter, with_newer_aiter, banned}) == 3
    monkeypatch.setenv("VLLM_ROCM_USE_AITER_TRITON_GEMM", "0")
    assert mi355x_plan(tiny("gpt_oss"), "0.1.5").key == banned


@pytest.mark.usefixtures("store", "in_process")
@pytest.mark.parametrize("arch", ["sm_100", "sm_110", "sm_120", "sm_121"])
def test_no_chip_inherits_a_kernel_for_being_new_enough_and_a_wrong_one_is_set_aside(
    tiny, monkeypatch, tmp_path, arch
):
    platform = replace(preset_platform("b200", ["flashinfer"]), arch=arch)
    plan = setup_for(tiny("gpt_oss"), platform).plan
    assert reasons(plan, "mxfp4_moe")["triton_hopper"] == f"is not made for {arch}"
    assert winners(plan, "mxfp4_moe") == {"flashinfer" if arch == "sm_100" else "triton"}

    plant(monkeypatch, tmp_path, "wrong")
    host_as_chip = replace(detect("cpu"), kind="cuda", arch=arch)
    plan = trial_of(norm_plan(platform=host_as_chip, tokens=16)).plan
    assert winners(plan) == {"reference"}
    assert "returns wrong numbers" in reasons(plan)["wrong"]
