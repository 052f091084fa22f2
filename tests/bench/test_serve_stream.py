import asyncio
import itertools
import json

import pytest
from aiohttp import web

from tests.bench.mock_openai import delta, event, serving, stream, usage
from turnout.bench.serving.client import Endpoint, send
from turnout.bench.serving.load import run_load
from turnout.bench.serving.stream import EventParser, ReplyReader, RequestResult, ServerSentEvent


def read(*contents):
    """The nth event arrives at time n."""
    result = RequestResult(0, 0)
    reader = ReplyReader(result)
    for now, content in enumerate(contents, 1):
        reader.read(
            ServerSentEvent("", content if isinstance(content, str) else json.dumps(content)), now
        )
    reader.close()
    return result


def times(result):
    return [chunk.time for chunk in result.chunks]


def sent_to(reply):
    async def ask(endpoint):
        async with endpoint.session() as session:
            return await send(session, endpoint.url, b"{}", clock=itertools.count().__next__)

    with serving() as server:
        server.reply = reply
        return asyncio.run(
            ask(Endpoint(f"http://127.0.0.1:{server.port}/v1/chat/completions", chat=True))
        )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_are_the_same_wherever_the_bytes_are_cut(newline):
    text = "\ufeffdata: 日本\u2028語\x85🙂\n\n: hi\n\nid: 1\ndata:a\n:\ndata:  b\n\n"
    text += "event: error\ndata: x\n\ndata: c"
    raw = text.replace("\n", newline).encode()
    expected = [
        ServerSentEvent("", "日本\u2028語\x85🙂"),
        ServerSentEvent("", "a\n b"),
        ServerSentEvent("error", "x"),
    ]
    halves = [[raw[:cut], raw[cut:]] for cut in range(1, len(raw))]
    for blocks in [[raw], [bytes([byte]) for byte in raw], *halves]:
        parser = EventParser()
        assert [parsed for block in blocks for parsed in parser.feed(block)] == expected


def test_reasoning_and_tool_calls_are_output_but_a_role_is_not():
    call = {"index": 0, "function": {"name": "f", "arguments": "{}"}}
    result = read(
        delta(role="assistant", content=""),
        delta(reasoning="a"),
        delta(reasoning_content="b"),
        delta(content=""),
        delta(tool_calls=[call]),
        delta("tool_calls"),
        usage(9, 6),
        "[DONE]",
    )
    assert (times(result), result.text) == ([2, 3, 4, 5], "abf{}")
    assert (result.input_tokens, result.output_tokens) == (9, 6)


@pytest.mark.parametrize(("tokens", "expected"), [(2, [1, 2]), (3, [1, 2, 3]), (4, [1, 2])])
def test_an_empty_last_chunk_counts_only_if_one_token_is_left_for_it(tokens, expected):
    result = read(
        delta(content="a"), delta(content="b"), delta("stop", content=""), usage(1, tokens)
    )
    assert times(result) == expected


@pytest.mark.parametrize(("so_far", "expected"), [(1, [1, 2]), (2, [1])])
def test_a_running_count_tells_whether_the_last_chunk_is_a_token(so_far, expected):
    chunk_times = times(
        read(usage(1, so_far) | delta(content="ab"), usage(1, 2) | delta("stop", content=""))
    )
    assert chunk_times == expected


@pytest.mark.parametrize(
    ("tokens", "expected"), [(4, [2, 3, 4, 5]), (3, [3, 4, 5]), (2, [3, 5]), (1, [3, 5])]
)
def test_empty_chunks_beyond_the_tokens_are_dropped_earliest_first(tokens, expected):
    chunks = [delta(content=text) for text in ("", "a", "", "b")]
    chunk_times = times(
        read(delta(role="assistant"), *chunks, delta("stop", content=""), usage(1, tokens))
    )
    assert chunk_times == expected


def test_a_reply_that_stops_at_once_succeeds():
    assert times(read(delta(role="assistant"), delta("stop"), "[DONE]")) == [2]


def test_usage_may_come_with_the_last_choice():
    output_tokens = read(
        {**usage(4, 2), "choices": [{"text": "ab", "finish_reason": "length"}]}
    ).output_tokens
    assert output_tokens == 2


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([delta(content="a")], "the stream was cut short"),
        (
            [delta(content="a"), {"error": {"message": "out of\nmemory"}}, "[DONE]"],
            "error event: out of memory",
        ),
        ([{"object": "error", "message": "no"}], "error event: no"),
        ([delta("abort", content="a"), "[DONE]"], "the finish reason is abort"),
        (["[DONE]"], "no output"),
        (["{oops"], "malformed event"),
        ([[1]], "malformed event"),
        ([{"choices": [{"text": 5}]}], "malformed event"),
    ],
)
def test_a_bad_stream_is_a_failed_request(contents, cause):
    assert cause in sent_to(lambda request, body: stream(request, contents)).error


def test_a_reply_held_open_after_done_delays_nothing_and_its_connection_is_reused(monkeypatch):
    monkeypatch.setattr("turnout.bench.serving.client._LINGER_SECONDS", 600)
    peers = []
    second = asyncio.Event()

    async def reply(request, body):
        """The first reply ends only once the second request has come, and the others never do."""
        peers.append(request.transport.get_extra_info("peername"))
        if len(peers) == 2:
            await replies[0].write_eof()
            second.set()
        response = await stream(request, [delta(content="a"), "[DONE]", "{oops"])
        replies.append(response)
        await asyncio.wait_for(second.wait() if len(peers) == 1 else asyncio.Future(), 60)
        return response

    with serving() as server:
        server.reply = reply
        replies = []
        run = run_load(
            Endpoint(f"http://127.0.0.1:{server.port}/v1/completions", False),
            [b"{}"] * 3,
            [0] * 3,
            1,
        )
    assert [(result.error, result.text) for result in run.results] == [("", "a")] * 3
    assert peers[0] == peers[2] != peers[1]


def test_a_lost_connection_is_a_failed_request():
    async def reply(request, body):
        response = await stream(request, [delta("stop", content="a")])
        request.transport.close()
        return response

    assert sent_to(reply).error == "the stream was cut short: the connection was lost"


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (dict(status=400, text='{"error": {"message": "too long"}}'), "HTTP 400: too long"),
        (dict(status=502, body=b"\xff bad gateway"), "bad gateway"),
        (dict(status=503), "HTTP 503: Service Unavailable"),
        (dict(text="{}", content_type="application/json"), "not a stream of events"),
        (
            dict(body=event(delta(content="a")) + b"event: error\ndata: gone\n\n"),
            "error event: gone",
        ),
    ],
)
def test_a_refusal_keeps_the_servers_words(response, cause):
    async def reply(request, body):
        return web.Response(**response)

    assert cause in sent_to(reply).error


def test_an_event_may_be_longer_than_any_buffer():
    result = sent_to(lambda request, body: stream(request, [delta("stop", content="é" * 500_000)]))
    assert (result.error, result.text) == ("", "é" * 500_000)
    assert result.send_time < result.chunks[0].time < result.end_time
