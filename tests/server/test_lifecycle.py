"""How a server starts, drains and exits, and that it leaves no process behind."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.servers import Server, assert_gone, eventually
from tests.support.tiny import make_tiny

ENDLESS = dict(max_tokens=8000, n=8, extra_body=dict(ignore_eos=True))
QUICK_START = ("--kernels", "reference", "--enforce-eager")  # nothing is compiled or captured


@pytest.fixture
def start_server(tiny):
    return partial(Server, tiny("llama"), *QUICK_START)


def refuses_connections(server):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_drains_even_when_the_engine_gets_it_too(start_server):
    fields = dict(
        stream=True,
        stream_options=dict(include_usage=True),
        max_tokens=30,
        n=6,  # so that some of the second request's completions have to wait
        extra_body=dict(ignore_eos=True),
    )
    with start_server() as server, ThreadPoolExecutor() as pool:
        (engine,) = server.children()
        engine.suspend()  # so that the requests are surely open
        streams = [server.complete(**fields) for _ in range(2)]
        server.process.terminate()
        engine.terminate()
        eventually(lambda: refuses_connections(server))
        engine.resume()
        for chunks in pool.map(list, streams):
            assert chunks[-1].usage.completion_tokens == 6 * 30
        assert server.process.wait(60) == 0
        assert_gone([engine])
        assert "error" not in server.log


def test_a_second_signal_ends_the_open_requests_with_an_error(start_server):
    with start_server() as server:
        # This starts one more process, to check the grammar.
        server.complete(extra_body=dict(structured_outputs=dict(regex="a")))
        children = server.children()
        stream = server.complete(stream=True, **ENDLESS)
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "a second signal" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
        assert_gone(children)


def test_if_the_engine_dies_requests_get_an_error_and_the_server_exits(start_server):
    with start_server() as server, ThreadPoolExecutor() as pool:
        stream = server.complete(stream=True, **ENDLESS)
        unstreamed = pool.submit(server.complete, **ENDLESS)
        eventually(lambda: server.load() == (8, 8))
        (engine,) = server.children()
        engine.kill()
        with pytest.raises(openai.APIError, match=r"engine's process died \(SIGKILL\)"):
            list(stream)
        assert unstreamed.exception().status_code == 503
        assert unstreamed.exception().type == "server_error"
        assert server.process.wait(60) == 1
        assert server.log.endswith("turnout: error: the engine's process died (SIGKILL)\n")
        assert_gone([engine])


def test_sigterm_for_the_engine_alone_is_a_failure_too(start_server):
    with start_server() as server:
        (engine,) = server.children()
        engine.terminate()
        assert server.process.wait(60) == 1
        assert server.log.endswith("turnout: error: the engine's process got SIGTERM\n")
        assert_gone([engine])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_the_engine_does_not_outlive_a_server_that_is_killed_as_it_starts(
    start_server, signal_number
):
    with start_server(wait=False) as server:
        children = eventually(server.children)
        eventually(lambda: children[0].num_threads() > 1)
        server.process.send_signal(signal_number)
        assert server.process.wait(60) != 0
        assert_gone(children)
        assert "Traceback" not in server.log


def test_a_model_that_cannot_start_is_one_line_of_error(start_server):
    with start_server("--max-model-len", "9k", wait=False) as server:
        assert server.process.wait(200) == 1
        assert " turnout: error: max_model_len is 9000" in server.log
        assert server.log.count("\n") == 1


def test_the_names_that_only_the_engine_can_check_are_reported_together(turnout, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    flags = "--port 0 --device tpu --kernels rope=nothing --quantization gguf"
    status, _, errors = turnout("serve", "m", *flags.split())
    lines = [line for line in errors.splitlines() if " error: " in line]
    assert status == 1
    for line, name in zip(lines, ("tpu", "nothing", "gguf"), strict=True):
        assert name in line


def test_a_port_in_use_is_refused_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with Server("./no/such/model", "--port", port, wait=False) as server:
            assert server.process.wait(200) == 1
            assert f"cannot listen on 127.0.0.1 port {port}" in server.log


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path):
    make_tiny("llama", tmp_path, tie_word_embeddings=False)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][ord("!")] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    with Server(tmp_path) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.complete("!")

        status, text = server.ask("/v1/completions", dict(prompt="!", stream=True))
        assert status == 200
        error, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
        assert json.loads(error)["error"]["type"] == "server_error"
        assert done == "[DONE]"

        assert server.complete("a", max_tokens=1).usage.completion_tokens == 1
