"""Clients that leave, stall, or come in too great a number."""

import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.support.servers import eventually, read_to_end

ENDLESS = dict(prompt="Hi", max_tokens=8000, ignore_eos=True)


def ended(server):
    """Returns how many completions have been aborted, and how many have run to their length."""
    server.wait_until_idle()
    metrics = server.metrics()
    return metrics["request_success_total[abort]"], metrics["request_success_total[length]"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks_and_its_place_in_the_queue(server, stream):
    aborted, finished = ended(server)
    with server.open(ENDLESS | dict(n=8, stream=stream)):
        eventually(lambda: server.load() == (8, 0))
        assert server.metrics()["kv_cache_usage_perc"] > 0
        with server.open(ENDLESS | dict(stream=stream)):
            eventually(lambda: server.load() == (8, 1))
        eventually(lambda: server.load() == (8, 0))
    assert ended(server) == (aborted + 9, finished)


def test_a_client_that_stops_reading_frees_its_blocks(server):
    aborted, finished = ended(server)
    with server.open(ENDLESS | dict(stream=True, logprobs=20, n=100)) as connection:
        eventually(lambda: server.metrics()["request_success_total[abort]"] > aborted)
        assert sum(ended(server)) == aborted + finished + 100
        assert b"[DONE]" not in read_to_end(connection)


def stall_after(server, data):
    """Sends the start of a request, and returns all that the server then sends."""
    connection = server.connect()
    connection.sendall(data)
    return read_to_end(connection)


def drip(server, key):
    """Sends a body a byte at a time until the server hangs up, and returns the response."""
    head = server.post_head("/tokenize", {"Authorization": f"Bearer {key}"})
    received = b""
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(head + b"Content-Length: 9000\r\n\r\n")
        for _ in range(1000):
            connection.sendall(b" ")
            readable, _, _ = select.select([connection], [], [], 0.1)
            if readable:
                received += connection.recv(1000)
    return received


@pytest.fixture(scope="module")
def slow_clients(server):
    """The future responses to clients that stall or drip, which wait out one timeout together."""
    head = server.post_head("/tokenize") + b"Content-Length: 9\r\n"
    with ThreadPoolExecutor(5) as pool:
        return {
            "sends nothing": pool.submit(stall_after, server, b""),
            "stalls in the head": pool.submit(stall_after, server, head),
            "stalls in the body": pool.submit(stall_after, server, head + b"\r\n{"),
            "drips": pool.submit(drip, server, server.key),
            "drips with a wrong key": pool.submit(drip, server, "wrong"),
        }


@pytest.mark.parametrize(
    ("client", "status_line"),
    [
        ("sends nothing", b""),
        ("stalls in the head", b""),
        ("stalls in the body", b"HTTP/1.1 408"),
        ("drips", b"HTTP/1.1 408"),
        ("drips with a wrong key", b"HTTP/1.1 401"),
    ],
)
def test_a_client_that_stops_sending_or_drips_is_dropped(slow_clients, client, status_line):
    assert slow_clients[client].result()[:12] == status_line


def test_a_client_that_leaves_is_noticed_even_with_a_second_request_behind_the_first(server):
    aborted, finished = ended(server)
    with server.open(ENDLESS, then=b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        eventually(lambda: server.load() == (1, 0))
    assert ended(server) == (aborted + 1, finished)


def test_a_client_that_offers_http_2_is_served(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert server.ask("/tokenize", dict(prompt="a"), server.headers | offer)[1]["tokens"] == [97]


def test_endless_headers_are_refused(server):
    with server.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_full_queue_gives_429_until_there_is_room(server):
    with ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(server.open(ENDLESS | dict(n=100)))
        eventually(lambda: sum(server.load()) == 300)
        with pytest.raises(openai.RateLimitError, match="300 completions") as error:
            server.complete()
        assert error.value.response.headers["retry-after"] == "1"
        assert server.ask("/health")[0] == 200
    server.wait_until_idle()
    assert len(server.complete(["a"] * 3, n=100, max_tokens=1).choices) == 300
