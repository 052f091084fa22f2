"""A request's whole way: prompts, engine, replies. The Python API and the commands are both thin layers on it."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence

from turnout.config.engine import EngineConfig
from turnout.config.generation import read_generation_config
from turnout.config.sampling import SamplingParams
from turnout.dispatch.trial.run import Progress
from turnout.distributed.rank_info import find_place
from turnout.distributed.worker_process import follow_unless_first
from turnout.engine.admission import Admission
from turnout.engine.core import Engine
from turnout.engine.memory import Limits
from turnout.engine.setup import Blueprint
from turnout.engine.startup import start_engine
from turnout.engine.worker import Shard
from turnout.outputs.delta import Delta
from turnout.outputs.parse_options import OFFLINE
from turnout.outputs.parsers.harmony import Harmony
from turnout.outputs.processor import Reply
from turnout.outputs.request_output import RequestOutput
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.prompt import Prompt
from turnout.prompts.tokenizer import Tokenizer
from turnout.structured_output.manager import Grammars

Request = tuple[Prompt, SamplingParams]
Listener = Callable[[RequestOutput, Delta], None]  # called at each token, with what is now safe to show
logger = logging.getLogger(__name__)


class Pipeline:
    """It can build and check requests before `start` has loaded the weights."""

    engine: Engine

    def __init__(self, config: EngineConfig, on_unheard: Callable[[str], None] = logger.error) -> None:
        """`on_unheard` gets the reason if the ranks of a split model end while no call is there to raise it."""
        follow_unless_first(config)
        self.shard = Shard(config, find_place(config.tensor_parallel_size), on_unheard)
        with self.shard.group.working():
            self.tokenizer = Tokenizer(self.blueprint.files)
            self.harmony = Harmony.of(self.tokenizer.backend)
            self.generation = read_generation_config(
                self.blueprint.files,
                self.tokenizer.eos_token_id,
                config.generation_config,
                config.override_generation_config,
            )
            self._apply_limits()
            self.grammars = Grammars(self.tokenizer.backend, self.admission.vocab_size, self.admission.eos_token_ids)
        self._request_ids = map(str, itertools.count())
        self._turn = threading.Lock()

    @property
    def blueprint(self) -> Blueprint:
        return self.shard.blueprint

    @property
    def limits(self) -> Limits:
        return self.shard.limits

    def start(self, progress: Progress) -> None:
        before, runner = self.limits, self.shard.start(progress)
        if self.limits != before:
            self._apply_limits()
        self.engine = start_engine(self.blueprint, runner, self.limits, self.shard.group, self.admission, progress)

    def _apply_limits(self) -> None:
        config, model = self.blueprint.config, self.blueprint.model
        self.prompts = PromptBuilder(
            self.tokenizer,
            vocab_size=model.vocab_size,
            max_length=self.limits.max_length,
            context=self.limits.cache_length,
            media=self.limits.media.allowed,
            allowed_local_media_path=config.allowed_local_media_path,
        )
        ends = self.generation.eos_token_ids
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
            banned=self.generation.banned,
        )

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
            new_mask = self.grammars.compile(prompt.token_ids, params, OFFLINE, prompt.cache_scope)
            self.engine.add(request_id, prompt, params, new_mask)
            replies[request_id] = Reply(request_id, prompt.text, prompt.token_ids, params, self.tokenizer.backend)
        while self.engine.busy:
            for event in self.engine.step():
                reply = replies[event.request_id]
                delta = reply.add(event)
                if reply.output.outputs[event.index].finished():  # the engine does not see stop strings
                    self.engine.stop(event.request_id, event.index)
                listener(reply.output, delta)
        return [reply.output for reply in replies.values()]
