"""Scripts that were written for vLLM run with only the import changed."""

import dataclasses
import json
import re

import pytest

import turnout
from tests.support.processes import ROOT, run_python
from turnout import LLM, EngineArgs
from turnout.config.engine import EngineConfig
from turnout.inputs import TextPrompt, TokensPrompt
from turnout.outputs import CompletionOutput, RequestOutput
from turnout.sampling_params import SamplingParams, StructuredOutputsParams
from turnout.utils.argparse_utils import FlexibleArgumentParser

SMALL = "--no-trial --dtype float32 --max_model_len 256 --max-num-seqs=4 --kv-cache-memory-bytes 8M"


@pytest.fixture
def parser():
    """A parser as in vLLM's examples: the engine's flags, a default model, and flags of its own."""
    parser = FlexibleArgumentParser()
    assert EngineArgs.add_cli_args(parser) is parser
    parser.set_defaults(model="some/model")
    parser.add_argument_group("Sampling parameters").add_argument("--max-tokens", type=int)
    return parser


def test_a_script_passes_its_flags_on_to_llm(parser, tiny):
    arguments = vars(
        parser.parse_args(["--model", str(tiny("llama")), "--max_tokens", "3", *SMALL.split()])
    )
    max_tokens = arguments.pop("max_tokens")
    llm = LLM(**arguments)
    params = llm.get_default_sampling_params()
    params.max_tokens = max_tokens
    params.structured_outputs = StructuredOutputsParams(regex="[a-z]{9}")

    outputs = llm.generate([TextPrompt(prompt="Hi"), TokensPrompt(prompt_token_ids=[1, 2])], params)
    assert isinstance(params, SamplingParams)
    assert isinstance(outputs[0], RequestOutput)
    assert isinstance(outputs[0].outputs[0], CompletionOutput)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [3, 3]


def test_flags_that_are_left_out_have_the_engine_s_defaults(parser):
    arguments = vars(parser.parse_args([]))
    del arguments["max_tokens"]
    assert arguments == dataclasses.asdict(EngineArgs("some/model"))
    assert (arguments["seed"], arguments["tensor_parallel_size"]) == (0, 1)
    assert EngineConfig.from_arguments(**arguments) == EngineConfig(model="some/model")


def test_an_llm_is_made_from_engine_args(parser, tiny):
    engine_args = EngineArgs.from_cli_args(parser.parse_args(SMALL.split()))
    engine_args.model = tiny("llama")
    engine_args.override_generation_config = {"top_k": 7}
    assert LLM.from_engine_args(engine_args).get_default_sampling_params().top_k == 7


def test_engine_args_may_be_changed_and_are_checked_when_they_are_used(parser):
    engine_args = EngineArgs.from_cli_args(
        parser.parse_args(["--limit-mm-per-prompt.video", "0", "-pp", "2"])
    )
    assert engine_args == EngineArgs(
        model="some/model", limit_mm_per_prompt={"video": 0}, pipeline_parallel_size=2
    )
    with pytest.raises(ValueError, match="pipeline_parallel_size=2 is not supported"):
        EngineConfig.from_arguments(**vars(engine_args))
    engine_args.pipeline_parallel_size = 1
    assert EngineConfig.from_arguments(**vars(engine_args)).limit_mm_per_prompt == {"video": 0}
    with pytest.raises(TypeError, match="enable_lora"):
        EngineArgs(model="some/model", enable_lora=True)


def test_a_script_s_own_flags_keep_their_meaning(parser, capsys):
    parser.add_argument("--snake_case")
    parser.add_argument("--prompt", nargs="+")
    parser.add_argument("--config")
    parser.add_argument("--tag", action="append")
    arguments = parser.parse_args(
        ["--snake_case", "a", "--prompt", "b", "c", "--config", "d", "--tag=e", "--tag=f"]
    )
    assert (arguments.snake_case, arguments.prompt, arguments.config) == ("a", ["b", "c"], "d")
    assert (arguments.tag, capsys.readouterr().err) == (["e", "f"], "")


def test_a_default_that_a_script_set_first_is_kept():
    parser = FlexibleArgumentParser()
    parser.set_defaults(seed=7)
    assert EngineArgs.add_cli_args(parser).parse_args([]).seed == 7


def test_a_script_takes_a_config_file(parser, tmp_path):
    (tmp_path / "flags.yaml").write_text(
        "model: 3.10\nmax-tokens: 5\nseed: 1\nenable_prefix_caching: false"
    )
    arguments = parser.parse_args(["--seed", "2", "--config", str(tmp_path / "flags.yaml")])
    assert (arguments.model, arguments.max_tokens, arguments.seed) == ("3.10", 5, 2)
    assert arguments.enable_prefix_caching is False
    assert not hasattr(arguments, "config")


def test_a_config_file_gives_required_repeatable_and_json_flags(parser, tmp_path):
    parser.add_argument("--output", required=True)
    parser.add_argument("--tag", action="append")
    parser.add_argument("--extra", type=json.loads)
    (tmp_path / "flags.yaml").write_text("output: here\ntag: [a, b]\nextra: {top_k: 5}")
    config = ["--config", str(tmp_path / "flags.yaml")]
    arguments = parser.parse_args(config)
    assert (arguments.output, arguments.tag, arguments.extra) == ("here", ["a", "b"], {"top_k": 5})
    arguments = parser.parse_args([*config, "--tag", "c", "--mm-processor-kwargs.max_pixels", "1M"])
    assert (arguments.tag, arguments.mm_processor_kwargs) == (["c"], {"max_pixels": 1 << 20})
    with pytest.raises(SystemExit):
        parser.parse_args([])


def test_a_command_does_not_replace_its_config_file(request, tiny, tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text("dtype: float32")
    status, _, errors = request.getfixturevalue("turnout")(
        "explain", tiny("llama"), "--config", path, "--save", path
    )
    assert (status, path.read_text()) == (1, "dtype: float32")
    assert str(path) in errors


def test_a_script_s_help_needs_no_pytorch():
    script = """
import sys, turnout.outputs, turnout.inputs, turnout.sampling_params
from turnout.utils.argparse_utils import FlexibleArgumentParser
print(turnout.EngineArgs.add_cli_args(FlexibleArgumentParser()).format_help(), *sys.modules)
"""
    words = run_python("-c", script).stdout.split()
    assert "--max-model-len" in words
    assert "torch" not in words


def test_the_docs_name_every_setting():
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in vars(EngineArgs()) if not re.search(rf"[`(]{name}\b", manual)] == []


def test_the_command_prints_the_package_s_version(request):
    outcome = request.getfixturevalue("turnout")("--version")
    assert outcome == (0, f"turnout {turnout.__version__}\n", "")
