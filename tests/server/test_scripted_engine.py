"""The HTTP side with a scripted engine, for steps that a real engine cannot be made to send."""

import asyncio
import random
from functools import partial

import pytest

from tests.support.scripted_engine import ScriptedServer, recite, served_model
from turnout.outputs.events import TokenEvent

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
TEMPLATE = "{{ tools | tojson }}{{ messages[0].content }}<|im_start|>assistant\n<think>\n"
CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
FRAGMENTS = ["So", " END", "EN", "\n", "東京", "</think>", "</think>", CALL, CALL]
BODIES = {
    CHAT: dict(
        messages=[dict(role="user", content="Hi")],
        tools=[dict(type="function", function=dict(name="f"))],
        logprobs=True,
        top_logprobs=1,
    ),
    COMPLETE: dict(prompt="Hi", logprobs=1),
}


@pytest.fixture(scope="module")
def model(tiny):
    return served_model(tiny("qwen3"), chat_template=TEMPLATE)


def summarize(choices):
    """Returns what a client makes of a whole choice, or of the choices of a stream's chunks."""
    summary = dict(text="", reasoning="", calls=[], token_ids=[], logprobs={})
    for choice in choices:
        message = choice.get("message") or choice.get("delta") or {}
        summary["text"] += choice.get("text") or message.get("content") or ""
        summary["reasoning"] += message.get("reasoning") or ""
        summary["token_ids"] += choice["token_ids"]
        for name, values in (choice["logprobs"] or {}).items():
            summary["logprobs"].setdefault(name, []).extend(values)
        for call in message.get("tool_calls", []):
            if "id" in call:
                summary["calls"].append(call["function"]["name"])
            summary["calls"][-1] += call["function"]["arguments"]
    assert all(choice["finish_reason"] is None for choice in choices[:-1])
    return summary | dict(ending=(choices[-1]["finish_reason"], choices[-1]["stop_reason"]))


@pytest.mark.parametrize("path", BODIES)
def test_any_grouping_of_tokens_into_steps_gives_the_same_response(model, path):
    rng = random.Random(path)
    stream_options = dict(include_usage=True, continuous_usage_stats=True)

    async def check_one_reply(server):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 6)))
        tokens = model.tokenizer.encode(text + "<|im_end|>")
        fields = dict(stop=rng.choice([[], ["END"], ["京"]]), return_token_ids=True)
        server.engine.script = recite(tokens, lambda: 1)
        expected = await server.whole(path, **fields)
        num_tokens = expected["usage"]["completion_tokens"]

        server.engine.script = recite(tokens, partial(rng.randint, 1, rng.choice([3, 200])))
        tokens_before = server.metric("generation_tokens_total")
        intervals_before = server.metric("inter_token_latency_seconds_count")
        whole = await server.whole(path, **fields)
        assert summarize(whole["choices"]) == summarize(expected["choices"])
        assert server.metric("generation_tokens_total") == tokens_before + num_tokens
        num_intervals = server.metric("inter_token_latency_seconds_count") - intervals_before
        assert num_intervals == num_tokens - 1

        *chunks, last = await server.chunks(path, stream_options=stream_options, **fields)
        streamed = summarize([chunk["choices"][0] for chunk in chunks])
        assert streamed == summarize(expected["choices"])
        assert last["usage"] == whole["usage"] == expected["usage"]
        assert chunks[-1]["usage"]["completion_tokens"] == num_tokens

    async def run():
        async with ScriptedServer(model, BODIES) as server:
            for _ in range(30):
                await check_one_reply(server)

    asyncio.run(run())


def test_calls_that_one_token_settles_are_streamed_one_by_one(model):
    tokens = model.tokenizer.encode(CALL * 3 + "<|im_end|>")  # all inside the think block

    async def run():
        async with ScriptedServer(model, BODIES) as server:
            server.engine.script = recite(tokens, lambda: 1)
            return await server.chunks(CHAT, return_token_ids=True)

    choices = [chunk["choices"][0] for chunk in asyncio.run(run())]
    calls = [
        ([call["index"] for call in choice["delta"]["tool_calls"]], choice["finish_reason"])
        for choice in choices
        if "tool_calls" in choice["delta"]
    ]
    assert calls == [([0], None), ([1], None), ([2], "tool_calls")]
    assert summarize(choices)["token_ids"] == tokens


def test_a_fault_in_one_request_s_output_fails_no_other_request_of_that_step(model, caplog):
    events = []

    def script(request):
        """Answers both requests in one step, the first with an id that no tokenizer can decode."""
        token_id = ord("a") if events else -1
        events.append(TokenEvent(request.request_id, 0, [token_id], finish_reason="length"))
        return [events] if len(events) == 2 else []

    async def run():
        async with ScriptedServer(model, BODIES) as server:
            server.engine.script = script
            return await asyncio.gather(*(server.whole(COMPLETE, logprobs=None) for _ in range(2)))

    broken, sound = sorted(asyncio.run(run()), key=lambda body: "choices" in body)
    assert broken["error"]["type"] == "server_error"
    assert sound["choices"][0]["text"] == "a"
    assert "a request failed" in caplog.text
