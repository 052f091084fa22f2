"""`turnout run-batch`: on the real app with an engine that echoes, and once in real processes."""

import asyncio
import errno
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from tests.outputs.streams import grouped_events
from tests.support.processes import descendants, environment
from tests.support.scripted_engine import ScriptedEngine, served_model
from tests.support.servers import SMALL_ENGINE_FLAGS, assert_gone, eventually
from turnout.config.engine import EngineConfig
from turnout.outputs.processor import OutputProcessor
from turnout.server import ipc
from turnout.server.app import make_app
from turnout.server.batch import job, output_file, runner
from turnout.server.batch.fingerprint import model_digest
from turnout.server.capacity import Quota
from turnout.server.downloader import Downloader
from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.metrics import Metrics
from turnout.server.settings import ServerConfig
from turnout.server.startup import Service
from turnout.server.watchdog import EngineWatchdog

HI = [dict(role="user", content="Hi")]


def row(name, prompt=None, **fields):
    """Returns a completion's row, whose prompt is its name unless one is given."""
    body = dict(model="m", prompt=prompt or f"{name}.", max_tokens=100) | fields
    return dict(custom_id=name, method="POST", url="/v1/completions", body=body)


def rows(count, **fields):
    return [row(f"r{index}", **fields) for index in range(count)]


