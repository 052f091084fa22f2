"""vLLM's switches, seen by their effect on the plan."""

import pytest

from tests.support.described import H100, setup_for
from tests.support.engines import greedy, small_llm
from tests.support.trials import warnings, winners
from turnout.platforms.presets import preset_platform

AITER = "VLLM_ROCM_USE_AITER"
GEMM = "VLLM_ROCM_USE_AITER_TRITON_GEMM"
BF16 = "VLLM_USE_FLASHINFER_MOE_MXFP4_BF16"
MXFP8 = "VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8"


@pytest.mark.parametrize(
    ("variables", "preset", "kernels", "op", "provider"),
    [
        ({}, "mi355x", None, "linear", "aiter"),
        ({AITER: "1"}, "mi355x", None, "linear", "aiter"),
        ({AITER: "False"}, "mi355x", None, "linear", "torch"),
        ({AITER: "1", GEMM: "0"}, "mi355x", None, "linear", "torch"),
        ({AITER: "0", GEMM: "1"}, "mi355x", None, "linear", "torch"),
        ({AITER: "0"}, "mi355x", "linear=aiter", "linear", "aiter"),
        ({AITER: "1"}, "a100", None, "linear", "torch"),
        ({BF16: "1"}, "h100", None, "mxfp4_moe", "flashinfer"),
        ({BF16: "0"}, "b200", None, "mxfp4_moe", "triton"),
        ({BF16: ""}, "b200", None, "mxfp4_moe", "flashinfer"),
        ({BF16: "1"}, "rtx-pro-6000", None, "mxfp4_moe", "triton"),
        ({MXFP8: "1"}, "rtx-pro-6000", None, "mxfp4_moe", "flashinfer_mxfp8"),
        ({MXFP8: "1"}, "h100", None, "mxfp4_moe", "triton_hopper"),
        ({MXFP8: "0"}, "b200", None, "mxfp4_moe", "flashinfer"),
        ({BF16: "1", MXFP8: "true"}, "b200", None, "mxfp4_moe", "flashinfer_mxfp8"),
        ({BF16: "0", MXFP8: "1"}, "b200", None, "mxfp4_moe", "flashinfer_mxfp8"),
        ({MXFP8: "1"}, "b200", "-flashinfer", "mxfp4_moe", "triton"),
        ({MXFP8: "1"}, "b200", "+triton", "mxfp4_moe", "triton"),
        ({}, "b200", "flashinfer,flashinfer_mxfp8", "mxfp4_moe", "flashinfer_mxfp8"),
        (
            {"VLLM_USE_V1": "0", "VLLM_ATTENTION_BACKEND": "?"},
            "b200",
            None,
            "mxfp4_moe",
            "flashinfer",
        ),
    ],
)
def test_the_variables(tiny, monkeypatch, caplog, variables, preset, kernels, op, provider):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    platform = preset_platform(preset, ["aiter", "flashinfer"])
    plan = setup_for(tiny("gpt_oss"), platform, kernels=kernels).plan
    assert winners(plan, op) == {provider}
    assert not warnings(caplog)


def test_a_value_that_is_neither_on_nor_off_is_refused(tiny, monkeypatch):
    monkeypatch.setenv(AITER, "maybe")
    with pytest.raises(ValueError, match=f"{AITER} must be 1, 0, true or false, not 'maybe'"):
        setup_for(tiny("llama"))


@pytest.mark.parametrize(
    ("config", "reference_ops"),
    [
        ({"custom_ops": ["all"]}, set()),
        ({"custom_ops": ["none"]}, {"rope", "norm"}),
        ('{"custom_ops": ["none", "+rotary_embedding"]}', {"norm"}),
        ({"custom_ops": ["all,-silu_and_mul"]}, set()),
        ({"custom_ops": ["+rms_norm"]}, set()),
        ({"custom_ops": ["-attention", "-linear", "-rope"], "cudagraph_mode": "FULL"}, {"rope"}),
        (3, set()),
    ],
)
def test_custom_ops_reaches_only_the_ops_that_it_reaches_in_vllm(tiny, config, reference_ops):
    plan = setup_for(tiny("qwen3_vl"), compilation_config=config).plan
    kernels = [choice.kernel for choice in plan.choices]
    on_reference = {kernel.op.name for kernel in kernels if kernel.provider == "reference"}
    assert on_reference == {"embedding", *reference_ops}


def test_silu_and_mul_changes_nothing_and_says_why(tiny, caplog):
    plan = setup_for(tiny("llama"), compilation_config={"custom_ops": ["-silu_and_mul"]}).plan
    assert plan.key == setup_for(tiny("llama")).plan.key
    assert warnings(caplog) == [
        "custom_ops: -silu_and_mul has no effect; it is part of linear, which --kernels reaches"
    ]


def test_the_kernels_setting_overrules_custom_ops_and_unknown_names_only_warn(tiny, caplog):
    config = {"custom_ops": ["none", "+quant_fp8"], "level": 3}
    plan = setup_for(tiny("llama"), H100, compilation_config=config, kernels="rope=triton").plan
    assert (winners(plan, "rope"), winners(plan, "norm")) == ({"triton"}, {"reference"})
    assert "+quant_fp8 has no effect" in warnings(caplog)[0]


def test_mxfp8_activations_for_the_experts_prefer_that_kernel(tiny):
    setup = setup_for(tiny("gpt_oss"), quantization_config={"moe": {"activation": "mxfp8"}})
    assert [switch.kernels for switch in setup.switches] == ["+mxfp4_moe.flashinfer_mxfp8"]


def test_a_sliding_window_can_be_disabled_only_where_there_is_none(tiny):
    unchanged = setup_for(tiny("qwen2"), disable_sliding_window=True)
    assert unchanged.model_config == setup_for(tiny("qwen2")).model_config
    with pytest.raises(ValueError, match="disable_sliding_window is not supported"):
        setup_for(tiny("gpt_oss"), disable_sliding_window=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"custom_ops": ["all", "none"]}, "all or none, not both"),
        ({"custom_ops": ["+rms_norm", "-rms_norm"]}, "rms_norm is both enabled and disabled"),
        ({"custom_ops": ["rms_norm"]}, r"must be all, none, \+name or -name"),
        ({"custom_ops": [1]}, "a list of strings"),
        ("{", "is not JSON"),
        (["none"], "must be a dict"),
    ],
)
def test_contradictions_are_refused(tiny, config, message):
    with pytest.raises(ValueError, match=message):
        setup_for(tiny("llama"), compilation_config=config)


def test_a_longer_context_than_the_model_s_needs_vllm_s_variable(tiny, monkeypatch, caplog):
    folder = tiny("llama", max_position_embeddings=32)
    with pytest.raises(
        ValueError, match="made for 32 tokens; VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 allows it"
    ):
        small_llm(folder, max_model_len=128)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    (extended,) = small_llm(folder, max_model_len=128).generate("x" * 100, greedy(4))
    (usual,) = small_llm(tiny("llama"), max_model_len=128).generate("x" * 100, greedy(4))
    assert extended.outputs[0].token_ids == usual.outputs[0].token_ids
    assert "its output may be poor" in warnings(caplog)[0]
