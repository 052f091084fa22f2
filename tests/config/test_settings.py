"""Settings and configs that are read, and those that are refused by name."""

import json
from pathlib import Path

import pytest
import torch

from turnout import LLM, SamplingParams
from turnout.checkpoint.files import ModelFiles
from turnout.config.engine import EngineConfig
from turnout.models.hf_config import read_model_config

NAN = float("nan")


def read(tiny, tmp_path, **changes):
    config = json.loads((tiny("llama") / "config.json").read_text()) | changes
    # The file has a byte-order mark, as Notepad may save it.
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return read_model_config(ModelFiles.find(f"{tmp_path}/"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="mamba"), "model_type 'mamba' .* is not supported; .*LlamaFor"),
        (
            dict(architectures=["ScaledLlama"], auto_map=dict(AutoModelForCausalLM="a.B")),
            "auto_map gives ScaledLlama",
        ),
        (
            dict(architectures=["LlamaForSequenceClassification"]),
            "LlamaForSequenceClassification, which does not",
        ),
        (dict(rope_scaling=dict(rope_type="longrope")), "rope type 'longrope' is not supported"),
        (
            dict(rope_parameters=dict(rope_type="dynamic", factor=2)),
            "rope type 'dynamic' is not supported",
        ),
        (dict(rope_scaling=dict(type="linear")), "factor must be"),
        (
            dict(quantization_config=dict(quant_method="mxfp4")),
            "quantization mxfp4 is not supported",
        ),
        (dict(hidden_act="relu2"), "hidden_act 'relu2' is not supported"),
        (
            dict(layer_types=["linear_attention"] * 4),
            "layer type 'linear_attention' is not supported",
        ),
        (dict(hidden_size=None), "hidden_size must be an integer"),
        (dict(num_key_value_heads=4), "no multiple of num_key_value_heads"),
        (dict(rope_scaling=3), "rope_scaling must be a dict"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(tiny, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        read(tiny, tmp_path, **changes)


def test_yarn_lengthens_the_context_and_raises_the_amplitude(tiny, tmp_path):
    config = read(
        tiny,
        tmp_path,
        rope_scaling=dict(rope_type="yarn", factor=32, original_max_position_embeddings=4096),
    )
    assert config.max_length == 131072
    assert config.rope.frequencies.amplitude == pytest.approx(1.3466, abs=1e-4)


def test_a_model_that_is_not_there(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        LLM(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        LLM(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"cannot read .*config\.json"):
        LLM(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        LLM(tmp_path / "config.json")


def test_vllm_s_arguments_are_read():
    arguments = dict(
        dtype=torch.float16,
        tensor_parallel_size=1,
        trust_remote_code=True,
        tokenizer=None,
        max_model_len=None,
    )
    config = EngineConfig.from_arguments(Path("a/b"), **arguments)
    assert config == EngineConfig(model="a/b", dtype="float16")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_model_length=5), "did you mean max_model_len"),
        (dict(pipeline_parallel_size=2), "pipeline_parallel_size=2 is not supported"),
        (dict(tensor_parallel_size=1.5), "tensor_parallel_size must be an integer"),
        (dict(distributed_timeout_seconds=0), "distributed_timeout_seconds must be"),
        (dict(dtype="int8"), "dtype 'int8' is not supported"),
        (dict(load_format="gguf"), "load_format 'gguf' is not supported"),
        (dict(gpu_memory_utilization=90), "gpu_memory_utilization must be"),
        (dict(max_num_seqs=0), "max_num_seqs must be"),
        (dict(block_size=24), "power of two"),
        (dict(mm_processor_kwargs={"do_resize": False}), "'do_resize' is not supported"),
        (dict(device="tpu"), "device 'tpu' is not supported"),
        (dict(device="cuda:99"), "device cuda:99 is not available"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, **settings)


def test_every_bad_setting_is_named_at_once(tmp_path):
    with pytest.raises(ValueError, match="enable_lora") as caught:
        LLM(tmp_path, enable_lora=True, data_parallel_size=2, dtype="int8", hf_overrides=len)
    names = [line.replace("=", " ").split()[0] for line in str(caught.value).splitlines()]
    assert names == ["enable_lora", "data_parallel_size", "hf_overrides", "dtype"]


def test_settings_that_tune_vllm_are_named_in_one_line(tmp_path, caplog):
    compilation_config = dict(cudagraph_mode="FULL", custom_ops=["all"])
    with pytest.raises(ValueError, match=r"has no config\.json"):
        LLM(tmp_path, moe_backend="marlin", swap_space=None, compilation_config=compilation_config)
    (message,) = caplog.messages
    assert message.endswith("no effect here: moe_backend, compilation_config.cudagraph_mode")


@pytest.mark.parametrize(
    ("name", "values"),
    dict(
        temperature=[NAN, float("inf"), -0.1, "1", None],
        top_p=[0, 1.1, NAN],
        top_k=[-2, 1.5, True],
        min_p=[-0.1, NAN],
        n=[0, 10**9],
        max_tokens=[-1, 2.0],
        min_tokens=[17],
        repetition_penalty=[0, NAN],
        presence_penalty=[3, NAN],
        frequency_penalty=[-3, NAN],
        seed=["a"],
        stop=["", [1], 5],
        stop_token_ids=[[-1], 5],
        logit_bias=[{1: NAN}, {"a": 1}, [1]],
        allowed_token_ids=[[]],
        logprobs=[-1],
        structured_outputs=[{"json": {}}],
    ).items(),
)
def test_a_bad_sampling_value_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            SamplingParams(**{name: value})
