"""One setting of the kernels, from which any number of fresh engines are started."""

from turnout.config.engine import EngineConfig
from turnout.dispatch.trial.run import Progress
from turnout.engine.core import EngineCore
from turnout.engine.loading import find_weights
from turnout.engine.memory import plan_memory
from turnout.engine.setup import run_trial
from turnout.engine.startup import start_engine
from turnout.llm_engine import LLMEngine


class Contender:
    def __init__(self, config: EngineConfig) -> None:
        self.llm_engine = LLMEngine(config)
        self._files = find_weights(self.llm_engine.setup)
        self._settled = False

    def prove(self, progress: Progress) -> bool:
        """Run the trial while the device is empty, and tell whether half of its memory is as good as all of it."""
        with self.llm_engine.worker.device.current():
            free = self.llm_engine.worker.device.free_memory()
        setup = run_trial(self.llm_engine.setup, progress, self._files, free)
        try:
            return (
                plan_memory(setup, free // 2, sum(setup.padding.values())) == self.llm_engine.memory
            )
        except ValueError:
            return False

    def start(self) -> EngineCore:
        """With its own weights, KV cache and graphs. The first start settles the plan and gives the warnings."""
        llm_engine = self.llm_engine
        if self._settled:
            runner, group = (
                llm_engine.worker.load(self._files, _unreported),
                llm_engine.worker.group,
            )
            return start_engine(
                llm_engine.setup,
                runner,
                llm_engine.memory,
                group,
                llm_engine.admission,
                _unreported,
            )
        llm_engine.start(_unreported)
        engine, self._settled = llm_engine.core, True
        del llm_engine.core  # or it would hold its memory beside the next
        return engine


def _unreported(phase: str, done: float) -> None:
    """A comparison has a dozen starts, and one bar for them all."""
