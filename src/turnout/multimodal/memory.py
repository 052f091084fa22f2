"""Bounds the memory that threads take to decode media.

A decoder estimates its peak from the file's header, and calls `reserve_memory` before it allocates.
The server and `LLM` choose the budget for their threads by setting `memory_account`.
"""

import math
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from turnout.errors import InputError
from turnout.multimodal.io import raise_if_cancelled

# Decoders that run together leave the rest of the budget to requests' bodies, which cannot wait.
_SHARED_FRACTION = 0.75
_POLL_SECONDS = 0.1  # between a waiting thread's checks that its request is still wanted


class MemoryEstimate(NamedTuple):
    """The bytes that decoding one input is expected to take."""

    working: int  # freed when decoding ends
    decoded: int  # the result, which the prompt keeps


class BudgetError(InputError):
    """The memory for decoding cannot be had."""


class OverBudgetError(BudgetError):
    """The request alone needs more than the whole budget."""


class BudgetFullError(BudgetError):
    """Other requests hold the memory, and waiting for it could deadlock."""


@dataclass(eq=False)
class Reservation:
    """A decoder's claim on a budget, which waits until it is granted."""

    account: "MemoryAccount"
    size: int
    granted: bool = False


class MemoryBudget:
    """A number of bytes that requests share. Any thread may use it."""

    def __init__(self, limit: int, description: str) -> None:
        self.limit = limit
        self.description = description  # of the limit, for messages
        self.held = 0
        self._condition = threading.Condition()
        self._reservations: list[Reservation] = []  # waiting or granted, in order of arrival
        self._queued: set[MemoryAccount] = set()

    def try_acquire(self, size: int) -> bool:
        """Takes the bytes if they are free, and returns whether they were."""
        with self._condition:
            if self.held + size > self.limit:
                return False
            self.held += size
            return True

    def release(self, size: int) -> None:
        """Returns bytes to the budget, and wakes the threads that wait for them."""
        with self._condition:
            self.held -= size
            self._condition.notify_all()

    @contextmanager
    def queued(self, account: "MemoryAccount") -> Iterator[None]:
        """Marks a request that frees nothing until it has decoded, so that none waits for it."""
        with self._condition:
            self._queued.add(account)
        try:
            yield
        finally:
            self.dequeue(account)

    def dequeue(self, account: "MemoryAccount") -> None:
        """Notes that a request will need no more reservations, so that others may wait for it."""
        with self._condition:
            self._queued.discard(account)

    @contextmanager
    def reserve(self, account: "MemoryAccount", size: int) -> Iterator[Reservation]:
        """Waits until the bytes are free, and holds them for the block.

        The block may lower the reservation's size, and must then give the difference back itself.
        """
        reservation = Reservation(account, size)
        with self._condition:
            self._reservations.append(reservation)
        try:
            self._wait_for(reservation)
            yield reservation
        finally:
            with self._condition:
                self._reservations.remove(reservation)
                self.release(reservation.size if reservation.granted else 0)

    @contextmanager
    def reserve_now(self, size: int) -> Iterator[None]:
        """Holds the bytes for the block, or raises a BudgetFullError if they are not free."""
        if not self.try_acquire(size):
            raise self._full_error()
        try:
            yield
        finally:
            self.release(size)

    def _wait_for(self, reservation: Reservation) -> None:
        """Blocks until the reservation is granted. In a deadlock, the last to arrive is refused."""
        with self._condition:
            while not self._may_start(reservation):
                raise_if_cancelled()
                if reservation is self._reservations[-1] and self._is_deadlocked():
                    self.dequeue(reservation.account)
                    raise self._full_error()
                self._condition.wait(_POLL_SECONDS)
            self.held += reservation.size
            reservation.granted = True

    def _may_start(self, reservation: Reservation) -> bool:
        """Returns whether the reservation fits, and leaves room for those that came before it.

        So a small image passes a large video that waits, but a stream of them cannot starve it.
        """
        others_are_running = any(other.granted for other in self._reservations)
        limit = _SHARED_FRACTION * self.limit if others_are_running else self.limit
        if self.held + reservation.size > limit:
            return False
        position = self._reservations.index(reservation)
        for index, earlier in enumerate(self._reservations[:position]):
            if earlier.granted or not self._can_fit(earlier):
                continue
            overtaking_bytes = sum(
                later.size for later in self._reservations[index:] if later.granted
            )
            if earlier.size + overtaking_bytes + reservation.size > _SHARED_FRACTION * self.limit:
                return False
        return True

    def _can_fit(self, reservation: Reservation) -> bool:
        """Returns whether the reservation will fit once all but the queued requests have ended."""
        queued_bytes = sum(account.held for account in self._queued)
        return queued_bytes + reservation.size <= self.limit

    def _is_deadlocked(self) -> bool:
        return not any(other.granted or self._can_fit(other) for other in self._reservations)

    def _full_error(self) -> BudgetFullError:
        return BudgetFullError(f"other media fill the limit of {self.description}")


class MemoryAccount:
    """One request's use of a budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.held = 0  # bytes, apart from reservations

    @contextmanager
    def reserve(self, working: int, decoded: int) -> Iterator[None]:
        """Holds the memory for one decoding. The caller counts its result afterwards."""
        self.check_fits(working + decoded)
        with self.budget.reserve(self, working + decoded):
            yield

    def check_fits(self, size: int) -> None:
        """Raises an OverBudgetError if the bytes would not fit even with no other request."""
        if self.held + size > self.budget.limit:
            mebibytes = math.ceil((self.held + size) / (1 << 20))
            raise OverBudgetError(
                f"decoding the prompt's media takes {mebibytes:,} MiB, "
                f"but the limit is {self.budget.description}"
            )


memory_account: ContextVar[MemoryAccount | None] = ContextVar("memory_account", default=None)


@contextmanager
def reserve_memory(working: int, decoded: int = 0) -> Iterator[None]:
    """Waits for the bytes that the block works in, and for those of the media that it makes.

    These blocks must not be nested: threads that wait while they hold memory could deadlock.
    """
    account = memory_account.get()
    if account is None or not working + decoded:
        yield
        return
    with account.reserve(working, decoded):
        try:
            yield
        except Exception as error:
            _free_locals(error)
            raise


@contextmanager
def reserve_more_memory(size: int) -> Iterator[None]:
    """Adds to a `reserve_memory` block without waiting, for media that outgrow their header."""
    account = memory_account.get()
    if account is None:
        yield
        return
    account.check_fits(size)
    with account.budget.reserve_now(size):
        yield


def _free_locals(error: BaseException | None) -> None:
    """Frees the pixels that an error's tracebacks would keep past their reservation."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
