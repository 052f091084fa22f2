"""All that follows from a model's config alone: its dtype, its weights' shapes and its plan."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from turnout.checkpoint.files import ModelFiles
from turnout.config.allowed_media import AllowedMedia, allowed_media
from turnout.config.engine import FP8_CACHE_DTYPES, EngineConfig
from turnout.config.model import ModelConfig
from turnout.config.vllm_switches import Switch, read_switches
from turnout.dispatch import advice
from turnout.dispatch.candidates import MaxBatch
from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Function
from turnout.dispatch.overrides import Overrides, read_overrides
from turnout.dispatch.plan import Plan, make_plan
from turnout.dispatch.plan_file import pin, plan_as_json, value_as_json
from turnout.distributed.devices import count_local_devices, detect_rank_platform
from turnout.distributed.group import Group
from turnout.distributed.plan_sync import sync_plan
from turnout.distributed.rank_info import RankInfo
from turnout.engine.kv_cache.recurrent_states import state_slot_bytes
from turnout.engine.media_encoder import Towers
from turnout.engine.sampler import build_sampling_ops, prompt_logprobs_batch_size
from turnout.engine.startup.activation_groups import takes_fp8_groups
from turnout.engine.startup.precision import Precision, choose_precision
from turnout.engine.startup.quantization import find_quantization
from turnout.engine.startup.weight_formats import formats_as_json
from turnout.errors import Problems
from turnout.layers.builder import Builder
from turnout.layers.quantization.model import ModelQuantization, check_quantization_name
from turnout.layers.sharding import TPInfo, valid_tp_sizes
from turnout.layers.stored import Headers
from turnout.models.audio import AudioTower
from turnout.models.decoder import Decoder
from turnout.models.hf_config import apply_hf_overrides, read_model_config
from turnout.models.loader import read_headers
from turnout.models.vision import VisionTower
from turnout.multimodal.items import Tower
from turnout.ops.attention.cache import FP8
from turnout.ops.catalog import installed_catalog
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform
from turnout.validation import listed

GIB = 1 << 30


class Model(NamedTuple):
    """Everything that asks a Builder for an op or a weight."""

    decoder: Decoder
    sampling_ops: dict[torch.dtype, Function]
    towers: Towers


@dataclass(frozen=True)
class ModelSetup:
    """One rank's model, described before any weight is loaded, and the plan of its kernels."""

    config: EngineConfig
    files: ModelFiles
    model_config: ModelConfig
    media: AllowedMedia
    requirements: Builder  # the model's ops and weights, listed on the meta device
    switches: list[Switch]
    overrides: Overrides
    plan: Plan

    @property
    def dtype(self) -> torch.dtype:
        return self.requirements.dtype

    @property
    def wants_graphs(self) -> bool:
        return self.plan.platform.graphs and not self.config.enforce_eager

    @property
    def padding(self) -> dict[Layout, int]:
        """The bytes that each of the plan's layouts adds to the weights, if it adds any."""
        added: Counter[Layout] = Counter()
        for layer in self.requirements.repackable:
            layout = self.plan.layout(layer.op, layer.spec)
            if layout:
                added[layout] += layout.extra_bytes(layer.spec)
        return {layout: num_bytes for layout, num_bytes in added.items() if num_bytes > 0}

    def without_layout(self, layout: Layout, reason: str) -> "ModelSetup":
        """Returns the setup planned again, with no kernel that reads this layout."""
        return replace(self, plan=self.plan.without(layout, reason))

    def with_untied_head(self) -> "ModelSetup":
        """Returns the setup with an LM head of its own, which takes more memory."""
        model = replace(self.model_config, tie_word_embeddings=False)
        return self._rebuilt(model, self.requirements.quantization, self.requirements.headers)

    def with_headers(self, weight_files: Collection[Path]) -> "ModelSetup":
        """Returns the setup in which the tensors decide the layers' formats and experts' layout.

        Until then the config predicts them. The plan is made again if the prediction was wrong, so
        this comes before the trial.
        """
        is_settled = self.requirements.headers is not None or not _needs_headers(self.model_config)
        if is_settled or not weight_files:
            return self
        headers = read_headers(weight_files, self.model_config.family)
        model, quantization = find_quantization(self.config, self.model_config, headers)
        return self._rebuilt(model, quantization, headers)

    def _rebuilt(
        self, model: ModelConfig, quantization: ModelQuantization | None, headers: Headers | None
    ) -> "ModelSetup":
        """Returns the setup for another model, which is planned again if it has other ops."""
        cache_dtype = _kv_cache_dtype(self.config.kv_cache_dtype, model, self.dtype)
        requirements = self.requirements.fresh(
            quantization=quantization, headers=headers, kv_cache_dtype=cache_dtype
        )
        build_model(requirements, model, self.media)
        plan = self.plan
        if requirements.op_uses != self.requirements.op_uses or self.config.plan is not None:
            plan = _make_plan(self.config, requirements, plan.platform, self.overrides)
        return replace(self, model_config=model, requirements=requirements, plan=plan)

    def synced(self, group: Group, device: Device) -> "ModelSetup":
        """Returns the setup with a plan whose kernels every rank can run, and has loaded."""
        with device.current():
            return replace(self, plan=sync_plan(self.plan, group, device))


