"""Tells from the ranks' pulses which of them hangs. It has no clock and no connection."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from turnout.distributed.rank_info import RankProcess

# Idle is also a download or a trial, which may take any time. Waiting is for the other ranks.
State = Literal["idle", "busy", "waiting"]
_ALL_WAITING, _ALL_BUSY = (
    2,
    10,
)  # times the patience. One layer of a tower can take minutes on a CPU.


class Heartbeat(NamedTuple):
    state: State = "idle"
    seconds: float = 0.0  # in that state, with no progress
    patience: float = 0.0  # the first rank's holds for all
    terminated: bool = False  # it got SIGTERM, and works on so that a server can drain
    end: str | None = None  # why the group ends; empty if all went well


def find_hang(
    pulses: Mapping[int, Heartbeat], members: Sequence[RankProcess], patience: float
) -> str | None:
    busy, waiting = (
        {rank: each.seconds for rank, each in pulses.items() if each.state == state}
        for state in ("busy", "waiting")
    )
    waited = max(waiting.values(), default=0.0)
    if not busy:
        if waited > _ALL_WAITING * patience:
            names = ", ".join(str(members[rank]) for rank in sorted(waiting))
            return f"a device or a link between ranks hangs: {names} waited for {_ALL_WAITING * patience:g} s"
        return None
    slowest = max(busy, key=busy.__getitem__)
    if min(busy[slowest], waited) > patience:
        return f"{members[slowest]} hangs: another rank has waited for it for {patience:g} s"
    if busy[slowest] > _ALL_BUSY * patience:
        return f"{members[slowest]} hangs: it has made no progress for {_ALL_BUSY * patience:g} s"
    return None
