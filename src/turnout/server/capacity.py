"""How much work the server holds at once. Decoding waits for room, and all else gets a 429."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from turnout.multimodal.memory_budget import (
    BudgetFullError,
    MemoryAccount,
    MemoryBudget,
    OverBudgetError,
    memory_account,
)
from turnout.server.errors import ApiError

T = TypeVar("T")
_MEDIA_COPIES = 2  # of a prompt's decoded media: here, and in the engine's process


@dataclass
class Amount:
    completions: int = 0
    size: int = 0  # bytes of bodies, decoding, decoded media and tokens


class Capacity:
    def __init__(self, limit: Amount) -> None:
        self.limit = limit
        self.completions = 0
        description = f"{limit.size >> 20:,} MiB of requests, media and tokens"
        self.memory = MemoryBudget(limit.size, description)

    @property
    def held(self) -> Amount:
        return Amount(self.completions, self.memory.held)

    @contextmanager
    def share(self) -> Iterator["Quota"]:
        share = Quota(self)
        try:
            with share.in_use():
                yield share
        finally:
            self.completions -= share.completions


class Quota(MemoryAccount):
    """One request's part of the capacity."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity.memory)
        self._capacity = capacity
        self.completions = 0
        self._prepaid = 0  # bytes of `held` that decoding has set aside for `take`
        self._users = 0
        self._users_lock = threading.Lock()

    def take(self, completions: int = 0, size: int = 0) -> None:
        """Holds more until the request ends, or raises an ApiError. It never waits."""
        capacity = self._capacity
        prepaid = min(size, self._prepaid)
        size -= prepaid
        most_completions = f"{capacity.limit.completions:,} completions (--max-num-queued-reqs)"
        most_memory = self.budget.description
        if self.completions + completions > capacity.limit.completions:
            raise ApiError(
                400,
                f"the server holds {most_completions}, and this request alone asks for more",
                "n",
            )
        if self.held + size > self.budget.limit:
            raise ApiError(
                413, f"the server holds {most_memory}, and this request alone takes more"
            )
        if capacity.completions + completions > capacity.limit.completions:
            raise _full(most_completions)
        if not self.budget.try_take(size):
            raise _full(most_memory)
        capacity.completions += completions
        self.completions += completions
        self.held += size
        self._prepaid -= prepaid

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Gives the memory back when the last such block ends: a thread can outlast its client."""
        with self._users_lock:
            self._users += 1
        try:
            yield
        finally:
            with self._users_lock:
                self._users -= 1
                if not self._users:
                    self.budget.give_back(self.held)
                    self.held = 0

    def charge_decoding(self, build: Callable[[], T]) -> T:
        """Builds a prompt on the calling thread, with its decoding charged to this request."""
        token = memory_account.set(self)
        try:
            with self.in_use():
                return build()
        except OverBudgetError as error:
            raise ApiError(413, str(error)) from None
        except BudgetFullError:
            raise _full(self.budget.description) from None
        finally:
            memory_account.reset(token)

    @contextmanager
    def reserve(self, working: int, decoded: int) -> Iterator[None]:
        """Holds the memory for one decoding, and keeps that of its result until the request ends.

        So a request that has been decoded is not refused for want of room for the result.
        """
        kept = _MEDIA_COPIES * decoded
        size = max(working + decoded, kept)
        self.check_fits(size)
        with self.budget.reserve(self, size) as reservation:
            if decoded:  # the prompt's last reservation; earlier ones read its headers
                self.budget.dequeue(self)
            yield
            reservation.size -= kept
            self.held += kept
            self._prepaid += kept


def _full(limit: str) -> ApiError:
    return ApiError(
        429,
        f"the queue is full, at {limit}; try again",
        code="queue_full",
        headers={"retry-after": "1"},
    )
