"""`turnout bench engine`: its calls, arithmetic and floors, and runs that cannot be standard."""

import hashlib
import json
import logging
import shutil
from types import SimpleNamespace

import pytest

from benchmarks import random_model
from benchmarks import workloads as workloads_script
from tests.support.described import GIB, H100, card, setup_for
from turnout.bench.engine import bench, runner, workloads
from turnout.bench.engine.bench import fit_settings, why_cannot_run
from turnout.bench.engine.floors import DecoderCosts
from turnout.bench.engine.runner import WorkloadRunner, prompt_tokens
from turnout.bench.engine.workloads import GenerateCall, default_names, standard_settings
from turnout.dispatch.disturbance import Disturbance
from turnout.dispatch.timing import Ceilings
from turnout.engine.model_runner import ModelRunner
from turnout.engine.startup.memory import plan_memory

STANDARD = workloads.make_workloads("standard")
CEILINGS = Ceilings(3.07e12, 795e12, 1.06)  # an H100's
PUBLISHED = {
    "qwen3-8b": dict(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=151936,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
    ),
    "gpt-oss-20b": dict(
        architectures=["GptOssForCausalLM"],
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=24,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        sliding_window=128,
        num_local_experts=32,
        num_experts_per_tok=4,
        max_position_embeddings=131072,
        quantization_config={"quant_method": "mxfp4"},
    ),
}


@pytest.fixture
def published(tmp_path):
    def folder(name):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
        return str(tmp_path)

    return folder


@pytest.fixture
def quick(monkeypatch):
    """Workloads of a few tokens, and ceilings that take no time to measure."""
    tiny_workloads = {
        "decode": workloads.decode(batch_size=1, input_len=4, num_steps=2),
        "decode-batch": workloads.decode(batch_size=3, input_len=4, num_steps=2),
        "prefill": workloads.prefill(input_len=200),
        "image": workloads.image((64, 32), warm_up_requests=1),
        "image-batch": workloads.image_batch((64, 32), count=2, output_len=2),
        "mixed": workloads.mixed(count=3, min_len=2, max_len=5),
        "decode-long": workloads.long_decode(batch_size=3, input_len=40, num_steps=4),
    }
    monkeypatch.setattr(bench, "make_workloads", lambda size: tiny_workloads)
    monkeypatch.setattr(bench, "measure_ceilings", lambda device, dtype: CEILINGS)
    return ["--no-trial", "--size", "small", "--device", "cpu", "--max-model-len", "128"]


class Recorder:
    """Its clock gives a call 1 s, and each step after the first 2 ms."""

    def __init__(self, missing=0):
        self.now = 0.0
        self.prompts = []
        self.missing = missing

    def generate(self, prompts, params, use_tqdm):
        lengths = [request.pop("max_tokens") for request in params]
        assert params == [dict(temperature=0, ignore_eos=True, detokenize=False)] * len(prompts)
        self.prompts.append([prompt["prompt_token_ids"] for prompt in prompts])
        self.now += 1 + 0.002 * (max(lengths) - 1)
        return [
            SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=[0] * (n - self.missing))], num_cached_tokens=0
            )
            for n in lengths
        ]


def test_the_standard_prompts_and_arithmetic_stay_as_the_published_figures_had_them(
    published, monkeypatch
):
    llm = Recorder()
    monkeypatch.setattr(runner, "perf_counter", lambda: llm.now)
    calls = WorkloadRunner(llm, dict, setup_for(published("qwen3-8b")).model_config)
    samples = [calls.run(STANDARD[name]) for name in default_names(vision=False)]
    [mixed] = STANDARD["mixed"].calls
    throughput = sum(mixed.output_lens) / (1 + 0.002 * (max(mixed.output_lens) - 1))
    assert samples == list(map(pytest.approx, [[2] * 3, [2] * 3, [1000] * 5, [throughput]]))
    assert hashlib.sha256(repr(llm.prompts).encode()).hexdigest()[:16] == "bf2796a64d3c6d59"


