"""A request's whole way: prompts, engine, replies. The Python API and the commands are both thin layers on it."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.dispatch.backends import open_device
from turnout.dispatch.trial.run import Progress
from turnout.engine.admission import Admission
from turnout.engine.blueprint import make_blueprint
from turnout.engine.engine import Engine
from turnout.engine.limits import fit_limits
from turnout.engine.loading import find_weights
from turnout.engine.proving import advise, prove
from turnout.engine.startup import start_engine
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.prompt import Prompt
from turnout.prompts.tokenizer import Tokenizer
from turnout.replies.delta import Delta
from turnout.replies.grammar import Grammars
from turnout.replies.harmony import Harmony
from turnout.replies.outputs import RequestOutput
from turnout.replies.reading import OFFLINE
from turnout.replies.reply import Reply

Request = tuple[Prompt, SamplingParams]
Listener = Callable[[RequestOutput, Delta], None]  # called at each token, with what is now safe to show
logger = logging.getLogger(__name__)


class Pipeline:
    """It can build and check requests before `start` has loaded the weights."""

    engine: Engine

    def __init__(self, config: EngineConfig) -> None:
        self.blueprint = make_blueprint(config)
        self.tokenizer = Tokenizer(self.blueprint.files)
        self.harmony = Harmony.of(self.tokenizer.backend)
        self.device = open_device(self.blueprint.plan.platform)
        with self.device.current():
            self._free = self.device.free_memory()
        self._fit()
        self._request_ids = map(str, itertools.count())
        self._turn = threading.Lock()

    def start(self, progress: Progress) -> None:
        files = find_weights(self.blueprint)  # before any progress is reported: a download draws its own bar
        proven = prove(self.blueprint, progress, files, self._free)
        with self.device.current():
            self.blueprint = replace(proven, plan=proven.plan.loaded(self.device))
        self._make_room_for_padding()
        logger.info("memory: %s", self.limits.summary)
        for message in self.limits.warnings:
            logger.warning(message)
        parts = self.blueprint, files, self.device, self.limits, self.admission
        try:
            self.blueprint, self.engine = start_engine(*parts, progress)
        finally:  # last, because the weights can change the plan; and it may explain a failure
            advise(self.blueprint)

    def _make_room_for_padding(self) -> None:
        """Only the trial can tell whether a layout that pads the weights is the one to use."""
        while padding := self.blueprint.padding:
            try:
                self._fit(sum(padding.values()))
                return
            except ValueError:
                layout = max(padding, key=padding.__getitem__)
                reason = f"pads the weights by {padding[layout] / 2**30:.2f} GiB, for which there is no room"
                self.blueprint = self.blueprint.without(layout, reason)
                logger.warning("using a slower kernel: the %s layout %s", layout.name, reason)

    def _fit(self, padding: int = 0) -> None:
        """Settle the limits, and all that goes by them."""
        config, model = self.blueprint.config, self.blueprint.model
        self.limits = fit_limits(self.blueprint, self._free, padding)
        self.prompts = PromptBuilder(
            self.tokenizer,
            vocab_size=model.vocab_size,
            max_length=self.limits.max_length,
            context=self.limits.cache_length,
            media=self.limits.media.allowed,
            allowed_local_media_path=config.allowed_local_media_path,
        )
        ends = frozenset(token for token in (*model.eos_token_ids, self.tokenizer.eos_token_id) if token is not None)
        if self.harmony:
            ends = self.harmony.eos_token_ids(ends)
        self.admission = Admission(
            vocab_size=model.vocab_size,
            eos_token_ids=frozenset(token for token in ends if token < model.vocab_size),
            max_length=self.limits.max_length,
            cache_length=self.limits.cache_length,
            max_logprobs=config.max_logprobs,
            seed=config.seed,
            shrinks=config.max_model_len is None,
        )
        self.grammars = Grammars(self.tokenizer.backend, model.vocab_size, self.admission.eos_token_ids)

    def reset(self) -> None:
        with self._turn:
            self.engine.reset()

    def run(self, requests: Sequence[Request], listener: Listener) -> list[RequestOutput]:
        """Run requests to their end. Callers on other threads wait their turn."""
        with self._turn:
            try:
                return self._run(requests, listener)
            except BaseException:  # Ctrl-C too
                self.engine.reset()
                raise

    def _run(self, requests: Sequence[Request], listener: Listener) -> list[RequestOutput]:
        replies = {}
        for (prompt, params), request_id in zip(requests, self._request_ids, strict=False):
            self.engine.add(request_id, prompt, params, self.grammars.compile(prompt.token_ids, params, OFFLINE))
            replies[request_id] = Reply(request_id, prompt.text, prompt.token_ids, params, self.tokenizer.backend)
        while self.engine.busy:
            for event in self.engine.step():
                reply = replies[event.request_id]
                delta = reply.add(event)
                if reply.output.outputs[event.index].finished():  # the engine does not see stop strings
                    self.engine.stop(event.request_id, event.index)
                listener(reply.output, delta)
        return [reply.output for reply in replies.values()]
