import random

import pytest

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.processor import CompletionUpdate
from turnout.server.content_blocks import BlockSplitter


def split(deltas, finish_reason="stop", reasoning="in_order"):
    """Returns the blocks and the events of a completion."""
    splitter = BlockSplitter(reasoning)
    events = []
    for delta in deltas:
        reason = finish_reason if delta is deltas[-1] else None
        events += splitter.add(CompletionUpdate(None, delta, range(0), reason, None))
    return splitter.blocks, events


def call(index, name, arguments):
    return Delta(0, tool_calls=(ToolCallDelta(index, name, arguments),))


def test_blocks_keep_the_model_s_order_and_text_never_splits_a_call():
    deltas = [
        Delta(0, reasoning="So", text="On"),
        Delta(0, text=" it."),
        call(0, "f", "{"),
        Delta(0, text="Next."),
        call(0, None, "}"),
        call(1, "g", "{"),
    ]
    blocks, _ = split(deltas, "length")
    assert [(block.kind, block.tool_name, block.text, block.is_cut_off) for block in blocks] == [
        ("reasoning", "", "So", False),
        ("text", "", "On it.", False),
        ("tool_call", "f", "{}", False),
        ("text", "", "Next.", False),
        ("tool_call", "g", "{", True),
    ]
    blocks, _ = split(deltas[:2], reasoning="left_out")
    assert [(block.index, block.text) for block in blocks] == [(0, "On it.")]


@pytest.mark.parametrize(
    ("pieces", "arguments"),
    [
        (['{"a": "b', '"}'], '{"a": "b"'),  # the parser has closed it
        ([""], "{"),
        (['{"a": {', "}"], '{"a": {}'),
        (['{"a": 1}', ""], '{"a": 1}'),  # the model had finished the arguments
    ],
)
def test_arguments_that_are_cut_off_are_no_json_object(pieces, arguments):
    deltas = [call(0, "f", pieces[0]), *(call(0, None, piece) for piece in pieces[1:])]
    [block], _ = split(deltas, "length")
    assert block.text == arguments


def test_events_open_fill_and_close_each_block_in_turn_and_lose_nothing():
    rng = random.Random(0)
    for _ in range(200):
        deltas = []
        num_calls = 0
        for _ in range(rng.randint(1, 8)):
            delta = Delta(0, text=rng.choice(["", "", "t"]), reasoning=rng.choice(["", "", "r"]))
            if num_calls and rng.random() < 0.4:
                delta.add_tool_call(ToolCallDelta(num_calls - 1, arguments=str(num_calls - 1)))
            if rng.random() < 0.3:
                delta.add_tool_call(ToolCallDelta(num_calls, str(num_calls)))
                num_calls += 1
            deltas.append(delta)

        blocks, events = split(deltas)
        expected_events = []
        for block in blocks:
            expected_events.append(("start", block, ""))
            expected_events += [("delta", block, piece) for piece in block.pieces]
            expected_events.append(("stop", block, ""))
        assert events == expected_events
        for kind in ("text", "reasoning"):
            written = "".join(getattr(delta, kind) for delta in deltas)
            assert "".join(block.text for block in blocks if block.kind == kind) == written
        calls = [block for block in blocks if block.kind == "tool_call"]
        assert len(calls) == num_calls
        assert all(set(block.text) <= {block.tool_name} for block in calls)
