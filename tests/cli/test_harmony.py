"""gpt-oss's replies through the engine, from Python and from the command.

A token mask scripts what the model says.
"""

import json
import shutil
import socket
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support.engines import assert_drained, small_llm, turn
from turnout import SamplingParams, ToolCall
from turnout.cli.main import main
from turnout.engine.core import EngineCore
from turnout.structured_output import bitmask

NEXT = "<|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm…<|end|>{NEXT}"
ANSWER = "<|channel|>final<|message|>Sun.<|return|>"
CALL = '<|channel|>commentary to=functions.sky<|message|>{"a":1}]<|call|>'
TOOLS = [{"type": "function", "function": {"name": "sky"}}]
PARAMS = SamplingParams(max_tokens=200)
EXTRAS = """{% if reasoning_effort %}{{ reasoning_effort }}{% endif %}
{%- for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"""


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A model that does not stop at <|call|>, whose template shows the effort and the tools."""
    folder = shutil.copytree(tiny("gpt_oss"), tmp_path_factory.mktemp("harmony") / "model")
    end = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|end|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    template = folder / "chat_template.jinja"
    template.write_text(EXTRAS + template.read_text())
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return small_llm(folder)


@pytest.fixture
def say(folder, monkeypatch):
    """Makes the model say a text and then "x" for ever, and returns the text's tokens."""
    add_request = EngineCore.add_request
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def script(text):
        tokens = tokenizer.encode(text).ids

        def add_scripted(core, request_id, prompt, params, *grammar, **options):
            def mask(output):
                next_token = tokens[len(output)] if len(output) < len(tokens) else ord("x")
                return bitmask.pack(np.arange(core.validator.vocab_size) == next_token)

            return add_request(core, request_id, prompt, params, lambda: mask, **options)

        monkeypatch.setattr(EngineCore, "add_request", add_scripted)
        return tokens

    return script


@pytest.fixture
def generate(folder, capsys):
    """Runs `turnout generate`, and returns its status, its output and its error output."""

    def run(*flags, model=folder):
        capsys.readouterr()
        common = ["--prompt=Hi", "--max-model-len=256", "--enforce-eager", "--no-trial"]
        status = main(["generate", str(model), *common, *flags])
        return status, *capsys.readouterr()

    return run


def fields(outputs):
    reply = outputs[0].outputs[0]
    return reply.reasoning, reply.text, reply.tool_calls, reply.finish_reason


def test_chat_and_tools_need_no_network_and_no_cache(folder, say, monkeypatch, tmp_path):
    network = Mock(side_effect=OSError("no network"))
    monkeypatch.setattr(socket.socket, "connect", network)
    monkeypatch.setattr(socket.socket, "connect_ex", network)
    monkeypatch.setattr(socket, "getaddrinfo", network)
    for variable in ("HF_HOME", "TIKTOKEN_CACHE_DIR", "TIKTOKEN_RS_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    for library in ("openai_harmony", "tiktoken"):  # they could download without Python's sockets
        monkeypatch.setitem(sys.modules, library, None)
    llm = small_llm(folder)
    messages = turn("Weather?")

    tokens = say(THOUGHT + CALL)
    outputs = llm.chat(messages, PARAMS, tools=TOOLS)
    reply = outputs[0].outputs[0]
    assert outputs[0].prompt.startswith("sky")
    assert fields(outputs) == ("Hm…", "", [ToolCall("sky", '{"a":1}]')], "stop")
    assert (reply.token_ids, reply.stop_reason) == (tokens, None)

    say(ANSWER)
    messages += [
        {
            "role": "assistant",
            "content": reply.text,
            "reasoning": reply.reasoning,
            "tool_calls": reply.tool_calls,
        },
        {"role": "tool", "content": "Clear"},
    ]
    assert fields(llm.chat(messages, PARAMS, tools=TOOLS)) == (None, "Sun.", [], "stop")
    assert_drained(llm)
    network.assert_not_called()
    assert not list(tmp_path.iterdir())


def test_ignore_eos_goes_on_past_a_call(llm, say):
    params = SamplingParams(max_tokens=len(say(CALL)) + 2, ignore_eos=True)
    outputs = llm.chat(turn("Hi"), params)
    assert fields(outputs) == (None, "xx", [ToolCall("sky", '{"a":1}]')], "length")


def test_a_reply_cut_off_in_a_header_still_finishes(llm, say):
    params = SamplingParams(max_tokens=len(say(THOUGHT + "<|channel|>commentary to=functions.sk")))
    assert fields(llm.chat(turn("Hi"), params)) == ("Hm…", "", [], "length")


def test_a_continued_message_and_a_raw_prompt_are_read_from_where_they_end(llm, say):
    say(" is up.<|end|><|return|>")
    messages = [*turn("Hi"), {"role": "assistant", "content": "The sun"}]
    outputs = llm.chat(messages, PARAMS, add_generation_prompt=False, continue_final_message=True)
    assert fields(outputs) == (None, " is up.", [], "stop")
    assert fields(llm.generate("The sun", PARAMS)) == (None, " is up.", [], "stop")
    in_reasoning = f"{NEXT}<|channel|>analysis<|message|>The sun"
    assert fields(llm.generate(in_reasoning, PARAMS)) == (" is up.", "", [], "stop")


def test_the_command_keeps_reasoning_off_standard_output(generate, say):
    say(THOUGHT + ANSWER)
    status, out, err = generate()
    assert (status, out) == (0, "Sun.\n")
    assert err.endswith("\nHm…\n\n")


@pytest.mark.parametrize(("no_color", "shown"), [("", "\x1b[2m…\x1b[0m"), ("1", "Hm…")])
def test_reasoning_is_dim_on_a_terminal(generate, say, monkeypatch, no_color, shown):
    say(THOUGHT + ANSWER)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    _, out, err = generate()
    assert out == "Sun.\n"
    assert shown in err


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2J\n"), (False, "\x1b[2J\n")])
def test_a_reply_cannot_drive_a_terminal(generate, say, monkeypatch, is_terminal, shown):
    say(THOUGHT + ANSWER.replace("Sun.", "\x1b[2J"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert generate()[1] == shown


def test_the_command_reports_a_tool_call(generate, say):
    say(THOUGHT + CALL)
    _, out, err = generate()
    assert out == "\n"
    assert err.endswith('Hm…\nturnout: warning: the model called the tool sky with {"a":1}]\n')
    printed = json.loads(generate("--json", "--reasoning-effort", "high")[1])
    assert (printed["reasoning"], printed["text"]) == ("Hm…", "")
    assert printed["tool_calls"] == [{"name": "sky", "arguments": '{"a":1}]'}]
    assert printed["prompt_token_ids"][:4] == list(b"high")


def test_the_command_says_when_the_limit_came_before_the_answer(generate, say):
    say("<|channel|>analysis<|message|>")
    status, out, err = generate("--max-tokens", "12")
    assert (status, out) == (0, "\n")
    warning = "the reply was cut off after 12 tokens, while the model was still reasoning"
    assert f"xx\nturnout: warning: {warning}" in err


@pytest.mark.parametrize(
    ("flags", "family", "cause"),
    [(["--raw"], "gpt_oss", "--raw leaves out"), ([], "llama", "does not read it")],
)
def test_a_reasoning_effort_that_would_do_nothing_is_refused(generate, tiny, flags, family, cause):
    status, out, err = generate("--reasoning-effort", "low", *flags, model=tiny(family))
    assert (status, out) == (1, "")
    assert cause in err
