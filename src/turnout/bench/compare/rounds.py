"""Times engines on one round of requests.

The engines take turns as often as they can without disturbing one another.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

from turnout.config.sampling import SamplingParams
from turnout.engine.core import EngineCore
from turnout.outputs.events import NOT_FINITE, TokenEvent
from turnout.platforms.garbage_collection import gc_disabled
from turnout.prompts.prompt import Prompt


class RoundResult(NamedTuple):
    """What one engine did in one round."""

    figures: tuple[float, float, float]  # in the order and the units of METRICS
    replies: list[list[int]]  # token ids, by request


def run_round(
    engines: Mapping[str, EngineCore],
    prompts: Mapping[str, Sequence[Prompt]],
    params: SamplingParams,
) -> dict[str, RoundResult]:
    """Gives each side's engine its prompts, and steps them in turn in the order of `engines`."""
    rounds = [_EngineRound(side, engine, prompts[side], params) for side, engine in engines.items()]
    with gc_disabled():  # a collection would charge one side for the garbage of both
        while any(engine.has_work for engine in engines.values()):
            for engine_round in rounds:
                if engine_round.engine.has_work:
                    engine_round.take_turn()
    return {engine_round.side: engine_round.result() for engine_round in rounds}


class _EngineRound:
    """One engine's round, on a clock that runs only during its turns."""

    def __init__(
        self, side: str, engine: EngineCore, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        self.side = side
        self.engine = engine
        self._num_requests = len(prompts)
        self._elapsed_seconds = 0.0
        self._steps: list[tuple[float, list[TokenEvent]]] = []  # when each ended, and its events
        engine.reset()  # which also forgets the features of images
        for index, prompt in enumerate(prompts):
            engine.add_request(str(index), prompt, params)

    def take_turn(self) -> None:
        """Runs one step, or the whole round if the engine overlaps its steps.

        With overlap, the device would otherwise work on during the other engine's turn.
        """
        clock_origin = perf_counter() - self._elapsed_seconds
        while True:
            events = self.engine.step()
            self._elapsed_seconds = perf_counter() - clock_origin
            self._steps.append((self._elapsed_seconds, events))
            if not (self.engine.overlap and self.engine.has_work):
                return

    def result(self) -> RoundResult:
        """Returns the round's throughput, mean TTFT and mean TPOT, and its replies."""
        replies: list[list[int]] = [[] for _ in range(self._num_requests)]
        token_times: list[list[float]] = [[] for _ in range(self._num_requests)]
        for seconds, events in self._steps:
            for event in events:
                if not event.token_ids:
                    raise RuntimeError(f"with --{self.side}, {NOT_FINITE}")
                index = int(event.request_id)
                replies[index] += event.token_ids
                token_times[index] += [seconds] * len(event.token_ids)
        ttft = fmean(times[0] for times in token_times)
        tpot = fmean((times[-1] - times[0]) / (len(times) - 1) for times in token_times)
        throughput = sum(map(len, replies)) / max(times[-1] for times in token_times)
        return RoundResult((throughput, ttft * 1e3, tpot * 1e3), replies)
