"""A process's rank and world size, which come from torchrun or from Turnout's own driver."""

import os
import socket
from dataclasses import dataclass
from typing import NamedTuple

# The timeout in seconds until the engine is ready. Importing PyTorch from a cold network disk
# takes minutes.
STARTUP_TIMEOUT = 600.0
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class RankInfo:
    """Where one process stands in its tensor-parallel group.

    Rank 0 is the driver, which schedules and samples. The other ranks are its workers.
    """

    rank: int
    world_size: int
    local_rank: int  # among the ranks of its machine
    local_world_size: int
    under_torchrun: bool = False  # by torchrun, or by anything else that sets its variables
    port: int = 0  # of the driver's store, for the workers that the driver starts itself

    @classmethod
    def driver(cls, world_size: int) -> "RankInfo":
        """Returns the driver of a group on one machine."""
        return cls(rank=0, world_size=world_size, local_rank=0, local_world_size=world_size)

    @property
    def is_driver(self) -> bool:
        return self.rank == 0

    @property
    def starts_workers(self) -> bool:
        """Whether this process starts the workers, because no launcher has."""
        return self.is_driver and not self.under_torchrun


class RankProcess(NamedTuple):
    """The process that runs a rank. As text, it is how error messages name that rank."""

    rank: int
    pid: int
    host: str

    @classmethod
    def here(cls, rank: int, pid: int | None = None) -> "RankProcess":
        """Returns a process on this machine, by default the calling one."""
        return cls(rank, pid or os.getpid(), socket.gethostname())

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.pid} on {self.host})"


def find_rank_info(tensor_parallel_size: int) -> RankInfo:
    """Returns this process's rank from torchrun's variables, or the driver's if they are unset.

    With a size of 1, each of torchrun's processes is the driver of an engine of its own.
    """
    has_launcher = all(os.environ.get(name) for name in _LAUNCHER_VARIABLES)
    if tensor_parallel_size == 1 or not has_launcher:
        return RankInfo.driver(tensor_parallel_size)
    world_size = _read_int("WORLD_SIZE")
    if world_size == 1:
        return RankInfo.driver(tensor_parallel_size)
    if world_size != tensor_parallel_size:
        raise ValueError(
            f"tensor_parallel_size is {tensor_parallel_size}, "
            f"but torchrun started {world_size} processes; they must be equal"
        )
    rank = _read_int("RANK")
    if rank >= world_size:
        raise ValueError(
            f"the variable RANK is {rank}, but it must be below WORLD_SIZE, which is {world_size}"
        )
    local_rank = _read_int("LOCAL_RANK", default="0")
    local_world_size = max(_read_int("LOCAL_WORLD_SIZE", default="1"), local_rank + 1)
    return RankInfo(rank, world_size, local_rank, local_world_size, under_torchrun=True)


def _read_int(variable: str, default: str = "") -> int:
    """Returns the value of an environment variable that must hold a whole number."""
    text = os.environ.get(variable) or default
    if not text.isdecimal():
        raise ValueError(f"the variable {variable} must be a whole number, not {text!r}")
    return int(text)
