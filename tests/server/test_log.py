"""The real server's log and probes."""

import re

import turnout
from tests.support.servers import eventually, read_to_end

TIMESTAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d"


def test_every_line_of_the_start_has_a_timestamp(server):
    start_up = server.log[: server.log.index("info: serving")]
    assert "info: Loading" in start_up
    lines = start_up.splitlines()
    assert [line for line in lines if not re.match(f"{TIMESTAMP} turnout: ", line)] == []


def test_uvicorns_warnings_have_timestamps_too(server):
    connection = server.connect()
    connection.sendall(b"not HTTP\r\n\r\n")
    read_to_end(connection)
    assert re.search(f"{TIMESTAMP} turnout: warning: Invalid HTTP request", server.log)


def test_the_engines_line_about_a_request_has_its_id_and_none_of_its_text(server):
    grammar = 'start: "hush-hush" loop\nloop: loop "b"'
    body = dict(prompt="hush-hush", structured_outputs=dict(grammar=grammar))
    headers = server.headers | {"X-Request-Id": "dead-end"}
    assert server.ask("/v1/completions", body, headers)[0] == 422
    eventually(lambda: "[dead-end] refused POST /v1/completions from 127.0.0.1: 422" in server.log)
    assert "error: [dead-end] a completion's grammar failed" in server.log
    assert "hush-hush" not in server.log


def test_throughput_is_logged_after_a_request(server):
    before = len(server.log)
    server.complete()
    line = (
        r"info: prompt throughput [\d.]+ tokens/s, generation throughput [\d.]+ tokens/s, \d+ run"
    )
    assert eventually(lambda: re.search(line, server.log[before:]))


def test_the_sdk_finds_the_request_id(server):
    response = server.chat()
    assert response.id == f"chatcmpl-{response._request_id}"


def test_the_version(server):
    assert server.ask("/version") == (200, {"version": turnout.__version__})


def test_probes_leave_the_metrics_as_they_were(server):
    def engine_metrics():
        server.wait_until_idle()
        return {name: value for name, value in server.metrics().items() if "process_" not in name}

    before = engine_metrics()
    assert server.ask("/health_generate", headers={}) == (200, "")
    assert server.ask("/ping", b"ignored", headers={}) == (200, "")
    assert engine_metrics() == before
