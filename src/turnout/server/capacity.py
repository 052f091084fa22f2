"""Bounds the completions and the memory that the server's open requests hold.

Media decoding waits for memory to become free. Everything else that does not fit gets a 429.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from turnout.multimodal.memory import (
    BudgetFullError,
    MemoryAccount,
    MemoryBudget,
    OverBudgetError,
    memory_account,
)
from turnout.server.errors import ApiError

T = TypeVar("T")
MEDIA_COPIES = 2  # a prompt's decoded media are held here, and in the engine's process


class Capacity:
    """The server's limits, and how much of them is in use.

    The bytes are those of request bodies, decoding, decoded media and tokens.
    """

    def __init__(self, max_completions: int, max_bytes: int) -> None:
        self.max_completions = max_completions
        self.num_completions = 0
        description = f"{max_bytes >> 20:,} MiB of requests, media and tokens"
        self.memory = MemoryBudget(max_bytes, description)

    @property
    def num_bytes(self) -> int:
        return self.memory.held

    @contextmanager
    def open_quota(self) -> Iterator["Quota"]:
        """Yields a request's empty quota, and releases whatever is charged to it afterwards."""
        quota = Quota(self)
        try:
            with quota.retain():
                yield quota
        finally:
            self.num_completions -= quota.num_completions


class Quota(MemoryAccount):
    """The part of the server's capacity that one request holds."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity.memory)
        self.num_completions = 0
        self._capacity = capacity
        self._prepaid_bytes = 0  # which decoding has kept for a later `charge_bytes`
        self._ref_count = 0
        self._ref_count_lock = threading.Lock()

    def charge_completions(self, count: int) -> None:
        """Holds `count` more completions until the request ends, or raises ApiError."""
        capacity = self._capacity
        limit = f"{capacity.max_completions:,} completions (--max-num-queued-reqs)"
        if self.num_completions + count > capacity.max_completions:
            message = f"the server holds {limit}, and this request alone asks for more"
            raise ApiError(400, message, param="n")
        if capacity.num_completions + count > capacity.max_completions:
            raise _queue_full(limit)
        capacity.num_completions += count
        self.num_completions += count

    def charge_bytes(self, count: int) -> None:
        """Holds `count` more bytes until the request ends, or raises ApiError. It never waits."""
        prepaid = min(count, self._prepaid_bytes)
        unpaid = count - prepaid
        limit = self.budget.description
        if self.held + unpaid > self.budget.limit:
            raise ApiError(413, f"the server holds {limit}, and this request alone takes more")
        if not self.budget.try_acquire(unpaid):
            raise _queue_full(limit)
        self.held += unpaid
        self._prepaid_bytes -= prepaid

    def charge_decoding(self, build: Callable[[], T]) -> T:
        """Builds a prompt on the calling thread, with its media decoding charged to this quota."""
        reset_token = memory_account.set(self)
        try:
            with self.retain():
                return build()
        except OverBudgetError as error:
            raise ApiError(413, str(error)) from None
        except BudgetFullError:
            raise _queue_full(self.budget.description) from None
        finally:
            memory_account.reset(reset_token)

    @contextmanager
    def retain(self) -> Iterator[None]:
        """Keeps the quota's memory charged until the last such block has ended.

        A decoding thread can outlast its client, and holds its memory for as long as it runs.
        """
        with self._ref_count_lock:
            self._ref_count += 1
        try:
            yield
        finally:
            with self._ref_count_lock:
                self._ref_count -= 1
                if self._ref_count == 0:
                    self.budget.release(self.held)
                    self.held = 0

    @contextmanager
    def reserve(self, working: int, decoded: int) -> Iterator[None]:
        """Holds the memory for one decoding, and keeps that of its result until the request ends.

        A request that has been decoded is therefore never refused for lack of room for the result.
        """
        result_bytes = MEDIA_COPIES * decoded
        peak_bytes = max(working + decoded, result_bytes)
        self.check_fits(peak_bytes)
        with self.budget.reserve(self, peak_bytes) as reservation:
            if decoded:  # this is the prompt's last reservation; earlier ones read its headers
                self.budget.dequeue(self)
            yield
            reservation.size -= result_bytes
            self.held += result_bytes
            self._prepaid_bytes += result_bytes


def _queue_full(limit: str) -> ApiError:
    message = f"the queue is full, at {limit}; try again"
    return ApiError(429, message, code="queue_full", headers={"retry-after": "1"})
