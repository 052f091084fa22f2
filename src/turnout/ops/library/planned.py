"""A plan's kernels, ready for calls from a program that Turnout does not control."""

from collections.abc import Mapping
from typing import Any

import torch

from turnout.dispatch.plan import Plan
from turnout.ops.library.planning import apart, is_capturing
from turnout.platforms.device import Device
from turnout.validation import listed


class Planned:
    """Takes the op's arguments. `token_axes` gives, by position, those that have a dimension for the tokens."""

    def __init__(self, plan: Plan, device: Device, token_axes: Mapping[int, int]) -> None:
        (contest,), last = plan.contests, plan.choices[-1].kernel
        self.plan, self._device, self._token_axes = plan, device, token_axes
        self._function = apart(device, lambda: plan.bind(contest.op, contest.spec, device))
        self._kind, self._uncapturable = device.torch.type, plan.uncapturable
        # No kernel gets more tokens than it was tried with, unless it is plain PyTorch.
        self._most = contest.most if last.libraries or last.plugin else None

    def __call__(self, *arguments: Any) -> Any:
        if torch.is_autocast_enabled(
            self._kind
        ):  # which would change the dtype of PyTorch's kernels alone
            with torch.autocast(self._kind, enabled=False):
                return self(*arguments)
        if self._uncapturable and is_capturing(self._device.torch):
            raise RuntimeError(
                f"{listed(self._uncapturable)} cannot run in a graph; `explain` says why it was chosen"
            )
        tokens = arguments[0].shape[0]
        with self._device.current():
            if self._most is None or tokens <= self._most:
                return self._function(*arguments)
            starts = range(0, tokens, self._most)
            results = [
                self._piece(arguments, start, min(self._most, tokens - start)) for start in starts
            ]
        return None if results[0] is None else torch.cat(results)

    def _piece(self, arguments: tuple[Any, ...], start: int, count: int) -> Any:
        own = list(arguments)
        for index, axis in self._token_axes.items():
            if own[index] is not None:
                own[index] = own[index].narrow(axis, start, count)
        return self._function(*own)