def as_lines(values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


class EchoEngine(ScriptedEngine):
    """Replies with the prompt. `on_request` may return True to leave a request unanswered."""

    def __init__(self, prompts, on_request):
        super().__init__()
        self._prompts = prompts
        self._on_request = on_request
        self.script = self._echo

    def request_quit(self):
        pass

    def die(self):
        self._messages.put_nowait(ipc.EngineFailed("out of memory"))

    def _echo(self, request):
        self._prompts.append(request.prompt.text)
        if self._on_request(self):
            return []
        tokens = list(request.prompt.token_ids[: request.params.max_tokens])
        return [
            grouped_events(request.request_id, tokens, "length", lambda: len(tokens), index)
            for index in range(request.params.n)
        ]


class Batch:
    """A job's two files, and the command that runs it on an `EchoEngine`."""

    def __init__(self, turnout, folder, model):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.prompts = []  # that the engine got in the last run
        self.seeds = []  # of each engine that was started
        self.on_request = lambda engine: False
        self._turnout = turnout
        self._model = model

    @contextmanager
    def start_service(self, engine_config, config):
        self.seeds.append(engine_config.seed)
        model = self._model
        model.config = config
        metrics = Metrics("m")
        process = EchoEngine(self.prompts, self.on_request)
        processor = OutputProcessor(model.reply_format)
        engine = EngineClient(process, processor, metrics, EngineWatchdog(600))
        yield Service(model, engine, metrics, make_app(model, engine, metrics, Downloader(config)))

    def run(self, values=None, *flags, model="m", source=None, target=None):
        """Writes any rows to the input, runs the command, and returns its status."""
        if values is not None:
            self.input.write_text(as_lines(values))
        self.prompts.clear()
        files = ["-i", source or self.input, "-o", target or self.output]
        command = ["run-batch", *files, "--model", model, "--served-model-name", "m", *flags]
        status, self.stdout, self.stderr = self._turnout(*command)
        return status

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def texts(self):
        """Returns the text of each answer by its custom_id, which must not repeat."""
        answers = [result for result in self.results() if result["error"] is None]
        texts = {a["custom_id"]: a["response"]["body"]["choices"][0]["text"] for a in answers}
        assert len(texts) == len(answers)
        return texts

    def assert_complete(self, count):
        assert self.texts() == {f"r{index}": f"r{index}." for index in range(count)}
        assert len(self.results()) == count
        assert sorted(self.output.parent.iterdir()) == [self.input, self.output]


@pytest.fixture(scope="module")
def model(tiny):
    return served_model(tiny("qwen3"))


@pytest.fixture
def batch(turnout, tmp_path, model, monkeypatch):
    batch = Batch(turnout, tmp_path, model)
    monkeypatch.setattr(job, "start_service", batch.start_service)
    return batch


def test_each_route_answers_in_openais_batch_format(batch, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "for-the-server")
    stream = dict(stream=True, stream_options=dict(include_usage=True))
    values = [
        row(7, "a\u2028b", **stream),
        dict(custom_id="chat", url="/v1/chat/completions", body=dict(messages=HI, max_tokens=1)),
        dict(custom_id="response", url="/v1/responses", body=dict(input=HI, max_output_tokens=16)),
        dict(custom_id="message", url="/v1/messages", body=dict(messages=HI, max_tokens=1)),
    ]
    for value in values:
        value["body"]["model"] = "m"
    assert batch.run(values) == 0
    results = {result["custom_id"]: result for result in batch.results()}
    bodies = {name: result["response"]["body"] for name, result in results.items()}
    assert {name: body.get("object") or body["type"] for name, body in bodies.items()} == {
        7: "text_completion",
        "chat": "chat.completion",
        "response": "response",
        "message": "message",
    }
    assert bodies[7]["choices"][0]["text"] == "a\u2028b"
    assert list(results[7]) == ["id", "custom_id", "response", "error"]
    assert list(results[7]["response"]) == ["status_code", "request_id", "body"]
    assert {(r["response"]["status_code"], r["error"]) for r in results.values()} == {(200, None)}
    tokens_in = 5 + 3 * bodies["chat"]["usage"]["prompt_tokens"]
    assert f"4 of 4 rows answered; {tokens_in} tokens in and 23 out" in batch.stderr


def test_bad_rows_fail_alone_and_run_once_they_are_mended(batch):
    values = rows(5)
    values[1] = row("r1", temperature=-1)
    values[2] = row("r2", model="other\x1b[2J")
    values[3] = row("r3") | dict(url="/metrics")
    assert batch.run(values) == 3
    assert batch.texts() == {"r0": "r0.", "r4": "r4."}
    failures = {result["custom_id"]: result for result in batch.results() if result["error"]}
    assert {name: result["error"]["line"] for name, result in failures.items()} == dict(
        r1=2, r2=3, r3=4
    )
    assert failures["r1"]["response"]["status_code"] == 400
    assert "temperature" in failures["r1"]["response"]["body"]["error"]["message"]
    assert failures["r2"]["error"]["code"] == "model_not_found"
    assert failures["r3"]["response"] is None
    assert "warning: line 2: temperature" in batch.stderr
    assert "2 of 5 rows answered, 3 failed" in batch.stderr
    assert "\x1b" not in batch.stderr

    batch.output.chmod(0o600)
    assert batch.run() == 3
    assert (len(batch.results()), batch.prompts) == (5, [])
    assert batch.run(rows(5)) == 0
    assert sorted(batch.prompts) == ["r1.", "r2.", "r3."]
    batch.assert_complete(5)
    assert batch.output.stat().st_mode & 0o777 == 0o600


def test_a_job_resumes_from_any_byte_of_its_output(batch):
    assert batch.run(rows(4)) == 0
    whole = batch.output.read_bytes()
    first_end = whole.index(b"\n")
    sizes = [0, 3, first_end, first_end + 1, *random.Random(0).sample(range(len(whole)), 3)]
    for size in sizes:
        batch.output.write_bytes(whole[:size])
        num_whole = whole[: size + 1].count(b"\n")
        assert batch.run() == 0
        assert len(batch.prompts) == 4 - num_whole
        assert batch.output.read_bytes().splitlines()[:num_whole] == whole.splitlines()[:num_whole]
        batch.assert_complete(4)
    assert batch.seeds[1] == batch.seeds[0] != batch.seeds[3]  # or samples would repeat


def test_a_finished_job_loads_no_model(batch):
    assert batch.run(rows(3)) == 0
    finished = batch.output.read_bytes()
    batch.input.write_text(as_lines(rows(3)[::-1]).replace(": ", ":"))
    assert batch.run(None, "--max-num-seqs", 3) == 0
    assert (batch.output.read_bytes(), len(batch.seeds)) == (finished, 1)
    assert "3 of 3 rows answered (3 by earlier runs)" in batch.stderr


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda engine: os.kill(os.getpid(), signal.SIGINT), 130),
        (lambda engine: os.kill(os.getpid(), signal.SIGTERM), 143),
        (lambda engine: engine.die(), 1),
    ],
    ids=["ctrl-c", "sigterm", "dead engine"],
)
def test_an_interrupted_job_keeps_its_results_and_resumes(batch, stop, status):
    def stop_at_the_fourth(engine):
        if len(batch.prompts) == 4:
            assert len(batch.results()) == 3  # each was written as it finished
            stop(engine)
        return len(batch.prompts) >= 4

    batch.on_request = stop_at_the_fourth
    assert batch.run(rows(6), "--max-inflight", 1) == status
    batch.assert_complete(3)
    assert "3 of 6 rows answered, 3 left" in batch.stderr
    assert "the same command resumes the job" in batch.stderr
    assert ("error: the engine failed: out of memory" in batch.stderr) == (status == 1)

    batch.on_request = lambda engine: False
    assert batch.run() == 0
    assert len(batch.prompts) == 3
    batch.assert_complete(6)


