"""Times SmolLM2-135M on the CPU in turns with transformers in both dtypes, and llama.cpp if given.

    python benchmarks/cpu.py [--quantized] [--llama-cpp PATH/llama-batched-bench MODEL.gguf ...]
    python benchmarks/cpu.py --dummy MODEL [--transformers-dtypes float32]

That program of llama.cpp's is the one that can decode several requests. With --quantized, the model
is SmolLM2-360M with weights of 16, 8 and 4 bits. Each is set against the GGUF file whose name ends
in F16, Q8_0 or Q4_0. With --dummy, any model's text decoder runs with random weights in Turnout
and in transformers, for fewer decode steps.

The last line printed is RESULT and a JSON object. Rates are in tokens per second, and every figure
is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.initialization import no_init_weights

from turnout import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
INT4_GROUP_SIZE = 64  # the model is 960 wide
# llama.cpp's format of the same width as each of Turnout's.
GGUF_FORMATS = {"16 bits": "F16", "int8": "Q8_0", "fp8": "Q8_0", "W4A16": "Q4_0"}
DECODE_INPUT_LEN = 16
DECODE_STEPS = 32
DUMMY_DECODE_STEPS = 8
BATCH_SIZES = (1, 16)
PREFILL_LEN = 256
TRANSFORMERS_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
model = AutoModelForCausalLM.from_pretrained("{MODEL}")
chat = [dict(role="user", content="Hi")]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]))
"""
# The arguments of Python for each program whose start is timed.
COMMANDS = {
    "turnout": f"-m turnout generate {MODEL} --device cpu --prompt Hi --max-tokens 1".split(),
    "transformers": ["-c", TRANSFORMERS_SCRIPT],
    "import torch": ["-c", "import torch; print(torch.__version__)"],
}


def run_turnout(llm, token_ids, output_len):
    params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True, detokenize=False)
    llm.generate(token_ids.tolist(), params, use_tqdm=False)


def run_transformers(model, token_ids, output_len):
    lengths = dict(min_new_tokens=output_len, max_new_tokens=output_len)
    model.generate(token_ids, attention_mask=torch.ones_like(token_ids), do_sample=False, **lengths)


def measure_rates(generate, decode_steps=DECODE_STEPS):
    """Returns the decode and prefill rates of an engine in this process."""

    def seconds(batch_size, input_len, output_len):
        token_ids = torch.randint(1000, 40000, (batch_size, input_len))
        start = time.perf_counter()
        generate(token_ids, output_len)
        return time.perf_counter() - start

    rates = {}
    for batch_size in BATCH_SIZES:
        total = seconds(batch_size, DECODE_INPUT_LEN, decode_steps + 1)
        first_token = seconds(batch_size, DECODE_INPUT_LEN, 1)
        rates[f"decode_{batch_size}"] = batch_size * decode_steps / (total - first_token)
    rates[f"prefill_{PREFILL_LEN}"] = PREFILL_LEN / seconds(1, PREFILL_LEN, 1)
    return rates


def measure_llama_cpp(program, weights):
    """Returns the same rates as `measure_rates`, from llama-batched-bench."""

    def run(input_len, output_len, batch_sizes):
        command = [program, "-m", weights, "--output-format", "jsonl", "-c", "4096"]
        command += ["-npp", str(input_len), "-ntg", str(output_len)]
        command += ["-npl", ",".join(map(str, batch_sizes)), "-t", str(torch.get_num_threads())]
        done = subprocess.run(command, capture_output=True)
        if done.returncode:
            sys.exit(f"{program} failed: {done.stderr.decode(errors='replace')[-500:]}")
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]

    decodes = run(DECODE_INPUT_LEN, DECODE_STEPS, BATCH_SIZES)
    rates = {f"decode_{row['pl']}": row["speed_tg"] for row in decodes}
    _warm_up, prefill = run(PREFILL_LEN, 1, [1, 1])
    rates[f"prefill_{PREFILL_LEN}"] = prefill["speed_pp"]
    return rates


def beside_a_busy_core(measure):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            return measure()
        finally:
            loop.kill()


def time_first_output(arguments):
    """Returns the seconds from launching Python to its first byte of output."""
    command = [sys.executable, "-u", *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"python {' '.join(arguments)} failed")
    return {"seconds": seconds}


def median_of_rounds(measures, num_rounds, warm_up=True):
    """Calls each function in turn, and returns the median of each of its figures."""
    for measure in measures.values() if warm_up else ():
        measure()
    samples = {name: [] for name in measures}
    for _ in range(num_rounds):
        for name, measure in measures.items():
            samples[name].append(measure())
    return {
        name: {key: round(statistics.median(row[key] for row in rows), 2) for key in rows[0]}
        for name, rows in samples.items()
    }


def ratios_to_best(rates, peer_rates):
    """Returns the rates over the best of a peer's."""
    return {
        key: round(rate / max(figures[key] for figures in peer_rates), 2)
        for key, rate in rates.items()
    }


def turnout_measure(model, **settings):
    """Starts Turnout, and returns a function that measures its rates."""
    return partial(measure_rates, partial(run_turnout, LLM(model, device="cpu", **settings)))