def make_setup(
    config: EngineConfig, platform: Platform | None = None, rank_info: RankInfo | None = None
) -> ModelSetup:
    """Reads a model's config, and plans its kernels by their declarations or by the plan file.

    `run_trial` then decides the plan by measurement. With no `rank_info` the setup is rank 0's,
    whether or not there are devices for the other ranks.
    """
    catalog = installed_catalog()
    rank = rank_info or RankInfo.driver(config.tensor_parallel_size)
    problems = Problems()
    with problems.collecting():
        platform = platform or detect_rank_platform(rank, config.device, catalog.libraries)
    with problems.collecting():
        switches = read_switches(config.compilation_config, config.quantization_config)
        overrides = read_overrides(config.kernels, catalog, switches)
    if config.quantization:
        with problems.collecting():
            check_quantization_name(config.quantization)
    problems.raise_if_any()
    assert platform is not None

    files = ModelFiles.find(config.model, config.revision, config.download_dir)
    files = apply_hf_overrides(files, config.hf_overrides)
    model = read_model_config(files)
    if config.disable_sliding_window and any(layer.window for layer in model.layers):
        raise ValueError(f"disable_sliding_window is not supported: {config.model} uses its window")
    headers = _read_local_headers(config, model, files)
    model, quantization = find_quantization(config, model, headers)
    media = allowed_media(config, model)
    tp = TPInfo(rank.rank, rank.world_size)
    requirements = _list_requirements(
        config, model, quantization, headers, media, platform, tp, overrides
    )
    if rank_info and rank_info.world_size > 1:
        _check_enough_devices(config, model, rank_info, platform)

    # A plan file is for the layers' real formats. If an engine has yet to download them, it is
    # pinned by `with_headers`.
    needs_headers = model.quantization is not None and config.load_format != "dummy"
    defers_plan_file = rank_info is not None and needs_headers and headers is None
    plan_config = replace(config, plan=None) if defers_plan_file else config
    plan = _make_plan(plan_config, requirements, platform, overrides)
    return ModelSetup(config, files, model, media, requirements, switches, overrides, plan)


def build_model(builder: Builder, config: ModelConfig, media: AllowedMedia) -> Model:
    """Constructs the decoder, the sampling ops and the towers of the media that are allowed."""
    decoder = Decoder(builder, config)
    sampling_ops = build_sampling_ops(builder, config.vocab_size)
    towers: dict[Tower, VisionTower | AudioTower] = {}
    if media.vision:
        towers["vision"] = VisionTower(builder, media.vision, config.hidden_size)
    if media.audio:
        towers["audio"] = AudioTower(builder, media.audio, config.hidden_size)
    return Model(decoder, sampling_ops, towers)


def default_batch(platform: Platform) -> MaxBatch:
    """Returns max_num_batched_tokens and max_num_seqs, where memory allows and none are set."""
    if platform.kind == "cpu":
        return MaxBatch(tokens=1024, sequences=64)
    return MaxBatch(
        tokens=8192 if platform.memory > 39 * GIB else 2048,
        sequences=256 if platform.memory > 20 * GIB else 128,
    )


def setup_as_json(setup: ModelSetup) -> dict[str, Any]:
    """Returns what `turnout explain --json` prints, and the server gives at /plan."""
    requirements = setup.requirements
    model = {
        "name": setup.config.model,
        "architecture": setup.model_config.architecture,
        "hf_overrides": setup.config.hf_overrides,
        "dtype": value_as_json(requirements.dtype),
        "weight_dtype": value_as_json(requirements.weight_dtype or requirements.dtype),
        "quantization": requirements.quantization and requirements.quantization.name,
        "kv_cache_dtype": value_as_json(requirements.kv_cache_dtype or requirements.dtype),
        "formats": formats_as_json(requirements),
        "weight_bytes": requirements.weight_bytes + sum(setup.padding.values()),
        "recurrent_state_bytes": state_slot_bytes(requirements.recurrent_states),
        "tensor_parallel_size": requirements.tp.size,
    }
    switches = [
        {"name": switch.name, "value": switch.value, "effect": switch.effect}
        for switch in setup.switches
    ]
    return {
        "model": model,
        **plan_as_json(setup.plan),
        "switches": switches,
        "warning": advice.warning(setup.plan, setup.wants_graphs),
        "hint": setup.plan.hint,
    }


