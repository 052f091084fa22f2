"""Stop strings in a reply's text, and those that hold special tokens or tags."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.outputs.sample_tokenizers import byte_level, harmony, qwen, sentence_piece
from tests.outputs.streams import fields, stream
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.outputs.stop_strings import StopStrings

BYTES = byte_level()
QWEN = qwen()
HARMONY = harmony()
PLAIN = ParseOptions("plain")
CHAT = ParseOptions("chat", (Tool("f"),))
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def read(tokenizer, prompt, reply, options, **params):
    """Returns the stop reason and the fields."""
    tokens = tokenizer.encode(reply, add_special_tokens=False).ids
    ends = [
        tokenizer.token_to_id(name) for name in ("</s>", "<|im_end|>", "<|return|>", "<|call|>")
    ]
    completion, _ = stream(tokenizer, prompt, tokens, options, ends, **params)
    return completion.stop_reason, *fields(completion)


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    chunks=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    include=st.booleans(),
    exempt=st.integers(0, 4),
)
def test_the_first_completed_stop_wins_however_the_text_is_cut(chunks, stops, include, exempt):
    text = "".join(chunks)
    expected = (text, None)
    for end in range(exempt + 1, len(text) + 1):
        stop = max(filter(text[:end].endswith, stops), key=len, default=None)
        if stop:
            expected = (text[: end if include else end - len(stop)], stop)
            break

    search = StopStrings(stops, include)
    search.arm(exempt)
    shown = ""
    stop = None
    for chunk in chunks:
        safe, stop = search.add(chunk)
        shown += safe
        if stop:
            break
    else:
        shown += search.rest()
    assert (shown, stop) == expected


def test_only_what_could_begin_a_stop_is_held_back():
    search = StopStrings(["END"], include_stop=False)
    search.arm()
    shown = [search.add(chunk)[0] for chunk in ["abc", "dE", "N", "E", "x"]]
    assert shown == ["abc", "d", "", "EN", "Ex"]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("include", [True, False])
@pytest.mark.parametrize("stop", ["<s>", "ky\n<s>", "<s>th", "\n<s>the 天", " 天空</s>"])
@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_plain_text_stops_at_a_special_token_whether_or_not_it_is_shown(make, stop, include, skip):
    tokenizer = make()
    tokenizer.normalizer = None if make is byte_level else tokenizer.normalizer[1]
    reply = "a sky\n<s>the 天空</s>"
    before = reply[: reply.index(stop)]
    text = (before.replace("<s>", "") if skip else before) + (stop if include else "")
    params = dict(stop=stop, skip_special_tokens=skip, include_stop_str_in_output=include)
    assert read(tokenizer, "the", reply, PLAIN, **params) == (stop, None, text)


def test_other_stop_strings_see_only_the_text_that_is_shown():
    assert read(BYTES, "the", "xa<s>bc", PLAIN, stop=["ab", "<s>z"]) == ("ab", None, "x")
    assert read(BYTES, "the", "x<s>y", PLAIN, stop=["s", "<s>z"]) == (None, None, "xy")


def test_a_special_token_stops_nothing_before_min_tokens():
    assert read(BYTES, "the", "x<s>y<s>z", PLAIN, stop="<s>", min_tokens=2) == ("<s>", None, "xy")


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.lists(st.sampled_from(["<s>", "aE", "a", " sky", "€", "\n"]), min_size=1, max_size=10),
    st.lists(st.sampled_from(["", "E", "y", "€", "\n", "<s>", " s"]), min_size=2, max_size=2),
    st.booleans(),
)
def test_the_text_ends_where_the_stop_string_first_occurs(chunks, around, include):
    reply = "".join(chunks)
    stop = "<s>".join(around)
    before, match, _ = reply.partition(stop)
    text = before.replace("<s>", "") + (match if include else "")
    result = read(BYTES, "the", reply, PLAIN, stop=stop, include_stop_str_in_output=include)
    assert result == (match or None, None, text)


@pytest.mark.parametrize(
    ("stop", "without", "included"),
    [
        ("</think>", ("So.\n", ""), ("So.", "")),
        (".\n</think>", ("So", ""), ("So.", "")),
        ("<tool_call>", ("So.", "Yes.\n"), ("So.", "Yes.\n<tool_call>")),
        ("</tool_call>", ("So.", "Yes.", ("f", '{"a": 1}')), ("So.", "Yes.", ("f", '{"a": 1}'))),
        ("<|im_start|>user", ("So.", "Yes.\nBye", ("f", '{"a": 1}')), None),
    ],
)
def test_a_qwen_reply_stops_at_a_tag_or_a_special_token(stop, without, included):
    prompt = "<|im_start|>assistant\n"
    reply = f"<think>\nSo.\n</think>\n\nYes.\n{CALL}\nBye<|im_start|>user\nMore{CALL}<|im_end|>"
    assert read(QWEN, prompt, reply, CHAT, stop=stop) == (stop, *without)
    included = included or (without[0], without[1] + stop, without[2])
    result = read(QWEN, prompt, reply, CHAT, stop=stop, include_stop_str_in_output=True)
    assert result == (stop, *included)


def test_stopping_after_a_call_inside_the_think_block_keeps_the_call():
    result = read(
        QWEN, "<|im_start|>assistant\n", f"<think>\nSo.\n{CALL} more", CHAT, stop="</tool_call>"
    )
    assert result == ("</tool_call>", "So.", "", ("f", '{"a": 1}'))


def test_reasoning_that_only_spells_a_tag_does_not_stop():
    tokens = [
        token
        for chunk in ("<think>", "a</", "think>b", "</think>", "c")
        for token in QWEN.encode(chunk).ids
    ]
    completion, _ = stream(QWEN, "<|im_start|>assistant\n", tokens, CHAT, stop="</think>")
    assert (completion.reasoning, completion.stop_reason) == ("a</think>b", "</think>")


@pytest.mark.parametrize(
    ("stop", "params", "expected"),
    [
        ("<|end|>", {}, ("So.", "")),
        ("<|channel|>final", {}, ("So.", "")),
        ("s.<|end|>", {}, ("So.", "Ye")),
        ("s.<|end|>", dict(include_stop_str_in_output=True), ("So.", "Yes.<|end|>")),
        ("<|call|>", {}, ("So.", "Yes.", ("f", "{}"))),
        ("<|call|>", dict(include_stop_str_in_output=True), ("So.", "Yes.", ("f", "{}"))),
        ("<|end|>", dict(skip_special_tokens=False), (None, "<|channel|>analysis<|message|>So.")),
    ],
)
def test_a_harmony_reply_stops_at_a_special_token(stop, params, expected):
    messages = [
        "analysis<|message|>So.",
        "final<|message|>Yes.",
        "commentary to=functions.f<|message|>{}<|call|>",
    ]
    reply = "<|end|><|start|>assistant".join(f"<|channel|>{message}" for message in messages)
    result = read(HARMONY, "<|start|>assistant", reply, ParseOptions(), stop=stop, **params)
    assert result == (stop, *expected)
