"""Measures the host's time for each decode step, which a GPU's must exceed for overlap to hide it.

    python benchmarks/host.py MODEL_DIR

Any small model will do: only its tokenizer and its kinds of layers matter. Requests go through
`LLM.generate` to a runner that computes nothing, so uploads and launches are not included. The last
line printed is RESULT and a JSON object, in milliseconds of processor time.
"""

import json
import sys
import time

import numpy as np

from turnout import LLM, SamplingParams
from turnout.bench.engine.runner import prompt_tokens
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.sampler import SamplerOutput
from turnout.engine.scheduler import Scheduler

NUM_STEPS = 256
NUM_BLOCKS = 1 << 16
SETTINGS = {
    "greedy": dict(temperature=0, detokenize=False),
    "sampled, with text and a stop string": dict(
        temperature=0.7, top_k=20, top_p=0.8, stop="never written"
    ),
}


class IdleRunner:
    """Computes nothing, and samples tokens at random."""

    num_mrope_axes = 0

    def __init__(self, random_tokens):
        self.random_tokens = random_tokens

    def execute_model(self, inputs):
        pass

    def sample_tokens(self, metadata):
        token_ids = self.random_tokens(len(metadata.rows.req_indices) if metadata.rows else 0)
        return lambda: SamplerOutput(token_ids, [], [])

    def reset(self):
        pass


def main():
    llm = LLM(
        sys.argv[1], load_format="dummy", device="cpu", trial=False, max_num_batched_tokens=8192
    )
    engine = llm._engine
    rng = np.random.default_rng(0)
    vocabulary = np.array(prompt_tokens(engine.setup.model_config))

    def random_tokens(*shape):
        return vocabulary[rng.integers(len(vocabulary), size=shape)].tolist()

    def best_seconds(batch, length, params):
        seconds = []
        for _ in range(3):
            prompts = random_tokens(batch, length)
            start = time.process_time()
            llm.generate(prompts, params, use_tqdm=False)
            seconds.append(time.process_time() - start)
        return min(seconds)

    kv_cache = KVCacheManager(engine.memory.kv_cache_spec, NUM_BLOCKS, enable_prefix_caching=True)
    engine.core.scheduler = Scheduler(kv_cache, max_num_seqs=256)
    engine.core.runner = IdleRunner(random_tokens)
    engine.core.overlap = True

    result = {}
    for batch, length in ((64, 512), (256, 512), (64, 4000)):
        for name, settings in SETTINGS.items():
            whole = SamplingParams(max_tokens=NUM_STEPS + 1, ignore_eos=True, **settings)
            first = SamplingParams(max_tokens=1, ignore_eos=True, **settings)
            seconds = best_seconds(batch, length, whole) - best_seconds(batch, length, first)
            label = f"batch {batch} after {length} tokens, {name}"
            result[label] = round(seconds / NUM_STEPS * 1e3, 2)
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
