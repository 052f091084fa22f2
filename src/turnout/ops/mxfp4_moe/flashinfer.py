"""FlashInfer's kernels for the experts, on Hopper and Blackwell."""

from dataclasses import replace
from functools import partial

import torch

from turnout.dispatch.kernel import ANY, Kernel
from turnout.ops.mxfp4_moe.flashinfer_cache import sm90_slow_build
from turnout.ops.mxfp4_moe.flashinfer_calls import build_cutlass, build_trtllm
from turnout.ops.mxfp4_moe.flashinfer_layout import SM90_LAYOUT, SM100_LAYOUT, SM120_LAYOUT
from turnout.ops.mxfp4_moe.op import MXFP4_MOE
from turnout.platforms.platform import Platform

# E4M3 rounds a value by at most 2 ** -4 of itself, and three factors of each product are rounded:
# the gate and the up projection through their input, and then the input of the down projection.
MXFP8_BOUND = 3 * 2**-4

_INSTALL = "pip install 'flashinfer-python>=0.7.6'"
_OPT_IN = (
    "--kernels +flashinfer_mxfp8, which rounds their activations to 8 bits "
    "and so changes the results"
)


def _sm100_mxfp8_hint(platform: Platform) -> str | None:
    """Returns the advice to opt in to MXFP8, if FlashInfer is installed."""
    if SM100.unmet_requirement(platform):  # the bfloat16 kernel gives the hint then
        return None
    return f"The experts may be faster with {_OPT_IN}."


def _sm120_hint(platform: Platform) -> str:
    """Returns the advice to opt in to MXFP8, and to install FlashInfer if it is missing."""
    install = f"FlashInfer ({_INSTALL}) and " if SM120.unmet_requirement(platform) else ""
    return f"The experts may be faster with {install}{_OPT_IN}."


SM90 = Kernel(
    op=MXFP4_MOE,
    provider="flashinfer",
    build=build_cutlass,
    platforms=("cuda",),
    archs=("sm_90",),
    requires=("flashinfer>=0.7.6",),
    priority=15,  # below triton_hopper, whose speed is known
    slow_build=sm90_slow_build,
    layout=SM90_LAYOUT,
    # FlashInfer loads tiles to suit the next power of two.
    variants=lambda spec, platform: [1 << power for power in range(17)],
    handles=dict(
        dtype=(torch.bfloat16,), experts=ANY, top_k=ANY, hidden=ANY, inner=ANY, limit=ANY, alpha=ANY
    ),
)
SM100 = replace(
    SM90,
    build=build_trtllm,
    archs=("sm_100", "sm_103"),
    slow_build=lambda platform: None,  # here it is the first choice, and worth the wait
    layout=SM100_LAYOUT,
    # These are the limits of its router.
    handles=dict(SM90.handles, experts=range(1, 2049), top_k=range(1, 33)),
    hint=lambda platform: (
        f"The experts may be faster with FlashInfer, which is used once installed: {_INSTALL}."
    ),
)

_mxfp8 = partial(
    replace, provider="flashinfer_mxfp8", priority=30, opt_in=True, error_bound=MXFP8_BOUND
)
SM100_MXFP8 = _mxfp8(SM100, build=partial(build_trtllm, mxfp8=True), hint=_sm100_mxfp8_hint)
SM120 = _mxfp8(
    SM90,
    build=partial(build_cutlass, mxfp8=True),
    archs=("sm_120", "sm_121"),
    layout=SM120_LAYOUT,
    hint=_sm120_hint,
)
