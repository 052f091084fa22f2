"""The queue of the sequences that wait for admission."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from turnout.config.sampling import MIN_PRIORITY
from turnout.engine.sequence import Sequence

# After this many sequences have gone ahead of less urgent ones, the oldest is promoted.
OVERTAKES_PER_PROMOTION = 100


class WaitingQueue:
    """Orders sequences by priority, the lowest value first, and then first come, first served.

    Now and then it makes the oldest sequence the most urgent, so that none starves. Any sequence is
    removed without a search, as thousands may be aborted at once.
    """

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[Sequence, None]] = {}  # by priority; none is empty
        self._priorities: list[int] = []  # the keys of `_queues`, in order
        self._by_arrival: OrderedDict[Sequence, None] = OrderedDict()
        self._num_overtakes = 0  # since the last promotion

    def __len__(self) -> int:
        return len(self._by_arrival)

    def __iter__(self) -> Iterator[Sequence]:
        queues = (self._queues[priority] for priority in self._priorities)
        return itertools.chain.from_iterable(queues)

    def peek(self) -> Sequence:
        """Returns the sequence whose turn is next."""
        return next(iter(self._queues[self._priorities[0]]))

    def advance(self) -> None:
        """Removes the sequence whose turn is next, as it has been admitted."""
        if len(self._priorities) > 1:
            self._num_overtakes += 1
        self.discard(self.peek())
        if self._num_overtakes == OVERTAKES_PER_PROMOTION:
            self._num_overtakes = 0
            self._promote_oldest()

    def append(self, seq: Sequence) -> None:
        """Queues a sequence behind the others of its priority."""
        if seq.priority not in self._queues:
            self._queues[seq.priority] = OrderedDict()
            bisect.insort(self._priorities, seq.priority)
        self._queues[seq.priority][seq] = None
        self._by_arrival[seq] = None

    def prepend(self, seq: Sequence) -> None:
        """Queues a sequence ahead of the others of its priority."""
        self.append(seq)
        self._queues[seq.priority].move_to_end(seq, last=False)

    def discard(self, seq: Sequence) -> None:
        """Removes a sequence, if it is queued."""
        if seq not in self._by_arrival:
            return
        del self._by_arrival[seq]
        queue = self._queues[seq.priority]
        del queue[seq]
        if not queue:
            del self._queues[seq.priority]
            del self._priorities[bisect.bisect_left(self._priorities, seq.priority)]

    def _promote_oldest(self) -> None:
        """Gives the oldest sequence the first priority, which also shields it from preemption."""
        oldest = next(iter(self._by_arrival))
        self.discard(oldest)
        oldest.priority = MIN_PRIORITY
        self.prepend(oldest)
