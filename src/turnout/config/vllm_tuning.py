"""vLLM's settings that only tune its internals, such as its backends, graph sizes and fusions.

Turnout decides these things by itself. It accepts each setting, and names those that were given in
one line of the log. A setting that can change a reply by more than rounding, or that protects or
limits something, does not belong here.
"""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turnout import validation
from turnout.config.settings import Setting, SettingField
from turnout.errors import InputError

# Loaders that read the same safetensors files in another way.
OTHER_LOADERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")
MAX_OPTIMIZATION_LEVEL = 3

_KERNELS = dict(
    attention_backend=str,
    attention_config=Mapping,
    enable_flashinfer_autotune=bool,
    enable_hc_sp=bool,
    gdn_prefill_backend=str,
    guided_decoding_backend=str,
    ir_op_priority=Mapping,
    jit_monitor_mode=str,
    jit_monitor_verbose=bool,
    kda_decode_backend=str,
    kda_prefill_backend=str,
    kernel_config=Mapping,
    linear_backend=str,
    mamba_backend=str,
    mamba_prefill_backend=str,
    mamba_ssu_algorithm=str,
    moe_backend=str,
    monokernel=bool,
    replayssm_buffer_len=int,
    sparse_indexer_topk_backend=str,
    structured_outputs_config=Mapping,
    use_replayssm=bool,
)
_GRAPHS = dict(
    cudagraph_capture_sizes=Sequence,
    max_cudagraph_capture_size=int,
    optimization_level=int,
    performance_mode=str,
)
_SCHEDULER = dict(
    async_scheduling_depth=int,
    cache_aware_admission_threshold=float,
    cache_aware_admission_window=int,
    dbo_decode_token_threshold=int,
    dbo_prefill_token_threshold=int,
    dbo_schedule=str,
    disable_chunked_mm_input=bool,
    enable_chunked_prefill=bool,
    enable_dbo=bool,
    enable_prefill_hold=bool,
    long_prefill_token_threshold=int,
    long_prefill_token_threshold_adaptive=bool,
    prefill_hold_max_wait=float,
    prefill_hold_ttft_weight=float,
    prefill_schedule_interval=int,
    scheduler_reserve_full_isl=bool,
    stream_interval=int,
    ubatch_size=int,
    watermark=float,  # of free KV-cache blocks; text is watermarked by `watermark_config`
)
_CACHES = dict(
    disable_hybrid_kv_cache_manager=bool,
    enable_cumem_allocator=bool,
    enable_extensible_kv_cache=bool,
    enable_mamba_shared_prefix_checkpoint=bool,
    mamba_block_size=int,
    prefix_cache_retention_interval=int,
    prefix_caching_hash_algo=str,  # Turnout's is SHA-256, the strongest of vLLM's.
    prefix_match_unit=int,
    swa_bounded_replay=bool,
    swap_space=float,
)
_MEDIA = dict(
    encoder_cache_size=int,
    mm_device_do_normalize=bool,
    mm_encoder_attn_backend=str,
    mm_encoder_tp_mode=str,
    mm_ipc_gpu_memory_gb=float,
    mm_processor_cache_gb=float,
    mm_processor_cache_type=str,
    mm_processor_device=str,
    mm_shm_cache_buffer_name=str,
    mm_shm_cache_max_object_size_mb=int,
    mm_tensor_ipc=str,
    skip_mm_profiling=bool,
)
_LOADING = dict(
    max_parallel_loading_workers=int,
    model_loader_extra_config=Mapping,
    release_weight_page_cache=bool,
    safetensors_load_strategy=str,
    safetensors_prefetch_block_size=int,
    safetensors_prefetch_num_threads=int,
    shuffle_safetensors_files=bool,
    use_tqdm_on_load=bool,
)
_PROCESSES = dict(
    all2all_backend=str,
    dcp_comm_backend=str,
    disable_custom_all_reduce=bool,
    disable_nccl_for_dp_synchronization=bool,
    enable_batch_sharded_sampling=bool,
    enable_shm_tensor_arena=bool,
    numa_bind=bool,
    renderer_num_workers=int,
)
_ALIASES = {"attention_config": ("-ac",), "api_server_count": ("-asc",)}

logger = logging.getLogger(__name__)


def _declare(types: Mapping[str, type]) -> list[SettingField]:
    """Returns a setting with a hidden flag for each name."""
    return [
        SettingField(
            name=name,
            type=value_type,
            optional=True,
            default=None,
            setting=Setting(aliases=_ALIASES.get(name, ())),
        )
        for name, value_type in types.items()
    ]


ENGINE_TUNING = _declare(
    {**_KERNELS, **_GRAPHS, **_SCHEDULER, **_CACHES, **_MEDIA, **_LOADING, **_PROCESSES}
)
SERVER_TUNING = _declare(dict(api_server_count=int, enable_flash_late_interaction=bool))
_NAMES = frozenset(field.name for field in ENGINE_TUNING + SERVER_TUNING)


def check_tuning(name: str, value: Any) -> None:
    """Raises InputError for a value that vLLM lacks too, or that does more than tune."""
    if name == "optimization_level":
        validation.integer(name, value, low=0, high=MAX_OPTIMIZATION_LEVEL)
    elif name == "api_server_count":  # With none, vLLM would open no port.
        validation.integer(name, value, low=1)
    elif name == "mm_encoder_tp_mode":
        validation.one_of(name, value, ("weights", "data"))
    elif name == "attention_config":
        for key in ("use_non_causal", "use_prefill_query_quantization"):
            if validation.mapping(name, value).get(key):
                raise InputError(f"{name}.{key} is not supported")
    elif name == "structured_outputs_config":
        for key, option in validation.mapping(name, value).items():
            if option and key not in ("backend", "reasoning_parser"):
                raise InputError(f"{name}.{key} is not supported")


def find_tuning(arguments: Mapping[str, Any]) -> list[str]:
    """Returns the names of the checked settings, and of keys in them, that only tune vLLM."""
    names = [name for name, value in arguments.items() if name in _NAMES and value is not None]
    if arguments.get("load_format") in OTHER_LOADERS:
        names.append("load_format")
    compilation_config = arguments.get("compilation_config")
    if isinstance(compilation_config, str):
        compilation_config = json.loads(compilation_config)
    if isinstance(compilation_config, Mapping):
        names += [f"compilation_config.{key}" for key in compilation_config if key != "custom_ops"]
    elif isinstance(compilation_config, int):
        names.append("compilation_config")
    return names


def log_tuning(names: Iterable[str]) -> None:
    """Logs the one line that names these settings, if there are any."""
    listed = ", ".join(names)
    if listed:
        logger.warning("these only tune vLLM's internals, and have no effect here: %s", listed)
