"""Plans one spec on one device as the engine would, and calls the plan's kernels.

Each plan is made once in a process.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from turnout.config.vllm_switches import read_switches
from turnout.dispatch import advice
from turnout.dispatch.candidates import Candidates, MaxBatch, OpUse, find_candidates
from turnout.dispatch.op import Op
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import Plan
from turnout.dispatch.trial.run import try_plan
from turnout.errors import warn_once
from turnout.ops.catalog import installed_catalog
from turnout.platforms.backends import detect, open_device
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform
from turnout.validation import listed

T = TypeVar("T")

# Limits on the largest call that is tried. The trial holds several float32 copies of its inputs.
_MAX_TOKENS = 8192
_MAX_TOKENS_ON_CPU = 1024
_MIN_TOKENS = 256
_MAX_ACTIVATION_BYTES = 512 << 20

_PLANNING_LOCK = threading.Lock()  # trials that ran together would spoil one another's timings


class PlanRequest(NamedTuple):
    """Everything that a layer's plan depends on."""

    op: Op[Any]
    spec: Any
    kernels: str  # the setting that overrides the plan
    trial: bool
    device: torch.device


class BoundOp:
    """A plan's kernels, made safe to call from a program that Turnout does not control.

    It takes the op's arguments. `token_axes` maps the position of each argument that has a token
    dimension to that dimension.
    """

    def __init__(self, plan: Plan, device: Device, token_axes: Mapping[int, int]) -> None:
        (candidates,) = plan.candidates
        self.plan = plan
        self._device = device
        self._device_type = device.torch.type
        self._token_axes = token_axes
        self._uncapturable = plan.uncapturable
        bind = functools.partial(plan.bind, candidates.op, candidates.spec, device)
        self._function = _build_in_new_thread(device, bind)
        # No kernel gets more tokens than it was tried with, unless it is plain PyTorch.
        last_kernel = plan.choices[-1].kernel
        is_plain_pytorch = not last_kernel.libraries and not last_kernel.plugin
        self._max_tokens = None if is_plain_pytorch else candidates.max_tokens

    def __call__(self, *arguments: Any) -> Any:
        # Autocast would change the dtype of PyTorch's kernels, but not of the others.
        if torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return self(*arguments)
        if self._uncapturable and _is_capturing(self._device.torch):
            raise RuntimeError(
                f"{listed(self._uncapturable)} cannot run in a graph; "
                "`explain` says why it was chosen"
            )
        with self._device.current():
            if self._max_tokens is None or arguments[0].shape[0] <= self._max_tokens:
                return self._function(*arguments)
            return self._call_in_chunks(arguments, self._max_tokens)

    def _call_in_chunks(self, arguments: tuple[Any, ...], chunk_size: int) -> Any:
        num_tokens = arguments[0].shape[0]
        results = []
        for start in range(0, num_tokens, chunk_size):
            length = min(chunk_size, num_tokens - start)
            chunk = list(arguments)
            for index, axis in self._token_axes.items():
                if chunk[index] is not None:
                    chunk[index] = chunk[index].narrow(axis, start, length)
            results.append(self._function(*chunk))
        return None if results[0] is None else torch.cat(results)


@functools.cache
def candidates_for(request: PlanRequest) -> Candidates:
    """Returns the kernels that may compete for a request, without trying any."""
    if request.device.type == "meta":
        raise ValueError("kernels are chosen for a real device, and these tensors are on meta")
    catalog = installed_catalog()
    platform = detect(str(request.device), catalog.libraries)
    # A kernel that starts early reads its weights and positions at once, and in a user's program
    # the previous kernel may still be writing them.
    platform = replace(platform, dependent_launch=False)
    if platform.backend == "cpu":  # the layers run between the program's own ops, on its threads
        platform = replace(platform, processors=torch.get_num_threads())
    max_batch = MaxBatch(tokens=_max_tried_tokens(request, platform))
    overrides = read_overrides(request.kernels, catalog, read_switches())
    op_use = OpUse(request.op, request.spec, "turnout.ops", in_decode_graph=True)
    (candidates,) = find_candidates([op_use], platform, catalog, overrides, max_batch)
    return candidates


def plan_for(request: PlanRequest) -> tuple[Plan, Device]:
    """Returns the plan for a request and its opened device. The first call runs the trial."""
    if _is_capturing(request.device):
        raise RuntimeError(
            f"the kernels for {request.op.name} cannot be chosen and loaded "
            "while a graph is being captured: call the layer once before the capture"
        )
    with _PLANNING_LOCK:
        return _make_plan(request)


@functools.cache
def _make_plan(request: PlanRequest) -> tuple[Plan, Device]:
    candidates = candidates_for(request)
    plan = Plan(candidates.platform, [candidates])
    if request.trial:
        plan = try_plan(plan, installed_catalog, progress=lambda phase, fraction: None)
    device = open_device(plan.platform)
    plan = _build_in_new_thread(device, functools.partial(plan.load_kernels, device))
    for message in (advice.warning(plan, graphs=False), plan.hint):
        if message:
            warn_once(message)
    return plan, device


def _max_tried_tokens(request: PlanRequest, platform: Platform) -> int:
    def activation_bytes(tokens: int) -> int:
        # The weights are in both costs, and so cancel.
        cost = request.op.cost(request.spec, tokens)
        doubled_cost = request.op.cost(request.spec, 2 * tokens)
        return doubled_cost.bytes - cost.bytes

    tokens = _MAX_TOKENS_ON_CPU if platform.kind == "cpu" else _MAX_TOKENS
    while tokens > _MIN_TOKENS and activation_bytes(tokens) > _MAX_ACTIVATION_BYTES:
        tokens //= 2
    return tokens


def _build_in_new_thread(device: Device, build: Callable[[], T]) -> T:
    """Returns the result of `build`, which runs outside the caller's modes and memory pool.

    The tensors that kernels keep outlive those. torch.compile's CUDA graphs, for one, make their
    first call in a pool where nothing may be left behind.
    """

    def run() -> T:
        with device.current():
            result = build()
            device.synchronize()  # callers may use the result on any stream
        return result

    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(run)
        except RuntimeError:  # no executor takes work once the main thread has ended
            return run()
        return future.result()


def _is_capturing(device: torch.device) -> bool:
    runtime: Any = getattr(torch, device.type, None)
    if not hasattr(runtime, "is_current_stream_capturing"):
        return False
    return bool(runtime.is_current_stream_capturing())
