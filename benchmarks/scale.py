"""Measures whether ten times the load costs time and memory in proportion to the work.

    python scale.py MODEL_DIR [--requests 256] [--prompt 4000] [--lengths 32 96] [--kv-cache-gib 24]

One engine, with random weights and the prefix cache on, answers a queue of requests and one ten
times as long, then a prompt and one ten times as long. The work of a queue is its tokens. That of a
prompt is its FLOPs, since attention is quadratic. Memory is the peak above what was in use before
the call. The last line printed is RESULT and a JSON object.
"""

import argparse
import gc
import json
import threading
from contextlib import contextmanager

import psutil
import torch

from turnout import LLM, SamplingParams
from turnout.bench.engine.floors import DecoderCosts
from turnout.bench.engine.runner import WorkloadRunner
from turnout.bench.engine.workloads import GenerateCall, StepShape, mixed

MIB = 1 << 20
FACTOR = 10


@contextmanager
def record_peak_memory(figures, device):
    """Adds the block's peak memory on the host, and on a GPU, to `figures`.

    The system's own peak for a process cannot be reset everywhere, so a thread samples it.
    """
    gc.collect()
    process = psutil.Process()
    done = threading.Event()
    host_samples = [process.memory_info().rss]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        device_before = torch.cuda.memory_allocated(device)

    def sample():
        while not done.wait(0.05):
            host_samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    yield
    host_samples.append(process.memory_info().rss)
    done.set()
    sampler.join()
    figures["host_mib"] = round(max(host_samples) / MIB)
    figures["host_added_mib"] = round((max(host_samples) - host_samples[0]) / MIB, 1)
    if device.type == "cuda":
        device_peak = torch.cuda.max_memory_allocated(device)
        figures["device_mib"] = round(device_peak / MIB)
        figures["device_added_mib"] = round((device_peak - device_before) / MIB, 1)


def measure(runner, call, **figures):
    """Makes one call, and returns `figures` with its time, memory and preemptions added."""
    runner.llm.reset_prefix_cache()
    with record_peak_memory(figures, runner.llm._engine.worker.device.torch):
        figures["seconds"] = round(runner.time_call(call), 4)
    figures["preemptions"] = runner.llm._engine.core.stats().num_preemptions
    print(json.dumps(figures), flush=True)
    return figures


def compare(usual, tenfold, work_key):
    """Returns both runs' figures, with the ratios of their work and of their time."""
    result = {"usual": usual, "tenfold": tenfold}
    for key in (work_key, "seconds"):
        result[f"{key}_ratio"] = round(tenfold[key] / usual[key], 2)
    return result


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument(
        "--requests", type=int, default=256, help="in the usual queue, and in one step"
    )
    parser.add_argument("--prompt", type=int, default=4000, help="tokens of the usual prompt")
    parser.add_argument(
        "--lengths", type=int, nargs=2, default=(32, 96), help="of queued prompts and their replies"
    )
    parser.add_argument("--kv-cache-gib", type=float, default=24)
    arguments = parser.parse_args()
    llm = LLM(
        arguments.model,
        load_format="dummy",
        max_model_len=max(FACTOR * arguments.prompt + 1, 2 * arguments.lengths[1]),
        max_num_seqs=arguments.requests,
        kv_cache_memory_bytes=int(arguments.kv_cache_gib * (1 << 30)),
    )
    setup = llm._engine.setup
    runner = WorkloadRunner(llm, SamplingParams, setup.model_config)
    costs = DecoderCosts(setup)

    def measure_queue(count):
        [call] = mixed(count, *arguments.lengths).calls
        num_tokens = sum(call.input_lens) + sum(call.output_lens)
        return measure(runner, call, requests=count, tokens=num_tokens)

    def measure_prompt(length):
        flops = costs.step_cost(StepShape(1, length, is_decode=False)).flops
        call = GenerateCall.uniform(1, length, output_len=1)
        return measure(runner, call, prompt_tokens=length, flops=flops)

    # These two calls warm up.
    runner.time_call(GenerateCall.uniform(arguments.requests, arguments.lengths[1], output_len=4))
    runner.time_call(GenerateCall.uniform(1, arguments.prompt, output_len=1))
    queues = [measure_queue(factor * arguments.requests) for factor in (1, FACTOR)]
    prompts = [measure_prompt(factor * arguments.prompt) for factor in (1, FACTOR)]
    result = {
        "model": arguments.model,
        "device": setup.plan.platform.name,
        "queue": compare(*queues, work_key="tokens"),
        "prompt": compare(*prompts, work_key="flops"),
    }
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
