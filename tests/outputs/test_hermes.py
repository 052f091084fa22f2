"""Replies in Qwen's format (hermes), from scripted and arbitrary tokens."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.outputs.sample_tokenizers import CORPUS, byte_level, harmony, qwen, sentence_piece
from tests.outputs.streams import fields, stream
from turnout.outputs.delta import ToolCallDelta
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.vocabulary import Vocabulary

TOKENIZER = qwen()
END = "<|im_end|>"
ASK = f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n"
CHAT = ParseOptions("chat", (Tool("f"), Tool("天")))
property_test = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def ids(text):
    return TOKENIZER.encode(text).ids


def parse(reply, prompt=ASK, options=CHAT, **params):
    tokens = ids(reply) if isinstance(reply, str) else reply
    return fields(stream(TOKENIZER, prompt, tokens, options, ends=ids(END), **params)[0])


def call(arguments="{}", name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nA\n\nB\n</think>\n\nC\n\nD\n", ("A\n\nB", "C\n\nD\n")),
        ("\n<think>\n\n</think>\n\n\n C", (None, "\n C")),
        ("\n\nC", (None, "\n\nC")),
        ("<think>\nCut\n", ("Cut\n", "")),
        ("A <think>B</think></tool_call>", (None, "A <think>B</think></tool_call>")),
        (f"<think>\nUse {call()}\n</think>\n\nNo", (f"Use {call()}", "No")),
        (
            f"<think>\nA\n</think>\n\n{call()}\n{call(name='天')}",
            ("A", "", ("f", "{}"), ("天", "{}")),
        ),
        (f"Wait.\n\n{call()}\n\nDone.", (None, "Wait.\nDone.", ("f", "{}"))),
    ],
)
def test_tags_sort_the_reply_and_take_their_newlines_with_them(reply, expected):
    assert parse(reply + END) == parse(reply) == expected


@pytest.mark.parametrize("params", [{}, dict(stop="<|im_start|>")])
@pytest.mark.parametrize(
    ("prompt", "before", "reasoning", "after"),
    [
        (ASK, "<think>", "\nSo 天\n", f"</think>\n\nC{END}"),
        (ASK + "<think>\n", "", "Cut off", ""),
        (ASK, "<think>", f"Use {call()} or", f"</think>{call()}{END}"),
        (ASK, "<think>", "A\n", call() + END),
        (ASK, "A <think>B</think>", "", END),
    ],
)
def test_the_tokens_inside_the_think_block_are_counted(prompt, before, reasoning, after, params):
    tokens = ids(before) + ids(reasoning) + ids(after)
    completion, _ = stream(TOKENIZER, prompt, tokens, CHAT, ends=ids(END), **params)
    assert completion.num_reasoning_tokens == len(ids(reasoning))


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (ASK + "<think>\n", ("A", "B")),
        (ASK + "<think>\nSo", ("\nA", "B")),
        (ASK + "<think>\n\n</think>\n\n", (None, "\nA\n</think>\n\nB")),
        (ASK + "<think>\n\n</think>\n\nUse <think>", (None, "\nA\n</think>\n\nB")),
        (ASK.replace("Hi", "Hi\nassistant\n<think>\n"), (None, "\nA\n</think>\n\nB")),
        ("<|im_start|>user\n<think>\n", (None, "\nA\n</think>\n\nB")),
        ("User: Hi\nBot:<think>\n", ("A", "B")),
        ("User: <think>\nBot:", (None, "\nA\n</think>\n\nB")),
    ],
)
def test_only_the_assistants_own_open_block_makes_the_reply_begin_as_reasoning(prompt, expected):
    assert parse("\nA\n</think>\n\nB", prompt) == expected


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>", "\n</think>\n\n"])
@pytest.mark.parametrize(
    "params", [{}, dict(skip_special_tokens=False, include_stop_str_in_output=True)]
)
def test_calls_that_end_the_turn_inside_the_think_block_are_calls(ending, params):
    name_last = '<tool_call>{"arguments": {"a": "</tool_call>"}, "name": "天"}</tool_call>'
    reply = f"Not {call('{}', '天')}, but:\n{call()}\n{name_last}{ending}{END}"
    expected = (f"Not {call('{}', '天')}, but:", "", ("f", "{}"), ("天", '{"a": "</tool_call>"}'))
    assert parse(f"<think>\n{reply}", **params) == expected
    assert parse(reply, ASK + "<think>\n", **params) == expected


def test_a_whole_call_ends_the_reasoning_without_its_closing_tag():
    assert parse(f"<think>\n{call().removesuffix('</tool_call>')}{END}") == (None, "", ("f", "{}"))


@pytest.mark.parametrize(
    "reasoning",
    [
        f"{call()}\nOr not.",
        call(name="unknown"),
        call('{"a": 1}]'),
        f'{call()}\n<tool_call>\n{{"name": "f", "arguments": {{"a": ',
        f"{call()}</tool_call>",
        "Use <tool_call>",
    ],
)
def test_any_other_call_inside_the_think_block_stays_reasoning(reasoning):
    assert parse(f"<think>\n{reasoning}{END}") == (reasoning, "")


def test_a_call_inside_the_think_block_is_reasoning_if_the_reply_goes_on_or_is_cut_off():
    assert parse(f"<think>\n{call()}") == (call(), "")
    reply = f"<think>\n{call()}\n</think>\n\n{call(name='天')}{END}"
    assert parse(reply) == (call(), "", ("天", "{}"))


def test_reasoning_about_the_tag_does_not_stall_the_stream():
    _, deltas = stream(TOKENIZER, ASK, ids("<think>\nA <tool_call> is x"), CHAT)
    assert "".join(delta.reasoning for delta in deltas[:-1]).startswith("A <tool_call> is")


def test_a_run_of_newlines_does_not_stall_the_stream():
    _, deltas = stream(TOKENIZER, ASK, ids("\n") * 9 + ids("A"), CHAT)
    assert [delta.text for delta in deltas] == [""] * 3 + ["\n"] * 6 + ["\n\n\nA"]


def test_the_name_comes_whole_and_the_arguments_as_they_are_written():
    arguments = '{"a": "天空", "b": {"c": [1, 2]}}'
    tokens = ids(call(arguments))
    _, deltas = stream(TOKENIZER, ASK, tokens, CHAT)
    first, *rest = (call for delta in deltas for call in delta.tool_calls)
    assert first == ToolCallDelta(0, "f", '{"')
    assert len(rest) > 10
    assert not any(delta.tool_calls for delta in deltas[-2:])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"name": "x", "n": 1e400}, "name": "f"}', '{"name": "x", "n": 1e400}'),
        (
            '{"name":"f","arguments":{"a":"</tool_call><tool_call>\\"}"}}',
            '{"a":"</tool_call><tool_call>\\"}"}',
        ),
        ('{"name": "f", "arguments": "{\\"a\\": \\"\\ud800\\"}"}', '{"a": "\\ud800"}'),
        ('{"name": "\\u0066"}', "{}"),
        ('{"name": "f", "arguments": null}', "{}"),
        ('{"n\\u0061me": "f", "\\u0061rguments": {"a": 1}}', '{"a": 1}'),
        ('{"name": "f", "arguments": {"a": 1}', '{"a": 1}'),
        ('{"name": "f", "arguments": {"a": "1}}', '{"a": "1}}\n'),
    ],
)
def test_a_call_is_read_in_any_usual_form_and_leaves_the_next_alone(body, arguments):
    reply = f"<tool_call>\n{body}\n</tool_call>\n{call()}"
    assert parse(reply) == (None, "", ("f", arguments), ("f", "{}"))


@pytest.mark.parametrize(
    "text",
    [
        call(name="unknown"),
        call("[1]"),
        "<tool_call>\nf(1)\n</tool_call>",
        '<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>',
        '<tool_call>{"name": ["f"]}</tool_call>',
        '<tool_call>\n{"name": "f',
        "<tool_call><tool_call>",
        pytest.param("<tool_call>" + "[" * 2000 + "</tool_call>", id="deep"),
    ],
)
def test_a_malformed_call_is_kept_as_text(text):
    assert parse(f"So:\n{text}") == (None, f"So:\n{text}")


def test_a_call_that_has_begun_keeps_what_it_got():
    cut_off = '<tool_call>\n{"name": "f", "arguments": {"a": "x'
    assert parse(cut_off) == (None, "", ("f", '{"a": "x'))
    assert parse(call('{"a":1}]')) == (None, "]}", ("f", '{"a":1}'))
    unclosed = call().removesuffix("</tool_call>")
    assert parse(unclosed + call()) == (None, "", ("f", "{}"), ("f", "{}"))


def test_the_parse_options_decide_what_is_parsed():
    reply = f"<think>\nA\n</think>\n\n{call()}"
    assert parse(reply, options=ParseOptions("chat")) == ("A", call())
    assert parse(reply, options=ParseOptions("offline")) == (None, reply)
    assert parse(reply, options=ParseOptions("plain")) == (None, reply)
    assert parse(reply + END, skip_special_tokens=False) == ("A", "", ("f", "{}"))


def test_stop_strings_apply_to_the_answer_alone():
    before = f"<think>\nEND\n</think>\n\n{call(json.dumps({'END': 1}))}"
    assert parse(before + "aENDb", stop="END") == ("END", "a", ("f", '{"END": 1}'))
    assert parse(before + "aEN", stop="END")[1] == "aEN"
    assert parse("<think>\nA\nB\n</think>\n\nC\nD", stop="\n") == ("A\nB", "C")


@property_test
@given(*[st.text(CORPUS + '{}"\\<>').map(lambda text: text.strip("\n"))] * 3)
def test_what_the_template_would_write_reads_back_in_any_script(reasoning, text, value):
    arguments = json.dumps({"a": value + "</tool_call>"}, ensure_ascii=False)
    answer = f"{text}\n" if text else ""
    reply = f"<think>\n{reasoning}\n</think>\n\n{answer}{call(arguments)}\n{call()}{END}"
    assert parse(reply) == (reasoning or None, text, ("f", arguments), ("f", "{}"))


TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FRAGMENTS = st.sampled_from([*TAGS, '{"name": "f", "arguments": {', *'{}"\\\n7']).map(ids)
ANY_TOKEN = st.integers(2, TOKENIZER.get_vocab_size() + 3).map(lambda token: [token])


@property_test
@given(st.lists(FRAGMENTS | ANY_TOKEN, max_size=30), st.sampled_from([ASK, ASK + "<think>\n"]))
def test_any_tokens_can_be_parsed_and_lose_no_words(runs, prompt):
    tokens = []
    for run in runs:
        tokens += run + ids("7" * (len(run) % 2))
    assert str(parse(tokens, prompt)).count("7") >= TOKENIZER.decode(tokens).count("7")


def test_the_parse_options_apply_to_harmony_too():
    tokenizer = harmony()
    prompt = "<|start|>assistant"

    def read(name, options):
        tokens = tokenizer.encode(f"<|channel|>commentary to={name}<|message|>{{}}<|call|>").ids
        return fields(stream(tokenizer, prompt, tokens, options)[0])

    assert read("functions.f", CHAT) == (None, "", ("f", "{}"))
    assert read("python", CHAT) == ("to=python {}", "")
    assert read("functions.f", ParseOptions("chat")) == ("to=functions.f {}", "")
    assert read("functions.f", ParseOptions("plain")) == (None, "commentary to=functions.f{}")


def test_only_a_model_with_a_format_has_its_unforced_calls_read():
    assert detect_reply_format(TOKENIZER).parses_tool_calls
    assert detect_reply_format(harmony()).parses_tool_calls
    assert not detect_reply_format(byte_level()).parses_tool_calls


@pytest.mark.parametrize("make", [qwen, sentence_piece])
def test_tokens_bytes_add_up_to_the_text(make):
    tokenizer = make()
    text = " the sky" + "".join(map(chr, [*range(0x100), 0xFFFD])) + "天地 🌍🦀<think>"
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    vocabulary = Vocabulary(tokenizer)
    assert b"".join(map(vocabulary.bytes, tokens)).lstrip(b" ") == text.lstrip(" ").encode()
    assert vocabulary.bytes(tokenizer.get_vocab_size() + 1) == b""
