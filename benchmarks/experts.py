"""Times gpt-oss's expert layer, with random routing and with every token on the same experts.

    python benchmarks/experts.py [--experts 128] [--kernels mxfp4_moe=triton]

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
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.platforms.backends import detect, open_device

NUM_LAYERS = 4  # calls take their weights in turn, so that none stays in the cache


def make_calls(moe, spec, layers, device, tokens, distinct_routings):
    """Returns calls on new inputs, whose tokens have this many distinct routings between them."""
    normal = partial(torch.randn, dtype=spec.dtype, device=device.torch)
    num_calls = 256 if tokens <= 64 else 8
    calls = []
    for weights in itertools.islice(itertools.cycle(layers), num_calls):
        x = normal(tokens, spec.hidden)
        logits = normal(distinct_routings, spec.experts).repeat(tokens // distinct_routings, 1)
        calls.append(partial(moe, x, logits, *weights))
    return calls


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--experts", type=int, default=32)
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
    dtype = choose_precision(arguments.dtype, platform).dtype
    spec = MoeSpec(dtype=dtype, experts=arguments.experts, top_k=4, hidden=2880, inner=2880)
    overrides = read_overrides(arguments.kernels, catalog)
    plan = make_plan([OpUse(MXFP4_MOE, spec, "experts")], platform, catalog, overrides)
    kernel = plan.choices[0].kernel
    moe = plan.bind(MXFP4_MOE, spec, device)

    torch.manual_seed(0)
    layers = []
    for _ in range(NUM_LAYERS):
        _x, _logits, *weights = sample_arguments(kernel.layout, MXFP4_MOE, spec, 0, device)
        layers.append(weights)
    ceilings = measure_ceilings(device, dtype)

    print(f"{platform.name}, {kernel.provider}, µs")
    print(f"{'Tokens':>6} {'Floor':>9} {'Random':>9} {'Same':>9}")
    for tokens in map(int, arguments.tokens.split(",")):
        timers = {}
        for name, distinct_routings in {"random": tokens, "same": 1}.items():
            calls = make_calls(moe, spec, layers, device, tokens, distinct_routings)
            timers[name] = make_warm_timer(device, calls, kernel.capturable)
        timings = round_robin(timers)
        floor_us = ceilings.floor_us(MXFP4_MOE.cost(spec, tokens))
        times = [floor_us, timings["random"].median_us, timings["same"].median_us]
        print(f"{tokens:6}", *(f"{time:9.1f}" for time in times), flush=True)


if __name__ == "__main__":
    main()
