"""Times engines on one round of requests, taking turns as often as they can without being disturbed."""

import gc
from collections.abc import Mapping, Sequence
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

from turnout.config.sampling import SamplingParams
from turnout.engine.core import EngineCore
from turnout.outputs.events import NOT_FINITE, TokenEvent
from turnout.prompts.prompt import Prompt


class Result(NamedTuple):
    figures: tuple[float, float, float]  # in the order and the units of METRICS
    replies: list[list[int]]


def run_round(
    engines: Mapping[str, EngineCore], prompts: Sequence[Prompt], params: SamplingParams
) -> dict[str, Result]:
    """The engines take turns in the order given."""
    runs = [_Run(side, engine, prompts, params) for side, engine in engines.items()]
    collecting = gc.isenabled()
    gc.disable()  # a collection would charge one side for the garbage of both
    try:
        while busy := [run for run in runs if run.engine.has_work]:
            for run in busy:
                run.take_turn()
    finally:
        if collecting:
            gc.enable()
    return {run.side: run.result() for run in runs}


class _Run:
    """One engine's round, on a clock that runs only during its turns."""

    def __init__(
        self, side: str, engine: EngineCore, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        self.side, self.engine, self._count = side, engine, len(prompts)
        self._seconds = 0.0
        self._steps: list[tuple[float, list[TokenEvent]]] = []
        engine.reset()  # which also forgets the features of images
        for number, prompt in enumerate(prompts):
            engine.add_request(str(number), prompt, params)

    def take_turn(self) -> None:
        """One step. With overlap it is the whole round, or the device would work on during the other's turn."""
        origin = perf_counter() - self._seconds
        while True:
            events = self.engine.step()
            self._seconds = perf_counter() - origin
            self._steps.append((self._seconds, events))
            if not (self.engine.overlap and self.engine.has_work):
                return

    def result(self) -> Result:
        replies: list[list[int]] = [[] for _ in range(self._count)]
        times: list[list[float]] = [[] for _ in range(self._count)]
        for seconds, events in self._steps:
            for event in events:
                if not event.token_ids:
                    raise RuntimeError(f"with --{self.side}, {NOT_FINITE}")
                replies[int(event.request_id)].extend(event.token_ids)
                times[int(event.request_id)].extend([seconds] * len(event.token_ids))
        first = fmean(each[0] for each in times)
        later = fmean((each[-1] - each[0]) / (len(each) - 1) for each in times)
        throughput = sum(map(len, replies)) / max(each[-1] for each in times)
        return Result((throughput, first * 1e3, later * 1e3), replies)
