import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.cases import exhaustive
from tests.support.engines import PICTURES
from tests.support.oracle import Oracle
from tests.support.processes import run_python
from turnout.cli import generate
from turnout.dispatch.timing import Ceilings

GREEDY = ["--temperature=0", "--max-tokens=12", "--dtype=float32", "--max-model-len=256"]


@pytest.mark.parametrize(("images", "raw"), [(0, False), (0, True), (2, False)])
def test_generate_gives_what_transformers_gives(turnout, tiny, tmp_path, images, raw):
    flags = ["generate", tiny("qwen3_vl"), "--prompt", "-What is this?", *GREEDY, *["--raw"] * raw]
    flags.append("--no-trial")  # the test without Triton runs a tried plan beside transformers
    for number, image in enumerate(PICTURES[:images]):
        image.save(tmp_path / f"{number}.png")
        flags += ["--image", tmp_path / f"{number}.png"]
    expected = Oracle(tiny("qwen3_vl")).greedy("-What is this?", PICTURES[:images], 12, raw)
    status, out, _ = turnout(*flags, "--json")
    text = bytes(expected.token_ids).decode(errors="replace")
    assert status == 0
    assert json.loads(out) == (
        dict(
            text=text,
            prompt_token_ids=expected.prompt_token_ids,
            token_ids=expected.token_ids,
            logprobs=pytest.approx(expected.logprobs, abs=1e-4),
            finish_reason="length",
        )
    )
    status, out, err = turnout(*flags)
    assert (status, out) == (0, text + "\n")
    assert "Loading weights" in err


