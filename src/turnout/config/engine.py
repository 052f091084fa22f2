"""The engine's settings, under vLLM's names."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from turnout.config import checks
from turnout.config.media import MediaOptions, read_counts, read_io_options

DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "float32": "float32",
    "half": "float16",
    "float": "float32",
}
LOAD_FORMATS = ("auto", "safetensors", "dummy")

# vLLM settings that are accepted where the value asks for what Turnout does anyway.
_WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    "pipeline_parallel_size": (1,),
    "data_parallel_size": (1,),
    "distributed_executor_backend": ("mp", "uni"),
    "disable_custom_all_reduce": (True, False),  # the sums are always torch.distributed's
    "enable_expert_parallel": (False,),
    "mm_encoder_tp_mode": ("weights", "data"),  # the results are the same
    "mm_processor_cache_gb": (0,),
    "kv_cache_dtype": ("auto",),
    "tokenizer_mode": ("auto",),
    "enable_chunked_prefill": (True,),
    "runner": ("auto", "generate"),
    "generation_config": ("auto",),
    "cpu_offload_gb": (0,),
    "hf_overrides": ({},),
    "trust_remote_code": (True, False),  # a checkpoint's code is never run
    "disable_log_stats": (True, False),
}
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """A setting of None is chosen from the model and the device."""

    model: str
    revision: str | None = None
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None  # the checkpoint decides; this only checks it
    device: str = "auto"
    tensor_parallel_size: int = 1
    distributed_timeout_seconds: float = 60.0
    kernels: str | None = None
    trial: bool = True
    plan: str | None = None  # a file
    compilation_config: object = None  # vLLM's; config/switches.py reads it
    seed: int = 0
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_logprobs: int = 20
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    block_size: int = 16
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    async_scheduling: bool | None = None
    limit_mm_per_prompt: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    media_io_kwargs: Mapping[str, Any] = field(default_factory=dict)
    allowed_local_media_path: str | None = None

    @classmethod
    def from_arguments(cls, model: str | os.PathLike[str], **arguments: Any) -> "EngineConfig":
        """Read the arguments of `LLM`. Each is honoured or refused by name, and None means the default."""
        known = [each.name for each in fields(cls)]
        own = (model, str(model).rstrip("/"), f"{str(model).rstrip('/')}/")
        checks.without_effect(arguments, {**_WITHOUT_EFFECT, "tokenizer": own}, known)
        given = {name: value for name, value in {**arguments, "model": model}.items() if name in known}
        plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
        plain |= {name: dict(value) for name, value in plain.items() if isinstance(value, Mapping)}  # which pickles
        if "dtype" in plain and plain["dtype"] is not None:
            plain["dtype"] = str(plain["dtype"]).removeprefix("torch.")
        if plain.get("device") is not None:
            plain["device"] = str(plain["device"])
        config = cls(**{name: value for name, value in plain.items() if value is not None or name == "model"})
        if config.tensor_parallel_size > 1 and arguments.get("mm_encoder_tp_mode") == "data":
            logger.warning("mm_encoder_tp_mode has no effect: the towers are split by their weights")
        return config

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise ValueError(f"model must be a folder or a name on the Hugging Face Hub, not {self.model!r}")
        for name in ("revision", "kernels", "plan", "allowed_local_media_path"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {getattr(self, name)!r}")
        checks.one_of("load_format", self.load_format, LOAD_FORMATS)
        if self.quantization is not None:
            checks.one_of("quantization", self.quantization, ["mxfp4"])
        checks.one_of("dtype", self.dtype, DTYPES)
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1)
        checks.integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        checks.number("distributed_timeout_seconds", self.distributed_timeout_seconds, 2)
        checks.integer("seed", self.seed)
        checks.integer("max_logprobs", self.max_logprobs, 0)
        if self.gpu_memory_utilization is not None:
            checks.positive("gpu_memory_utilization", self.gpu_memory_utilization, 1)
        if checks.integer("block_size", self.block_size, 1, 256).bit_count() != 1:
            raise ValueError(f"block_size must be a power of two, not {self.block_size}")
        checks.boolean("enable_prefix_caching", self.enable_prefix_caching)
        checks.boolean("trial", self.trial)
        checks.boolean("enforce_eager", self.enforce_eager)
        if self.async_scheduling is not None:
            checks.boolean("async_scheduling", self.async_scheduling)
        read_counts(self.limit_mm_per_prompt)
        read_io_options(self.media_io_kwargs)
        if len(self.media_options.fps or ()) > 1:
            raise ValueError("the engine's mm_processor_kwargs must have one fps for all videos")

    @property
    def media_counts(self) -> dict[str, int]:
        return read_counts(self.limit_mm_per_prompt)

    @property
    def media_options(self) -> MediaOptions:
        return MediaOptions.read(self.mm_processor_kwargs)

    @property
    def file_options(self) -> MediaOptions:
        return read_io_options(self.media_io_kwargs)
