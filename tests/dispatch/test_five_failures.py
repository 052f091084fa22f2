"""The five failures of other engines that Turnout exists to end."""

import json
import random
from dataclasses import replace

import pytest

from tests.support.cases import sampled
from tests.support.described import setup_for
from tests.support.engines import PICTURES, assert_same, greedy, small_llm, turn
from tests.support.oracle import Oracle
from tests.support.planted import plant
from tests.support.plugins import install, pretend
from tests.support.trials import declared, plan_of, reasons, tried, winners
from turnout.bench.compare.comparison import Comparison
from turnout.platforms.backends import detect
from turnout.platforms.presets import PRESETS, preset_platform


@pytest.mark.parametrize("preset", ["h100", "mi300x"])
def test_1_triton_mrope_is_the_default_and_a_missing_triton_is_a_reason_not_a_crash(tiny, preset):
    assert winners(setup_for(tiny("qwen3_vl"), PRESETS[preset]).plan, "rope") == {"triton"}
    plan = setup_for(tiny("qwen3_vl"), preset_platform(preset, remove=["triton"])).plan
    assert winners(plan, "rope") == {"reference"}
    assert reasons(plan, "rope")["triton"] == "needs triton>=3.6, which is not installed"


@pytest.mark.parametrize(("gain", "verdict"), [(1, "no detectable difference"), (0.9, "faster")])
def test_1_one_command_tells_through_the_noise_whether_a_kernel_helps(
    tiny, turnout, monkeypatch, gain, verdict
):
    """By a made-up clock, on which every engine has a pace of its own and a few steps are far slower."""
    rng, start_engine, times = random.Random(0), Comparison.start_engine, []

    def noisy(self, side):
        engine = start_engine(self, side)
        step, pace = engine.step, rng.gauss(1, 0.005) * (gain if side == "b" else 1)
        engine.step = lambda: (
            times.append(pace * (5 if rng.random() < 0.02 else rng.gauss(1, 0.02))) or step()
        )
        return engine

    monkeypatch.setattr(Comparison, "start_engine", noisy)
    monkeypatch.setattr("turnout.bench.compare.rounds.perf_counter", lambda: sum(times))
    sizes = (
        "--num-prompts=1",
        "--input-len=8",
        "--output-len=3",
        "--no-trial",
        "--device=cpu",
        "--json",
    )
    _, out, _ = turnout(
        "bench", "compare", tiny("qwen3_vl"), "--a=attention=reference", "--b=default", *sizes
    )
    report = json.loads(out)
    assert [(each["op"], each["a"], each["b"]) for each in report["kernels"]] == [
        ("attention", "reference", "numba")
    ]
    assert report["metrics"]["ttft"]["low"] < gain < report["metrics"]["ttft"]["high"]
    assert (report["verdict"], report["outputs"]["differing_tokens"]) == (verdict, 0)


def test_2_mrope_on_xpu_never_inherits_a_plain_rotary_kernel(tiny, monkeypatch, tmp_path):
    source = """
        from turnout.dispatch import ANY, Kernel
        from turnout.ops import ROPE

        handles = dict.fromkeys(["dtype", "heads", "kv_heads", "head_dim", "rotary_dim", "frequencies"], ANY)
        PLUGIN = Kernel(op=ROPE, provider="plain", build=None, handles=handles, platforms=["xpu"], priority=99)
    """
    install(monkeypatch, tmp_path, source)
    assert winners(setup_for(tiny("qwen3"), PRESETS["xpu"]).plan, "rope") == {"plain"}
    plan = setup_for(tiny("qwen3_vl"), PRESETS["xpu"]).plan
    assert winners(plan, "rope") == {"triton"}
    assert (
        reasons(plan, "rope")["plain"] == "does not handle sections=(12, 10, 10), interleaved=True"
    )


@pytest.mark.exhaustive
def test_3_an_mrope_kernel_that_kills_the_process_on_ascend_does_not_stop_the_start(
    tiny, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "crashing_mrope")
    llm = small_llm(
        tiny("qwen3_vl"), device=pretend(monkeypatch, tmp_path, "ascend-910b"), trial=True
    )
    assert "crashed the process (SIGABRT" in reasons(plan_of(llm), "rope")["crashing_mrope"]
    expected = Oracle(tiny("qwen3_vl")).greedy("Hi", PICTURES[:1], 4)
    assert_same(llm.chat(turn("Hi", PICTURES[:1]), greedy(4))[0], expected)


@pytest.mark.parametrize(
    ("preset", "with_flashinfer"), [("b200", "flashinfer"), ("rtx-pro-6000", "triton")]
)
def test_4_every_blackwell_has_a_4_bit_path_with_no_flag(tiny, preset, with_flashinfer):
    """tests/vendors runs these plans."""
    assert winners(setup_for(tiny("gpt_oss"), PRESETS[preset]).plan, "mxfp4_moe") == {"triton"}
    assert winners(
        setup_for(tiny("gpt_oss"), preset_platform(preset, ["flashinfer"])).plan, "mxfp4_moe"
    ) == {with_flashinfer}


def test_5_the_plan_key_follows_aiter_s_version_and_its_switch_with_no_list_of_variables(
    tiny, monkeypatch
):
    """tests/vendors runs the versions that have no bias argument."""

    def key(version="0.1.5", **settings):
        return setup_for(
            tiny("gpt_oss"), preset_platform("mi355x", [f"aiter=={version}"]), **settings
        ).plan.key

    with_aiter, newer, banned = key(), key("0.1.20"), key(kernels="-aiter")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER_TRITON_GEMM", "0")
    assert key() == banned
    assert len({with_aiter, newer, banned}) == 3


@pytest.mark.parametrize("arch", sampled(["sm_100", "sm_110", "sm_120", "sm_121"], "sm_120"))
def test_no_chip_inherits_a_kernel_for_being_new_enough_and_a_wrong_one_is_set_aside(
    tiny, monkeypatch, tmp_path, arch
):
    plan = setup_for(
        tiny("gpt_oss"), replace(preset_platform("b200", ["flashinfer"]), arch=arch)
    ).plan
    assert reasons(plan, "mxfp4_moe")["triton_hopper"] == f"is not made for {arch}"
    assert winners(plan, "mxfp4_moe") == {"flashinfer" if arch == "sm_100" else "triton"}
    plant(monkeypatch, tmp_path, "wrong")
    plan, _ = tried(declared(platform=replace(detect("cpu"), kind="cuda", arch=arch)))
    assert winners(plan) == {"reference"}
    assert "returns wrong numbers" in reasons(plan)["wrong"]
