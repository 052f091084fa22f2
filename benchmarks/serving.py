"""A vision model's throughput over HTTP, against the Python API's on the very same requests, with random weights.

    python serving.py MODEL_DIR [REQUESTS]      MODEL_DIR: needs no weights

Over HTTP the images are JPEG data URLs and replies are streamed. Offline they are PIL images that are already decoded.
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
from turnout.bench.serving.drawing import make_requests
from turnout.bench.serving.workload import Workload

CONCURRENCY, TEXT_TOKENS, REPLY_TOKENS, HEIGHT, WIDTH = 64, 77, 121, 768, 1024
SEEDS = (0, 1, 2)
ENGINE = dict(load_format="dummy", max_model_len=8192, max_num_seqs=CONCURRENCY)
TURNOUT = [sys.executable, "-m", "turnout"]


def flags(**settings: object) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def over_http(model: str, count: int) -> list[dict]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen(
        [*TURNOUT, "serve", model, "--no-enable-prefix-caching", *flags(port=port, **ENGINE)]
    )
    load = flags(
        backend="openai-chat", model=model, port=port, ready_check_timeout_sec=600, temperature=0,
        dataset_name="random-mm", random_mm_bucket_config={(HEIGHT, WIDTH, 1): 1}, random_input_len=TEXT_TOKENS,
        random_output_len=REPLY_TOKENS, num_prompts=count, max_concurrency=CONCURRENCY, num_warmups=16,
    )  # fmt: skip
    try:
        with tempfile.TemporaryDirectory() as folder:
            results = [Path(folder, f"{seed}.json") for seed in SEEDS]
            for seed, result in zip(SEEDS, results, strict=True):
                subprocess.run(
                    [*TURNOUT, "bench", "serve", *load, *flags(seed=seed, result_filename=result)],
                    check=True,
                )
            return [json.loads(result.read_text()) for result in results]
    finally:
        server.terminate()
        server.wait()


def offline(model: str, count: int) -> list[dict]:
    llm, results = LLM(model, enable_prefix_caching=False, **ENGINE), []
    params = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True)
    for seed in SEEDS:
        sizes = dict(
            input_len=TEXT_TOKENS, output_len=REPLY_TOKENS, image_sizes={(HEIGHT, WIDTH): 1}
        )
        requests = make_requests(
            Workload("random-mm", num_prompts=count, seed=seed, **sizes), llm.get_tokenizer(), 16
        )
        chats = [
            [
                dict(
                    role="user",
                    content=[
                        dict(type="text", text=each.prompt),
                        dict(image_pil=decoded(*each.images)),
                    ],
                )
            ]
            for each in requests
        ]
        llm.chat(chats[count:], params, use_tqdm=False)
        start = time.perf_counter()
        outputs = llm.chat(chats[:count], params, use_tqdm=False)
        rate = count / (time.perf_counter() - start)
        results.append(
            dict(
                request_throughput=rate,
                total_input_tokens=sum(len(o.prompt_token_ids) for o in outputs),
            )
        )
    return results


def decoded(url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")


def main() -> None:
    model, count = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 200
    runs = dict(http=over_http(model, count), offline=offline(model, count))
    assert len({tuple(run["total_input_tokens"] for run in each) for each in runs.values()}) == 1
    rates = {
        name: [round(run["request_throughput"], 2) for run in each] for name, each in runs.items()
    }
    share = statistics.median(rates["http"]) / statistics.median(rates["offline"])
    print("RESULT", json.dumps(rates | {"share": round(share, 3)}))


if __name__ == "__main__":
    main()