def write_w4a16(folder):
    """Writes the model in 4 bits with the compressed-tensors library, with no calibration."""
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # the repository, for its tests
    from tests.support.quantized.compressed import compress_model

    model = AutoModelForCausalLM.from_pretrained(QUANTIZED_MODEL, dtype="bfloat16")
    compressor = compress_model(model, {"Linear": "W4A16"}, ["lm_head"], INT4_GROUP_SIZE)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    AutoTokenizer.from_pretrained(QUANTIZED_MODEL).save_pretrained(folder)


def compare_widths(llama_cpp, num_rounds):
    """Returns the rates of each weight format, and their ratios to llama.cpp's of that width."""
    with tempfile.TemporaryDirectory() as folder:
        write_w4a16(folder)
        engines = {
            "turnout 16 bits": turnout_measure(QUANTIZED_MODEL),
            "turnout int8": turnout_measure(QUANTIZED_MODEL, quantization="int8"),
            "turnout fp8": turnout_measure(QUANTIZED_MODEL, quantization="fp8"),
            "turnout W4A16": turnout_measure(folder),
        }
        rates = median_of_rounds(engines | llama_cpp, num_rounds)
    ratios = {}
    for name, gguf_format in GGUF_FORMATS.items():
        peer_rates = [rates[peer] for peer in llama_cpp if peer.upper().endswith(gguf_format)]
        if peer_rates:
            ratios[name] = ratios_to_best(rates[f"turnout {name}"], peer_rates)
    return {"rates": rates, "ratios": ratios}


def compare_engines(llama_cpp, num_rounds):
    """Returns each engine's rates with 16-bit weights, their ratios, and the times to start."""
    turnout = turnout_measure(MODEL)
    engines = {
        "turnout": turnout,
        "turnout beside a busy core": partial(beside_a_busy_core, turnout),
    }
    transformers = {}
    for dtype in ("float32", "bfloat16"):
        generate = partial(
            run_transformers, AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        )
        transformers[f"transformers {dtype}"] = partial(measure_rates, generate)
    rates = median_of_rounds(engines | transformers | llama_cpp, num_rounds)
    ratios = {
        peer: ratios_to_best(rates["turnout"], [rates[name] for name in names])
        for peer, names in {"transformers": transformers, "llama.cpp": llama_cpp}.items()
        if names
    }

    launches = {name: partial(time_first_output, command) for name, command in COMMANDS.items()}
    starts = median_of_rounds(launches, num_rounds)
    seconds = {name: start["seconds"] for name, start in starts.items()}
    return {"rates": rates, "ratios": ratios, "seconds_to_first_token": seconds}


def dummy_transformers(model, dtype):
    """Returns transformers' text decoder for a model's config, with random weights."""
    config = AutoConfig.from_pretrained(model).get_text_config()
    with no_init_weights():  # which would take longer than the rounds
        decoder = AutoModelForCausalLM.from_config(config, dtype=dtype)
    decoder.tie_weights()
    values = torch.randn(1 << 20) * 0.01
    for parameter in decoder.parameters():
        for part in parameter.data.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
    return decoder.eval()


def compare_dummy(model, transformers_dtypes, num_rounds):
    """Returns each engine's rates with random weights, and Turnout's over transformers' best."""
    llm = LLM(
        model, device="cpu", load_format="dummy", max_model_len=4096, language_model_only=True
    )
    runs = {"turnout": partial(run_turnout, llm)}
    for dtype in transformers_dtypes:
        runs[f"transformers {dtype}"] = partial(run_transformers, dummy_transformers(model, dtype))
    for generate in runs.values():  # A whole round would take long to warm up.
        generate(torch.randint(1000, (1, 2)), 2)
    engines = {name: partial(measure_rates, run, DUMMY_DECODE_STEPS) for name, run in runs.items()}
    rates = median_of_rounds(engines, num_rounds, warm_up=False)
    turnout, *transformers = rates.values()
    return {"rates": rates, "ratios": {"transformers": ratios_to_best(turnout, transformers)}}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--llama-cpp", nargs="+", default=[], metavar="PATH", help="the program, then GGUF files"
    )
    parser.add_argument("--quantized", action="store_true", help="compare widths of weights")
    parser.add_argument("--dummy", metavar="MODEL", help="time this model with random weights")
    parser.add_argument(
        "--transformers-dtypes", nargs="+", default=["float32", "bfloat16"], help="for --dummy"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(options.llama_cpp) == 1 or options.rounds < 1:
        parser.error(
            "--llama-cpp takes a program and at least one GGUF file, and --rounds is at least 1"
        )

    llama_cpp = {
        f"llama.cpp {Path(path).stem}": partial(measure_llama_cpp, options.llama_cpp[0], path)
        for path in options.llama_cpp[1:]
    }
    if options.dummy:
        result = compare_dummy(options.dummy, options.transformers_dtypes, options.rounds)
    else:
        compare = compare_widths if options.quantized else compare_engines
        result = compare(llama_cpp, options.rounds)
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