@pytest.mark.parametrize("size", workloads.SIZES)
def test_the_flag_offers_every_workload(size):
    assert tuple(workloads.make_workloads(size)) == workloads.NAMES


def test_a_reply_that_ends_early_gives_no_figure(tiny):
    with pytest.raises(RuntimeError, match="2 of 2 replies ended early"):
        WorkloadRunner(Recorder(missing=1), dict, setup_for(tiny("qwen3")).model_config).time_call(
            GenerateCall.uniform(2, 4, 4)
        )


def test_prompts_hold_no_placeholder_and_nothing_beyond_the_vocabulary(tiny):
    omni = setup_for(tiny("qwen2_5_omni"))
    assert len(omni.media.placeholders) == 3
    text_ids = set(range(72, 288)) - set(omni.media.placeholders.values())
    assert set(prompt_tokens(omni.model_config)) == text_ids


@pytest.mark.parametrize(
    ("name", "floors"), [("qwen3-8b", [4.93, 6.9, 78]), ("gpt-oss-20b", [1.21, 4.5, 33.4])]
)
def test_floors_are_those_worked_out_from_the_models_sizes(published, name, floors):
    costs = DecoderCosts(setup_for(published(name)))
    assert floors_of(costs) == pytest.approx(floors, rel=0.01)


def floors_of(costs, names=("decode", "decode-batch", "prefill")):
    return [costs.floor_ms(STANDARD[name].step, CEILINGS) for name in names]


@pytest.mark.parametrize(
    ("quantize", "platform", "floors"),
    [
        # The layers have 6.946e9 weights, of 1 byte or of 0.5 with a scale of 2 for each 128. In
        # FP8, their 56.9 TFLOP of prefill go at twice the rate of attention's 4.95.
        ("fp8", H100, [2.68, 4.64, 42.0]),
        ("fp8", card("sm_80", 80), [2.68, 4.64, 77.8]),
        ("block-fp8", H100, [2.71, 4.68, 42.0]),
        ("w4a16", H100, [1.58, 3.55, 77.8]),
    ],
)
def test_floors_count_quantized_weights_once_and_fp8_tensor_cores_where_they_are_used(
    published, tmp_path, quantize, platform, floors
):
    folder = tmp_path / "quantized"
    random_model.main([published("qwen3-8b"), str(folder), "--quantize", quantize])
    costs = DecoderCosts(setup_for(folder, platform, load_format="dummy"))
    assert floors_of(costs) == pytest.approx(floors, rel=0.01)


def test_floors_count_the_fp8_cache_with_its_scales(published):
    def floor_ms(**settings):
        costs = DecoderCosts(setup_for(published("qwen3-8b"), **settings))
        return floors_of(costs, ["decode-long"])[0]

    cached_heads = 64 * 4064 * 36 * 2 * 8
    saved_ms = cached_heads * (2 * 128 - (128 + 4)) / CEILINGS.bytes_per_second * 1e3
    assert floor_ms() - floor_ms(kv_cache_dtype="fp8") == pytest.approx(saved_ms, rel=0.001)


def test_the_estimate_of_a_run_s_time_counts_cached_prompts_once(published):
    costs = DecoderCosts(setup_for(published("qwen3-8b")))
    seconds = [costs.min_seconds(call, CEILINGS) for call in STANDARD["decode-long"].calls]
    prefill_seconds = 64 * floors_of(costs, ["prefill"])[0] / 1e3
    assert prefill_seconds < sum(seconds) < 2 * prefill_seconds