def test_generate_streams_and_says_when_its_default_limit_cut_the_reply(turnout, tiny, monkeypatch):
    finished_flags = []
    monkeypatch.setattr(generate, "DEFAULT_MAX_TOKENS", 9)
    monkeypatch.setattr(
        generate._StreamPrinter,
        "__call__",
        lambda self, update: finished_flags.append(update.request_output.finished),
    )
    _, _, err = turnout("generate", tiny("llama"), "--prompt", "Hi", "--ignore-eos", "--no-trial")
    assert finished_flags == [False] * 8 + [True]
    assert "cut off after 9 tokens: --max-tokens allows more" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "x" * 9000], "max_model_len is 8192"),
        (["--prompt", "Hi", "--image", "absent.jpg"], "absent.jpg"),
        (["--prompt", "Hi", "--image", __file__], "test_commands.py"),
        (["--prompt", "Hi", "--temperature", "nan"], "temperature must be"),
        (["--prompt", "Hi", "--top-k", "many"], "--top-k"),
        (["--prompt", "Hi", "--kernels", "-flash"], "'flash' is not a known provider"),
        (["--prompt", "Hi", "--kv-cache-memory-bytes", str(1 << 50)], "does not fit"),
        (["--prompt", "Hi", "--mm-processor-kwargs", "{"], "is not JSON"),
        (["--prompt", "Hi", "--image", "https://example.invalid/a.jpg"], "does not download media"),
        ([], "--prompt"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_loaded(turnout, tiny, flags, message):
    status, out, err = turnout("generate", tiny("qwen3_vl"), *flags)
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert err.startswith("turnout: error: ")
    assert message in err


def test_generate_works_without_triton_or_transformers(tiny):
    script = (
        "import sys; sys.modules.update(triton=None, transformers=None); import turnout.__main__"
    )
    done = run_python("-c", script, "generate", tiny("qwen3"), "--prompt", "Hi", "--json", *GREEDY)
    assert done.returncode == 0, done.stderr
    expected_ids = Oracle(tiny("qwen3")).greedy("Hi", count=12).token_ids
    assert json.loads(done.stdout)["token_ids"] == expected_ids
    assert ("no graphs are captured: install triton" in done.stderr) == torch.cuda.is_available()


def test_bench_kernels_refuses_an_op_that_the_device_never_runs(turnout):
    status, _, err = turnout("bench", "kernels", "--op", "w8a8_linear", "--device", "cpu")
    assert status != 0
    assert "no model uses w8a8_linear on CPU with these settings" in err


@pytest.mark.parametrize("compiled", [False, exhaustive(True)])
def test_bench_kernels_reports_every_contender_and_the_floor(turnout, compiled):
    flags = [] if compiled else ["--no-compile"]
    status, out, _ = turnout("bench", "kernels", "--op", "norm", "--tokens", "3", "--json", *flags)
    (result,) = json.loads(out)["results"]
    providers = [
        "triton" if torch.cuda.is_available() else "numba",
        "reference",
        *["torch.compile"] * compiled,
    ]
    assert status == 0
    assert result["op"] == "norm"
    assert result["tokens"] == 3
    assert result["planned"] == providers[0]
    assert [(kernel["provider"], kernel["note"]) for kernel in result["kernels"]] == [
        (name, None) for name in providers
    ]
    assert all(kernel["median_us"] > 0 for kernel in result["kernels"])
    assert result["floor_us"] > 0


@pytest.mark.exhaustive
def test_bench_kernels_can_run_every_op_of_a_model(turnout, tiny):
    status, out, _ = turnout("bench", "kernels", tiny("qwen3_vl"), "--tokens", "40", "--no-compile")
    assert (status, "failed" in out) == (0, False)
    assert {line.split()[0] for line in out.splitlines()[4:] if line[0] != " "} == {
        *("attention", "embedding", "linear", "norm", "rope", "sampling", "vision_attention")
    }


def test_bench_kernels_takes_a_model_s_quantization(turnout, tiny, monkeypatch):
    ceilings = Ceilings(1e9, 1e9, 1)
    monkeypatch.setattr("turnout.bench.kernels.measure_ceilings", lambda device, dtype: ceilings)
    flags = ["-q", "int8", "--kv-cache-dtype", "fp8", "--kernels=-numba,-triton", "--no-compile"]
    flags += ["--op", "quantized_linear", "--op", "rope", "--tokens", "1", "--json"]
    status, out, _ = turnout("bench", "kernels", tiny("qwen3"), *flags)
    specs = {result["op"]: result["spec"] for result in json.loads(out)["results"]}
    assert status == 0
    assert specs["quantized_linear"]["weight_type"] == "int8"
    assert specs["rope"]["cache_dtype"] == "float8_e4m3fn"

    status, _, err = turnout("bench", "kernels", *flags)
    assert (status, "need a MODEL" in err) == (1, True)


def test_an_overflow_is_an_error_and_not_a_reply(turnout, tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny("llama") / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] = (
        weights["model.layers.1.mlp.down_proj.weight"] * 1e5
    )
    save_file(weights, tmp_path / "model.safetensors")
    status, out, err = turnout(
        "generate", tmp_path, "--prompt", "Hi", "--dtype", "float16", "--json", "--no-trial"
    )
    assert status == 1
    assert json.loads(out)["logprobs"] == []
    assert json.loads(out)["finish_reason"] == "error"
    assert "logits are not finite" in err


def test_a_terminal_that_knows_only_ascii_still_gets_the_reply(tiny):
    flags = ["--prompt", "Hi", "--enforce-eager", "--no-trial", *GREEDY]
    done = run_python("-m", "turnout", "generate", tiny("qwen3"), *flags, PYTHONIOENCODING="ascii")
    text = bytes(Oracle(tiny("qwen3")).greedy("Hi", count=12).token_ids).decode(errors="replace")
    assert not text.isascii()
    escaped_lines = (text + "\n").encode("ascii", "backslashreplace").decode().splitlines()
    assert done.stdout.splitlines() == escaped_lines


def test_generate_is_greedy_unless_the_model_or_a_flag_asks_for_sampling(turnout, tiny, tmp_path):
    def reply(folder, *flags):
        common = ["--prompt=Hi", "--max-tokens=20", "--ignore-eos", "--no-trial"]
        _, out, _ = turnout("generate", folder, *common, *flags)
        return out

    shutil.copytree(tiny("qwen3"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true}')
    greedy = reply(tiny("qwen3"))
    seeded = reply(tiny("qwen3"), "--seed", "1")
    assert (
        reply(tmp_path, "--temperature", "0") == greedy != seeded == reply(tmp_path, "--seed", "1")
    )
    assert reply(tmp_path) != reply(tmp_path)
