"""A web page cannot use the server through a visitor's browser. Other clients notice nothing."""

import pytest
from starlette.datastructures import Headers

from turnout.server.browsers import BrowserCheck
from turnout.server.errors import ApiError
from turnout.server.settings import ServerConfig

EVERYWHERE = dict(host="0.0.0.0")


def refusal(host, origin=None, config=None):
    """Returns the code of the 403 that these headers get, or None if they pass."""
    headers = dict(host=host, origin=origin)
    headers = {name: value for name, value in headers.items() if value is not None}
    browser_check = BrowserCheck(ServerConfig(served_model_name=["m"], **(config or {})))
    try:
        browser_check.check(Headers(headers))
    except ApiError as error:
        assert error.status == 403
        return error.code
    return None


@pytest.mark.parametrize(
    "host",
    [
        None,
        "localhost",
        "LocalHost:8000",
        "localhost.:1",
        "app.localhost",
        "127.0.0.1:80",
        "[::1]:80",
        "0.0.0.0:8000",
    ],
)
def test_a_loopback_server_answers_to_its_own_names(host):
    assert refusal(host) is None


@pytest.mark.parametrize(
    "host",
    [
        "rebound.example",
        "rebound.example:8000",
        "localhost.rebound.example",
        "127.0.0.1.rebound.example",
        "rebound.example@localhost",
        "rebound.example/.localhost",
        "notlocalhost",
        "192.0.2.7",
        "localhost:port",
        "",
    ],
)
@pytest.mark.parametrize("listens_on", ["127.0.0.1", "localhost", "127.1"])
def test_a_loopback_server_refuses_a_foreign_host(host, listens_on):
    assert refusal(host, config=dict(host=listens_on)) == "host_not_allowed"


def test_a_reverse_proxy_s_host_can_be_allowed():
    behind_proxy = dict(allowed_hosts=["LLM.example:443"])
    assert refusal("llm.example", config=behind_proxy) is None
    assert refusal("llm.example", "https://llm.example", config=behind_proxy) is None
    assert refusal("other.example", config=behind_proxy) == "host_not_allowed"
    assert refusal("other.example", config=behind_proxy | EVERYWHERE) == "host_not_allowed"
    assert refusal("other.example", config=dict(allowed_hosts=["*"])) is None


def test_a_server_on_every_interface_answers_to_any_name_but_not_to_a_rebound_page():
    assert refusal("gpu-7.example:8000", config=EVERYWHERE) is None
    rebound = "rebound.example:8000"
    assert refusal(rebound, f"http://{rebound}", config=EVERYWHERE) == "origin_not_allowed"


@pytest.mark.parametrize(
    "origin", ["http://other.example", "null", "", "http://localhost:3000", "file://"]
)
@pytest.mark.parametrize(
    "config", [{}, EVERYWHERE, dict(allowed_hosts=["*"], allowed_origins=["http://app.example"])]
)
def test_a_foreign_origin_is_refused(origin, config):
    assert refusal("localhost:8000", origin, config=config) == "origin_not_allowed"


@pytest.mark.parametrize("allowed", ["http://app.example", "*"])
def test_an_allowed_origin_passes(allowed):
    config = dict(allowed_origins=[allowed])
    assert refusal("localhost:8000", "http://app.example", config=config) is None


@pytest.mark.parametrize("entry", ["http://llm.example", "*.example", "a b"])
def test_an_allowed_host_that_is_no_host_is_refused(entry):
    with pytest.raises(ValueError, match="allowed_hosts takes hosts"):
        refusal("localhost", config=dict(allowed_hosts=[entry]))


def test_the_server_generates_for_curl_and_for_no_foreign_page(server):
    def status(path, body, **headers):
        return server.ask(path, body, server.headers | headers)[0]

    body = dict(prompt="Hi", max_tokens=1)
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    assert status("/v1/completions", body, **as_curl) == 200
    assert status("/v1/completions", body, Origin="http://app.example") == 200
    assert status("/v1/completions", body, Origin="http://other.example") == 403
    assert status("/v1/completions", body, Host="rebound.example") == 403
    assert status("/metrics", None, Host="rebound.example") == 403
    assert status("/health", None, Host="probe.example") == 200
