"""Whole programs as the server's clients."""

import json

import pytest

from tests.support.tasks import CHOICE, GENERATION, responses, run_tasks, write_tasks


def test_lm_eval_gets_over_http_what_it_gets_in_process(server, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    from turnout.integrations.lm_eval import TurnoutLM

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    folder = write_tasks(tmp_path)
    local = TurnoutLM(
        server.model, dtype="float32", trial=False, max_num_seqs=8, kv_cache_memory_bytes=32 << 20
    )
    remote = dict(
        model=server.model, base_url=f"{server.url}/v1/completions", tokenizer_backend="huggingface"
    )
    expected = run_tasks(folder, local)
    results = run_tasks(folder, "local-completions", remote, batch_size=4)
    assert responses(results, CHOICE) == pytest.approx(responses(expected, CHOICE), abs=1e-3)
    assert responses(results, GENERATION) == responses(expected, GENERATION)

    remote = dict(model=server.model, base_url=f"{server.url}/v1/chat/completions")
    as_chat = dict(tasks=[GENERATION], apply_chat_template=True)
    expected = run_tasks(folder, local, **as_chat)
    results = run_tasks(folder, "local-chat-completions", remote, **as_chat)
    assert responses(results, GENERATION) == responses(expected, GENERATION)


@pytest.mark.parametrize(
    "flags",
    [
        "--dataset-name random",
        "--backend openai-chat --dataset-name random-mm --random-mm-bucket-config {(64,96,1):1}",
    ],
)
def test_bench_serve_counts_what_the_server_counts(server, turnout, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    server.wait_until_idle()
    before = server.metrics()["prompt_tokens_total"]
    result_file = tmp_path / "result.json"
    flags += " --num-prompts 10 --max-concurrency 4 --random-input-len 20 --random-output-len 6"
    target = ["--model", server.model, "--port", server.port]
    saving = ["--save-result", "--result-filename", result_file]
    status, _, errors = turnout("bench", "serve", *flags.split(), *target, *saving)
    assert status == 0, errors
    result = json.loads(result_file.read_text())
    assert (result["completed"], result["total_output_tokens"]) == (10, 60)
    assert result["max_concurrent_requests"] == 4
    assert result["total_input_tokens"] == server.metrics()["prompt_tokens_total"] - before
