"""Request ids, the log of refusals, probes and the root path, on a scripted engine."""

import asyncio
import copy
import json
import logging
import re
from dataclasses import replace

import pytest

from tests.support.scripted_engine import ScriptedServer, recite, served_model
from turnout.logs import TimestampHandler, logging_for_request
from turnout.outputs.events import TokenEvent
from turnout.server import health_probe, ipc, log_limit
from turnout.server.log_limit import MAX_RECORDS, LogRateLimit
from turnout.server.stats_log import StatsLog

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
KEY = {"authorization": "Bearer sesame"}
BODIES = {CHAT: dict(messages=[dict(role="user", content="Hi")]), COMPLETE: dict(prompt="Hi")}


@pytest.fixture(scope="module")
def model(tiny):
    return served_model(tiny("qwen3"))


@pytest.fixture
def run(model):
    """Runs an async function on a server with these settings, whose every reply is "ab"."""

    def run(scenario, **settings):
        configured = copy.copy(model)
        configured.config = replace(model.config, **settings)

        async def serve():
            async with ScriptedServer(configured, BODIES) as server:
                server.engine.script = recite(model.tokenizer.encode("ab<|im_end|>"), lambda: 1)
                return await scenario(server)

        return asyncio.run(serve())

    return run


@pytest.fixture
def ask(run):
    """Returns the reply to one request. Keyword arguments are the server's settings."""

    def ask(*request, **settings):
        return run(lambda server: server.request(*request), **settings)

    return ask


@pytest.fixture
def log(capsys, caplog):
    """Returns the server's new log lines, after their timestamps."""
    handler = TimestampHandler()
    handler.addFilter(LogRateLimit())
    caplog.set_level(logging.INFO, "turnout")
    logging.getLogger("turnout").addHandler(handler)
    yield lambda: [line.split(" turnout: ", 1)[1] for line in capsys.readouterr().err.splitlines()]
    logging.getLogger("turnout").removeHandler(handler)


def error_counts(server):
    """Returns the numbers of refused and failed requests, by status and code."""
    return {
        (int(sample.labels["status"]), sample.labels["code"]): sample.value
        for family in server.metrics.registry.collect()
        for sample in family.samples
        if re.fullmatch("turnout:requests_(refused|failed)_total", sample.name) and sample.value
    }


def test_every_response_has_an_id_of_its_own_for_both_sdks(run):
    preflight = {"origin": "http://app.example", "access-control-request-method": "POST"}
    requests = [
        (200, "GET", "/health"),
        (200, "POST", COMPLETE, dict(prompt="Hi", stream=True), KEY),
        (200, "OPTIONS", COMPLETE, None, preflight),
        (400, "POST", CHAT, {}, KEY),
        (401, "POST", "/v1/messages"),
        (403, "GET", "/plan", None, {"host": "other.example"}),
        (404, "GET", "/nowhere", None, KEY),
        (405, "GET", CHAT, None, KEY),
    ]

    async def scenario(server):
        return [await server.request(*request) for _, *request in requests]

    replies = run(scenario, api_key=["sesame"], allowed_origins=["http://app.example"])
    assert [reply.status for reply in replies] == [status for status, *_ in requests]
    ids = [reply.headers["x-request-id"] for reply in replies]
    assert ids == [reply.headers["request-id"] for reply in replies]
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch("[0-9a-f]{32}", request_id) for request_id in ids)
    assert replies[-1].headers["allow"] == "POST"


@pytest.mark.parametrize("offered", ["", "a b", "a]", "a\x1b[2J", "é", "a\n", "x" * 129])
def test_an_id_that_is_unsafe_to_log_is_replaced(ask, offered):
    reply = ask("GET", "/health", None, {"x-request-id": offered})
    assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


@pytest.mark.parametrize(("path", "prefix"), [(CHAT, "chatcmpl"), (COMPLETE, "cmpl")])
def test_the_responses_id_is_from_the_header_or_else_the_body_or_else_new(ask, path, prefix):
    with_id = BODIES[path] | dict(request_id="in-body")
    reply = ask("POST", path, with_id, {"x-request-id": "Root=1-a:b"})
    assert reply.headers["x-request-id"] == "Root=1-a:b"
    assert json.loads(reply.body)["id"] == f"{prefix}-Root=1-a:b"
    assert json.loads(ask("POST", path, with_id).body)["id"] == f"{prefix}-in-body"
    reply = ask("POST", path, BODIES[path])
    assert json.loads(reply.body)["id"] == f"{prefix}-{reply.headers['x-request-id']}"


