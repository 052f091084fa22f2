"""The queue of the sequences that wait for admission."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from turnout.engine.sequence import Sequence


class WaitingQueue:
    """Orders sequences by priority, the lowest value first, and then first come, first served.

    Any sequence is removed without a search, as thousands may be aborted at once.
    """

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[Sequence, None]] = {}  # by priority; none is empty
        self._priorities: list[int] = []  # the keys of `_queues`, in order
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        queues = (self._queues[priority] for priority in self._priorities)
        return itertools.chain.from_iterable(queues)

    def peek(self) -> Sequence:
        """Returns the sequence whose turn is next."""
        return next(iter(self._queues[self._priorities[0]]))

    def append(self, seq: Sequence) -> None:
        """Queues a sequence behind the others of its priority."""
        if seq.priority not in self._queues:
            self._queues[seq.priority] = OrderedDict()
            bisect.insort(self._priorities, seq.priority)
        self._queues[seq.priority][seq] = None
        self._length += 1

    def prepend(self, seq: Sequence) -> None:
        """Queues a sequence ahead of the others of its priority."""
        self.append(seq)
        self._queues[seq.priority].move_to_end(seq, last=False)

    def discard(self, seq: Sequence) -> None:
        """Removes a sequence, if it is queued."""
        queue = self._queues.get(seq.priority)
        if queue is None or seq not in queue:
            return
        del queue[seq]
        self._length -= 1
        if not queue:
            del self._queues[seq.priority]
            del self._priorities[bisect.bisect_left(self._priorities, seq.priority)]
