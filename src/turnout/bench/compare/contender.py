"""One setting of the kernels, from which any number of fresh engines are started."""

from turnout.config.engine import EngineConfig
from turnout.dispatch.trial.run import Progress
from turnout.engine.core import Engine
from turnout.engine.loading import find_weights
from turnout.engine.memory import fit_limits
from turnout.engine.proving import prove
from turnout.engine.startup import start_engine
from turnout.llm_engine import Pipeline


class Contender:
    def __init__(self, config: EngineConfig) -> None:
        self.pipeline = Pipeline(config)
        self._files = find_weights(self.pipeline.blueprint)
        self._settled = False

    def prove(self, progress: Progress) -> bool:
        """Run the trial while the device is empty, and tell whether half of its memory is as good as all of it."""
        with self.pipeline.shard.device.current():
            free = self.pipeline.shard.device.free_memory()
        blueprint = prove(self.pipeline.blueprint, progress, self._files, free)
        try:
            return fit_limits(blueprint, free // 2, sum(blueprint.padding.values())) == self.pipeline.limits
        except ValueError:
            return False

    def start(self) -> Engine:
        """With its own weights, KV cache and graphs. The first start settles the plan and gives the warnings."""
        pipeline = self.pipeline
        if self._settled:
            runner, group = pipeline.shard.load(self._files, _unreported), pipeline.shard.group
            return start_engine(pipeline.blueprint, runner, pipeline.limits, group, pipeline.admission, _unreported)
        pipeline.start(_unreported)
        engine, self._settled = pipeline.engine, True
        del pipeline.engine  # or it would hold its memory beside the next
        return engine


def _unreported(phase: str, done: float) -> None:
    """A comparison has a dozen starts, and one bar for them all."""
