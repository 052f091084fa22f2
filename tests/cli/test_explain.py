import itertools
import json
import re
import runpy
import sys

import pytest

from tests.support.caches import with_compiled_kernels
from tests.support.processes import ROOT
from tests.support.trials import stand_in_children
from turnout.cli.explain import PLATFORMS
from turnout.platforms.presets import PRESETS


@pytest.fixture
def explained(turnout, tiny):
    def explain(family, *flags):
        status, out, err = turnout("explain", tiny(family), "--json", *flags)
        assert (status, err) == (0, "")
        return json.loads(out)

    return explain


def first(plan, op):
    return next(choice for choice in plan["ops"] if choice["op"] == op)


def test_a_tried_plan_is_shown_saved_and_pinned_from_the_config_alone(
    turnout, tiny, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_bytes((tiny("qwen3") / "config.json").read_bytes())
    flags = ["--dtype", "float32"]
    (tmp_path / "plan.json").write_text("an earlier plan")
    status, out, _ = turnout("explain", tmp_path, *flags, "--save", tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert (status, saved["version"], saved["tried"]) == (0, 1, True)
    assert (tmp_path / "plan.1.json").read_text() == "an earlier plan"
    assert all(
        timing["floor_us"] <= timing["median_us"]
        for choice in saved["ops"]
        for timing in choice["timings"]
    )
    assert f"{saved['key']}, checked and timed on this device" in out
    assert re.search(r"Op +For +Tokens +Kernel +Error +At +Time, µs +Of floor", out)
    assert re.search(r"\nlinear +qkv +(any|1|1 to \d+) +\w+ +(0|\de-\d+) +1 +[\d,.]+ +\d+%", out)
    assert re.search(r"\nlinear +all +any +aiter +does not run on", out)
    assert all(
        choice["error"] < 1e-4 and choice["timings"][0]["floor_us"] > 0 for choice in saved["ops"]
    )

    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/no/child/can/start")
        assert json.loads(turnout("explain", tmp_path, *flags, "--json")[1]) == saved

    monkeypatch.setenv(
        "TURNOUT_CACHE_DIR", str(with_compiled_kernels(tmp_path / "another machine"))
    )
    status, _, err = turnout(
        "generate",
        tiny("qwen3"),
        *flags,
        "--prompt=Hi",
        "--max-tokens=2",
        "--plan",
        tmp_path / "plan.json",
    )
    assert (status, "Checking kernels" in err, "Timing kernels" in err) == (0, True, False)
    pinned = json.loads(
        turnout("explain", tmp_path, *flags, "--json", "--plan", tmp_path / "plan.json")[1]
    )
    assert (pinned["key"], pinned["tried"]) == (saved["key"], True)
    assert {choice["reason"] for choice in pinned["ops"]} == {"pinned by the plan file"}


@pytest.mark.parametrize("name", ["config.json", "plan.json"])
def test_a_plan_is_not_saved_onto_the_command_s_input(turnout, explained, tiny, tmp_path, name):
    (tmp_path / "config.json").write_bytes((tiny("qwen3") / "config.json").read_bytes())
    (tmp_path / "plan.json").write_text(json.dumps(explained("qwen3", "--no-trial")))
    before = (tmp_path / name).read_bytes()
    status, _, err = turnout(
        "explain", tmp_path, "--plan", tmp_path / "plan.json", "--save", tmp_path / name
    )
    assert (status, (tmp_path / name).read_bytes()) == (1, before)
    assert "it is this command's input" in err


def test_disturbed_timings_are_named_and_not_shown(turnout, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE_DIR", str(tmp_path / "cache"))
    stand_in_children(monkeypatch, losses=itertools.repeat(0.6))
    status, out, err = turnout("explain", tiny("llama"), "--save", tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert (status, saved["tried"], saved["disturbed"], "%" in out) == (0, True, True, False)
    assert "checked on this device\nTiming    disturbed by other work: priority decides" in out
    assert "pins some kernels by priority" in err


def test_no_trial_goes_by_priority_and_says_so(turnout, explained, tiny):
    plan = explained("qwen3_vl", "--device", "cpu", "--no-trial")
    rope = first(plan, "rope")
    assert plan["tried"] is False
    assert plan["platform"]["kind"] == "cpu"
    assert rope["error"] is None
    assert rope["timings"] == []
    assert (rope["provider"], rope["spec"]["sections"]) == ("numba", [12, 10, 10])
    assert {"provider": "triton", "reason": "does not run on cpu"} in rope["rejected"]
    _, out, _ = turnout(
        "explain", tiny("qwen3_vl"), "--device", "cpu", "--no-trial", "--kernels", "-linear.torch"
    )
    assert re.search(r"linear +all +any +torch +banned by the kernels setting", out)
    assert "not tried" in out


@pytest.mark.parametrize("name", PLATFORMS.split())
def test_every_preset_is_explained_and_marked_as_not_tried(turnout, explained, tiny, name):
    plan = explained("gpt_oss", "--platform", name)
    experts = {"h100": "triton_hopper", "ascend-910b": "reference", "cpu": "numba"}.get(
        name, "triton"
    )
    assert (plan["tried"], plan["platform"]["arch"]) == (False, PRESETS[name].arch)
    assert first(plan, "mxfp4_moe")["provider"] == experts
    assert (plan["hint"] is not None) == (name in ("b200", "rtx-pro-6000"))
    assert "not tried" in turnout("explain", tiny("gpt_oss"), "--platform", name)[1]


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        (["--platform", "cpu"], 2),
        (["--device", "cpu", "--without", "numba"], 2),
        (["--platform", "h100"], 1),
    ],
)
def test_imagined_ranks_divide_a_cpu_and_have_a_gpu_each(explained, flags, parts):
    whole, split = (
        explained("qwen3", *flags, "-tp", count)["platform"]["memory_bytes"] for count in (1, 2)
    )
    assert split == whole // parts


def test_the_help_names_every_preset():
    assert PLATFORMS.split() == list(PRESETS)


def test_libraries_can_be_added_and_removed(explained):
    def experts(*flags):
        return first(explained("gpt_oss", "--platform", "b200", *flags), "mxfp4_moe")

    assert experts("--with", "flashinfer")["provider"] == "flashinfer"
    assert experts("--with", "flashinfer-python==0.7.8")["provider"] == "flashinfer"
    old = experts("--with", "flashinfer==0.2.1")["rejected"]
    rejection = {
        "provider": "flashinfer",
        "reason": "needs flashinfer>=0.7.6, but 0.2.1 is installed",
    }
    assert rejection in old
    bare = explained("gpt_oss", "--platform", "a100", "--without", "triton")
    assert first(bare, "mxfp4_moe")["provider"] == "reference"
    assert bare["warning"].endswith(
        "will be much slower, and no graphs are captured: install triton>=3.6"
    )
    here = explained("gpt_oss", "--device", "cpu", "--without", "numba")
    assert (here["tried"], first(here, "linear")["provider"]) == (False, "torch")


def test_vllm_s_switches_are_shown(turnout, tiny, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "0")
    monkeypatch.setenv("VLLM_USE_V1", "anything")
    flags = ["--platform", "mi355x", "--compilation-config", '{"custom_ops": ["-rms_norm"]}']
    status, out, err = turnout("explain", tiny("llama"), *flags)
    assert (status, err) == (0, "")
    assert "VLLM_ROCM_USE_AITER=0: --kernels -aiter" in out
    assert "custom_ops=-rms_norm: --kernels norm=reference" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--platform", "h200"], "platform 'h200' is not known; choose from t4, a100"),
        (["--platform", ""], "platform '' is not known"),
        (["--platform", "t4", "--device", "cpu"], "not both"),
        (["--platform", "t4", "--dtype", "bfloat16"], "NVIDIA T4 has no bfloat16"),
        (["--with", "flashinfre"], "LIB is one of aiter, flashinfer"),
        (["--with", "triton>=3"], "must be LIB or LIB==VERSION"),
        (["--with", "triton==new"], "'new' is not a version"),
        (["--with", "triton", "--without", "triton"], "triton is both added and removed"),
        (["--platform", "h100", "--save", "plan.json"], "--save needs a trial"),
        (["--no-trial", "--retry"], "--retry needs a trial"),
        (["--save", "/no/such/folder/plan.json"], "a folder that exists"),
        (["--plan", "absent.json"], "cannot read the plan absent.json"),
        (["--device", "tpu"], "use auto, cuda, xpu, npu, cpu"),
        (["--device", "cuda:99"], "device cuda:99 is not available"),
    ],
)
def test_bad_input_gets_one_line(turnout, tiny, flags, message):
    status, out, err = turnout("explain", tiny("llama"), *flags)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_the_hardware_table_is_what_the_plans_say():
    script = runpy.run_path(ROOT / "docs" / "hardware_table.py")
    assert script["table"]() in script["PAGE"].read_text(), "run python docs/hardware_table.py"
