"""Trials of one small op, which take little more than a child's start."""

import torch

from tests.support.kernels import DEVICE
from turnout.dispatch.contest import Largest, Need
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.trial.run import try_plan
from turnout.ops import NORM, NormSpec
from turnout.ops.catalog import installed_catalog

SPEC = NormSpec(dtype=torch.float32, size=96, eps=1e-6)


def declared(kernels="", platform=DEVICE.platform, specs=(SPEC,), tokens=1024):
    """The reference is the only rival of what a test plants."""
    catalog, needs = installed_catalog(), [Need(NORM, spec, "decoder", captured=True) for spec in specs]
    overrides = read_overrides(f"-norm.triton,-norm.numba,{kernels}", catalog)
    return make_plan(needs, platform, catalog, overrides, Largest(tokens))


def tried(plan=None, **options):
    """The plan, and whether a trial had to run."""
    phases = []
    plan = try_plan(plan or declared(), installed_catalog, lambda phase, done: phases.append(phase), **options)
    return plan, bool(phases)


def reasons(plan, op="norm"):
    """By provider, for the op's smallest token counts."""
    return dict(next(choice for choice in plan.choices if choice.kernel.op.name == op).rejected)


def winners(plan, op="norm"):
    return {choice.kernel.provider for choice in plan.choices if choice.kernel.op.name == op}


def plan_of(llm):
    return llm._pipeline.blueprint.plan


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
