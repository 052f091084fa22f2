"""Which device a rank takes, and how much of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from turnout.dispatch.backends import detect, open_device
from turnout.dispatch.device import Device
from turnout.dispatch.platform import Platform
from turnout.ranks.place import Place


def detect_for(place: Place, device: str, libraries: Iterable[str]) -> Platform:
    """A machine's nth rank takes its nth device. They share a CPU, or a device that the user names by its index."""
    platform = detect(device, libraries)
    if place.count == 1 or platform.kind == "cpu" or ":" in device:
        return share_of(platform, place)
    try:
        return detect(f"{platform.backend}:{place.local_rank}", libraries)
    except ValueError:  # it is shown only its own, or else `devices_found` will have too few
        return platform


def share_of(platform: Platform, place: Place) -> Platform:
    """A machine's ranks divide its CPU. torchrun sets the number of threads itself."""
    if platform.kind != "cpu":
        return platform
    threads = platform.processors if place.launched else max(platform.processors // place.local_count, 1)
    return replace(platform, processors=threads, memory=platform.memory // place.local_count)


def devices_found(place: Place, device: str, platform: Platform) -> int:
    """For how many of this machine's ranks there is a device. A launcher may show each rank only its own."""
    if platform.kind == "cpu" or ":" in device:
        return place.local_count
    for index in range(1, place.local_count):
        try:
            detect(f"{platform.backend}:{index}")
        except ValueError:
            return place.local_count if place.launched and index == 1 else index
    return place.local_count


def open_for(place: Place, platform: Platform) -> Device:
    return _SharedHost(platform) if place.count > 1 and platform.backend == "cpu" else open_device(platform)


class _SharedHost(Device):
    """Keeps to its share of the threads while it works, and leaves the program's own number as it was."""

    @contextmanager
    def current(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.platform.processors)
        try:
            yield
        finally:
            torch.set_num_threads(before)
