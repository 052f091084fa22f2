"""Which device a rank takes, and how much of it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from turnout.distributed.rank_info import RankInfo
from turnout.platforms.backends import detect, open_device
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform
from turnout.platforms.threads import using_threads


def detect_for(place: RankInfo, device: str, libraries: Iterable[str]) -> Platform:
    """A machine's nth rank takes its nth device. They share a CPU, or a device that the user names by its index."""
    platform = detect(device, libraries)
    if place.world_size == 1 or platform.kind == "cpu" or ":" in device:
        return share_of(platform, place)
    try:
        return detect(f"{platform.backend}:{place.local_rank}", libraries)
    except ValueError:  # it is shown only its own, or else `devices_found` will have too few
        return platform


def share_of(platform: Platform, place: RankInfo) -> Platform:
    """A machine's ranks divide its CPU. torchrun sets the number of threads itself."""
    if platform.kind != "cpu":
        return platform
    threads = (
        platform.processors
        if place.launched
        else max(platform.processors // place.local_world_size, 1)
    )
    return replace(platform, processors=threads, memory=platform.memory // place.local_world_size)


def devices_found(place: RankInfo, device: str, platform: Platform) -> int:
    """For how many of this machine's ranks there is a device. A launcher may show each rank only its own."""
    if platform.kind == "cpu" or ":" in device:
        return place.local_world_size
    for index in range(1, place.local_world_size):
        try:
            detect(f"{platform.backend}:{index}")
        except ValueError:
            return place.local_world_size if place.launched and index == 1 else index
    return place.local_world_size


def open_for(place: RankInfo, platform: Platform) -> Device:
    """Opens the device. A CPU keeps to the threads that the container and the other ranks leave it."""
    if platform.backend == "cpu" and (
        place.world_size > 1 or platform.processors < torch.get_num_threads()
    ):
        return _SharedHost(platform, follows_user=place.world_size == 1)
    return open_device(platform)


class _SharedHost(Device):
    """Keeps to its share of the threads while it works, and leaves the program's own number as it was."""

    def __init__(self, platform: Platform, follows_user: bool) -> None:
        """With `follows_user`, a later call of `torch.set_num_threads` replaces the share."""
        super().__init__(platform)
        self._follows_user = follows_user
        self._default_threads = torch.get_num_threads()

    def current(self) -> AbstractContextManager[None]:
        if self._follows_user and torch.get_num_threads() != self._default_threads:
            return nullcontext()
        return using_threads(self.platform.processors)