def _needs_headers(model: ModelConfig) -> bool:
    """Returns whether the config leaves open which tensors the checkpoint has."""
    return model.quantization is not None or model.experts is not None


def _read_local_headers(
    config: EngineConfig, model: ModelConfig, files: ModelFiles
) -> Headers | None:
    """Returns the tensors' headers, if they are needed and on disk. It downloads nothing."""
    if _needs_headers(model) and config.load_format != "dummy":
        with suppress(ValueError):  # Loading reports a file that cannot be read.
            return read_headers(files.local_weights(), model.family) or None
    return None


def _make_plan(
    config: EngineConfig, requirements: Builder, platform: Platform, overrides: Overrides
) -> Plan:
    """Plans a model's kernels by their declarations, or by the plan file."""
    max_batch = _max_planned_batch(config, platform)
    plan = make_plan(requirements.op_uses, platform, installed_catalog(), overrides, max_batch)
    if config.plan is None:
        return plan
    return pin(plan, Path(config.plan), requirements.tp.size)


def _list_requirements(
    config: EngineConfig,
    model: ModelConfig,
    quantization: ModelQuantization | None,
    headers: Headers | None,
    media: AllowedMedia,
    platform: Platform,
    tp: TPInfo,
    overrides: Overrides,
) -> Builder:
    """Chooses the precision, and builds the model on the meta device to list what it needs."""

    def build(precision: Precision) -> Builder:
        fp8_groups = False
        if quantization is not None and "fp8" in precision.activation_types:
            fp8_groups = takes_fp8_groups(precision.dtype, platform, overrides, config.plan)
        builder = Builder(
            precision.dtype,
            config.block_size,
            tp=tp,
            weight_dtype=precision.weight_dtype,
            kv_cache_dtype=_kv_cache_dtype(config.kv_cache_dtype, model, precision.dtype),
            use_stored_kv_scales=config.kv_cache_dtype != "fp8_per_token_head",
            quantization=quantization,
            headers=headers,
            activation_types=precision.activation_types,
            takes_fp8_groups=fp8_groups,
        )
        build_model(builder, model, media)
        return builder

    precision = choose_precision(config.dtype, platform, model)
    builder = build(precision)
    defaults_to_float32 = config.dtype == "auto" and precision == Precision(torch.float32)
    if defaults_to_float32 and builder.weight_bytes > platform.memory / 2:
        return build(Precision(torch.float32, weight_dtype=torch.bfloat16))
    return builder


def _kv_cache_dtype(setting: str, model: ModelConfig, dtype: torch.dtype) -> torch.dtype | None:
    """Returns the dtype of a quantized KV cache, or None for one in the activations' dtype."""
    if setting in FP8_CACHE_DTYPES or (setting == "auto" and model.fp8_kv_cache):
        return FP8
    dtype_name = value_as_json(dtype)
    if setting not in ("auto", dtype_name):
        raise ValueError(
            f"kv_cache_dtype is {setting}, but the model runs in {dtype_name}: "
            f"it must be auto, fp8 or {dtype_name}"
        )
    return None


def _check_enough_devices(
    config: EngineConfig, model: ModelConfig, rank_info: RankInfo, platform: Platform
) -> None:
    num_devices = count_local_devices(rank_info, config.device, platform)
    if num_devices >= rank_info.local_world_size:
        return
    sizes = listed((size for size in valid_tp_sizes(model) if size <= num_devices), "or")
    raise ValueError(
        f"tensor_parallel_size puts {rank_info.local_world_size} ranks on this machine, which has "
        f"devices for {num_devices}: alone, it can run a size of {sizes}. For a slow test, device "
        f"{platform.backend}:0 lets ranks share one"
    )


def _max_planned_batch(config: EngineConfig, platform: Platform) -> MaxBatch:
    """Returns the largest batch to plan for.

    It is never less than the default one, so that engines with lower limits share its verdicts.
    """
    default = default_batch(platform)
    num_tokens = max(config.max_num_batched_tokens or 0, default.tokens)
    num_seqs = max(config.max_num_seqs or 0, default.sequences)
    return MaxBatch(num_tokens, max(num_seqs, prompt_logprobs_batch_size(num_seqs)))
