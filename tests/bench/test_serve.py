import asyncio
import json
import re
import shlex
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
from aiohttp import web

from tests.bench.mock_openai import (
    delta,
    needs_datasets,
    prompt_of,
    serving,
    stream,
    whole_reply,
    write_vision_arena,
    write_word_model,
)
from tests.support.processes import run_python
from turnout.bench.serving import load
from turnout.bench.serving.client import Endpoint
from turnout.bench.serving.datasets import SampleRequest

SMALL = "--num-prompts 3 --random-input-len 5 --random-output-len 2"
CUSTOM = "--dataset-name custom --dataset-path rows.jsonl --num-prompts 0 --output-len 2"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    write_word_model(tmp_path / "model")
    Path("rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"w{number} w9"}) + "\n" for number in range(4))
    )
    with serving() as server:
        yield server


@pytest.fixture
def bench(turnout, server):
    def run(flags, model="./model"):
        address = [] if "--base-url" in flags else ["--port", server.port]
        return turnout(
            "bench", "serve", *address, *(["--model", model] if model else []), *shlex.split(flags)
        )

    return run


def saved(path="out.json"):
    return json.loads(
        Path(path).read_text(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON")
    )


@needs_datasets
def test_vllms_vision_arena_command_works_and_loads_no_pytorch(server, tmp_path):
    write_word_model(Path("Qwen/Qwen3-VL-4B-Instruct"))
    write_vision_arena(Path("lmarena-ai/VisionArena-Chat/data/train-00000-of-00001.parquet"), 210)
    command = (
        "bench serve --backend openai-chat --endpoint /v1/chat/completions "
        "--model Qwen/Qwen3-VL-4B-Instruct --dataset-name hf "
        "--dataset-path lmarena-ai/VisionArena-Chat --hf-split train --num-prompts 200 "
        f"--max-concurrency 64 --port {server.port}"
    )
    script = (
        "import sys; from turnout.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    )
    done = run_python(
        "-c", script, *command.split(), HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "hub")
    )
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"Successful requests: +200 .*Total generated tokens: +25600 ", done.stdout, re.DOTALL
    )
    assert len(set(server.prompts)) == 200
    part_types = [part["type"] for part in server.bodies[0]["messages"][0]["content"]]
    assert part_types == ["text", "image_url"]


