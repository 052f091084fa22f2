"""Time gpt-oss's expert layer, routing included, at random routing and with every token on the same experts.

    python benchmarks/experts.py [--experts 128] [--kernels mxfp4_moe=triton]

The time depends on how many experts a call happens to use, so each figure is a mean over many routings.
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial

import torch

from turnout.dispatch.candidates import OpUse
from turnout.dispatch.layout import sample_in
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.timing import alternate, measure_ceilings, timer
from turnout.engine.precision import choose_precision
from turnout.ops.catalog import built_in_catalog
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.platforms.backends import detect, open_device


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--tokens", default="1,8,64,512,4096")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--kernels", default="")
    arguments = parser.parse_args()

    catalog = built_in_catalog()
    device = open_device(
        replace(detect("auto", catalog.libraries), dependent_launch=False)
    )  # each call by itself
    dtype = choose_precision(arguments.dtype, device.platform).dtype
    spec = MoeSpec(dtype=dtype, experts=arguments.experts, top_k=4, hidden=2880, inner=2880)
    overrides = read_overrides(arguments.kernels, catalog)
    plan = make_plan([OpUse(MXFP4_MOE, spec, "experts")], device.platform, catalog, overrides)
    kernel, moe = plan.choices[0].kernel, plan.bind(MXFP4_MOE, spec, device)
    torch.manual_seed(0)
    layers = [
        sample_in(kernel.layout, MXFP4_MOE, spec, 0, device)[2:] for _ in range(4)
    ]  # in turn, so that none stays in the cache
    ceilings, normal = (
        measure_ceilings(device, dtype),
        partial(torch.randn, dtype=dtype, device=device.torch),
    )

    print(
        f"{device.platform.name}, {kernel.provider}, µs\n{'Tokens':>6} {'Floor':>9} {'Random':>9} {'Same':>9}"
    )
    for tokens in map(int, arguments.tokens.split(",")):
        timers = []
        for routings in (tokens, 1):
            calls = [
                partial(
                    moe,
                    normal(tokens, 2880),
                    normal(routings, spec.experts).repeat(tokens // routings, 1),
                    *layer,
                )
                for layer in itertools.islice(itertools.cycle(layers), 256 if tokens <= 64 else 8)
            ]
            timers.append(timer(device, calls, kernel.capturable))
        times = [
            ceilings.floor_us(MXFP4_MOE.cost(spec, tokens)),
            *(each.median_us for each in alternate(timers)),
        ]
        print(f"{tokens:6}", *(f"{each:9.1f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
