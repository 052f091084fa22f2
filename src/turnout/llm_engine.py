"""The synchronous engine: prompt building, the engine core and output processing in one process.

`LLM` and the commands are thin layers on it. The server uses it to start an engine core, and
processes the outputs in its HTTP process.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from turnout.checkpoint.generation_config import read_generation_config
from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.distributed.rank_info import find_rank_info
from turnout.distributed.tp_group import TPGroup
from turnout.distributed.worker_process import run_worker_unless_driver
from turnout.engine.core import EngineCore
from turnout.engine.kv_cache.hybrid_manager import HybridCacheManager
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.kv_cache.snapshots import SnapshotPolicy
from turnout.engine.model_runner import ModelRunner
from turnout.engine.reply_rules import (
    ReplyRules,
    describe_rules,
    encode_bad_words,
    encode_end_phrase,
)
from turnout.engine.request_validator import RequestValidator
from turnout.engine.scheduler import Scheduler
from turnout.engine.startup.memory import MemoryPlan
from turnout.engine.startup.model_setup import ModelSetup
from turnout.engine.startup.warm_up import warm_up
from turnout.engine.tensor_parallel import DriverRunner
from turnout.engine.token_masks import ForcedFnFactory
from turnout.engine.worker import Worker
from turnout.outputs.parse_options import OFFLINE
from turnout.outputs.processor import CompletionUpdate, OutputProcessor
from turnout.outputs.request_output import RequestOutput
from turnout.outputs.thinking_budget import ThinkingBudget
from turnout.outputs.vocabulary import vocabulary_of
from turnout.platforms.garbage_collection import gc_threshold_raised
from turnout.progress import Progress, timed_phase
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.context_length import ContextLength
from turnout.prompts.prompt import Prompt
from turnout.prompts.tokenizer import Tokenizer
from turnout.structured_output.manager import StructuredOutputManager
from turnout.structured_output.masks import MaskFnFactory

logger = logging.getLogger(__name__)


class OfflineRequest(NamedTuple):
    """A request that has been checked, with its compiled grammar if it has one."""

    prompt: Prompt
    params: SamplingParams
    make_mask_fn: MaskFnFactory | None
    rules: ReplyRules
    priority: int
    arrival_time: float  # by `time.time`


class LLMEngine:
    """Runs requests on one model. It can build and check them before `start` loads the weights."""

    core: EngineCore  # set by `start`

    def __init__(
        self, config: EngineConfig, on_failure: Callable[[str], None] = logger.error
    ) -> None:
        """Reads the model's configs and tokenizer, and plans its kernels and memory.

        `on_failure` gets the reason if the ranks of a tensor-parallel model end while no call
        is there to raise it.
        """
        run_worker_unless_driver(config)  # under torchrun, only rank 0 returns from this
        self.worker = Worker(config, find_rank_info(config.tensor_parallel_size), on_failure)
        with self.worker.group.working():
            self.tokenizer = Tokenizer(self.setup.files, for_media=_reads_media(self.setup))
            self.reply_format = self.tokenizer.reply_format
            self._end_phrase = encode_end_phrase(self.reply_format, config.reasoning_config)
            self.generation = read_generation_config(
                self.setup.files,
                self.tokenizer.eos_token_id,
                config.generation_config,
                config.override_generation_config,
            )
            self._apply_limits()
            self.grammars = StructuredOutputManager(
                self.reply_format, self.validator.vocab_size, self.validator.eos_token_ids
            )
        self.output_processor = OutputProcessor(self.reply_format)
        self._request_counter = itertools.count()
        self._lock = threading.Lock()

    @property
    def setup(self) -> ModelSetup:
        return self.worker.setup

    @property
    def memory(self) -> MemoryPlan:
        return self.worker.memory

    def start(self, progress: Progress) -> None:
        """Loads the weights, allocates the KV cache and creates the engine core."""
        planned_memory = self.memory
        runner = self.worker.start(progress)
        if self.memory != planned_memory:
            self._apply_limits()
        self.core = self.make_core(runner, progress)

    def make_core(self, runner: ModelRunner, progress: Progress) -> EngineCore:
        """Returns an engine core for a runner, warmed up and ready for requests."""
        config = self.setup.config
        memory = self.memory
        group = self.worker.group
        is_gpu = runner.device.platform.asynchronous
        core = EngineCore(
            self.validator,
            Scheduler(self._make_cache_manager(), memory.max_num_seqs, config.scheduling_policy),
            DriverRunner(runner, group) if isinstance(group, TPGroup) else runner,
            overlap=is_gpu if config.async_scheduling is None else config.async_scheduling,
        )
        if is_gpu:
            with timed_phase("Warming up", progress):
                warm_up(core, memory)
        group.ready()
        return core

    def make_request(
        self, prompt: Prompt, params: SamplingParams, priority: int = 0
    ) -> OfflineRequest:
        """Checks a request and compiles its grammar. Raises InputError if it cannot run."""
        arrival_time = time.time()
        self.validator.check(prompt, params, on_overflow="clamp")
        make_mask_fn = self.grammars.compile(prompt.token_ids, params, OFFLINE, prompt.cache_scope)
        bad_words = encode_bad_words(self.reply_format, params)
        rules = describe_rules(self.reply_format, prompt.token_ids, params, OFFLINE, bad_words)
        return OfflineRequest(prompt, params, make_mask_fn, rules, priority, arrival_time)

    def forced_tokens(self, rules: ReplyRules, params: SamplingParams) -> ForcedFnFactory | None:
        """Returns what holds each completion's reasoning to its budget, if it has one."""
        budget = params.thinking_token_budget
        if rules.reasoning is None or budget is None:
            return None
        vocabulary = vocabulary_of(self.reply_format.tokenizer)
        return partial(ThinkingBudget, rules.reasoning, budget, self._end_phrase, vocabulary)

    def add_request(self, request: OfflineRequest) -> RequestOutput:
        """Queues a request, and returns its output, which `step` updates in place."""
        request_id = str(next(self._request_counter))
        prompt = request.prompt
        params = request.params
        stats = self.core.add_request(
            request_id,
            prompt,
            params,
            request.make_mask_fn,
            bad_words=request.rules.bad_words,
            make_forced_fn=self.forced_tokens(request.rules, params),
            priority=request.priority,
        )
        stats.arrival_time = request.arrival_time
        output = self.output_processor.add_request(
            request_id, prompt.text, prompt.token_ids, params
        )
        output.metrics = stats
        return output

    def step(self) -> list[CompletionUpdate]:
        """Runs one step of the engine core, and returns what it has added to the completions."""
        processed = self.output_processor.process_outputs(self.core.step())
        for request_id, index in processed.to_abort:
            self.core.abort(request_id, index)
        if processed.failures:  # a call returns all of its outputs or none
            raise next(iter(processed.failures.values()))
        return processed.updates

    def run(
        self,
        requests: Sequence[OfflineRequest],
        on_update: Callable[[CompletionUpdate], None] | None = None,
    ) -> list[RequestOutput]:
        """Runs the requests until all have finished. Calls from other threads wait until then."""
        with self._lock, gc_threshold_raised():
            try:
                outputs = [self.add_request(request) for request in requests]
                while self.core.has_work:
                    for update in self.step():
                        if on_update:
                            on_update(update)
            except BaseException:  # Ctrl-C too
                self.output_processor.reset()
                self.core.reset()
                raise
        return outputs

    def reset_prefix_cache(self) -> None:
        """Empties the caches, once no call is running."""
        with self._lock:
            self.core.reset()

    def _make_cache_manager(self) -> KVCacheManager:
        memory = self.memory
        spec = memory.kv_cache_spec
        is_caching = self.setup.config.enable_prefix_caching
        if not memory.num_state_slots:
            return KVCacheManager(spec, memory.num_blocks, is_caching)
        policy = SnapshotPolicy(
            end_of_message_ids=self.validator.eos_token_ids,
            reasoning_start_id=self.reply_format.reasoning_start_id,
        )
        return HybridCacheManager(
            spec, memory.num_blocks, is_caching, memory.num_state_slots, policy
        )

    def _apply_limits(self) -> None:
        """Makes the prompt builder and the request checks for the current memory plan."""
        config = self.setup.config
        vocab_size = self.setup.model_config.vocab_size
        self.prompts = PromptBuilder(
            self.tokenizer,
            vocab_size=vocab_size,
            max_length=self.memory.max_model_len,
            cache_length=self.memory.cache_length,
            media=self.memory.media.allowed,
            allowed_local_media_path=config.allowed_local_media_path,
        )
        eos_token_ids = self.reply_format.eos_token_ids(self.generation.eos_token_ids)
        context_length = ContextLength(
            max_model_len=self.memory.max_model_len,
            cache_length=self.memory.cache_length,
            shrinks_to_cache=config.max_model_len is None,
        )
        self.validator = RequestValidator(
            vocab_size=vocab_size,
            eos_token_ids=frozenset(token for token in eos_token_ids if token < vocab_size),
            context_length=context_length,
            max_logprobs=config.max_logprobs,
            seed=config.seed,
            banned=self.generation.banned,
        )


def _reads_media(setup: ModelSetup) -> bool:
    """Returns whether replies can depend on media. With dummy weights, they mean nothing."""
    has_tower = setup.media.vision is not None or setup.media.audio is not None
    return has_tower and setup.config.load_format != "dummy"
