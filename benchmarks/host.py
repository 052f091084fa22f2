"""The host's time for each decode step, which a GPU's must exceed for overlap to hide it.

    python host.py MODEL_DIR      any small model: only its tokenizer and its kinds of layers matter

Requests go through `LLM.generate` to a runner that computes nothing, so uploads and launches are not included. The last
line printed is RESULT and a JSON object, in milliseconds of processor time.
"""

import json
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from turnout import LLM, SamplingParams
from turnout.bench.engine.caller import prompt_tokens
from turnout.engine.core import EngineCore
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.scheduler import Scheduler

STEPS, BLOCKS = 256, 1 << 16
SETTINGS = {
    "greedy": dict(temperature=0, detokenize=False),
    "sampled, with text and a stop string": dict(
        temperature=0.7, top_k=20, top_p=0.8, stop="never written"
    ),
}


class IdleRunner:
    device = SimpleNamespace(current=nullcontext)

    def __init__(self, draw):
        self.draw = draw

    def forward(self, step):
        pass

    def sample(self, hidden, step, masks):
        results = {"tokens": self.draw(len(step.arrays.get("sample_from", ())))}
        return lambda: results

    def reset(self):
        pass


def main():
    llm = LLM(
        sys.argv[1], load_format="dummy", device="cpu", trial=False, max_num_batched_tokens=8192
    )
    llm_engine, rng = llm._engine, np.random.default_rng(0)
    tokens = np.array(prompt_tokens(llm_engine.setup.model))

    def draw(*shape):
        return tokens[rng.integers(len(tokens), size=shape)]

    def new_scheduler():
        return Scheduler(
            KVCacheManager(llm_engine.memory.layout, BLOCKS, prefix_caching=True), max_seqs=256
        )

    def seconds(batch, length, reply, settings):
        prompts, params = (
            draw(batch, length).tolist(),
            SamplingParams(max_tokens=reply, ignore_eos=True, **settings),
        )
        start = time.process_time()
        llm.generate(prompts, params, use_tqdm=False)
        return time.process_time() - start

    llm_engine.core = EngineCore(
        llm_engine.admission, new_scheduler, IdleRunner(draw), axes=1, overlap=True
    )
    result = {}
    for batch, length in ((64, 512), (256, 512), (64, 4000)):
        for name, settings in SETTINGS.items():
            whole, first = (
                min(seconds(batch, length, n, settings) for _ in range(3)) for n in (STEPS + 1, 1)
            )
            result[f"batch {batch} after {length} tokens, {name}"] = round(
                (whole - first) / STEPS * 1e3, 2
            )
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
