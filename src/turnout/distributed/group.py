"""What an engine asks of the ranks that share its model. A rank that is alone has only itself to ask."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from turnout.distributed.rank_info import RankInfo, RankProcess
from turnout.platforms.device import Device


class GraphHolder(Protocol):
    graphs: Any


class Group:
    """Every rank must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank_info = RankInfo.first(1)
        self.capturable = True  # its sums can be part of a graph

    def connect(self, device: Device) -> int:
        """Prepare the collectives of tensors. Returns the number of ranks on this device."""
        return 1

    def all_gather_object(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        return [value]

    def all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        """In place."""
        return part

    def gather(self, part: torch.Tensor) -> list[torch.Tensor]:
        """For the first rank. The others get none."""
        return [part]

    def working(self) -> AbstractContextManager[None]:
        """For work that the others wait for. If it raises an error or hangs, the group ends."""
        return nullcontext()

    def one_rank_at_a_time(self) -> AbstractContextManager[None]:
        """For work of any length that the ranks of one machine must do one after another."""
        return nullcontext()

    def report_progress(self) -> None:
        """Say that long work goes on. Raises an error if the group has ended."""

    def register_graphs(self, holder: GraphHolder) -> None:
        """They must be dropped when the group ends."""

    def ready(self) -> None:
        """The start is over, and the user's timeout holds from now on."""

    def on_sigterm(self, action: Callable[[RankProcess], None]) -> None:
        """If another rank gets SIGTERM, call this in place of ending the group."""

    def close(self) -> None:
        """End the other ranks."""
