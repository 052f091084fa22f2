"""Times the CPU kernels of Gated DeltaNet and the experts in turns with their references.

    python benchmarks/cpu_kernels.py

The sizes are those of one layer of Qwen3.5-0.8B and of Qwen3-30B-A3B's experts, with float32
activations. Calls rotate over enough states and routings that none stays in the cache. Each figure
is the median of the rounds, in milliseconds.
"""

import statistics
import time
from dataclasses import replace

import torch

from turnout.ops.gated_delta import numba as gated_delta
from turnout.ops.gated_delta.op import GATED_DELTA, GatedDeltaSpec
from turnout.ops.moe import numba as moe
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec
from turnout.platforms.backends import detect, open_device

ROUNDS = 3
DEVICE = open_device(detect("cpu", ()))
DELTA = GatedDeltaSpec(
    dtype=torch.float32, key_heads=16, value_heads=16, key_dim=128, value_dim=128
)
EXPERTS = ExpertsSpec(dtype=torch.float32, experts=128, top_k=8, hidden=2048, inner=768)
FORMATS = {
    "bfloat16": dict(weight_dtype=torch.bfloat16),
    "block FP8": dict(weight_type="fp8", group_size=128, block_scales=True),
    "int4": dict(weight_type="int4", group_size=128, scale_dtype=torch.bfloat16),
}


def compare(name, kernel, spec, all_arguments):
    """Prints the time of one call of the kernel, and of its op's reference."""
    functions = {"numba": kernel.bind(spec, DEVICE), "reference": kernel.op.reference(spec, DEVICE)}
    functions["numba"](*all_arguments[-1])  # to warm up
    samples = {provider: [] for provider in functions}
    for _ in range(ROUNDS):
        for provider, function in functions.items():
            start = time.perf_counter()
            for arguments in all_arguments:
                function(*arguments)
            samples[provider].append(1e3 * (time.perf_counter() - start) / len(all_arguments))
    numba, reference = map(statistics.median, samples.values())
    print(f"{name:32} numba {numba:8.3f}  reference {reference:9.3f}", flush=True)


@torch.inference_mode()
def main():
    for decode, tokens, num_calls in ((True, 1, 64), (True, 16, 8), (False, 256, 8)):
        spec = replace(DELTA, decode=decode)
        samples = [GATED_DELTA.sample(spec, tokens, DEVICE.torch) for _ in range(num_calls)]
        phase = "decode" if decode else "prefill"
        compare(f"gated_delta, {phase}, {tokens}", gated_delta.KERNEL, spec, samples)

    for name, fields in FORMATS.items():
        spec = replace(EXPERTS, **fields)
        _, _, *weights = MOE.sample(spec, 1, DEVICE.torch)
        for tokens, num_calls in ((1, 8), (16, 1), (256, 1)):
            samples = [
                (torch.randn(tokens, spec.hidden), torch.randn(tokens, spec.experts), *weights)
                for _ in range(num_calls)
            ]
            compare(f"moe, {name}, {tokens}", moe.KERNEL, spec, samples)


if __name__ == "__main__":
    main()
