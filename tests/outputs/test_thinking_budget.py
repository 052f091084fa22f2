"""Where a thinking budget cuts a reply, in each format. No engine runs."""

import pickle

import pytest
from tokenizers import Tokenizer

from turnout.outputs.parse_options import OFFLINE, ParseOptions, Tool
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.thinking_budget import ThinkingBudget
from turnout.outputs.vocabulary import vocabulary_of

CHATML = "<|im_start|>user\n<think>hm<|im_end|>\n<|im_start|>assistant\n"
HARMONY = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant<|channel|>"
CHAT = ParseOptions("chat")
TOOLS = ParseOptions("chat", (Tool("f"),))
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


@pytest.fixture
def forced_after(tiny):
    """Returns the tokens of a reply up to its first forced one, and each ending that may follow."""

    def follow(family, prompt, reply, budget, options=CHAT):
        tokenizer = Tokenizer.from_file(str(tiny(family) / "tokenizer.json"))
        reply_format = detect_reply_format(tokenizer, None)
        reasoning = reply_format.find_reasoning(tokenizer.encode(prompt).ids, options)
        if reasoning is None:
            return None
        reasoning = pickle.loads(pickle.dumps(reasoning))

        def new_budget():
            return ThinkingBudget(reasoning, budget, (), vocabulary_of(tokenizer))

        def endings(output, start):
            thinking_budget = new_budget()
            for length in range(start, len(output) + 1):
                token_ids = thinking_budget(output[:length])
            if not token_ids:
                return [tokenizer.decode(output[start:], skip_special_tokens=False)]
            return [text for token in token_ids for text in endings([*output, token], start)]

        reply_ids = tokenizer.encode(reply).ids
        thinking_budget = new_budget()
        for length in range(len(reply_ids) + 1):
            output = reply_ids[:length]
            if thinking_budget(output):
                written = tokenizer.decode(output, skip_special_tokens=False)
                return written, sorted(endings(output, length))
        return None

    return follow


@pytest.mark.parametrize("options", [CHAT, OFFLINE, ParseOptions("plain")])
@pytest.mark.parametrize(
    ("prompt", "reply", "budget", "written"),
    [
        ("", "<think>abcdef", 3, "<think>abc"),
        ("", "\n<think>abc", 0, "\n<think>"),
        ("<think>\n", "abcdef", 3, "ab"),
        ("<think>\nlong enough", "abcdef", 3, ""),
        ("", "<think>ab</think>cdef", 3, None),
        ("", "The tag <think> is text here", 1, None),
        ("<think>\n\n</think>\n\n", "<think>abc", 0, None),
    ],
)
def test_a_think_block_is_closed_at_the_budget(
    forced_after, prompt, reply, budget, written, options
):
    expected = None if written is None else (written, ["</think>"])
    assert forced_after("qwen3", CHATML + prompt, reply, budget, options) == expected


def test_a_call_in_the_think_block_is_not_cut(forced_after):
    assert forced_after("qwen3", CHATML, f"<think>a{CALL}", 2, TOOLS) is None
    written, _ = forced_after("qwen3", CHATML, f"<think>a{CALL}But no", 2, TOOLS)
    assert written == f"<think>a{CALL}B"


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        (CHAT, ["final<|message|>"]),
        (TOOLS, ["commentary", "final<|message|>"]),
        (OFFLINE, ["commentary", "final<|message|>"]),
        (ParseOptions("chat", (Tool("f"),), must_call=True), ["commentary"]),
    ],
)
def test_analysis_ends_in_the_header_of_an_answer_or_a_call(forced_after, options, headers):
    endings = [NEXT + header for header in headers]
    reply = ANALYSIS + "abcdef"
    assert forced_after("gpt_oss", HARMONY, reply, 2, options) == (ANALYSIS + "ab", endings)


def test_all_analysis_messages_share_the_budget(forced_after):
    reply = f"{ANALYSIS}ab{NEXT}commentary<|message|>Wait{NEXT}analysis<|message|>cdef"
    written, _ = forced_after("gpt_oss", HARMONY, reply, 3)
    assert written == reply.removesuffix("def")


def test_a_call_on_the_analysis_channel_is_not_reasoning(forced_after):
    reply = '<|channel|>analysis to=functions.f<|message|>{"a": 1}'
    assert forced_after("gpt_oss", HARMONY, reply, 0, TOOLS) is None


def test_a_model_that_does_not_reason_has_nothing_to_cut(forced_after):
    assert forced_after("llama", CHATML, "<think>abc", 0) is None
