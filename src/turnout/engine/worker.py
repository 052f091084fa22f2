"""One rank's start-up, from the settings to a model runner. Every rank takes the same steps."""

import logging
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

import torch

from turnout.config.engine import EngineConfig
from turnout.dispatch import advice
from turnout.dispatch.hashing import digest, source_hash
from turnout.dispatch.layout import UnsupportedLayoutError
from turnout.distributed.devices import open_rank_device
from turnout.distributed.group import Group
from turnout.distributed.plan_sync import require_same
from turnout.distributed.rank_info import RankInfo
from turnout.distributed.tp_group import TPGroup
from turnout.engine.graphs import decode_graph_shapes, mixed_graph_shapes
from turnout.engine.kv_cache.recurrent_states import RecurrentStates
from turnout.engine.kv_cache.tensors import allocate_kv_caches
from turnout.engine.media_encoder import MediaEncoder
from turnout.engine.model_runner import ModelRunner
from turnout.engine.sampler import Sampler
from turnout.engine.sequence_states import SequenceStates
from turnout.engine.startup.loading import find_weights, load_weights, untie_if_trained
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.model_setup import GIB, Model, make_setup
from turnout.engine.startup.trial import run_trial
from turnout.layers.batch import LayerCache, PagedKV
from turnout.models.loader import sample_checkpoint
from turnout.ops.attention.op import ATTENTION
from turnout.ops.gated_delta.op import GATED_DELTA
from turnout.platforms.threads import usable_threads, using_threads
from turnout.progress import Progress, timed_phase

# Settings in which ranks may differ. Paths vary between machines, only rank 0 samples, and plans
# are compared by their choices.
_PER_RANK_SETTINGS = (
    "model",
    "download_dir",
    "hf_overrides",  # The model's config is compared, in which the keys' order does not count.
    "device",
    "allowed_local_media_path",
    "seed",
    "plan",
    "compilation_config",
)
logger = logging.getLogger(__name__)