def test_flags_reach_the_server(bench, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    flags = "--served-model-name m --temperature 0 --top-k -1 --logprobs 2"
    flags += " --header a=b=c d=e --request-id-prefix run-"
    extra = """--extra-body '{"seed": 1, "repetition_penalty": null}'"""
    assert bench(f"{SMALL} --backend vllm {flags} {extra}")[0] == 0
    assert server.bodies[0] == {
        **dict(
            model="m",
            prompt=server.prompts[0],
            max_tokens=2,
            stream=True,
            stream_options={"include_usage": True},
        ),
        **dict(temperature=0, top_k=-1, ignore_eos=True, logprobs=2, seed=1),
    }
    header_values = [server.headers[0][name] for name in ("authorization", "a", "d")]
    assert header_values == ["Bearer key", "b=c", "e"]
    assert {headers["x-request-id"] for headers in server.headers} == {"run-0", "run-1", "run-2"}


def test_the_last_of_a_repeated_flag_wins_but_headers_add_up(bench, server):
    assert bench(f"{SMALL} --num_prompts 2 --header a=1 --header b=2 --extra-body.seed 4")[0] == 0
    assert len(server.bodies) == 2
    assert server.headers[0]["a"] == "1"
    assert server.headers[0]["b"] == "2"
    assert server.bodies[0]["seed"] == 4


def test_the_abbreviations_in_vllms_recipes_are_taken(bench, server):
    assert bench("--num-prompt 2 --random-input 5 --random-output 3")[0] == 0
    assert [(len(body["prompt"].split()), body["max_tokens"]) for body in server.bodies] == [
        (5, 3)
    ] * 2


@pytest.mark.parametrize(
    ("flag", "sent"),
    [
        (".continuous_usage_stats true", {"include_usage": True, "continuous_usage_stats": True}),
        (" null", None),
    ],
)
def test_stream_options_are_added_to_or_taken_out(bench, server, flag, sent):
    assert bench(f"{SMALL} --extra-body.stream_options{flag}")[0] == 0
    assert server.bodies[0].get("stream_options") == sent


def test_metadata_can_replace_no_key_of_the_result(bench):
    assert bench(f"{SMALL} --save-detailed --result-filename out.json")[0] == 0
    for key in saved():
        assert f"--metadata {key} would replace a result" in bench(f"{SMALL} --metadata {key}=1")[2]


def interrupt_at(server, number, hanging=()):
    """Ctrl-C comes with the request of this number, counting from 1."""

    async def reply(request, body):
        if len(server.bodies) == number:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if len(server.bodies) == number or prompt_of(body) in hanging:
            await asyncio.sleep(60)
        return await stream(request, [delta("stop", content="w1 w2")])

    server.reply = reply


def test_ctrl_c_keeps_the_requests_that_had_finished(bench, server):
    Path("rows.jsonl").write_text(
        "".join(json.dumps({"prompt": "w1 " * length}) + "\n" for length in range(1, 6))
    )
    interrupt_at(server, 4, hanging=["w1 "])
    flags = "--backend openai-chat --disable-shuffle --max-concurrency 2"
    flags += " --save-detailed --result-filename out.json"
    status, output, errors = bench(f"{CUSTOM} {flags}")
    assert status == 130 and "interrupted: 3 of 5 requests had not finished" in errors
    assert re.search(r"Successful requests: +2 +\nFailed requests: +0 +\nUnfinished.*: +3", output)
    values = [saved()[key] for key in ("interrupted", "unfinished", "num_prompts", "input_lens")]
    assert values == [True, 3, 5, [2, 3]]


@pytest.mark.parametrize(("number", "flags"), [(1, ""), (2, "--num-warmups 3")])
def test_ctrl_c_before_any_result_leaves_the_file_as_it_was(bench, server, number, flags):
    Path("out.json").write_text("{}")
    interrupt_at(server, number)
    assert bench(f"{SMALL} --max-concurrency 1 --result-filename out.json {flags}")[:2] == (130, "")
    assert (saved(), len(server.bodies)) == ({}, number)


def test_random_images_take_vllms_flags(bench, server):
    flags = """--random-mm-bucket-config '{(8, 16, 1): 1.0, (8, 8, 4): 0}'
        --random-mm-base-items-per-request 2
        --random-mm-limit-mm-per-prompt '{"image": 2, "video": 0}'"""
    assert bench(f"{SMALL} --backend openai-chat --dataset-name random-mm {flags}")[0] == 0
    assert [len(body["messages"][0]["content"]) for body in server.bodies] == [3, 3, 3]


@pytest.mark.parametrize(
    ("flags", "prompt", "kwargs"),
    [
        ("""--chat-template-kwargs '{"mood": "!"}'""", "<user> w0 w9 <bot>!", None),
        ("--skip-chat-template", "w0 w9", None),
        (
            """--endpoint /v1/chat/completions --chat-template-kwargs '{"mood": "!"}'""",
            "w0 w9",
            {"mood": "!"},
        ),
    ],
)
def test_the_chat_template_is_applied_once(bench, server, flags, prompt, kwargs):
    assert bench(f"{CUSTOM} {flags}")[0] == 0
    assert (min(server.prompts), server.bodies[0].get("chat_template_kwargs")) == (prompt, kwargs)


@pytest.mark.parametrize(("flags", "peak"), [("--max-concurrency 4", 4), ("", 120)])
def test_concurrency_reaches_the_limit_and_no_more(bench, server, flags, peak):
    barrier = asyncio.Barrier(peak)
    inside = set()
    counts = []

    async def reply(request, body):
        inside.add(id(request))
        counts.append(len(inside))
        await asyncio.wait_for(barrier.wait(), 60)
        inside.remove(id(request))
        return await whole_reply(request, body)

    server.reply = reply
    sizes = "--num-prompts 120 --input-len 2 --output-len 1"
    assert bench(f"{sizes} --result-filename out.json {flags}")[0] == 0
    assert saved()["max_concurrent_requests"] == max(counts) == peak


def test_requests_are_due_at_the_rate(bench):
    flags = "--request-rate 50 --burstiness inf --save-detailed --result-filename out.json"
    assert bench(f"{SMALL} {flags}")[0] == 0
    result = saved()
    due = [
        sent - queued
        for sent, queued in zip(result["start_times"], result["queue_times"], strict=True)
    ]
    assert due == pytest.approx([0.02, 0.04, 0.06])


def compute():
    deadline = time.thread_time() + 0.1
    while time.thread_time() < deadline:
        pass


@pytest.mark.parametrize(("hold_up", "warned"), [(compute, True), (lambda: time.sleep(0.3), False)])
def test_a_client_that_cannot_keep_up_says_so(server, monkeypatch, caplog, hold_up, warned):
    monkeypatch.setattr(load, "_MIN_BUSY_CHECK_SECONDS", 0)
    monkeypatch.setattr(load, "_MAX_BUSY_FRACTION", 0.1)  # other tests may be sharing the core

    def progress(fraction_done):
        if fraction_done == 0.5:  # on the client's thread, between its two requests
            hold_up()

    endpoint = Endpoint(f"http://127.0.0.1:{server.port}/v1/completions", chat=False)
    body = endpoint.body("model", SampleRequest("w1", output_len=1))
    run = load.run_load(endpoint, [body] * 2, [0, 0], max_concurrency=1, progress=progress)
    assert [result.error for result in run.results] == ["", ""]
    assert ("the server may be faster" in caplog.text) == warned


def test_warm_ups_are_other_prompts_and_are_not_counted(bench, server):
    assert bench(f"{SMALL} --num-warmups 2 --result-filename out.json")[0] == 0
    assert (len(set(server.prompts)), saved()["completed"]) == (5, 3)


def test_failures_are_listed_and_the_results_are_kept(bench, server):
    async def reply(request, body):
        if prompt_of(body) in ("w0 w9", "w1 w9"):
            return web.json_response({"error": {"message": "too long"}}, status=400)
        return await (
            stream(request, [delta(content="a")])
            if prompt_of(body) == "w2 w9"
            else whole_reply(request, body)
        )

    server.reply = reply
    status, output, errors = bench(
        f"{CUSTOM} --backend openai-chat --save-detailed --result-filename out.json"
    )
    assert status == 1 and re.search(r"Successful requests: +1 +\nFailed requests: +3", output)
    assert "2 × HTTP 400: too long" in errors and "1 × the stream was cut short" in errors
    assert errors.endswith("turnout: error: 3 of 4 requests failed\n")
    assert (sorted(saved()["output_lens"]), saved()["total_input_tokens"]) == ([0, 0, 0, 2], 7)


def test_a_run_with_no_success_has_no_latencies(bench, server):
    server.reply = lambda request, body: stream(request, [])
    status, output, _ = bench(f"{SMALL} --result-filename out.json")
    assert status == 1
    assert re.search(r"Mean TTFT \(ms\): +n/a", output)
    assert saved()["p99_ttft_ms"] is None
    assert "every warm-up request failed" in bench(f"{SMALL} --num-warmups 1")[2]


def test_the_file_is_named_after_the_model_even_with_a_slash(bench, server):
    server.models = [{"id": "other"}, {"id": "./model"}]
    flags = "--save-result --result-dir a/b/ --max-concurrency 2"
    flags += " --metadata version=0.3 tp=1 --goodput e2el:1e9"
    assert bench(f"{SMALL} {flags}", model="./model/")[0] == 0
    (path,) = Path("a/b").iterdir()
    assert re.fullmatch(r"openai-infqps-concurrency2-model-\d{8}-\d{6}\.json", path.name)
    result = saved(path)
    values = [result[key] for key in ("format_version", "version", "request_rate")]
    assert values == [1, "0.3", "inf"]
    assert result["request_goodput"] == result["request_throughput"]
    assert "generated_texts" not in result
    assert server.bodies[0]["model"] == "./model"


def test_appending_keeps_earlier_results(bench):
    Path("out.json").write_text('{"completed": 9}')
    for _ in range(2):
        assert bench(f"{SMALL} --append-result --result-filename out.json")[0] == 0
    assert [
        json.loads(line)["completed"] for line in Path("out.json").read_text().splitlines()
    ] == [9, 3, 3]


def test_two_runs_in_one_second_keep_both_results(bench, monkeypatch):
    monkeypatch.setattr("turnout.bench.serving.results.default_name", lambda result: "same.json")
    assert bench(f"{SMALL} --metadata run=first")[0] == 0
    status, _, errors = bench(f"{SMALL} --metadata run=second")
    assert (status, "same.1.json" in errors) == (0, True)
    assert (saved("same.1.json")["run"], saved("same.json")["run"]) == ("first", "second")


@pytest.mark.parametrize("append", ["", "--append-result"])
@pytest.mark.parametrize("name", ["rows.jsonl", "soft.json", "hard.json", "model/tokenizer.json"])
def test_a_result_is_never_written_onto_an_input(bench, server, name, append):
    Path("soft.json").symlink_to("rows.jsonl")
    Path("hard.json").hardlink_to("rows.jsonl")
    before = Path(name).read_bytes()
    status, _, errors = bench(f"{CUSTOM} --result-filename {name} {append}")
    assert (status, server.bodies, Path(name).read_bytes()) == (1, [], before)
    assert f"cannot write {name}: it is this command's input" in errors


def test_a_run_that_never_starts_leaves_files_as_they_were(bench):
    Path("old.json").write_text("{}")
    for name in ("old.json", "new.json"):
        errors = bench(f"--dataset-name custom --dataset-path nowhere --result-filename {name}")[2]
        assert "cannot read nowhere" in errors
    assert Path("old.json").read_text() == "{}" and not Path("new.json").exists()


def test_the_servers_first_model_is_the_default(bench, server):
    assert "give --model" in bench(SMALL, model=None)[2]
    server.models = [{"id": "alias", "root": "./model"}]
    assert bench(f"{SMALL} --base-url http://127.0.0.1:{server.port}/v1/", model=None)[0] == 0
    assert server.bodies[0]["model"] == "alias"


def test_a_tokenizer_is_needed_only_by_some_data_sets(bench):
    status, _, errors = bench(f"{CUSTOM} --backend openai-chat", model="/on/the/server")
    assert status == 0 and "without a tokenizer" in errors
    assert "--skip-chat-template" in bench(CUSTOM, model="/on/the/server")[2]
    assert "name one with --tokenizer" in bench(SMALL, model="/on/the/server")[2]
    assert bench(f"{SMALL} --tokenizer model/", model="/on/the/server")[0] == 0


@pytest.mark.parametrize(("flags", "counts"), [("", [8, 12]), ("--skip-tokenizer-init", [0, 4])])
def test_the_client_counts_tokens_if_the_server_does_not(bench, server, flags, counts):
    server.reply = lambda request, body: stream(request, [delta("stop", content="w1 w2 w3")])
    errors = bench(f"{CUSTOM} --backend openai-chat --result-filename out.json {flags}")[2]
    assert "gave no token counts" in errors
    assert [saved()["total_input_tokens"], saved()["total_output_tokens"]] == counts


def test_the_ready_check_waits_for_an_answer(bench, server, monkeypatch):
    async def reply(request, body):
        return (
            web.Response(status=503) if len(server.bodies) < 3 else await whole_reply(request, body)
        )

    monkeypatch.setattr("turnout.bench.serving.client.RETRY_SECONDS", 0)
    server.reply = reply
    assert bench(f"{SMALL} --ready-check-timeout-sec 600")[0] == 0
    assert len(server.bodies) == 3 + 3


@pytest.mark.parametrize(
    ("flags", "cause"), [("", "cannot reach"), ("--ready-check-timeout-sec 0.05", "not ready")]
)
def test_a_server_that_is_not_there_is_one_error(bench, flags, cause):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, output, errors = bench(
            f"{SMALL} --base-url http://127.0.0.1:{deaf.getsockname()[1]} {flags}"
        )
    assert (status, output) == (1, "") and cause in errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--result-dir rows.jsonl", "rows.jsonl is not a folder"),
        ("--result-filename model", "cannot write model"),
        ("--metadata completed=1", "would replace a result"),
        ("--backend openai --endpoint /v1/chat/completions", "takes openai-chat"),
        ("--endpoint /v1/embeddings", "must end in /completions"),
        ("--dataset-path rows.jsonl", "--dataset-path is for --dataset-name sharegpt"),
        (f"{CUSTOM} --random-prefix-len 2", "--random-prefix-len is for --dataset-name random"),
        (f"{CUSTOM} --custom-output-len 3", "--output-len is 2"),
        (f"{CUSTOM} --tokenizer ./nowhere", "does not exist"),
        ("--dataset-name hf", "needs --dataset-path"),
        ("--dataset-name random-mm", "need --backend openai-chat"),
        ("--random-mm-bucket-config '{(8, 8, 4): 1}'", "video is not supported"),
        ("--random-range-ratio 1", "0 gives fixed lengths"),
        ("--random-input-len 0", "empty prompt"),
        ("--num-prompts 0", "at least 1"),
        ("--request-rate nan", "above 0"),
        ("--max-concurrency 0", "at least 1"),
        ("--goodput ttft=5", "supports ttft, tpot, e2el"),
        ("--metric-percentiles 50,101", "from 0 to 100"),
        ("--header 'a b=c'", "HTTP does not allow"),
        ("""--extra-body '{"stream": false}'""", "cannot turn streaming off"),
        ("--extra-body.n 2", "can only set n to 1"),
        ("--profile", "--profile"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_run(bench, server, flags, cause):
    status, output, errors = bench(flags)
    assert status != 0 and cause in errors
    assert (output, server.bodies) == ("", [])
