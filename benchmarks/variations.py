"""Times work that differs from the standard workloads, with random weights.

    python variations.py NAME MODEL_DIR

    sampled      batch 64 with temperature, top-k and top-p, detokenized
    long         batch 1 after a prompt of 32,000 tokens
    small-card   default settings with 24 GiB free, and the largest image
    16-gib       default settings with 15.6 GiB free, and a long prompt in a full batch
    defaults     default settings on a GPU or a CPU: start, speed and peak memory
    load         a start from full-size safetensors, beside one with dummy weights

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
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from turnout import LLM, SamplingParams
from turnout.config.engine import EngineConfig
from turnout.engine.startup.model_setup import make_setup
from turnout.models.loader import load_dummy

GIB = 1 << 30
RNG = random.Random(0)
# These need the most memory in the sampler.
COSTLY_PARAMS = SamplingParams(
    max_tokens=16, top_p=0.9, repetition_penalty=1.1, logprobs=5, prompt_logprobs=1
)


def random_tokens(count):
    return [RNG.randrange(1000, 100000) for _ in range(count)]


def time_generate(llm, batch_size, input_len, output_len, **sampling):
    """Returns the seconds of one call with random prompts."""
    prompts = [random_tokens(input_len) for _ in range(batch_size)]
    params = SamplingParams(max_tokens=output_len, ignore_eos=True, **sampling)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    elapsed = time.perf_counter() - start
    assert len(outputs[0].outputs[0].token_ids) == output_len
    return elapsed


def step_ms(seconds, num_steps):
    """Returns the median time of a decode step. `seconds` times a call by its output length."""
    differences = [seconds(num_steps + 1) - seconds(1) for _ in range(3)]
    return statistics.median(differences) / num_steps * 1e3


def decode_ms(llm, batch_size, input_len, **sampling):
    seconds = partial(time_generate, llm, batch_size, input_len, **sampling)
    seconds(8)  # to warm up
    return round(step_ms(seconds, num_steps=256), 3)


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
    """Returns a tensor that leaves free what a card of this size has once a process has started."""
    free, total = torch.cuda.mem_get_info()
    used = total - free
    return torch.empty(free - (int(gib * GIB) - used), dtype=torch.uint8, device="cuda")


def peak_gib(ballast):
    return round((torch.cuda.max_memory_reserved() - ballast.nbytes) / GIB, 1)


def small_card(model):
    """Sends the largest image while a full batch samples with penalties and log-probabilities."""
    ballast = fill_until(24)
    llm = LLM(model, load_format="dummy")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4096, 4096, 3), dtype=np.uint8)
    image_prompt = {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>" * 2,
        "multi_modal_data": {"image": list(pixels)},
    }
    short_prompts = [random_tokens(20) for _ in range(255)]
    outputs = llm.generate([*short_prompts, image_prompt], COSTLY_PARAMS, use_tqdm=False)
    return {"image_prompt_tokens": len(outputs[-1].prompt_token_ids), "peak_gib": peak_gib(ballast)}


def sixteen_gib(model):
    ballast = fill_until(15.6)
    llm = LLM(model, load_format="dummy")
    short_prompts = [random_tokens(20) for _ in range(255)]
    llm.generate([*short_prompts, random_tokens(4000)], COSTLY_PARAMS, use_tqdm=False)
    return {"peak_gib": peak_gib(ballast)}


def defaults(model):
    start = time.perf_counter()
    llm = LLM(model, load_format="dummy")
    result = {"start_s": round(time.perf_counter() - start, 1)}

    seconds = partial(time_generate, llm, 1, temperature=0)
    seconds(16, 2)  # to warm up
    result["decode_ms"] = round(step_ms(partial(seconds, 1), num_steps=64), 2)
    prefill_seconds = statistics.median(seconds(256, 1) for _ in range(3))
    result["prefill_256_ms"] = round(prefill_seconds * 1e3, 1)
    if torch.cuda.is_available():
        peak_bytes = torch.cuda.max_memory_reserved()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    result["peak_gib"] = round(peak_bytes / GIB, 1)
    return result


def load(model):
    """Times launch to first token, after a start that has filled the compile and page caches."""

    def seconds(folder, load_format):
        command = [sys.executable, "-m", "turnout", "generate", folder, "--raw", "--prompt=Hi"]
        command += ["--max-tokens=1", f"--load-format={load_format}"]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return round(time.perf_counter() - start, 1)

    params = make_setup(EngineConfig(model=model)).requirements.params
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True)
        weights = {}
        for name, param in params.items():
            tensor = torch.empty(param.shape, dtype=param.destination.dtype, device="cuda")
            load_dummy({name: param._replace(destination=tensor, copies=[((), ())])}, tensor.device)
            weights[name] = tensor.cpu()
        save_file(weights, Path(folder, "model.safetensors"))
        torch.cuda.empty_cache()
        seconds(folder, "auto")
        return {"dummy_s": seconds(folder, "dummy"), "safetensors_s": seconds(folder, "auto")}


VARIATIONS = {
    "sampled": sampled,
    "long": long,
    "small-card": small_card,
    "16-gib": sixteen_gib,
    "defaults": defaults,
    "load": load,
}

if __name__ == "__main__":
    name, model = sys.argv[1:]
    print("RESULT", json.dumps({"variation": name, **VARIATIONS[name](model)}))
