"""Compares a vision model's throughput over HTTP with the Python API's, on the same requests.

    python serving.py MODEL_DIR [REQUESTS]

The weights are random, so MODEL_DIR needs none. Over HTTP the images are JPEG data URLs and replies
are streamed. Offline they are PIL images that are already decoded.
"""

import base64
import io
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from turnout import LLM, SamplingParams
from turnout.bench.serving.datasets import DatasetConfig, make_requests

CONCURRENCY = 64
TEXT_TOKENS = 77
REPLY_TOKENS = 121
IMAGE_SIZE = (768, 1024)  # height and width
NUM_WARMUPS = 16
SEEDS = (0, 1, 2)
ENGINE = dict(load_format="dummy", max_model_len=8192, max_num_seqs=CONCURRENCY)
TURNOUT = [sys.executable, "-m", "turnout"]


def flags(**settings: object) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def over_http(model: str, num_requests: int) -> list[dict]:
    """Returns the result of `turnout bench serve` for each seed."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    serve = [*TURNOUT, "serve", model, "--no-enable-prefix-caching", *flags(port=port, **ENGINE)]
    bench_flags = flags(
        backend="openai-chat",
        model=model,
        port=port,
        ready_check_timeout_sec=600,
        temperature=0,
        dataset_name="random-mm",
        random_mm_bucket_config={(*IMAGE_SIZE, 1): 1},
        random_input_len=TEXT_TOKENS,
        random_output_len=REPLY_TOKENS,
        num_prompts=num_requests,
        max_concurrency=CONCURRENCY,
        num_warmups=NUM_WARMUPS,
    )
    server = subprocess.Popen(serve)
    try:
        return [bench_serve(bench_flags, seed) for seed in SEEDS]
    finally:
        server.terminate()
        server.wait()


def bench_serve(bench_flags: list[str], seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "result.json")
        run_flags = flags(seed=seed, result_filename=result_file)
        subprocess.run([*TURNOUT, "bench", "serve", *bench_flags, *run_flags], check=True)
        return json.loads(result_file.read_text())


def offline(model: str, num_requests: int) -> list[dict]:
    """Returns the throughput and the prompt tokens of `LLM.chat` for each seed."""
    llm = LLM(model, enable_prefix_caching=False, **ENGINE)
    params = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True)
    results = []
    for seed in SEEDS:
        dataset = DatasetConfig(
            "random-mm",
            num_prompts=num_requests,
            seed=seed,
            input_len=TEXT_TOKENS,
            output_len=REPLY_TOKENS,
            image_sizes={IMAGE_SIZE: 1},
        )
        requests = make_requests(dataset, llm.get_tokenizer(), NUM_WARMUPS)
        chats = [as_chat(request.prompt, *request.images) for request in requests]
        llm.chat(chats[num_requests:], params, use_tqdm=False)  # the warm-up
        start = time.perf_counter()
        outputs = llm.chat(chats[:num_requests], params, use_tqdm=False)
        throughput = num_requests / (time.perf_counter() - start)
        num_prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        results.append(dict(request_throughput=throughput, total_input_tokens=num_prompt_tokens))
    return results


def as_chat(text: str, image_url: str) -> list[dict]:
    """Returns a conversation with a text and the decoded image of a data URL."""
    _, _, encoded = image_url.partition(",")
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    return [dict(role="user", content=[dict(type="text", text=text), dict(image_pil=image)])]


def main() -> None:
    model = sys.argv[1]
    num_requests = int(sys.argv[2]) if len(sys.argv) > 2 else 200
    results = dict(http=over_http(model, num_requests), offline=offline(model, num_requests))
    for http_run, offline_run in zip(results["http"], results["offline"], strict=True):
        assert http_run["total_input_tokens"] == offline_run["total_input_tokens"]
    rates = {
        name: [round(run["request_throughput"], 2) for run in runs]
        for name, runs in results.items()
    }
    ratio = statistics.median(rates["http"]) / statistics.median(rates["offline"])
    print("RESULT", json.dumps(rates | {"share": round(ratio, 3)}))


if __name__ == "__main__":
    main()