def test_a_refusal_is_logged_and_counted_without_the_clients_text(run, log):
    headers = KEY | {"x-request-id": "r"}
    secret_part = dict(messages=[dict(role="user", content=[dict(type="secret")])])

    async def scenario(server):
        replies = [
            await server.request("POST", COMPLETE, dict(prompt="a", model="secret"), headers),
            await server.request(
                "POST", COMPLETE, dict(prompt="a", logit_bias=dict(secret="x")), headers
            ),
            await server.request("POST", CHAT, secret_part, headers),
        ]
        await server.request("GET", "/a\nb?key=secret", None, headers | {"authorization": "secret"})
        return replies, error_counts(server)

    replies, counts = run(scenario, api_key=["sesame"])
    assert b"secret" in replies[0].body
    assert log() == [
        f"info: [r] refused POST {COMPLETE}: 404 Not Found, code model_not_found, field model",
        f"info: [r] refused POST {COMPLETE}: 400 Bad Request, field logit_bias",
        f"info: [r] refused POST {CHAT}: 400 Bad Request, field messages",
        "info: [r] refused GET /a%0Ab: 401 Unauthorized, code invalid_api_key",
    ]
    assert counts == {(404, "model_not_found"): 1, (400, ""): 2, (401, "invalid_api_key"): 1}


def test_an_error_in_a_stream_is_logged_and_counted_with_its_requests_id(run, log):
    async def scenario(server):
        server.engine.script = lambda request: [[TokenEvent(request.request_id, 0, [-1])]]
        body = dict(prompt="Hi", stream=True)
        reply = await server.request("POST", COMPLETE, body, {"x-request-id": "r"})
        return reply.status, error_counts(server)

    assert run(scenario) == (200, {(500, ""): 1})
    *traceback, last = log()
    assert traceback[0] == "error: [r] a request failed"
    assert all(line.startswith("error: [r] ") for line in traceback)
    assert last == f"warning: [r] failed POST {COMPLETE}: 500 Internal Server Error"


def test_a_flood_is_counted_in_full_but_writes_little_and_hides_nothing_else(run, log, monkeypatch):
    monkeypatch.setattr(log_limit, "WINDOW_SECONDS", 600)

    async def scenario(server):
        for index in range(100):
            await server.request("GET", f"/{index}" + "\U0001f682" * 9000)
        await server.request("GET", "/nowhere", None, KEY)
        monkeypatch.setattr(log_limit, "WINDOW_SECONDS", 0)
        await server.request("GET", "/later")
        return error_counts(server)

    assert run(scenario, api_key=["sesame"]) == {(401, "invalid_api_key"): 101, (404, ""): 1}
    *flood, other, later = log()
    assert len(flood) == MAX_RECORDS
    assert max(map(len, flood)) < 300
    assert "more lines like this are dropped" in flood[-1]
    assert other.endswith("/nowhere: 404 Not Found")
    assert later.endswith(f"({100 - MAX_RECORDS} earlier lines like this were dropped)")


def test_the_access_log_is_whole_but_for_the_paths_left_out(run, log):
    async def scenario(server):
        await server.request("GET", "/llm/health")
        for _ in range(MAX_RECORDS + 1):
            await server.request("GET", "/version", None, {"x-request-id": "r"})

    run(scenario, access_log=True, unlogged_paths=["/health"], root_path="/llm")
    lines = [line.partition(", in ")[0] for line in log()]
    assert lines == ["info: [r] GET /version: 200 OK"] * (MAX_RECORDS + 1)


def test_a_line_from_a_preprocessing_thread_has_its_requests_id(ask, log):
    ask("POST", COMPLETE, dict(prompt="Hi", first_seen_in_this_test=1), {"x-request-id": "r"})
    (line,) = log()
    assert line.startswith("warning: [r] ")
    assert "first_seen_in_this_test" in line


def test_text_with_line_breaks_forges_no_line(log):
    with logging_for_request("r"):
        logging.getLogger("turnout").warning("%s", "a\nb\rc\u2028d\x1b[1G")
    assert log() == [f"warning: [r] {text}" for text in ("a", "b", "c", r"d\x1b[1G")]


def test_the_throughput_line_reports_its_interval_and_is_silent_while_idle(run, log):
    async def scenario(server):
        stats = StatsLog(server.metrics)
        stats.log(seconds=2)
        await server.whole(COMPLETE)
        stats.log(seconds=2)
        await server.request("GET", "/health_generate")
        stats.log(seconds=2)

    run(scenario)
    (line,) = log()
    assert "generation throughput 1.5 tokens/s" in line


def test_the_longest_of_a_prompts_completions_is_counted_once(run):
    def script(request):
        lengths = enumerate([2, 5, 3])
        return [[TokenEvent(request.request_id, i, [97] * n, None, "length")] for i, n in lengths]

    async def scenario(server):
        server.engine.script = script
        await server.whole(COMPLETE, n=3)
        return [server.metric(f"request_max_num_generation_tokens_{x}") for x in ("count", "sum")]

    assert run(scenario) == [1, 5]


def test_public_metrics_opens_nothing_else(ask):
    assert ask("GET", "/metrics", api_key=["sesame"]).status == 401
    settings = dict(api_key=["sesame"], public_metrics=True, allowed_hosts=["llm.example"])
    assert ask("GET", "/metrics", None, {"host": "10.0.0.7:8000"}, **settings).status == 200
    for request in [("GET", "/plan"), ("GET", "/metrics/"), ("POST", "/metrics")]:
        assert ask(*request, **settings).status == 401


