"""gpt-oss's replies through the engine, from Python and from the command. A token mask scripts what the model says."""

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
    """Its generation config does not stop at <|call|>, and its template shows the effort and the tools."""
    folder = shutil.copytree(tiny("gpt_oss"), tmp_path_factory.mktemp("harmony") / "model")
    end = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|end|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    (folder / "chat_template.jinja").write_text(
        EXTRAS + (folder / "chat_template.jinja").read_text()
    )
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return small_llm(folder)


@pytest.fixture
def say(folder, monkeypatch):
    """Makes the model say a text and then "x" for ever, and returns the text's tokens."""
    add, tokenizer = EngineCore.add, Tokenizer.from_file(str(folder / "tokenizer.json"))

    def script(text):
        tokens = tokenizer.encode(text).ids

        def add_scripted(
            engine, request_id, prompt, params, new_mask=None
        ):  # a GPU's warm-up gives none
            ids = np.arange(engine.admission.vocab_size)
            add(
                engine,
                request_id,
                prompt,
                params,
                lambda: lambda output: ids == [*tokens[len(output) :], ord("x")][0],
            )

        monkeypatch.setattr(EngineCore, "add", add_scripted)
        return tokens

    return script


@pytest.fixture
def generate(folder, capsys):
    def run(*flags, model=folder):
        capsys.readouterr()
        status = main(
            [
                "generate",
                str(model),
                "--prompt",
                "Hi",
                "--max-model-len",
                "256",
                "--enforce-eager",
                *flags,
            ]
        )
        return status, *capsys.readouterr()

    return run


def fields(outputs):
    reply = outputs[0].outputs[0]
    return reply.reasoning, reply.text, reply.tool_calls, reply.finish_reason


def test_chat_and_tools_need_no_network_and_no_cache(folder, say, monkeypatch, tmp_path):
    network = Mock(side_effect=OSError("no network"))
    for owner, name in [
        (socket.socket, "connect"),
        (socket.socket, "connect_ex"),
        (socket, "getaddrinfo"),
    ]:
        monkeypatch.setattr(owner, name, network)
    for variable in ("HF_HOME", "TIKTOKEN_CACHE_DIR", "TIKTOKEN_RS_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    for library in (
        "openai_harmony",
        "tiktoken",
    ):  # which would download from outside Python's sockets
        monkeypatch.setitem(sys.modules, library, None)
    llm, messages = small_llm(folder), turn("Weather?")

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
    assert fields(llm.chat(turn("Hi"), params)) == (
        None,
        "xx",
        [ToolCall("sky", '{"a":1}]')],
        "length",
    )


def test_a_reply_cut_off_in_a_header_still_finishes(llm, say):
    params = SamplingParams(max_tokens=len(say(THOUGHT + "<|channel|>commentary to=functions.sk")))
    assert fields(llm.chat(turn("Hi"), params)) == ("Hm…", "", [], "length")


def test_a_continued_message_and_a_raw_prompt_are_read_from_where_they_end(llm, say):
    say(" is up.<|end|><|return|>")
    messages = [*turn("Hi"), {"role": "assistant", "content": "The sun"}]
    outputs = llm.chat(messages, PARAMS, add_generation_prompt=False, continue_final_message=True)
    assert (
        fields(outputs) == fields(llm.generate("The sun", PARAMS)) == (None, " is up.", [], "stop")
    )
    assert fields(llm.generate(f"{NEXT}<|channel|>analysis<|message|>The sun", PARAMS)) == (
        " is up.",
        "",
        [],
        "stop",
    )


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
    assert (out, shown in err) == ("Sun.\n", True)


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
    assert (
        "xx\nturnout: warning: the reply was cut off after 12 tokens, while the model was still reasoning"
        in err
    )


def test_a_reasoning_effort_that_would_do_nothing_is_refused(generate, tiny):
    for flags, model, cause in [
        (["--raw"], "gpt_oss", "--raw leaves out"),
        ([], "llama", "does not read it"),
    ]:
        status, out, err = generate("--reasoning-effort", "low", *flags, model=tiny(model))
        assert (status, out, cause in err) == (1, "", True)
