"""What splitting a model costs and saves, and how soon a rank's death or silence ends the group.

    python ranks.py MODEL SIZE [SIZE ...] [--device cuda:0] [--dummy]

The first size is the one that the others' tokens are compared with. A line of JSON is printed for each.
"""

import argparse
import json
import signal
import statistics
import time

import psutil

from turnout import LLM, SamplingParams

PROMPT = {"prompt_token_ids": list(range(1000, 1128))}
STEPS = 32


def generate(llm, count):
    start = time.perf_counter()
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0], time.perf_counter() - start


def seconds_to_end(llm, number):
    followers = [
        each
        for each in psutil.Process().children()
        if "turnout.engine.worker_main" in each.cmdline()
    ]
    start = time.perf_counter()
    followers[-1].send_signal(number)
    try:
        generate(llm, 1)
    except RuntimeError:
        assert not any(each.is_running() for each in followers)
        return round(time.perf_counter() - start, 1)
    raise AssertionError("the group went on")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--dummy", action="store_true", help="random weights, which differ with the size"
    )
    parser.add_argument(
        "--freeze", action="store_true", help="end by stopping a rank, not by killing it"
    )
    arguments, first = parser.parse_args(), None
    for size in arguments.sizes:
        start = time.perf_counter()
        llm = LLM(
            arguments.model, tensor_parallel_size=size, device=arguments.device, max_model_len=1024,
            load_format="dummy" if arguments.dummy else "auto", kv_cache_memory_bytes=1 << 30,
            enable_prefix_caching=False,
        )  # fmt: skip
        result = dict(size=size, start_s=round(time.perf_counter() - start, 1))
        result["weights_mib"] = round(llm._engine.setup.requirements.weight_bytes / 2**20)
        reply = generate(llm, STEPS + 1)[0]
        step = (
            statistics.median(generate(llm, STEPS + 1)[1] - generate(llm, 1)[1] for _ in range(3))
            / STEPS
        )
        result["decode_ms"], first = round(step * 1e3, 2), first or reply
        if not arguments.dummy:
            result["same_tokens"] = reply.token_ids == first.token_ids
            pairs = zip(reply.logprobs, first.logprobs, first.token_ids, strict=True)
            result["logprob_error"] = max(
                abs(a[token].logprob - b[token].logprob) for a, b, token in pairs if token in a
            )
        if size > 1:
            result["ended_s"] = seconds_to_end(
                llm, signal.SIGSTOP if arguments.freeze else signal.SIGKILL
            )
        print(json.dumps(result), flush=True)
        del llm


if __name__ == "__main__":
    main()
