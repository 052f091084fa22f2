"""Starts fresh engines of one setting, as often as a comparison needs them."""

import gc
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from turnout.config.engine import EngineConfig
from turnout.engine.core import EngineCore
from turnout.engine.startup.loading import find_weights
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.trial import run_trial
from turnout.llm_engine import LLMEngine
from turnout.progress import Progress


class Contender:
    """Plans once, and then starts any number of engine cores, one at a time."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.llm_engine = LLMEngine(config)
        self._files = find_weights(self.llm_engine.setup)
        self._has_started = False

    def run_trial(self, progress: Progress) -> bool:
        """Runs the trial while the device is empty.

        Returns whether half of the device's memory gives the same limits as all of it, so that two
        engines can be loaded at once.
        """
        free_bytes = self.llm_engine.worker.free_bytes
        setup = self.llm_engine.setup.with_headers(self._files)
        setup = run_trial(setup, progress, self._files, free_bytes)
        padding_bytes = sum(setup.padding.values())
        try:
            with_half = plan_memory(setup, free_bytes // 2, padding_bytes)
        except ValueError:
            return False
        return with_half == plan_memory(setup, free_bytes, padding_bytes)

    def start(self) -> EngineCore:
        """Returns a new core, with its own weights, KV cache and graphs.

        The first start settles the plan and logs its warnings.
        """
        if not self._has_started:
            self._has_started = True
            return self._start_llm_engine()
        if self._config.tensor_parallel_size > 1:  # the other ranks load a model only once
            with warnings_hidden():
                self.llm_engine = LLMEngine(self._config)
                return self._start_llm_engine()
        runner = self.llm_engine.worker.make_runner(_ignore_progress)
        return self.llm_engine.make_core(runner, _ignore_progress)

    def stop(self) -> None:
        """Ends the other ranks, and returns the memory of the cores that have been dropped."""
        worker = self.llm_engine.worker
        worker.group.close()
        gc.collect()
        with worker.device.current():
            worker.device.release_memory()

    def _start_llm_engine(self) -> EngineCore:
        self.llm_engine.start(_ignore_progress)
        core = self.llm_engine.core
        del self.llm_engine.core  # or it would hold its memory beside the next core's
        return core


def run_trials(contenders: Iterable[Contender], progress: Progress) -> bool:
    """Runs each contender's trial, and returns whether two of their engines fit in memory."""
    fits_in_half = [contender.run_trial(progress) for contender in contenders]
    return all(fits_in_half)


@contextmanager
def warnings_hidden() -> Iterator[None]:
    """Hides the warnings of engines whose setting has been warned about already."""
    logger = logging.getLogger("turnout")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _ignore_progress(phase: str, done: float) -> None:
    """Drops a start's progress. A comparison has a dozen starts, and one bar for them all."""
