"""Trials of one small op, which take little more than a child's start."""

from collections import Counter

import torch

from tests.support.kernels import DEVICE
from turnout.dispatch.candidates import MaxBatch, OpUse
from turnout.dispatch.disturbance import MAX_LOST_FRACTION, Disturbance
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.trial import run
from turnout.dispatch.trial.messages import Done
from turnout.dispatch.trial.run import try_plan
from turnout.dispatch.verdict import Timing
from turnout.ops import NORM, NormSpec
from turnout.ops.catalog import installed_catalog

SPEC = NormSpec(dtype=torch.float32, size=96, eps=1e-6)


def declared(kernels="", platform=DEVICE.platform, specs=(SPEC,), tokens=1024):
    """The reference is the only rival of what a test plants."""
    catalog, needs = (
        installed_catalog(),
        [OpUse(NORM, spec, "decoder", captured=True) for spec in specs],
    )
    overrides = read_overrides(f"-norm.triton,-norm.numba,{kernels}", catalog)
    return make_plan(needs, platform, catalog, overrides, MaxBatch(tokens))


def tried(plan=None, **options):
    """The plan, and whether a trial had to run."""
    phases = []
    plan = try_plan(
        plan or declared(), installed_catalog, lambda phase, done: phases.append(phase), **options
    )
    return plan, bool(phases)


def stand_in_children(monkeypatch, losses):
    """Every check passes, the reference wins every race, and the races lose these shares of the device in turn.

    Returns the count of the checks and races that were run.
    """
    counts = Counter()
    losses = iter(losses)

    def run_tasks(pool, tasks, wanted, together):
        while tasks:
            task = tasks.popleft()
            counts["races" if task.timed else "checks"] += 1
            if not task.timed:
                yield task, Done(dict.fromkeys(task.providers, 1e-7))
                continue
            lost = next(losses)
            timings = {
                provider: Timing(10 if provider == "reference" else 99, 0, 5)
                for provider in task.providers
            }
            yield task, Done({} if lost > MAX_LOST_FRACTION else timings, Disturbance(lost))

    monkeypatch.setattr(run.Pool, "run", run_tasks)
    return counts


def reasons(plan, op="norm"):
    """By provider, for the op's smallest token counts."""
    return dict(next(choice for choice in plan.choices if choice.kernel.op.name == op).rejected)


def winners(plan, op="norm"):
    return {choice.kernel.provider for choice in plan.choices if choice.kernel.op.name == op}


def plan_of(llm):
    return llm._engine.setup.plan


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
