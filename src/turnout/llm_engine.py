"""A request's whole way: prompts, engine, replies. The Python API and the commands are both thin layers on it."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence

from turnout.checkpoint.generation_config import read_generation_config
from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.dispatch.trial.run import Progress
from turnout.distributed.rank_info import find_rank_info
from turnout.distributed.worker_process import run_worker_unless_driver
from turnout.engine.admission import Admission
from turnout.engine.core import EngineCore
from turnout.engine.memory import MemoryPlan
from turnout.engine.setup import ModelSetup
from turnout.engine.startup import start_engine
from turnout.engine.worker import Worker
from turnout.outputs.delta import Delta
from turnout.outputs.parse_options import OFFLINE
from turnout.outputs.parsers.harmony import Harmony
from turnout.outputs.processor import RequestState
from turnout.outputs.request_output import RequestOutput
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.prompt import Prompt
from turnout.prompts.tokenizer import Tokenizer
from turnout.structured_output.manager import StructuredOutputManager

Request = tuple[Prompt, SamplingParams]
Listener = Callable[
    [RequestOutput, Delta], None
]  # called at each token, with what is now safe to show
logger = logging.getLogger(__name__)


class LLMEngine:
    """It can build and check requests before `start` has loaded the weights."""

    core: EngineCore

    def __init__(
        self, config: EngineConfig, on_unheard: Callable[[str], None] = logger.error
    ) -> None:
        """`on_unheard` gets the reason if the ranks of a split model end while no call is there to raise it."""
        run_worker_unless_driver(config)
        self.worker = Worker(config, find_rank_info(config.tensor_parallel_size), on_unheard)
        with self.worker.group.working():
            self.tokenizer = Tokenizer(self.setup.files)
            self.harmony = Harmony.of(self.tokenizer.backend)
            self.generation = read_generation_config(
                self.setup.files,
                self.tokenizer.eos_token_id,
                config.generation_config,
                config.override_generation_config,
            )
            self._apply_limits()
            self.grammars = StructuredOutputManager(
                self.tokenizer.backend, self.admission.vocab_size, self.admission.eos_token_ids
            )
        self._request_ids = map(str, itertools.count())
        self._turn = threading.Lock()

    @property
    def setup(self) -> ModelSetup:
        return self.worker.setup

    @property
    def memory(self) -> MemoryPlan:
        return self.worker.memory

    def start(self, progress: Progress) -> None:
        before, runner = self.memory, self.worker.start(progress)
        if self.memory != before:
            self._apply_limits()
        self.core = start_engine(
            self.setup, runner, self.memory, self.worker.group, self.admission, progress
        )

    def _apply_limits(self) -> None:
        config, model = self.setup.config, self.setup.model
        self.prompts = PromptBuilder(
            self.tokenizer,
            vocab_size=model.vocab_size,
            max_length=self.memory.max_length,
            context=self.memory.cache_length,
            media=self.memory.media.allowed,
            allowed_local_media_path=config.allowed_local_media_path,
        )
        ends = self.generation.eos_token_ids
        if self.harmony:
            ends = self.harmony.eos_token_ids(ends)
        self.admission = Admission(
            vocab_size=model.vocab_size,
            eos_token_ids=frozenset(token for token in ends if token < model.vocab_size),
            max_length=self.memory.max_length,
            cache_length=self.memory.cache_length,
            max_logprobs=config.max_logprobs,
            seed=config.seed,
            shrinks=config.max_model_len is None,
            banned=self.generation.banned,
        )

    def reset(self) -> None:
        with self._turn:
            self.core.reset()

    def run(self, requests: Sequence[Request], listener: Listener) -> list[RequestOutput]:
        """Run requests to their end. Callers on other threads wait their turn."""
        with self._turn:
            try:
                return self._run(requests, listener)
            except BaseException:  # Ctrl-C too
                self.core.reset()
                raise

    def _run(self, requests: Sequence[Request], listener: Listener) -> list[RequestOutput]:
        replies = {}
        for (prompt, params), request_id in zip(requests, self._request_ids, strict=False):
            new_mask = self.grammars.compile(prompt.token_ids, params, OFFLINE, prompt.cache_scope)
            self.core.add_request(request_id, prompt, params, new_mask)
            replies[request_id] = RequestState(
                request_id, prompt.text, prompt.token_ids, params, self.tokenizer.backend
            )
        while self.core.has_work:
            for event in self.core.step():
                reply = replies[event.request_id]
                delta = reply.add(event)
                if reply.output.outputs[
                    event.index
                ].finished():  # the engine does not see stop strings
                    self.core.abort(event.request_id, event.index)
                listener(reply.output, delta)
        return [reply.output for reply in replies.values()]
