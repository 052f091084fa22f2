import json
import subprocess
import sys

import openai
import psutil
import pytest

from tests.support.engines import turn
from tests.support.processes import environment

GUARDED = ["/v1/models", "/metrics", "/plan", "/version", "/nowhere"]
GUARDED += ["/health/", "/health/../plan", "//health"]
POSTED = ["/health", "/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]


def test_the_model_goes_by_the_name_that_was_typed_with_or_without_its_slash(server):
    (card,) = server.client.models.list().data
    assert (card.id, card.max_model_len) == (server.model, 8192)
    assert server.model.endswith("/")
    _, body = server.ask("/v1/completions", dict(model=server.model[:-1], prompt="a"))
    assert body["model"] == server.model
    assert server.client.models.retrieve(server.model).id == server.model
    with pytest.raises(openai.NotFoundError, match="'other' is not served here") as error:
        server.client.completions.create(model="other", prompt="a")
    assert (error.value.code, error.value.param) == ("model_not_found", "model")


def test_a_repeated_flag_only_warns(server):
    assert "--max-model-len is given more than once" in server.log


def test_it_listens_on_this_machine_alone_and_its_engine_is_another_process(server):
    def has_loaded_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    http_process = psutil.Process(server.process.pid)
    sockets = http_process.net_connections()
    assert [socket.laddr.ip for socket in sockets if socket.status == "LISTEN"] == ["127.0.0.1"]
    assert not has_loaded_torch(http_process)
    assert has_loaded_torch(server.children()[0])


@pytest.mark.parametrize(
    "header", [None, "", "Bearer ", "Bearer sesam", "Basic sesame", "sesame", "Bearer é"]
)
def test_the_key_guards_everything_but_health(server, header):
    headers = {} if header is None else {"Authorization": header}
    for path in ("/health", "/ping", "/health_generate"):
        assert server.ask(path, headers=headers)[0] == 200
    for path in GUARDED + POSTED:
        status, body = server.ask(path, {} if path in POSTED else None, headers)
        assert (status, body["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("origin", "status"), [("http://app.example", 200), ("http://other.example", 400)]
)
def test_only_allowed_pages_pass_a_browsers_preflight(server, origin, status):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    assert server.ask("/v1/completions", headers=headers, method="OPTIONS")[0] == status


def test_tokenize_and_detokenize_undo_each_other(server, llm):
    text = "Grüße <|im_end|><|image_pad|> 東京"
    counted = server.ask("/tokenize", dict(prompt=text, return_token_strs=True))[1]
    assert counted["tokens"] == llm.get_tokenizer().encode(text)
    assert counted["count"] == len(counted["tokens"]) == len(counted["token_strs"])
    assert server.ask("/detokenize", dict(tokens=counted["tokens"])) == (200, {"prompt": text})
    assert server.ask("/tokenize", dict(prompt=""))[1]["tokens"] == []


def test_tokenize_counts_a_chat_even_if_it_is_too_long_to_run(server, llm):
    expected = llm.get_tokenizer().apply_chat_template(turn("x" * 9000), add_generation_prompt=True)
    counted = server.ask("/tokenize", dict(messages=turn("x" * 9000)))[1]
    assert (counted["tokens"], counted["max_model_len"]) == (expected, 8192)


def test_the_plan_is_what_explain_prints(server):
    flags = ["--no-trial", "--dtype", "float32", "--json"]
    command = [sys.executable, "-m", "turnout", "explain", server.model, *flags]
    explained = subprocess.run(command, env=environment(), capture_output=True, check=True).stdout
    assert server.ask("/plan") == (200, json.loads(explained))


def test_metrics_count_what_was_served(server):
    server.wait_until_idle()
    before = server.metrics()
    for _ in range(2):
        server.complete("metrics " * 5, max_tokens=5, extra_body=dict(ignore_eos=True))
    server.wait_until_idle()
    added = {name: value - before[name] for name, value in server.metrics().items()}
    timed = "time_to_first_token request_time_per_output_token e2e_request_latency"
    timed += " request_queue_time request_prefill_time request_decode_time"
    expected = {f"{name}_seconds_count": 2 for name in timed.split()} | {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "request_success_total[length]": 2,
        "request_success_total[stop]": 0,
        "inter_token_latency_seconds_count": 8,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 10,
        "iteration_tokens_total_count": 10,
        "iteration_tokens_total_sum": 80 - 32 + 10,
    }
    assert {name: added[name] for name in expected} == expected
    _, text = server.ask("/metrics")
    assert f'vllm:num_requests_running{{engine="0",model_name="{server.model}"}} 0.0' in text
