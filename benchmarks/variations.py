"""Time work that differs from the standard workloads, with random weights.

    python variations.py sampled MODEL_DIR       batch 64 with temperature, top-k and top-p, detokenized
    python variations.py long MODEL_DIR          batch 1 after a prompt of 32,000 tokens
    python variations.py small-card MODEL_DIR    default settings with 24 GiB free, and the largest image
    python variations.py 16-gib MODEL_DIR        default settings with 15.6 GiB free, and a long prompt in a full batch
    python variations.py defaults MODEL_DIR      default settings on a GPU or a CPU: start, speed and peak memory
    python variations.py load MODEL_DIR          a start from full-size safetensors, beside one with dummy weights

The last line printed is RESULT and a JSON object.
"""

import json
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from turnout import LLM, SamplingParams
from turnout.config.engine import EngineConfig
from turnout.engine.setup import make_setup
from turnout.models.loader import load_dummy

GIB = 1 << 30
RANDOM = random.Random(0)


def tokens(count):
    return [RANDOM.randrange(1000, 100000) for _ in range(count)]


def decode_ms(llm, batch, length, **settings):
    def seconds(count):
        prompts = [tokens(length) for _ in range(batch)]
        start = time.perf_counter()
        llm.generate(
            prompts, SamplingParams(max_tokens=count, ignore_eos=True, **settings), use_tqdm=False
        )
        return time.perf_counter() - start

    seconds(8)
    return round(statistics.median(seconds(257) - seconds(1) for _ in range(3)) / 256 * 1e3, 3)


def sampled(model):
    llm = LLM(model, load_format="dummy", max_model_len=8192, enable_prefix_caching=False)
    return {
        "greedy_ms": decode_ms(llm, 64, 512, temperature=0, detokenize=False),
        "sampled_ms": decode_ms(llm, 64, 512, temperature=0.7, top_k=20, top_p=0.8),
    }


def long(model):
    llm = LLM(model, load_format="dummy", enable_prefix_caching=False)
    return {"decode_ms": decode_ms(llm, 1, 32000, temperature=0, detokenize=False)}


def fill_until(gib):
    """Leaves what a card of this size has free once a process has started on it."""
    free, total = torch.cuda.mem_get_info()
    return torch.empty(free - int(gib * GIB) + (total - free), dtype=torch.uint8, device="cuda")


def small_card(model):
    """The largest image arrives while a full batch samples with penalties and log-probabilities."""
    ballast, llm = fill_until(24), LLM(model, load_format="dummy")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4096, 4096, 3), dtype=np.uint8)
    image = {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>" * 2,
        "multi_modal_data": {"image": list(pixels)},
    }
    params = SamplingParams(
        max_tokens=16, top_p=0.9, repetition_penalty=1.1, logprobs=5, prompt_logprobs=1
    )
    outputs = llm.generate([*(tokens(20) for _ in range(255)), image], params, use_tqdm=False)
    return {
        "image_prompt_tokens": len(outputs[-1].prompt_token_ids),
        "peak_gib": round((torch.cuda.max_memory_reserved() - ballast.nbytes) / GIB, 1),
    }


def sixteen_gib(model):
    ballast, llm = fill_until(15.6), LLM(model, load_format="dummy")
    params = SamplingParams(
        max_tokens=16, top_p=0.9, repetition_penalty=1.1, logprobs=5, prompt_logprobs=1
    )
    llm.generate([*(tokens(20) for _ in range(255)), tokens(4000)], params, use_tqdm=False)
    return {"peak_gib": round((torch.cuda.max_memory_reserved() - ballast.nbytes) / GIB, 1)}


def defaults(model):
    def seconds(length, count):
        start = time.perf_counter()
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        assert (
            len(llm.generate([tokens(length)], params, use_tqdm=False)[0].outputs[0].token_ids)
            == count
        )
        return time.perf_counter() - start

    start = time.perf_counter()
    llm = LLM(model, load_format="dummy")
    start_s, on_gpu = time.perf_counter() - start, torch.cuda.is_available()
    seconds(16, 2)
    peak = (
        torch.cuda.max_memory_reserved
        if on_gpu
        else lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    )
    return {
        "start_s": round(start_s, 1),
        "decode_ms": round(
            statistics.median(seconds(1, 65) - seconds(1, 1) for _ in range(3)) / 64 * 1e3, 2
        ),
        "prefill_256_ms": round(statistics.median(seconds(256, 1) for _ in range(3)) * 1e3, 1),
        "peak_gib": round(peak() / GIB, 1),
    }


def load(model):
    """From launch to the first token, each after a start that has filled the compile cache and the page cache."""

    def seconds(folder, load_format):
        command = [
            "generate",
            folder,
            "--raw",
            "--prompt",
            "Hi",
            "--max-tokens",
            "1",
            "--load-format",
            load_format,
        ]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "turnout", *command], check=True, capture_output=True)
        return round(time.perf_counter() - start, 1)

    slots = make_setup(EngineConfig(model=model)).requirements.params
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True)
        weights = {}
        for name, slot in slots.items():
            tensor = torch.empty(slot.shape, dtype=slot.destination.dtype, device="cuda")
            load_dummy({name: slot._replace(destination=tensor, pieces=[((), ())])}, tensor.device)
            weights[name] = tensor.cpu()
        save_file(weights, Path(folder, "model.safetensors"))
        torch.cuda.empty_cache()
        seconds(folder, "auto")
        return {"dummy_s": seconds(folder, "dummy"), "safetensors_s": seconds(folder, "auto")}


if __name__ == "__main__":
    variations = {"sampled": sampled, "long": long, "small-card": small_card, "16-gib": sixteen_gib}
    variation = (variations | {"defaults": defaults, "load": load})[sys.argv[1]]
    print("RESULT", json.dumps({"variation": sys.argv[1], **variation(sys.argv[2])}))