def test_a_full_disk_leaves_whole_lines(batch, monkeypatch):
    class SmallDisk(io.FileIO):
        def write(self, content):
            room = 2000 - self.tell()
            if not room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[:room])

    with monkeypatch.context() as patch:
        patch.setattr(output_file, "_open_locked", lambda path: SmallDisk(path, "a+"))
        assert batch.run(rows(9)) == 1
    assert f"error: cannot write {batch.output}: No space left on device" in batch.stderr
    num_written = len(batch.results())
    assert 0 < num_written < 9
    assert batch.run() == 0
    assert len(batch.prompts) == 9 - num_written
    batch.assert_complete(9)


def test_edited_rows_run_again_and_their_earlier_answers_are_kept(batch):
    assert batch.run(rows(3)) == 0
    earlier = batch.output.read_bytes()
    assert batch.run([row("new"), row("r0", "edited"), row("r2")]) == 0
    assert sorted(batch.prompts) == ["edited", "new."]
    assert batch.texts() == dict(new="new.", r0="edited", r2="r2.")
    assert batch.output.with_name("out.1.jsonl").read_bytes() == earlier
    assert "answer no row" in batch.stderr


def test_the_input_may_be_edited_during_the_job(batch):
    batch.on_request = lambda engine: not batch.input.write_text(as_lines([row("r2", "edited")]))
    assert batch.run(rows(3), "--max-inflight", 1) == 0
    batch.assert_complete(3)


def test_an_output_that_is_replaced_stops_the_job_at_once(batch):
    def save_as_an_editor_does(engine):
        if len(batch.prompts) == 2:
            shutil.copy(batch.output, batch.output.with_name("saved")).replace(batch.output)

    batch.on_request = save_as_an_editor_does
    assert batch.run(rows(9), "--max-inflight", 1) == 1
    assert "moved, replaced or removed" in batch.stderr
    assert len(batch.prompts) == 2
    batch.assert_complete(1)


def test_an_output_that_is_mounted_by_itself_resumes_and_loses_nothing(batch, monkeypatch):
    def refuse_rename(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "replace", refuse_rename)
    assert batch.run([row("r0") | dict(url=None), *rows(3)[1:]]) == 3
    assert batch.run(rows(3)) == 0
    assert batch.prompts == ["r0."]
    batch.assert_complete(3)

    finished = batch.output.read_bytes()
    assert batch.run([row("other")]) == 1  # a copy beside the file would go with the container
    assert "give another -o" in batch.stderr
    assert batch.output.read_bytes() == finished


def test_a_row_that_is_too_large_fails_under_its_own_name(batch):
    assert batch.run([row("large", "x" * 2000), *rows(2)], "--max-body-bytes", 1024) == 3
    (failure,) = (result for result in batch.results() if result["error"])
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("large", 413)


