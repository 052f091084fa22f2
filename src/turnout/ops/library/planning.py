"""Plans for one spec on one device. Each is made once in a process, as the engine would make it."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from turnout.config.vllm_switches import read_switches
from turnout.dispatch import advice
from turnout.dispatch.candidates import Candidates, MaxBatch, OpUse, find_candidates
from turnout.dispatch.once import warn_once
from turnout.dispatch.op import Op
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import Plan
from turnout.dispatch.trial.run import try_plan
from turnout.ops.catalog import installed_catalog
from turnout.platforms.backends import detect, open_device
from turnout.platforms.device import Device

T = TypeVar("T")
_MAX_TOKENS, _MAX_ON_CPU, _MIN_TOKENS = 8192, 1024, 256  # for the largest call that is tried
_MAX_BYTES = 512 << 20  # of that call's activations; the trial holds several copies in float32
_PLANNING = threading.Lock()  # trials that ran together would spoil one another's times


class Request(NamedTuple):
    op: Op[Any]
    spec: Any
    kernels: str
    trial: bool
    device: torch.device


@functools.cache
def contest_for(request: Request) -> Candidates:
    op, spec, catalog = request.op, request.spec, installed_catalog()
    if request.device.type == "meta":
        raise ValueError("kernels are chosen for a real device, and these tensors are on meta")
    # A kernel that starts early reads weights and positions at once, and here the last kernel may be writing them.
    platform = replace(detect(str(request.device), catalog.libraries), dependent_launch=False)
    if platform.backend == "cpu":  # the layers run between the program's own ops, on its threads
        platform = replace(platform, processors=torch.get_num_threads())
    most = _MAX_ON_CPU if platform.kind == "cpu" else _MAX_TOKENS
    while (
        most > _MIN_TOKENS
        and op.cost(spec, 2 * most).bytes - op.cost(spec, most).bytes > _MAX_BYTES
    ):
        most //= 2
    overrides = read_overrides(request.kernels, catalog, read_switches())
    (contest,) = find_candidates(
        [OpUse(op, spec, "turnout.ops", captured=True)],
        platform,
        catalog,
        overrides,
        MaxBatch(most),
    )
    return contest


def plan_for(request: Request) -> tuple[Plan, Device]:
    if is_capturing(request.device):
        raise RuntimeError(
            f"the kernels for {request.op.name} cannot be chosen and loaded while a graph is being captured: "
            "call the layer once before the capture"
        )
    with _PLANNING:
        return _plan(request)


@functools.cache
def _plan(request: Request) -> tuple[Plan, Device]:
    contest = contest_for(request)
    plan = Plan(contest.platform, [contest])
    if request.trial:
        plan = try_plan(plan, installed_catalog, lambda phase, done: None)
    device = open_device(plan.platform)
    plan = apart(device, lambda: plan.loaded(device))
    for message in filter(None, (advice.warning(plan, graphs=False), plan.hint)):
        warn_once(message)
    return plan, device


def apart(device: Device, build: Callable[[], T]) -> T:
    """Build kernels in a new thread, because the tensors that they keep outlive the caller's modes and memory pool.

    torch.compile's CUDA graphs, for one, make their first call in a pool where nothing may be left behind.
    """

    def run() -> T:
        with device.current():
            built = build()
            device.synchronize()  # callers may use it on any stream
        return built

    with ThreadPoolExecutor(1) as thread:
        try:
            building = thread.submit(run)
        except RuntimeError:  # no pool takes work once the main thread has ended
            return run()
        return building.result()


def is_capturing(device: torch.device) -> bool:
    runtime: Any = getattr(torch, device.type, None)
    return hasattr(runtime, "is_current_stream_capturing") and bool(
        runtime.is_current_stream_capturing()
    )
