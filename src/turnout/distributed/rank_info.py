"""A process's place among the ranks, which torchrun gives it or Turnout does."""

import os
import socket
from dataclasses import dataclass
from typing import NamedTuple

STARTUP_TIMEOUT = 600.0  # seconds, until the engine is ready: importing PyTorch from a cold network disk takes minutes
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int
    local_rank: int  # among those of its machine
    local_world_size: int
    launched: bool = False  # by torchrun, or by anything else that sets its variables
    port: int = 0  # at which the first rank awaits those that it has started

    @classmethod
    def first(cls, count: int) -> "RankInfo":
        return cls(0, count, 0, count)

    @property
    def starts_others(self) -> bool:
        return not self.rank and not self.launched


class RankProcess(NamedTuple):
    rank: int
    pid: int
    host: str

    @classmethod
    def here(cls, rank: int, pid: int | None = None) -> "RankProcess":
        return cls(rank, pid or os.getpid(), socket.gethostname())

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.pid} on {self.host})"


def find_rank_info(count: int) -> RankInfo:
    """With a `count` of 1, each of torchrun's processes has an engine of its own."""
    if (
        count == 1
        or not all(map(os.environ.get, _LAUNCHER_VARIABLES))
        or (world := _number("WORLD_SIZE")) == 1
    ):
        return RankInfo.first(count)
    if world != count:
        raise ValueError(
            f"tensor_parallel_size is {count}, but torchrun started {world} processes; they must be equal"
        )
    if (rank := _number("RANK")) >= world:
        raise ValueError(
            f"the variable RANK is {rank}, but it must be below WORLD_SIZE, which is {world}"
        )
    local_rank = _number("LOCAL_RANK", "0")
    return RankInfo(
        rank,
        count,
        local_rank,
        max(_number("LOCAL_WORLD_SIZE", "1"), local_rank + 1),
        launched=True,
    )


def _number(variable: str, default: str = "") -> int:
    if not (text := os.environ.get(variable) or default).isdecimal():
        raise ValueError(f"the variable {variable} must be a whole number, not {text!r}")
    return int(text)
