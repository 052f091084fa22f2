"""How much work the server holds at once. What is beyond that gets a 429."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from turnout.server.errors import ApiError


@dataclass
class Amount:
    completions: int = 0
    size: int = 0  # bytes of bodies, decoded media and tokens


class Capacity:
    def __init__(self, limit: Amount) -> None:
        self.limit, self.held = limit, Amount()

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.held.completions -= share.held.completions
            self.held.size -= share.held.size


class Share:
    """One request's."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self.held = capacity, Amount()

    def take(self, completions: int = 0, size: int = 0) -> None:
        limit, total = self._capacity.limit, self._capacity.held
        most_completions = f"{limit.completions:,} completions (--max-num-queued-reqs)"
        most_memory = f"{limit.size >> 20:,} MiB of requests, media and tokens"
        if self.held.completions + completions > limit.completions:
            raise ApiError(400, f"the server holds {most_completions}, and this request alone asks for more", "n")
        if self.held.size + size > limit.size:
            raise ApiError(413, f"the server holds {most_memory}, and this request alone takes more")
        if total.completions + completions > limit.completions:
            raise _full(most_completions)
        if total.size + size > limit.size:
            raise _full(most_memory)
        for amount in (self.held, total):
            amount.completions += completions
            amount.size += size


def _full(limit: str) -> ApiError:
    return ApiError(429, f"the queue is full, at {limit}; try again", code="queue_full", headers={"retry-after": "1"})
