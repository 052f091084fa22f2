"""Time SmolLM2-135M on the CPU beside transformers in both dtypes, and llama.cpp if given, taking turns.

python benchmarks/cpu.py [--llama-cpp PATH/llama-batched-bench MODEL.gguf ...]

That program of llama.cpp's is the one that can decode several requests. The last line printed is RESULT and a JSON
object. Rates are in tokens per second, and every figure is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from turnout import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT, LONG, DECODED, BATCHES = 16, 256, 32, (1, 16)
TRANSFORMERS_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained("{MODEL}"), AutoModelForCausalLM.from_pretrained("{MODEL}")
chat = [dict(role="user", content="Hi")]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]))
"""
COMMANDS = {
    "turnout": [
        "-m",
        "turnout",
        "generate",
        MODEL,
        "--device",
        "cpu",
        "--prompt",
        "Hi",
        "--max-tokens",
        "1",
    ],
    "transformers": ["-c", TRANSFORMERS_SCRIPT],
    "import torch": ["-c", "import torch; print(torch.__version__)"],
}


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

    rates = {
        f"decode_{n}": n * DECODED / (seconds(n, SHORT, DECODED + 1) - seconds(n, SHORT, 1))
        for n in BATCHES
    }
    return rates | {f"prefill_{LONG}": LONG / seconds(1, LONG, 1)}


def measure_llama_cpp(program, weights):
    def run(length, count, batches):
        sizes = dict(
            npp=length,
            ntg=count,
            npl=",".join(map(str, batches)),
            c=4096,
            t=torch.get_num_threads(),
        )
        flags = [str(part) for name, value in sizes.items() for part in (f"-{name}", value)]
        done = subprocess.run(
            [program, "-m", weights, "--output-format", "jsonl", *flags], capture_output=True
        )
        if done.returncode:
            sys.exit(f"{program} failed: {done.stderr.decode(errors='replace')[-500:]}")
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]

    rates = {f"decode_{each['pl']}": each["speed_tg"] for each in run(SHORT, DECODED, BATCHES)}
    return rates | {f"prefill_{LONG}": run(LONG, 1, [1, 1])[-1]["speed_pp"]}  # the first warms up


def beside_a_busy_core(measure):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            return measure()
        finally:
            loop.kill()


def first_output(arguments):
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-u", *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        run.stdout.read(1)
        seconds = time.perf_counter() - start
        run.stdout.read()
    if run.returncode:
        sys.exit(f"python {' '.join(arguments)} failed")
    return {"seconds": seconds}


def take_turns(contenders, count):
    rounds = [{name: each() for name, each in contenders.items()} for _ in range(count + 1)][
        1:
    ]  # the first warms up
    return {
        name: {
            figure: round(statistics.median(each[name][figure] for each in rounds), 2)
            for figure in figures
        }
        for name, figures in rounds[0].items()
    }


def over_best(rates, peer):
    """Turnout's rates over the best of the peer's dtypes."""
    theirs = [each for name, each in rates.items() if name.startswith(peer)]
    return {
        name: round(rate / max(each[name] for each in theirs), 2)
        for name, rate in rates["turnout"].items()
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--llama-cpp", nargs="+", default=[], metavar="PATH", help="the program, then GGUF files"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(options.llama_cpp) == 1 or options.rounds < 1:
        parser.error(
            "--llama-cpp takes a program and at least one GGUF file, and --rounds is at least 1"
        )

    turnout = partial(measure, partial(run_turnout, LLM(MODEL, device="cpu")))
    engines = {
        "turnout": turnout,
        "turnout beside a busy core": partial(beside_a_busy_core, turnout),
    }
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        engines[f"transformers {dtype}"] = partial(measure, partial(run_transformers, model))
    for weights in options.llama_cpp[1:]:
        engines[f"llama.cpp {Path(weights).stem}"] = partial(
            measure_llama_cpp, options.llama_cpp[0], weights
        )
    rates = take_turns(engines, options.rounds)
    ratios = {
        peer: over_best(rates, peer)
        for peer in ("transformers", "llama.cpp")[: 1 + bool(options.llama_cpp)]
    }
    starts = take_turns(
        {name: partial(first_output, each) for name, each in COMMANDS.items()}, options.rounds
    )
    first_token = {name: each["seconds"] for name, each in starts.items()}
    print(
        "RESULT", json.dumps(dict(rates=rates, ratios=ratios, seconds_to_first_token=first_token))
    )


if __name__ == "__main__":
    main()
