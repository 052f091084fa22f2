"""One side of a comparison: a setting of the kernels, from which fresh engines are started."""

from turnout.config.engine import EngineConfig
from turnout.engine.core import EngineCore
from turnout.engine.startup.loading import find_weights
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.trial import run_trial
from turnout.llm_engine import LLMEngine
from turnout.progress import Progress


class Contender:
    """Plans once, and then starts any number of engine cores."""

    def __init__(self, config: EngineConfig) -> None:
        self.llm_engine = LLMEngine(config)
        self._files = find_weights(self.llm_engine.setup)
        self._has_started = False

    def run_trial(self, progress: Progress) -> bool:
        """Runs the trial while the device is empty.

        Returns whether half of the device's memory gives the same limits as all of it, so that two
        engines can be loaded at once.
        """
        device = self.llm_engine.worker.device
        with device.current():
            free_bytes = device.free_memory()
        setup = run_trial(self.llm_engine.setup, progress, self._files, free_bytes)
        try:
            with_half = plan_memory(setup, free_bytes // 2, sum(setup.padding.values()))
        except ValueError:
            return False
        return with_half == self.llm_engine.memory

    def start(self) -> EngineCore:
        """Returns a new core, with its own weights, KV cache and graphs.

        The first start settles the plan and logs its warnings.
        """
        llm_engine = self.llm_engine
        if self._has_started:
            runner = llm_engine.worker.make_runner(_ignore_progress)
            return llm_engine.make_core(runner, _ignore_progress)
        llm_engine.start(_ignore_progress)
        self._has_started = True
        core = llm_engine.core
        del llm_engine.core  # or it would hold its memory beside the next core's
        return core


def _ignore_progress(phase: str, done: float) -> None:
    """Drops a start's progress. A comparison has a dozen starts, and one bar for them all."""
