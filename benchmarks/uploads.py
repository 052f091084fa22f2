"""Measures what the host uploads for a decode step of one long request among 255 short ones.

    python benchmarks/uploads.py MODEL_DIR [LENGTH ...]

The model needs a GPU, and gets random weights. The last line printed is RESULT and a JSON object.
"""

import gc
import json
import random
import statistics
import sys
import time

from turnout import LLM, SamplingParams
from turnout.prompts.prompt import Prompt

NUM_SHORT = 255
SHORT_LENGTH = 100
NUM_STEPS = 64


def measure(core, device, long_length):
    """Returns the bytes that a decode step uploads, and its time, once every prompt is computed."""
    rng = random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=4 * NUM_STEPS, ignore_eos=True)
    lengths = [long_length] + [SHORT_LENGTH + number % 16 for number in range(NUM_SHORT)]
    for number, length in enumerate(lengths):
        prompt = Prompt([rng.randrange(1000, 40000) for _ in range(length)])
        core.add_request(str(number), prompt, params)
    while len(core.step()) < len(lengths):
        pass

    step_bytes = []
    upload = device.upload

    def counting_upload(arrays):
        step_bytes[-1] += sum(array.nbytes for array in arrays.values())
        return upload(arrays)

    device.upload = counting_upload
    start = time.perf_counter()
    for _ in range(NUM_STEPS):
        step_bytes.append(0)
        core.step()
    seconds = time.perf_counter() - start
    device.upload = upload
    core.reset()
    return {
        "mean_bytes": round(statistics.mean(step_bytes)),
        "max_bytes": max(step_bytes),
        "step_ms": round(seconds / NUM_STEPS * 1e3, 2),
    }


def main():
    lengths = [int(length) for length in sys.argv[2:]] or [1000, 100_000]
    llm = LLM(sys.argv[1], load_format="dummy", max_num_seqs=NUM_SHORT + 1)
    gc.freeze()  # as the server does, or a full collection would land in some step
    core = llm._engine.core
    device = llm._engine.worker.device
    print("RESULT", json.dumps({length: measure(core, device, length) for length in lengths}))


if __name__ == "__main__":
    main()
