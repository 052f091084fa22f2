"""Times a model's expert layer, with random routing and with every token on the same experts.

    python benchmarks/experts.py [--model qwen3-30b-a3b] [--kernels moe=triton]

The times include routing. They depend on how many experts a call happens to use, so each figure
is a mean over many routings.
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial

import torch

from turnout.dispatch.candidates import OpUse
from turnout.dispatch.layout import sample_arguments
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.timing import make_warm_timer, measure_ceilings, round_robin
from turnout.engine.startup.precision import choose_precision
from turnout.ops.catalog import built_in_catalog
from turnout.ops.moe.op import MOE
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.ops.quantize.format import FP8_GROUPS, quantize_activations
from turnout.ops.w8a8_moe.op import W8A8_MOE, W8A8ExpertsSpec
from turnout.platforms.backends import detect, open_device

GPT_OSS = dict(top_k=4, hidden=2880, inner=2880)
QWEN_FP8 = dict(top_k=8, hidden=2048, block_scales=True)
MODELS = {
    "gpt-oss-20b": partial(MoeSpec, experts=32, **GPT_OSS),
    "gpt-oss-120b": partial(MoeSpec, experts=128, **GPT_OSS),
    "qwen3-30b-a3b": partial(W8A8ExpertsSpec, experts=128, inner=768, **QWEN_FP8),
    "qwen3.5-35b-a3b": partial(W8A8ExpertsSpec, experts=256, inner=512, **QWEN_FP8),
}
NUM_LAYERS = 4  # calls take their weights in turn, so that none stays in the cache


def choose_op(spec, tokens, activation_types):
    """Returns the op and the spec that the engine would use for this many tokens."""
    if isinstance(spec, MoeSpec):
        return MXFP4_MOE, spec
    if "fp8" in activation_types and tokens in spec.tokens:
        return W8A8_MOE, spec
    return MOE, spec.weight_only


def make_calls(moe, spec, layers, device, tokens, distinct_routings):
    """Returns calls on new inputs, whose tokens have this many distinct routings between them."""
    normal = partial(torch.randn, dtype=spec.dtype, device=device.torch)
    num_calls = 256 if tokens <= 64 else 8
    calls = []
    for weights in itertools.islice(itertools.cycle(layers), num_calls):
        x = normal(tokens, spec.hidden)
        inputs = quantize_activations(x, FP8_GROUPS) if isinstance(spec, W8A8ExpertsSpec) else [x]
        logits = normal(distinct_routings, spec.experts).repeat(tokens // distinct_routings, 1)
        calls.append(partial(moe, *inputs, logits, *weights))
    return calls


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="gpt-oss-20b")
    parser.add_argument("--tokens", default="1,8,64,512,4096")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--kernels", default="")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    catalog = built_in_catalog()
    # Without dependent launch, each call is timed by itself.
    platform = replace(detect("auto", catalog.libraries), dependent_launch=False)
    device = open_device(platform)
    precision = choose_precision(arguments.dtype, platform)
    model_spec = MODELS[arguments.model](dtype=precision.dtype)
    overrides = read_overrides(arguments.kernels, catalog)
    ceilings = measure_ceilings(device, precision.dtype)

    print(f"{platform.name}, µs")
    print(f"{'Tokens':>6} {'Floor':>9} {'Random':>9} {'Same':>9}  Kernel")
    for tokens in map(int, arguments.tokens.split(",")):
        op, spec = choose_op(model_spec, tokens, precision.activation_types)
        plan = make_plan([OpUse(op, spec, "experts")], platform, catalog, overrides)
        kernel = plan.choices[0].kernel
        moe = plan.bind(op, spec, device)

        torch.manual_seed(0)
        layers = []
        for _ in range(NUM_LAYERS):
            sample = sample_arguments(kernel.layout, op, spec, 0, device)
            layers.append([sample[index] for index in op.weight_arguments])

        timers = {}
        for name, distinct_routings in {"random": tokens, "same": 1}.items():
            calls = make_calls(moe, spec, layers, device, tokens, distinct_routings)
            timers[name] = make_warm_timer(device, calls, kernel.capturable)
        timings = round_robin(timers)
        floor_us = ceilings.floor_us(op.cost(spec, tokens))
        times = [floor_us, timings["random"].median_us, timings["same"].median_us]
        print(f"{tokens:6}", *(f"{time:9.1f}" for time in times), f" {kernel.name}", flush=True)


if __name__ == "__main__":
    main()
