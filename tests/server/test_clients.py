"""Clients that leave, stall, or come in too great a number."""

import select
import socket
from contextlib import ExitStack, suppress

import openai
import pytest

from tests.support.servers import eventually

ENDLESS = dict(prompt="Hi", max_tokens=8000, ignore_eos=True)


def ended(server):
    server.wait_until_idle()
    metrics = server.metrics()
    return metrics["request_success_total[abort]"], metrics["request_success_total[length]"]


def read_to_end(connection):
    received = b""
    with connection, suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            received += piece
    return received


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


def test_a_client_that_stops_sending_is_dropped(server):
    head = f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.key}\r\n".encode()
    head += b"Content-Length: 9\r\n"
    connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(3)]
    for connection, sent in zip(connections, (b"", head, head + b"\r\n{"), strict=True):
        connection.sendall(sent)
    assert [read_to_end(connection)[:12] for connection in connections] == [
        b"",
        b"",
        b"HTTP/1.1 408",
    ]


def test_a_client_that_drips_is_dropped_too(server):
    for key, status in ((server.key, b"408"), ("wrong", b"401")):
        head = f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(head.encode() + b"Content-Length: 9000\r\n\r\n")
            received = b""
            with pytest.raises(ConnectionError):
                for _ in range(1000):
                    connection.sendall(b" ")
                    if select.select([connection], [], [], 0.1)[0]:
                        received += connection.recv(1000)
            assert received[9:12] == status


def test_a_client_that_leaves_is_noticed_even_with_a_second_request_behind_the_first(server):
    aborted, finished = ended(server)
    with server.open(ENDLESS, then=b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        eventually(lambda: server.load() == (1, 0))
    assert ended(server) == (aborted + 1, finished)


def test_a_client_that_offers_http_2_is_served(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert server.ask("/tokenize", dict(prompt="a"), server.headers | offer)[1]["tokens"] == [97]


def test_endless_headers_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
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