class Worker:
    """Owns one device, and starts a model on it. Every rank has one, rank 0 included.

    Constructing it reads only the model's config, so a model that cannot fit is refused before its
    weights are downloaded. Steps go straight to the ModelRunner that `start` returns.
    """

    def __init__(
        self, config: EngineConfig, rank_info: RankInfo, on_failure: Callable[[str], None]
    ) -> None:
        """Connects the ranks, opens the device and plans its memory.

        `on_failure` gets the reason if the ranks end while no call is there to raise it.
        """
        is_parallel = rank_info.world_size > 1
        # A rank that starts the others finds bad settings first. Under torchrun the others already
        # run, and must be connected to hear of them.
        if rank_info.starts_workers:
            self.setup = make_setup(config, rank_info=rank_info)
        self.group = TPGroup(config, rank_info, on_failure) if is_parallel else Group()
        self._weight_files: list[Path] = []
        with self.group.working():
            if not rank_info.starts_workers:
                self.setup = make_setup(config, rank_info=rank_info)
            self.device = open_rank_device(rank_info, self.setup.plan.platform)
            if is_parallel:
                self._check_ranks_match()
            self._free_bytes = self._measure_memory()
            self.memory = plan_memory(self.setup, self._free_bytes)

    @property
    def free_bytes(self) -> int:
        """The memory that every rank had free on its device, before anything was loaded."""
        return self._free_bytes

    def start(self, progress: Progress) -> ModelRunner:
        """Plans the kernels, loads the model, allocates the KV cache and captures the graphs."""

        def report(phase: str, done: float) -> None:
            self.group.report_progress()
            progress(phase, done)

        with self.group.working():
            self.plan_kernels(report)
            try:
                return self.make_runner(report)
            finally:  # last, since the weights can change the plan; and it may explain a failure
                self._warn_about_plan()

    @torch.inference_mode()
    def make_runner(self, progress: Progress) -> ModelRunner:
        """Returns a new runner for the plan, with its own weights, KV cache and graphs."""
        # Loading for a GPU uses the host's threads too.
        with self.device.current(), using_threads(usable_threads()):
            model = self.load_model(progress)
            recurrent_states = self.init_recurrent_states()
            kv_caches = self.init_kv_cache(recurrent_states)
            runner = self.init_runner(model, kv_caches, recurrent_states)
            self.capture_graphs(runner, progress)
        return runner

    def plan_kernels(self, progress: Progress) -> None:
        """Fetches the weights' files, runs the trial, and settles the plan and the memory."""
        rank_info = self.group.rank_info
        # A machine's later ranks find the files and the verdicts that its first rank left.
        with self.group.one_rank_at_a_time():
            files = find_weights(self.setup)  # before any progress, as a download draws its own bar
            self.setup = untie_if_trained(self.setup.with_headers(files), files)
            self.memory = plan_memory(self.setup, self._free_bytes)
            read_ahead = files if rank_info.world_size == 1 else []  # a rank reads only its shards
            self.setup = run_trial(self.setup, progress, read_ahead, self._free_bytes)
        self._weight_files = files

        # The ranks may be on several machines, with copies that differ.
        if rank_info.under_torchrun:
            requirements = self.setup.requirements
            sample = sample_checkpoint(files, requirements.params, self.setup.model_config.family)
            specs = [use.spec for use in requirements.op_uses]
            hashes = {
                "the hash of a sample of the weights": sample,
                "the hash of the model's ops": digest(self.setup.model_config, specs),
            }
            require_same(self.group, hashes)
        self._fit_layouts()

        logger.info("memory: %s", self.memory.summary)
        for message in self.memory.warnings:
            logger.warning(message)

    def load_model(self, progress: Progress) -> Model:
        """Compiles the plan's kernels, and loads the weights.

        If a layout cannot represent the weights on any rank, every rank plans without that layout,
        and loads again.
        """
        # Compiling allocates example inputs, so it comes before the weights take the memory.
        with timed_phase("Compiling kernels", progress):
            self.setup.plan.compile(self.device)
        with timed_phase("Loading weights", progress) as report:
            model = self._try_loading(report)
            while model is None:
                self._fit_layouts()
                self.setup.plan.compile(self.device)
                model = self._try_loading(report)
        return model

    def init_recurrent_states(self) -> RecurrentStates | None:
        """Allocates the recurrent state, if the model has any."""
        setup = self.setup
        declared = setup.requirements.recurrent_states
        if not declared:
            return None
        shape = (1 + self.memory.max_num_seqs, setup.model_config.hidden_size)
        hidden_states = torch.empty(shape, dtype=setup.dtype, device=self.device.torch)
        return RecurrentStates(declared, self.memory.num_state_slots, hidden_states, self.device)

    def init_kv_cache(self, recurrent_states: RecurrentStates | None) -> list[LayerCache]:
        """Allocates the KV cache, and returns each layer's part of it or of the recurrent state."""
        requirements = self.setup.requirements
        memory = self.memory
        paged = allocate_kv_caches(
            memory.kv_cache_spec, requirements.paged_caches, memory.num_blocks, self.device
        )
        recurrent = list(recurrent_states.layers) if recurrent_states else []
        return [
            paged.pop(0) if isinstance(declared, PagedKV) else recurrent.pop(0)
            for declared in requirements.caches
        ]

    def init_runner(
        self, model: Model, kv_caches: list[LayerCache], recurrent_states: RecurrentStates | None
    ) -> ModelRunner:
        """Returns a runner, with the state, the sampler and the media encoder that it needs."""
        model_config = self.setup.model_config
        memory = self.memory
        device = self.device
        states = SequenceStates(
            memory.kv_cache_spec,
            memory.max_num_seqs,
            memory.cache_length,
            device.torch,
            has_recurrent_state=recurrent_states is not None,
        )
        sampler = Sampler(
            model.decoder.lm_head,
            model.sampling_ops,
            device,
            memory.max_num_seqs,
            model_config.vocab_size,
        )
        media_encoder = None
        if model.towers:
            media_encoder = MediaEncoder(
                model.towers,
                device,
                memory.media.max_batch_tokens,
                memory.media.max_cached_tokens,
                model_config.hidden_size,
                self.setup.dtype,
            )
        num_mrope_axes = len(model_config.rope.sections)
        return ModelRunner(
            device,
            model.decoder,
            kv_caches,
            recurrent_states,
            states,
            sampler,
            media_encoder,
            num_mrope_axes,
        )

    def capture_graphs(self, runner: ModelRunner, progress: Progress) -> None:
        """Captures the graphs, unless the settings, a kernel or the collectives rule them out."""
        plan = self.setup.plan
        if not self.setup.wants_graphs or plan.uncapturable or not self.group.capturable:
            return

        # The prefill of attention or Gated DeltaNet may not be capturable, at some token counts.
        uncapturable_counts = [
            choice.tokens
            for choice in plan.choices
            if choice.kernel.op in (ATTENTION, GATED_DELTA) and not choice.kernel.capturable
        ]
        max_num_seqs = self.memory.max_num_seqs
        max_num_batched_tokens = self.memory.kv_cache_spec.max_num_batched_tokens
        shapes = decode_graph_shapes(max_num_seqs, plan.platform)
        for shape in mixed_graph_shapes(max_num_batched_tokens, max_num_seqs, plan.platform):
            if not any(shape.num_tokens in counts for counts in uncapturable_counts):
                shapes.append(shape)

        self.group.register_graphs(runner)
        with timed_phase("Capturing graphs", progress) as report:
            runner.capture_graphs(shapes, report)

    def _try_loading(self, progress: Callable[[float], None]) -> Model | None:
        """Returns the loaded model, or None if any rank has had to drop a layout from its plan."""
        model = None
        problem = None
        try:
            model = load_weights(self.setup, self._weight_files, self.device, self.group, progress)
        except UnsupportedLayoutError as error:
            self.setup = self.setup.without_layout(error.layout, error.reason)
            problem = str(error)
        problems = [reported for reported in self.group.all_gather_object(problem) if reported]
        if problems:
            logger.warning("loading again for a slower kernel: %s", problems[0])
            return None
        return model

    def _check_ranks_match(self) -> None:
        """Raises an error if the ranks differ in their settings, their code or their model."""
        setup = self.setup
        values = {
            field.name: getattr(setup.config, field.name)
            for field in fields(setup.config)
            if field.name not in _PER_RANK_SETTINGS
        }
        values |= {
            "the hash of Turnout's source": source_hash(Path(__file__).parents[1]),
            "PyTorch's version": torch.__version__.partition("+")[0],
            "the kind of device": setup.plan.platform.kind,
            "the precision": (setup.dtype, setup.requirements.weight_dtype),
            # The weights can untie the head, and some ranks may not have downloaded them yet.
            "the hash of the model's config": digest(
                replace(setup.model_config, tie_word_embeddings=False)
            ),
        }
        require_same(self.group, values)

    def _measure_memory(self) -> int:
        """Returns the least free memory of any rank, and gives the platform their least total.

        All ranks then get the same limits.
        """
        platform = self.setup.plan.platform
        with self.device.current():
            ranks_on_device = self.group.connect(self.device)
            free_bytes = self.device.free_memory() // ranks_on_device
        total_bytes = platform.memory
        if platform.kind != "cpu":  # a CPU's memory is already divided among its ranks
            total_bytes //= ranks_on_device

        all_ranks = self.group.all_gather_object((free_bytes, total_bytes))
        platform = replace(platform, memory=min(total for _, total in all_ranks))
        self.setup = replace(self.setup, plan=replace(self.setup.plan, platform=platform))
        return int(min(free for free, _ in all_ranks))

    def _fit_layouts(self) -> None:
        """Syncs the plan across the ranks, and drops the layouts whose padding does not fit.

        Only the trial can tell whether a layout that pads the weights will win.
        """
        self.setup = self.setup.synced(self.group, self.device)
        while self.setup.padding:
            padding = self.setup.padding
            try:
                self.memory = plan_memory(self.setup, self._free_bytes, sum(padding.values()))
                return
            except ValueError:
                layout = max(padding, key=lambda layout: padding[layout])
            size = f"{padding[layout] / GIB:.2f} GiB"
            reason = f"pads the weights by {size}, for which there is no room"
            logger.warning("using a slower kernel: the %s layout %s", layout.name, reason)
            self.setup = self.setup.without_layout(layout, reason).synced(self.group, self.device)

    def _warn_about_plan(self) -> None:
        plan = self.setup.plan
        for message in (advice.warning(plan, self.setup.wants_graphs), plan.hint):
            if message:
                logger.warning(message)