def test_many_probes_at_once_cost_one_token(run, monkeypatch):
    monkeypatch.setattr(health_probe, "RESULT_LIFETIME", 600)
    submitted = []

    def script(request):
        submitted.append(request.params.max_tokens)
        return [[TokenEvent(request.request_id, 0, [97], finish_reason="length")]]

    async def scenario(server):
        server.engine.script = script
        probes = [server.request("GET", "/health_generate") for _ in range(50)]
        replies = [*await asyncio.gather(*probes), await server.request("GET", "/health_generate")]
        assert submitted == [1]
        monkeypatch.setattr(health_probe, "RESULT_LIFETIME", 0)
        replies.append(await server.request("GET", "/health_generate"))
        return {reply.status for reply in replies}

    assert run(scenario) == {200}
    assert submitted == [1, 1]


def test_with_a_full_queue_another_requests_token_satisfies_the_probe(run):
    submitted = []

    def script(request):
        """Answers the first request once the probe has come, and leaves the probe in the queue."""
        submitted.append(request.request_id)
        return [[TokenEvent(submitted[0], 0, [97], finish_reason="length")]] * (len(submitted) - 1)

    async def scenario(server):
        server.engine.script = script
        first = asyncio.create_task(server.whole(COMPLETE))
        while not submitted:
            await asyncio.sleep(0.001)
        requests = [("POST", COMPLETE), ("POST", "/ping"), ("GET", "/health_generate")]
        statuses = [(await server.request(*request)).status for request in requests]
        await first
        return statuses

    assert run(scenario, max_num_queued_reqs=1) == [429, 200, 200]


@pytest.mark.parametrize(
    ("num_steps", "query", "status", "cause"),
    [
        (0, "timeout_s=0.01", 503, "no token in 0.01 s"),
        (1, "", 503, "not finite"),
        *((0, f"timeout_s={text}", 400, "timeout_s") for text in ("0", "nan", "inf", "soon")),
    ],
)
def test_the_probe_fails_without_a_token(run, num_steps, query, status, cause):
    def script(request):
        return [[TokenEvent(request.request_id, 0, [], finish_reason="error")]] * num_steps

    async def scenario(server):
        server.engine.script = script
        return await server.request("GET", f"/health_generate?{query}")

    reply = run(scenario)
    assert reply.status == status
    assert cause in json.loads(reply.body)["error"]["message"]


@pytest.mark.parametrize(("progress", "status"), [((5, 6), 200), ((5, 5), 503)])
def test_a_prefill_that_outlasts_the_probe_passes_it_while_it_advances(run, progress, status):
    async def scenario(server):
        def script(request):
            for count in progress:
                server.engine.report(ipc.Heartbeat(busy=True, progress=count))
            return []

        server.engine.script = script
        return await server.request("GET", "/health_generate?timeout_s=0.2")

    assert run(scenario).status == status


def test_the_health_checks_do_not_say_why_the_engine_failed(run):
    async def scenario(server):
        server.engine.script = lambda _: server.engine.report(ipc.EngineFailed("secret")) or []
        return [await server.request("GET", path) for path in ("/health_generate", "/health")]

    for reply in run(scenario):
        assert reply.status == 503
        assert b"secret" not in reply.body


@pytest.mark.parametrize("root_path", ["/llm", "a/b/", "/v1", "/health"])
def test_a_route_answers_alike_with_and_without_the_root_path(run, root_path):
    requests = [
        ("GET", "/health"),
        ("POST", "/ping"),
        ("GET", "/metrics"),
        ("GET", "/plan"),
        ("GET", "/version", None, KEY),
        ("POST", COMPLETE, dict(prompt="Hi")),
        ("POST", "/tokenize", dict(prompt="Hi"), KEY),
        ("POST", COMPLETE, {}, KEY),
        ("POST", "/v1/messages", {}),
        ("POST", "/v1/messages/count_tokens", {}, KEY),
    ]

    def replies(prefix, **settings):
        async def scenario(server):
            return [
                await server.request(method, prefix + path, *more)
                for method, path, *more in requests
            ]

        return [
            (reply.status, reply.body) for reply in run(scenario, api_key=["sesame"], **settings)
        ]

    expected = replies("")
    assert [status for status, _ in expected] == [200, 200, 401, 401, 200, 401, 200, 400, 401, 400]
    assert replies("", root_path=root_path) == expected
    assert replies(f"/{root_path.strip('/')}", root_path=root_path) == expected


@pytest.mark.parametrize(
    "path", ["/llm/llm/health", "/llmhealth", "/llm//health", "/llm", "/llm/health/../plan"]
)
def test_the_root_path_opens_no_way_around_the_key(ask, path):
    assert ask("GET", path, api_key=["sesame"], root_path="/llm").status == 401


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_redirect_keeps_the_root_path(ask, prefix):
    reply = ask("GET", f"{prefix}/version/?a=1", None, {"host": "localhost"}, root_path="/llm")
    assert (reply.status, reply.headers["location"]) == (307, "/llm/version?a=1")
