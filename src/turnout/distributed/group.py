"""The interface of a tensor-parallel group, and its trivial form for an engine on one device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from turnout.distributed.rank_info import RankInfo, RankProcess
from turnout.platforms.device import Device


class GraphHolder(Protocol):
    """An object that keeps captured CUDA graphs, and lets the group drop them."""

    graphs: Any


class Group:
    """A group of one rank, whose collectives do nothing. `TPGroup` extends it to several ranks.

    Every rank of a group must make the same calls in the same order.
    """

    def __init__(self) -> None:
        self.rank_info = RankInfo.driver(1)
        self.capturable = True  # whether a CUDA graph can hold its collectives

    def connect(self, device: Device) -> int:
        """Sets up the collectives on tensors. Returns the number of ranks that use this device."""
        return 1

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks. The value must suit JSON."""
        return [value]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a tensor over all ranks in place, and returns it."""
        return tensor

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Returns every rank's tensor on the driver, and an empty list on the workers."""
        return [tensor]

    def working(self) -> AbstractContextManager[None]:
        """Marks work that other ranks wait for. If it raises an error or hangs, the group ends."""
        return nullcontext()

    def one_rank_at_a_time(self) -> AbstractContextManager[None]:
        """Lets the ranks of each machine run the block one after another, with no timeout."""
        return nullcontext()

    def report_progress(self) -> None:
        """Records that long work has advanced. Raises an error if the group has ended."""

    def register_graphs(self, holder: GraphHolder) -> None:
        """Has the holder's graphs dropped when the group ends, as NCCL cannot abort until then."""

    def ready(self) -> None:
        """Marks the end of start-up. From now on the user's timeout applies."""

    def on_sigterm(self, handler: Callable[[RankProcess], None]) -> None:
        """Has `handler` called when another rank gets SIGTERM, which otherwise ends the group."""

    def close(self) -> None:
        """Ends the group, and with it the other ranks."""
