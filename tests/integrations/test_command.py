"""`turnout eval`, with lm_eval's own parser."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support.tasks import CHOICE, GENERATION, needs_lm_eval, offline

pytestmark = needs_lm_eval

SMALL = (
    "dtype=float32,trial=False,enforce_eager=True,max_model_len=512,kv_cache_memory_bytes=16777216"
)
WITHOUT_THE_HF_EXTRA = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
hidden = ("transformers", "accelerate")
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find(name, *rest)
from tests.support.tasks import offline
from turnout.cli.main import main
with offline():
    sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def evaluate(turnout, tasks):
    def run(*arguments):
        with offline():
            return turnout("eval", "--include_path", tasks, "--tasks", CHOICE, *arguments)

    return run


@pytest.fixture(autouse=True)
def own_logs(monkeypatch):
    """lm_eval's handler would keep one test's standard error for good."""
    monkeypatch.setattr("lm_eval.utils.setup_logging", Mock())


def test_a_vllm_command_runs_with_only_the_name_replaced_and_needs_no_transformers(
    tiny, tasks, tmp_path
):
    command = f"""
        eval --model turnout --model_args pretrained={tiny("gpt_oss")}/ --trust_remote_code
        --tasks {CHOICE},{GENERATION} --num_fewshot 5 --batch_size auto
        --num_fewshot 1 --model_args {SMALL} --include_path {tasks}/ -o {tmp_path}/
    """.split()
    script = [sys.executable, "-c", WITHOUT_THE_HF_EXTRA]
    done = subprocess.run(
        [*script, *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert CHOICE in done.stdout and "exact_match" in done.stdout
    (path,) = tmp_path.glob("*/results_*.json")
    results = json.loads(path.read_text())
    assert results["n-shot"] == {CHOICE: 1, GENERATION: 1}
    assert (results["model_source"], results["max_length"]) == ("turnout", 512)


@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [
        ([], None, ("turnout", "auto", "auto")),
        (["--device", "cpu", "--batch_size", "4"], None, ("turnout", "cpu", "4")),
        (["--model", "hf"], None, ("hf", "cuda:0", 1)),
        ([], "device: cpu", ("turnout", "cpu", "auto")),
        ([], "model: hf", ("hf", "cuda:0", 1)),
        (["--model", "turnout"], "model: hf\nbatch_size: 2", ("turnout", "auto", 2)),
    ],
)
def test_defaults_yield_to_flags_and_to_a_config_file(
    evaluate, monkeypatch, tmp_path, flags, config, expected
):
    run = Mock(return_value=None)
    monkeypatch.setattr("lm_eval.evaluator.simple_evaluate", run)
    if config:
        (tmp_path / "run.yaml").write_text(config)
        flags = [*flags, "--config", tmp_path / "run.yaml"]
    argv = list(sys.argv)
    assert evaluate(*flags)[0] == 0
    assert (
        tuple(run.call_args.kwargs[name] for name in ("model", "device", "batch_size")) == expected
    )
    assert sys.argv == argv


def test_a_refused_argument_is_one_line(evaluate, tiny):
    status, _, errors = evaluate("--model_args", f"pretrained={tiny('llama')},data_parallel_size=2")
    assert status == 1
    assert errors == "turnout: error: data_parallel_size=2 is not supported; only 1 is\n"


def test_the_vllm_backend_without_vllm_points_to_turnouts(evaluate, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    status, _, errors = evaluate("--model", "vllm")
    assert (status, errors.count("\n")) == (1, 1) and "--model turnout" in errors


@pytest.mark.parametrize("name", ["file", "file/out", "file/out.json"])
def test_a_bad_output_path_is_refused_before_the_run(evaluate, monkeypatch, tmp_path, name):
    run = Mock(return_value=None)
    monkeypatch.setattr("lm_eval.evaluator.simple_evaluate", run)
    (tmp_path / "file").write_text(f"output_path: {tmp_path / name}")
    for flags in (["--output_path", tmp_path / name], ["--config", tmp_path / "file"]):
        status, _, errors = evaluate(*flags)
        assert (status, run.called) == (1, False) and f"cannot write {tmp_path / name}" in errors


def test_help_is_that_of_lm_eval(turnout):
    status, output, _ = turnout("eval", "--help")
    assert status == 0 and "Language Model Evaluation Harness" in output
    status, output, _ = turnout("eval", "run", "--help")
    assert status == 0 and "--num_fewshot" in output


def test_a_missing_extra_is_named(turnout, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert turnout("eval", "--help") == (
        1,
        "",
        "turnout: error: turnout eval needs lm_eval: pip install lm_eval\n",
    )
