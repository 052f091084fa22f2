"""Time SmolLM2-135M on the CPU beside transformers in both dtypes, taking turns: python cpu.py

The last line printed is RESULT and a JSON object of tokens per second, each the median of three rounds.
"""

import json
import statistics
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from turnout import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODED = 32


def run_turnout(llm, ids, count):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    llm.generate(ids.tolist(), params, use_tqdm=False)


def run_transformers(model, ids, count):
    lengths = dict(min_new_tokens=count, max_new_tokens=count)
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


def measure(run):
    def seconds(batch, length, count):
        ids = torch.randint(1000, 40000, (batch, length))
        start = time.perf_counter()
        run(ids, count)
        return time.perf_counter() - start

    rates = {f"decode_{n}": n * DECODED / (seconds(n, 16, DECODED + 1) - seconds(n, 16, 1)) for n in (1, 16)}
    return rates | {"prefill_256": 256 / seconds(1, 256, 1)}


def main():
    engines = {"turnout": partial(run_turnout, LLM(MODEL, device="cpu"))}
    for dtype in ("float32", "bfloat16"):
        engines[f"transformers {dtype}"] = partial(
            run_transformers, AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        )
    rounds = [{name: measure(run) for name, run in engines.items()} for _ in range(4)][1:]  # the first warms up
    result = {
        name: {workload: round(statistics.median(each[name][workload] for each in rounds), 1) for workload in rates}
        for name, rates in rounds[0].items()
    }
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
