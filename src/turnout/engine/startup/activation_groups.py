"""Decides whether FP8 activations may have groups beside a weight that has none.

Groups let attention and the MLP's first product quantize their own results, but not every product
takes them. They are used where they do not rule out the product that would run otherwise.
"""

from dataclasses import replace
from pathlib import Path

import torch

from turnout.dispatch.candidates import MaxBatch, OpUse, find_candidates, find_exclusion
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plan_file import read_specs
from turnout.ops.catalog import installed_catalog
from turnout.ops.quantize.format import FP8_GROUP_SIZE
from turnout.ops.w8a8_linear.op import W8A8_LINEAR, W8A8_TOKENS, W8A8LinearSpec
from turnout.platforms.platform import Platform

_TYPICAL_SIZE = 4096


def takes_fp8_groups(
    dtype: torch.dtype, platform: Platform, overrides: Overrides, plan_file: str | None
) -> bool:
    """Returns whether the FP8 product that will run takes activations with a scale for each group.

    A plan file decides which product that is, or else the kernels setting, or else priority.
    """
    if plan_file is not None:
        saved_specs = read_specs(Path(plan_file), W8A8_LINEAR.name)
        return any(spec.get("input_group_size") for spec in saved_specs)

    by_token = W8A8LinearSpec(
        dtype=dtype, outputs=_TYPICAL_SIZE, inputs=_TYPICAL_SIZE, weight_type="fp8"
    )
    use = OpUse(W8A8_LINEAR, by_token, role="", tokens=W8A8_TOKENS)
    (candidates,) = find_candidates([use], platform, installed_catalog(), overrides, MaxBatch())
    eligible = candidates.eligible
    first_choice = candidates.requested_kernel(eligible) or eligible[0]
    by_group = replace(by_token, input_group_size=FP8_GROUP_SIZE)
    return find_exclusion(first_choice, by_group, platform, overrides) is None
