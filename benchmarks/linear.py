"""Times the planned `linear` kernel beside PyTorch's product, which is cuBLAS on an NVIDIA GPU.

    python benchmarks/linear.py [--all] [--tokens 1,16] [--kernels linear=triton]

A cell is PyTorch's time in µs and how many times faster the plan is, or "=" where the plan is
PyTorch's product.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from turnout.dispatch.candidates import OpUse
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.timing import make_warm_timer, round_robin
from turnout.ops.catalog import built_in_catalog
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.platforms.backends import detect, open_device

# (outputs, inputs), and whether there is a bias
STANDARD = [(5120, 2880), (2880, 4096), (2560, 4096), (2560, 9728), (6144, 4096), (4096, 12288)]
ROUTER = [(32, 2880)]
OTHERS = {
    "gpt-oss": [
        (5120, 2880, True),
        (2880, 4096, True),
        (32, 2880, True),
        (128, 2880, True),
        (201088, 2880),
    ],
    "Qwen3-4B": [(6144, 2560), (19456, 2560), (151936, 2560)],
    "Qwen3-8B": [(4096, 4096), (24576, 4096), (151936, 4096)],
    "Qwen3-1.7B": [(4096, 2048), (2048, 2048), (12288, 2048), (2048, 6144), (151936, 2048)],
    "Qwen3-0.6B": [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072), (151936, 1024)],
    "Qwen3-32B": [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
    "Qwen2-7B": [(4608, 3584, True), (3584, 3584), (37888, 3584), (3584, 18944)],
    "Llama-8B": [(28672, 4096), (4096, 14336), (128256, 4096)],
    "SmolLM2": [(960, 576), (576, 576), (3072, 576), (576, 1536), (49152, 576)],
}
ROTATED_BYTES = 300 << 20  # more than any cache
MAX_WEIGHTS = 256


class Result(NamedTuple):
    torch_us: float
    speedup: float | None  # None where the plan is PyTorch's product

    def cell(self):
        speedup = f"{self.speedup:.2f}×" if self.speedup else "="
        return f"{self.torch_us:6.1f} {speedup:5}"


def rotating_weights(spec, device):
    """Returns pairs of a weight and a bias, enough that none stays in the cache."""
    weight_bytes = spec.outputs * spec.inputs * spec.dtype.itemsize
    num_weights = min(ROTATED_BYTES // weight_bytes + 2, MAX_WEIGHTS)
    weights = [LINEAR.sample(spec, 0, device.torch)[1:3] for _ in range(num_weights)]
    if num_weights == MAX_WEIGHTS:
        return weights
    # A long round hides the cost of launching its graph.
    return weights * max(2 * ROTATED_BYTES // (num_weights * weight_bytes), 1)


def measure(device, plan, spec, token_counts):
    """Returns a result for each token count."""
    planned = plan.bind(LINEAR, spec, device)
    weights = rotating_weights(spec, device)

    def timer(function, x):
        calls = [partial(function, x, weight, bias) for weight, bias in weights]
        return make_warm_timer(device, calls, capturable=True)

    results = []
    for tokens in token_counts:
        x = torch.randn(tokens, spec.inputs, dtype=spec.dtype, device=device.torch)
        (choice,) = (choice for choice in plan.choices if tokens in choice.tokens)
        timers = {"torch": timer(torch.nn.functional.linear, x)}
        if choice.kernel.provider != "torch":
            timers["plan"] = timer(planned, x)
        timings = round_robin(timers)
        torch_us = timings["torch"].median_us
        speedup = torch_us / timings["plan"].median_us if "plan" in timings else None
        results.append(Result(torch_us, speedup))
    return results


def print_means(rows):
    cells = []
    for column in zip(*rows, strict=True):
        mean = statistics.geometric_mean(result.speedup or 1 for result in column)
        cells.append(f"{mean:11.2f}×")
    print(f"{'geometric mean':32}", *cells)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="also the layers of other models")
    parser.add_argument("--tokens", default="1,2,8,9,16,17,32,33,64")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--kernels", default="")
    parser.add_argument(
        "--dependent-launch", action="store_true", help="let each call overlap the last, on Hopper"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    token_counts = [int(count) for count in arguments.tokens.split(",")]
    dtype = getattr(torch, arguments.dtype)
    catalog = built_in_catalog()
    overrides = read_overrides(arguments.kernels, catalog)
    platform = detect("auto", catalog.libraries)
    platform = replace(platform, dependent_launch=arguments.dependent_launch)
    device = open_device(platform)

    groups = {"standard": STANDARD, "router": ROUTER}
    if arguments.all:
        groups |= OTHERS
    print(f"{platform.name:32}", *(f"{tokens:12}" for tokens in token_counts))
    for name, shapes in groups.items():
        rows = []
        for outputs, inputs, *bias in shapes:
            spec = LinearSpec(dtype=dtype, outputs=outputs, inputs=inputs, bias=any(bias))
            plan = make_plan([OpUse(LINEAR, spec, name)], platform, catalog, overrides)
            results = measure(device, plan, spec, token_counts)
            label = f"{name:11}{outputs:7}{inputs:7}{' bias' if spec.bias else '':7}"
            print(label, *(result.cell() for result in results), flush=True)
            rows.append(results)
        if shapes is STANDARD:
            print_means(rows)


if __name__ == "__main__":
    main()