def test_the_long_decode_s_requests_all_decode_in_every_timed_step(
    turnout, tiny, quick, monkeypatch
):
    steps = []
    execute_model = ModelRunner.execute_model

    def watched(self, inputs):
        steps.append((len(inputs.decode_seq_lens), inputs.num_tokens))
        execute_model(self, inputs)

    monkeypatch.setattr(ModelRunner, "execute_model", watched)
    flags = ["--workload", "decode-long", "--max-num-batched-tokens", 32, "--json"]
    status, out, _ = turnout("bench", "engine", tiny("qwen3"), *quick, *flags)
    assert status == 0
    assert not any("prefix" in departure for departure in json.loads(out)["departures"])
    last_blocks = [(0, 3 * 8)]
    # Three runs of five tokens, and then a warm-up and three runs of one.
    assert steps[-19:] == (last_blocks + [(3, 3)] * 4) * 3 + last_blocks * 4


def test_prompts_that_the_prefix_cache_has_lost_give_no_figure(tiny):
    calls = WorkloadRunner(Recorder(), dict, setup_for(tiny("qwen3")).model_config)
    with pytest.raises(RuntimeError, match="2 of 2 prompts were not in the prefix cache"):
        calls.run(workloads.long_decode(batch_size=2, input_len=400, num_steps=2))


def test_the_script_runs_the_chosen_workloads_on_a_quantized_folder(
    tiny, tmp_path, monkeypatch, capsys
):
    source = tmp_path / "config_only"
    source.mkdir()
    shutil.copy(tiny("qwen3") / "config.json", source)
    random_model.main([str(source), str(tmp_path / "model"), "--quantize", "fp8"])
    chosen = {"prefill": workloads.prefill(8), "mixed": workloads.mixed(2, 2, 4)}
    monkeypatch.setattr(workloads_script, "make_workloads", lambda size: chosen)
    settings = dict(kv_cache_memory_bytes=1 << 20, max_num_seqs=2, trial=False, kernels="reference")
    flags = ["--workload", "prefill", "--settings", json.dumps(settings)]
    workloads_script.main(["turnout", str(tmp_path / "model"), *flags])
    result = json.loads(capsys.readouterr().out.splitlines()[-1].removeprefix("RESULT"))
    assert (result["settings"], "mixed" in result) == (settings, False)
    assert result["prefill"] > 0


@pytest.mark.parametrize(
    ("platform", "user_settings", "dropped", "left_out"),
    [
        (H100, {}, [], {}),
        (H100, {"gpu_memory_utilization": 0.5}, ["kv_cache_memory_bytes"], {}),
        (
            H100,
            {"max_num_seqs": 8},
            [],
            {"decode-batch": "64 sequences in one step, and the engine takes 8"},
        ),
        (
            H100,
            {"max_model_len": 2048},
            [],
            {"prefill": "a context of 4,097 tokens, and the engine has 2,048"},
        ),
        (card("sm_80", 40), {}, ["kv_cache_memory_bytes"], {}),
        (
            card("sm_86", 24),
            {},
            ["kv_cache_memory_bytes"],
            {"decode-batch": "cannot hold 64 sequences of 769 tokens"},
        ),
        (card("sm_75", 40), {}, ["dtype", "kv_cache_memory_bytes"], {}),
    ],
)
def test_only_what_does_not_fit_departs_from_the_standard(
    published, platform, user_settings, dropped, left_out
):
    model = published("qwen3-8b")
    user_settings = {"model": model, **user_settings}
    free = platform.memory - GIB // 2
    settings = fit_settings(setup_for(model, platform), user_settings, "standard", free)
    standard = standard_settings(vision=False)
    kept = {name: value for name, value in standard.items() if name not in dropped}
    assert settings == kept | user_settings
    limits = plan_memory(setup_for(settings.pop("model"), platform, **settings), free)
    for name in default_names(vision=False):
        reason = why_cannot_run(STANDARD[name], limits)
        if name in left_out:
            assert left_out[name] in reason
        else:
            assert reason is None


