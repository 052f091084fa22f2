"""Time the planned `linear` kernel beside PyTorch's product, which is cuBLAS on an NVIDIA GPU.

    python benchmarks/linear.py [--all] [--tokens 1,16] [--kernels linear=triton]

A cell is PyTorch's time in µs and how many times faster the plan is, or "=" where the plan is PyTorch's product.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import torch

from turnout.dispatch.candidates import OpUse
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.timing import alternate, timer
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


def speedups(device, plan, spec, token_counts):
    planned, weight_bytes = (
        plan.bind(LINEAR, spec, device),
        spec.outputs * spec.inputs * spec.dtype.itemsize,
    )
    weights = [
        LINEAR.sample(spec, 0, device.torch)[1:3]
        for _ in range(min(ROTATED_BYTES // weight_bytes + 2, 256))
    ]
    weights *= (
        max(2 * ROTATED_BYTES // (len(weights) * weight_bytes), 1) if len(weights) < 256 else 1
    )
    for tokens in token_counts:
        x = torch.randn(tokens, spec.inputs, dtype=spec.dtype, device=device.torch)
        provider = next(each.kernel.provider for each in plan.choices if tokens in each.tokens)
        functions = [torch.nn.functional.linear] + ([planned] if provider != "torch" else [])
        timers = [
            timer(device, [partial(function, x, *each) for each in weights], True)
            for function in functions
        ]
        theirs, *ours = (each.median_us for each in alternate(timers))
        yield theirs, theirs / ours[0] if ours else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="also the layers of other models")
    parser.add_argument("--tokens", default="1,2,8,9,16,17,32,33,64")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--kernels", default="")
    parser.add_argument(
        "--dependent-launch", action="store_true", help="let each call overlap the last, on Hopper"
    )
    arguments = parser.parse_args()

    catalog, counts = built_in_catalog(), list(map(int, arguments.tokens.split(",")))
    platform = replace(
        detect("auto", catalog.libraries), dependent_launch=arguments.dependent_launch
    )
    device, overrides = open_device(platform), read_overrides(arguments.kernels, catalog)
    print(f"{device.platform.name:32}", *(f"{tokens:12}" for tokens in counts))
    for name, shapes in {
        "standard": STANDARD,
        "router": ROUTER,
        **(OTHERS if arguments.all else {}),
    }.items():
        rows = []
        for outputs, inputs, *bias in shapes:
            spec = LinearSpec(
                dtype=getattr(torch, arguments.dtype),
                outputs=outputs,
                inputs=inputs,
                bias=any(bias),
            )
            plan = make_plan([OpUse(LINEAR, spec, name)], device.platform, catalog, overrides)
            rows.append(list(speedups(device, plan, spec, counts)))
            cells = (
                f"{theirs:6.1f} {f'{ratio:.2f}×' if ratio else '=':5}" for theirs, ratio in rows[-1]
            )
            print(f"{name:11}{outputs:7}{inputs:7}{' bias' if bias else '':7}", *cells, flush=True)
        if shapes is STANDARD:
            means = (
                statistics.geometric_mean(ratio or 1 for _, ratio in column)
                for column in zip(*rows, strict=True)
            )
            print(f"{'geometric mean':32}", *(f"{mean:11.2f}×" for mean in means))


if __name__ == "__main__":
    main()
