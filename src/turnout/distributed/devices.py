"""Assigns each rank its device, or its part of a CPU's threads and memory."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from turnout.distributed.rank_info import RankInfo
from turnout.platforms.backends import detect, open_device
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform
from turnout.platforms.threads import using_threads


def detect_rank_platform(rank_info: RankInfo, device: str, libraries: Iterable[str]) -> Platform:
    """Returns the platform of a rank's device. Local rank n takes device n of its machine."""
    platform = detect(device, libraries)
    if rank_info.world_size == 1 or _is_shared(device, platform):
        return divide_cpu(platform, rank_info)
    try:
        return detect(f"{platform.backend}:{rank_info.local_rank}", libraries)
    except ValueError:
        # Either a launcher shows this rank only its own device, or the machine has too few,
        # which `count_local_devices` reports.
        return platform


def divide_cpu(platform: Platform, rank_info: RankInfo) -> Platform:
    """Returns a CPU with one local rank's threads and memory, and any other platform unchanged."""
    if platform.kind != "cpu":
        return platform
    num_threads = platform.processors
    if not rank_info.under_torchrun:  # torchrun sets the number of threads itself
        num_threads = max(num_threads // rank_info.local_world_size, 1)
    memory = platform.memory // rank_info.local_world_size
    return replace(platform, processors=num_threads, memory=memory)


def count_local_devices(rank_info: RankInfo, device: str, platform: Platform) -> int:
    """Returns how many of this machine's ranks have a device to run on."""
    if _is_shared(device, platform):
        return rank_info.local_world_size
    for index in range(1, rank_info.local_world_size):
        try:
            detect(f"{platform.backend}:{index}")
        except ValueError:
            # A launcher may show each rank only its own device.
            sees_only_its_own = rank_info.under_torchrun and index == 1
            return rank_info.local_world_size if sees_only_its_own else index
    return rank_info.local_world_size


def open_rank_device(rank_info: RankInfo, platform: Platform) -> Device:
    """Opens a rank's device. On a CPU, it keeps to this rank's part of the usable threads."""
    is_alone = rank_info.world_size == 1
    has_fewer_threads = platform.processors < torch.get_num_threads()
    if platform.backend == "cpu" and (has_fewer_threads or not is_alone):
        return _ThreadLimitedCPU(platform, user_may_override=is_alone)
    return open_device(platform)


def _is_shared(device: str, platform: Platform) -> bool:
    """Returns whether all local ranks use one device: a CPU, or one named by index ("cuda:0")."""
    return platform.kind == "cpu" or ":" in device


class _ThreadLimitedCPU(Device):
    """A CPU that limits PyTorch's threads while it works, and restores the program's number after.

    With `user_may_override`, a later call of `torch.set_num_threads` replaces the limit.
    """

    def __init__(self, platform: Platform, user_may_override: bool) -> None:
        super().__init__(platform)
        self._user_may_override = user_may_override
        self._initial_num_threads = torch.get_num_threads()

    def current(self) -> AbstractContextManager[None]:
        if self._user_may_override and torch.get_num_threads() != self._initial_num_threads:
            return nullcontext()
        return using_threads(self.platform.processors)