def test_the_report_has_each_figure_or_the_reason_for_none(turnout, tiny, quick):
    status, out, _ = turnout("bench", "engine", tiny("qwen2_5_omni"), *quick, "--json")
    report = json.loads(out)
    assert status == 0
    assert report["version"] == 1
    assert report["model"]["random_weights"] is True
    assert report["size"] == "small"
    assert report["plan_key"]
    assert "torch" in report["platform"]["libraries"]
    assert report["start_s"] > 0
    departures = {"the workloads are small", "max_model_len is 128, not 8192", "trial is False"}
    assert departures <= set(report["departures"])
    results = {result["workload"]: result for result in report["results"]}
    runs = {name: len(result["samples"]) for name, result in results.items()}
    assert runs == {"decode": 3, "decode-batch": 3, "prefill": 0, "image": 7, "image-batch": 1}
    assert results["prefill"]["note"] == "it needs a context of 201 tokens, and the engine has 128"
    assert results["image"]["median"] == sorted(results["image"]["samples"])[3]
    with_floor = [name for name, result in results.items() if result["floor"]]
    assert with_floor == ["decode", "decode-batch", "prefill"]
    without_spread = [name for name, result in results.items() if result["spread"] is None]
    assert without_spread == ["prefill", "image-batch"]


def test_ctrl_c_keeps_the_figures_so_far(turnout, tiny, quick, monkeypatch):
    def samples(self, workload, progress):
        if workload.unit == "tokens/s":
            raise KeyboardInterrupt
        progress(0)
        return [2.0, 3.0, 5.0]

    monkeypatch.setattr(WorkloadRunner, "run", samples)
    status, out, err = turnout(
        "bench", "engine", tiny("llama"), *quick, "--workload", "mixed", "--workload", "decode"
    )
    assert (status, "with random weights" in out, "mixed" in out) == (130, True, False)
    assert "Decode, batch 1, ms/step 3.00 3 50.0%" in " ".join(out.split())
    assert "Decode, batch 1 (1 of 2)" in err


def test_the_benchmarks_say_when_other_work_disturbed_their_floors(
    turnout, tiny, quick, monkeypatch
):
    monkeypatch.setattr(Disturbance, "spoils_timing", True)
    status, out, _ = turnout(
        "bench", "engine", tiny("qwen3"), *quick, "--workload", workloads.NAMES[0]
    )
    assert status == 0
    assert "other work disturbed the measurement of the device's limits" in out
    monkeypatch.setattr("turnout.bench.kernels.measure_ceilings", lambda device, dtype: CEILINGS)
    status, out, _ = turnout(
        "bench", "kernels", "--op", "norm", "--tokens", "1", "--no-compile", "--device", "cpu"
    )
    assert (status, "Other work on the device disturbed" in out, "×" in out) == (0, True, False)


def test_long_work_is_announced_before_it_starts(tiny, monkeypatch, caplog):
    monkeypatch.setattr(bench, "measure_ceilings", lambda device, dtype: Ceilings(1e9, 1e9, 1))
    for size, warned in (("small", False), ("standard", True)):
        with caplog.at_level(logging.WARNING, "turnout"):
            bench.EngineBench(
                {"model": str(tiny("qwen3")), "device": "cpu"}, [], size
            ).measure_ceilings()
        assert (
            "minutes at the least; --size small or --workload chooses less" in caplog.text
        ) == warned


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", "--workload image", "the workload image cannot run: the model takes only text"),
        (
            "qwen3_vl",
            "--workload image --limit-mm-per-prompt.image 0",
            "limit_mm_per_prompt switches images off",
        ),
        (
            "llama",
            "--workload prefill --size standard --max-model-len 512",
            "engine has 512; --size small fits",
        ),
        ("llama", "--max-model-len 32", "the workload decode cannot run: it needs a context of"),
        ("llama", "--workload decode-long --no-enable-prefix-caching", "without prefix caching"),
        ("llama", "--workload all", "invalid choice: 'all'"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weight_is_loaded(
    turnout, tiny, monkeypatch, family, flags, message
):
    monkeypatch.delattr(bench, "LLM")
    status, out, err = turnout("bench", "engine", tiny(family), *flags.split())
    assert status and not out
    assert message in err