def test_a_finished_job_still_joins_the_ranks_that_torchrun_started(batch, monkeypatch):
    assert batch.run(rows(1)) == 0
    variables = dict(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert batch.run(None, "--tensor-parallel-size", 2) == 0
    assert (len(batch.seeds), batch.prompts) == (2, [])


@pytest.mark.parametrize(
    "content",
    [b"my notes", b"\x00\xff\n", b'{"id":"vllm-1","custom_id":"r0","response":{},"error":null}\n'],
)
def test_someone_elses_file_is_kept_under_another_name(batch, content):
    batch.output.write_bytes(content)
    assert batch.run(rows(2)) == 0
    kept = batch.output.with_name("out.1.jsonl")
    assert kept.read_bytes() == content
    assert f"is kept as {kept}" in batch.stderr
    kept.unlink()
    batch.assert_complete(2)


def test_a_model_that_fails_to_load_leaves_the_output_as_it_was(batch, monkeypatch):
    def fail(*_):
        raise RuntimeError("no such model")

    monkeypatch.setattr(job, "start_service", fail)
    batch.output.write_text("my notes")
    assert batch.run(rows(2)) == 1
    assert batch.output.read_text() == "my notes"
    assert len(list(batch.output.parent.iterdir())) == 2


def test_the_answers_of_two_models_are_never_mixed(batch):
    assert batch.run(rows(1)) == 0
    assert batch.run(rows(2), model="other") == 1
    assert "from another model" in batch.stderr
    assert batch.run(None, "--override-generation-config", '{"temperature": 0}') == 1
    batch.assert_complete(1)


def test_a_folder_is_known_by_its_content(tiny, tmp_path):
    config = EngineConfig(model=str(tiny("qwen3")))
    server_config = ServerConfig(served_model_name=["m"])
    copy = replace(config, model=str(shutil.copytree(tiny("qwen3"), tmp_path / "copy")))
    assert model_digest(copy, server_config) == model_digest(config, server_config)
    weights = max((tmp_path / "copy").glob("*.safetensors"), key=lambda path: path.stat().st_size)
    with weights.open("r+b") as file:
        file.seek(weights.stat().st_size // 2)
        file.write(b"\x01" * (weights.stat().st_size // 100))
    assert model_digest(copy, server_config) != model_digest(config, server_config)


def test_the_output_may_be_neither_the_input_nor_another_jobs(batch):
    link = batch.input.with_name("link")
    link.symlink_to(batch.input)
    assert batch.run(rows(2), target=link) == 1
    assert "it is this command's input" in batch.stderr
    assert batch.input.read_text() == as_lines(rows(2))
    with output_file.open_output(batch.output, "digest"):
        assert batch.run() == 1
    assert "another job is writing it" in batch.stderr
    assert not batch.seeds


def test_the_lock_outlasts_the_rewriting_of_the_output(batch):
    assert batch.run([row("r0") | dict(url=None), row("r1")]) == 3
    refusals = []

    def start_another_job(engine):
        with pytest.raises(ValueError) as refusal, output_file.open_output(batch.output, ""):
            pass
        refusals.append(str(refusal.value))

    batch.on_request = start_another_job
    assert batch.run(rows(2)) == 0
    assert refusals == [f"cannot write {batch.output}: another job is writing it"]


def test_rows_come_from_a_pipe_and_results_go_to_one(batch, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, as_lines(rows(3)).encode())
    os.close(writer)
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert batch.run(source="-", target="-") == 0
    names = [json.loads(line)["custom_id"] for line in batch.stdout.splitlines()]
    assert sorted(names) == ["r0", "r1", "r2"]


def test_a_full_queue_fails_no_row(batch, monkeypatch):
    refusals = []
    monkeypatch.setattr(Metrics, "record_error", lambda _, status, code: refusals.append(status))
    assert batch.run(rows(40, n=3), "--max-num-queued-reqs", 8) == 0
    batch.assert_complete(40)
    assert set(refusals) == {429}
    assert len(refusals) < 40


def test_a_row_that_fills_the_queue_even_alone_is_not_sent_for_ever(batch, monkeypatch):
    charge_bytes = Quota.charge_bytes

    def charge_or_refuse(quota, count):
        if count > 100:
            raise ApiError(429, "the queue is full", code="queue_full")
        charge_bytes(quota, count)

    monkeypatch.setattr(Quota, "charge_bytes", charge_or_refuse)
    assert batch.run([row("long", "x" * 100), *rows(3)]) == 3
    assert sorted(batch.texts()) == ["r0", "r1", "r2"]
    assert "line 1: the queue is full" in batch.stderr


@pytest.mark.parametrize(("flags", "max_bytes"), [(["--max-inflight", 5], 1 << 20), ([], 200)])
def test_the_engine_gets_as_many_rows_as_the_limits_allow(batch, monkeypatch, flags, max_bytes):
    monkeypatch.setattr(runner, "_MAX_INFLIGHT_BYTES", max_bytes)  # a body has 45 bytes
    started = []
    send = runner.BatchRunner._send
    monkeypatch.setattr(runner.BatchRunner, "_send", lambda *a: started.append(a) or send(*a))

    def answer_none(engine):
        if len(batch.prompts) == 5:
            os.kill(os.getpid(), signal.SIGINT)
        return True

    batch.on_request = answer_none
    assert batch.run(rows(9), *flags) == 130
    assert len(started) == 5


def test_all_bad_flags_are_named(turnout):
    files = ["-i", "https://example.invalid/in.jsonl", "-o", ""]
    status, _, errors = turnout("run-batch", "m", *files, "--max-inflight", 0)
    assert status == 1
    assert [line.split()[2] for line in errors.splitlines()] == [
        "--input-file",
        "--output-file",
        "--max-inflight",
    ]


def test_a_killed_job_resumes_and_gives_the_servers_replies(qwen, tmp_path):
    bodies = [dict(prompt="Hi" * count, temperature=0, max_tokens=4 * count) for count in (1, 2, 3)]
    endless = dict(prompt="Hi", temperature=0, max_tokens=8000, ignore_eos=True)
    values = [dict(custom_id=i, url="/v1/completions", body=b) for i, b in enumerate(bodies)]
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text(as_lines([*values[:2], values[2] | dict(body=endless)]))
    command = [sys.executable, "-m", "turnout", "run-batch", "-i", source, "-o", target]
    command += ["--model", qwen.model, *SMALL_ENGINE_FLAGS.split()]

    with subprocess.Popen(command, env=environment()) as process:
        try:
            eventually(lambda: process.poll() or (target.exists() and num_lines(target) == 2))
            children = descendants(process.pid)
        finally:
            process.kill()
    assert_gone(children)
    earlier = target.read_bytes()

    source.write_text(as_lines(values))
    assert subprocess.run(command, env=environment(), timeout=600).returncode == 0
    assert target.read_bytes().startswith(earlier)
    results = [json.loads(line) for line in target.read_text().splitlines()]
    results.sort(key=lambda result: result["custom_id"])
    expected = [qwen.ask("/v1/completions", body)[1]["choices"] for body in bodies]
    assert [result["response"]["body"]["choices"] for result in results] == expected


def test_a_mixed_job_returns_every_block(turnout, tiny, tmp_path, monkeypatch):
    picture = tmp_path / "picture.png"
    Image.new("RGB", (64, 64), "red").save(picture)

    def chat(url):
        content = [dict(type="image_url", image_url=dict(url=url))]
        messages = [dict(role="user", content=content)]
        return dict(url="/v1/chat/completions", body=dict(messages=messages, max_tokens=4))

    kinds = [
        chat(picture.as_uri()),
        row("", "Hi", n=2, stop=list("aeiou"), max_tokens=20),  # a stop string aborts its request
        dict(url="/v1/messages", body=dict(model="m", messages=HI, max_tokens=4)),
        dict(url="/v1/responses", body=dict(input="Hi", max_output_tokens=16)),
        chat((tmp_path / "absent.png").as_uri()),
        row("", "Hi", structured_outputs=dict(regex="(")),
    ]
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text(as_lines(kind | dict(custom_id=i) for i, kind in enumerate(kinds * 4)))

    steps = []
    record_step = Metrics.record_step
    run_rows = runner.BatchRunner.run

    def record(metrics, stats, num_received):
        steps.append(stats)
        record_step(metrics, stats, num_received)

    async def run_until_idle(batch_runner):
        await run_rows(batch_runner)
        async with asyncio.timeout(60):
            while steps[-1].num_running or steps[-1].num_waiting:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(Metrics, "record_step", record)
    monkeypatch.setattr(runner.BatchRunner, "run", run_until_idle)
    flags = [*SMALL_ENGINE_FLAGS.split(), "--allowed-local-media-path", tmp_path]
    flags += ["--served-model-name", "m", "--max-num-queued-reqs", 12]
    assert turnout("run-batch", tiny("qwen3_vl"), "-i", source, "-o", target, *flags)[0] == 3
    results = [json.loads(line) for line in target.read_text().splitlines()]
    statuses = sorted((r["custom_id"], r["response"]["status_code"]) for r in results)
    assert statuses == list(enumerate([200, 200, 200, 200, 400, 400] * 4))
    assert max(step.kv_cache_usage for step in steps) > 0
    assert steps[-1].kv_cache_usage == 0


def num_lines(path):
    return path.read_bytes().count(b"\n")
