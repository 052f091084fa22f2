"""Whether ten times the load costs time and memory in proportion to the work, with random weights.

    python scale.py MODEL_DIR [--requests 256] [--prompt 4000] [--lengths 32 96] [--kv-cache-gib 24]

One engine, with the prefix cache on, answers a queue of requests and one ten times as long, then a prompt and one ten
times as long. The work of a queue is its tokens. That of a prompt is its FLOPs, since attention is quadratic. Memory is
the peak above what was in use before the call. The last line printed is RESULT and a JSON object.
"""

import argparse
import gc
import json
import threading
from contextlib import contextmanager

import psutil
import torch

from turnout import LLM, SamplingParams
from turnout.bench.engine.caller import Caller
from turnout.bench.engine.floors import DecoderCosts
from turnout.bench.engine.workloads import Call, Step, mixed

MIB, FACTOR = 1 << 20, 10


@contextmanager
def peak_memory(found, device):
    """The system's own peak for a process cannot be reset everywhere, so a thread watches."""
    gc.collect()
    process, done, on_gpu = psutil.Process(), threading.Event(), device.type == "cuda"
    host = [process.memory_info().rss]
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)

    def watch():
        while not done.wait(0.05):
            host.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    host.append(process.memory_info().rss)
    done.set()
    watcher.join()
    found.update(
        host_mib=round(max(host) / MIB), host_added_mib=round((max(host) - host[0]) / MIB, 1)
    )
    if on_gpu:
        peak = torch.cuda.max_memory_allocated(device)
        found.update(device_mib=round(peak / MIB), device_added_mib=round((peak - before) / MIB, 1))


def measure(caller, call, **found):
    caller.llm.reset_prefix_cache()
    with peak_memory(found, caller.llm._engine.worker.device.torch):
        found["seconds"] = round(caller.seconds(call), 4)
    found["preemptions"] = caller.llm._engine.core.stats().num_preemptions
    print(json.dumps(found), flush=True)
    return found


def compare(usual, tenfold, work):
    ratios = {f"{name}_ratio": round(tenfold[name] / usual[name], 2) for name in (work, "seconds")}
    return {"usual": usual, "tenfold": tenfold, **ratios}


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
    caller, costs = Caller(llm, SamplingParams, setup.model), DecoderCosts(setup)

    def queue(count):
        [call] = mixed(count, *arguments.lengths).calls
        return measure(caller, call, requests=count, tokens=sum(call.prompts) + sum(call.replies))

    def prompt(length):
        flops = costs.of(Step(1, length, decodes=False)).flops
        return measure(caller, Call.alike(1, length, 1), prompt_tokens=length, flops=flops)

    caller.seconds(Call.alike(arguments.requests, arguments.lengths[1], 4))  # these two warm up
    caller.seconds(Call.alike(1, arguments.prompt, 1))
    result = {"model": arguments.model, "device": setup.plan.platform.name}
    result["queue"] = compare(
        queue(arguments.requests), queue(FACTOR * arguments.requests), "tokens"
    )
    result["prompt"] = compare(prompt(arguments.prompt), prompt(FACTOR * arguments.prompt), "flops")
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
