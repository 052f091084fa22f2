"""Measures what tensor parallelism costs and saves, and how soon a dead rank ends the group.

    python ranks.py MODEL SIZE [SIZE ...] [--device cuda:0] [--dummy]

It prints a line of JSON for each size, whose tokens are compared with those of the first size.
"""

import argparse
import json
import signal
import statistics
import time

import psutil

from turnout import LLM, SamplingParams

PROMPT = {"prompt_token_ids": list(range(1000, 1128))}
DECODE_STEPS = 32


def generate(llm, num_tokens):
    """Returns the greedy completion of the prompt."""
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, logprobs=0)
    return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0]


def seconds_to_generate(llm, num_tokens):
    start = time.perf_counter()
    generate(llm, num_tokens)
    return time.perf_counter() - start


def seconds_per_decode_step(llm):
    """Returns the median time of a decode step, with the prefill's time taken off."""
    decode_times = [
        seconds_to_generate(llm, DECODE_STEPS + 1) - seconds_to_generate(llm, 1) for _ in range(3)
    ]
    return statistics.median(decode_times) / DECODE_STEPS


def max_logprob_error(completion, baseline):
    """Returns the largest difference in the log-probability of a token that both have chosen."""
    steps = zip(completion.logprobs, baseline.logprobs, baseline.token_ids, strict=True)
    return max(
        abs(logprobs[token_id].logprob - baseline_logprobs[token_id].logprob)
        for logprobs, baseline_logprobs, token_id in steps
        if token_id in logprobs
    )


def seconds_to_end(llm, signal_number):
    """Sends a signal to the last worker, and returns how long the group then takes to end."""
    children = psutil.Process().children()
    workers = [child for child in children if "turnout.engine.worker_main" in child.cmdline()]
    start = time.perf_counter()
    workers[-1].send_signal(signal_number)
    try:
        generate(llm, 1)
    except RuntimeError:
        assert not any(worker.is_running() for worker in workers)
        return time.perf_counter() - start
    raise AssertionError("the group went on")


def measure(args, size, baseline):
    """Returns the results for one size and its completion. The first size has no `baseline`."""
    start = time.perf_counter()
    llm = LLM(
        args.model,
        tensor_parallel_size=size,
        device=args.device,
        max_model_len=1024,
        load_format="dummy" if args.dummy else "auto",
        kv_cache_memory_bytes=1 << 30,
        enable_prefix_caching=False,
    )
    result = dict(size=size, start_s=round(time.perf_counter() - start, 1))
    result["weights_mib"] = round(llm._engine.setup.requirements.weight_bytes / 2**20)
    completion = generate(llm, DECODE_STEPS + 1)
    result["decode_ms"] = round(seconds_per_decode_step(llm) * 1e3, 2)
    if not args.dummy:
        baseline = baseline or completion
        result["same_tokens"] = completion.token_ids == baseline.token_ids
        result["logprob_error"] = max_logprob_error(completion, baseline)
    if size > 1:
        signal_number = signal.SIGSTOP if args.freeze else signal.SIGKILL
        result["ended_s"] = round(seconds_to_end(llm, signal_number), 1)
    return result, completion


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
    args = parser.parse_args()

    baseline = None
    for size in args.sizes:
        result, completion = measure(args, size, baseline)
        baseline = baseline or completion
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
