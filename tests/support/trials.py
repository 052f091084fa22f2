"""Trials of one small op, and quick replacements for the trial's child processes."""

import itertools
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch

from tests.support.kernels import DEVICE
from turnout.dispatch import disturbance
from turnout.dispatch.candidates import MaxBatch, OpUse
from turnout.dispatch.disturbance import MAX_LOST_FRACTION, Disturbance
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import Plan, make_plan
from turnout.dispatch.timing import Ceilings
from turnout.dispatch.trial import benchmark
from turnout.dispatch.trial.messages import TaskDone
from turnout.dispatch.trial.pool import TrialPool
from turnout.dispatch.trial.run import try_plan
from turnout.dispatch.trial.worker import TaskRunner
from turnout.dispatch.verdict import Timing
from turnout.ops import NORM, NormSpec
from turnout.ops.catalog import installed_catalog

SPEC = NormSpec(dtype=torch.float32, size=96, eps=1e-6)


class TrialResult(NamedTuple):
    plan: Plan
    ran: bool  # false if the store had every verdict


def norm_plan(kernels="", platform=DEVICE.platform, specs=(SPEC,), tokens=1024):
    """Returns an untried plan for `norm`, in which planted kernels face only the reference."""
    catalog = installed_catalog()
    op_uses = [OpUse(NORM, spec, "decoder", in_decode_graph=True) for spec in specs]
    overrides = read_overrides(f"-norm.triton,-norm.numba,{kernels}", catalog)
    return make_plan(op_uses, platform, catalog, overrides, MaxBatch(tokens))


def trial_of(plan=None, **options):
    """Puts a plan, by default `norm_plan()`, to the trial."""
    progress = Mock()
    plan = try_plan(plan or norm_plan(), installed_catalog, progress, **options)
    return TrialResult(plan, ran=progress.called)


def _replace_children(monkeypatch, make_runner):
    """Makes the pool run each task in this process, with the function `make_runner(setup)`."""

    def run(pool, tasks, task_filter, together):
        run_task = make_runner(pool.setup)
        while tasks:
            task = task_filter(tasks.popleft())
            if task:
                yield task, run_task(task)

    monkeypatch.setattr(TrialPool, "run", run)


def _assume_idle_host(monkeypatch):
    monkeypatch.setattr(disturbance, "predict_disturbance", lambda threads: Disturbance())


def run_tasks_in_process(monkeypatch):
    """Makes trials check and time kernels for real, but in this process and with a given roofline.

    This saves a child's start, for tests in which no kernel crashes or hangs.
    """
    ceilings = Ceilings(bytes_per_second=1e13, flops_per_second=1e15, launch_us=0.1)
    monkeypatch.setattr(benchmark, "measure_ceilings", lambda *arguments: ceilings)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    _assume_idle_host(monkeypatch)
    _replace_children(monkeypatch, lambda setup: TaskRunner(Mock(), setup).run)


def stand_in_children(monkeypatch, losses):
    """Makes every check pass and the reference win every benchmark, without running any kernel.

    The benchmarks lose the fractions of the device in `losses`, in turn. Returns a list, to which
    each task is added as it runs.
    """
    tasks = []
    losses = iter(losses)

    def run_task(task):
        tasks.append(task)
        if not task.timed:
            return TaskDone(dict.fromkeys(task.providers, 1e-7))
        lost = next(losses)
        if lost > MAX_LOST_FRACTION:
            return TaskDone({}, Disturbance(lost))
        timings = {
            provider: Timing(median_us=10 if provider == "reference" else 99, spread=0, floor_us=5)
            for provider in task.providers
        }
        return TaskDone(timings, Disturbance(lost))

    _replace_children(monkeypatch, lambda setup: run_task)
    return tasks


def fill_store(run_trial):
    """Calls `run_trial` with stand-in children, so that a later trial tries only what is new."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        _assume_idle_host(monkeypatch)
        stand_in_children(monkeypatch, itertools.repeat(0))
        run_trial()


def reasons(plan, op="norm"):
    """Returns why each provider lost, at the op's smallest token counts."""
    return dict(next(choice for choice in plan.choices if choice.kernel.op.name == op).rejected)


def winners(plan, op="norm"):
    """Returns the providers that run an op at any token count."""
    return {choice.kernel.provider for choice in plan.choices if choice.kernel.op.name == op}


def plan_of(llm):
    return llm._engine.setup.plan


def planned_kernels(llm):
    """Returns the names of the kernels in an engine's plan."""
    return {choice.kernel.name for choice in plan_of(llm).choices}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
