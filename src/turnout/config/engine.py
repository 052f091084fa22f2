"""The engine's settings, under vLLM's names.

Each field of `EngineConfig` is an argument of `LLM`, a field of `EngineArgs` and a command-line
flag. To add a setting, add a field here.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from turnout.config.generation import check_generation_overrides
from turnout.config.media import MEDIA_KINDS, MediaOptions, read_counts, read_io_options
from turnout.config.reasoning import check_reasoning_config
from turnout.config.settings import build_with_valid, check_settings, setting
from turnout.config.vllm_compat import check_arguments, no_effect_engine_settings
from turnout.config.vllm_switches import read_config_switches
from turnout.config.vllm_tuning import ENGINE_TUNING, OTHER_LOADERS, check_tuning
from turnout.config.vllm_variables import check_engine_variables
from turnout.errors import InputError, Problems

# The names that a user or a config.json may give, each with the one that Turnout uses.
DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "float32": "float32",
    "half": "float16",
    "float": "float32",
}
FP8_CACHE_DTYPES = ("fp8", "fp8_e4m3", "fp8_per_token_head")
KV_CACHE_DTYPES = ("auto", *FP8_CACHE_DTYPES, "bfloat16", "float16", "float32")
LOAD_FORMATS = ("auto", "safetensors", "dummy", *OTHER_LOADERS)
MODEL_HELP = "a folder, or a name on the Hugging Face Hub"

# Headings in --help.
MODEL = "model"
DEVICE = "device"
PARALLEL = "tensor parallelism"
KERNELS = "kernels"
ENGINE = "engine (limits that are not set fit the model and the memory)"
MEDIA = "images, video and audio"


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The checked settings of one engine. For None, the engine chooses by model and device."""

    model: str = setting(help=MODEL_HELP, group=MODEL)
    revision: str | None = setting(None, "a branch, tag or commit on the Hub", group=MODEL)
    download_dir: str | None = setting(
        None, "the cache of downloads (default: the Hub client's)", group=MODEL, metavar="FOLDER"
    )
    load_format: str = setting(
        "auto",
        "dummy makes random weights, for benchmarks",
        group=MODEL,
        choices=LOAD_FORMATS,
        metavar="FORMAT",
    )
    hf_overrides: Mapping[str, Any] = setting(
        {}, "keys that replace those of config.json, such as rope_parameters for YaRN", group=MODEL
    )
    # It is accepted for a model that has no window to disable.
    disable_sliding_window: bool = setting(False)
    quantization: str | None = setting(
        None,
        "convert a 16-bit checkpoint as it loads: fp8, fp8_per_tensor, fp8_per_channel, "
        "fp8_per_block or int8 (a quantized checkpoint needs no flag)",
        group=MODEL,
        metavar="METHOD",
        aliases=("-q",),
    )
    # Only one value is supported, which `config/vllm_switches.py` translates.
    quantization_config: Mapping[str, Any] = setting({})
    generation_config: str = setting(
        "auto",
        "vllm sets aside the sampling that the model recommends",
        group=MODEL,
        choices=("auto", "vllm"),
    )
    override_generation_config: Mapping[str, Any] = setting(
        {}, 'such as {"temperature": 0.5}', group=MODEL
    )
    reasoning_config: Mapping[str, Any] = setting(
        {},
        'how a thinking_token_budget ends the reasoning: {"reasoning_end_str": "Enough.</think>"}',
        group=MODEL,
    )

    device: str = setting("auto", "cpu, cuda, xpu, npu, or one such as cuda:1", group=DEVICE)
    dtype: str = setting(
        "auto", "bfloat16, float16 or float32", group=DEVICE, choices=DTYPES, metavar="DTYPE"
    )
    kernels: str | None = setting(
        None,
        "override the plan: rope=triton, -triton, -rope.triton or reference",
        group=DEVICE,
        metavar="LIST",
    )

    tensor_parallel_size: int = setting(
        1,
        "split the model over N processes and devices",
        group=PARALLEL,
        minimum=1,
        aliases=("-tp",),
    )
    distributed_timeout_seconds: float = setting(
        60.0,
        "a rank that hangs for this long ends them all",
        group=PARALLEL,
        minimum=2,
        metavar="SECONDS",
    )

    trial: bool = setting(
        True, "check and time kernels on a first start; otherwise go by priority", group=KERNELS
    )
    plan: str | None = setting(
        None,
        "use the kernels that `explain --save` wrote; they are checked, not timed",
        group=KERNELS,
        metavar="FILE",
    )
    compilation_config: object = setting(
        None, 'as in vLLM, such as {"custom_ops": ["none"]}', group=KERNELS, aliases=("-cc", "-O")
    )

    seed: int = setting(0, "seeds the requests that have no seed of their own", group=ENGINE)
    max_model_len: int | None = setting(
        None, "tokens of prompt and reply together, such as 32K", group=ENGINE, minimum=1, auto=True
    )
    max_num_seqs: int | None = setting(None, "sequences in one step", group=ENGINE, minimum=1)
    max_num_batched_tokens: int | None = setting(
        None, "tokens in one step; a longer prompt takes several", group=ENGINE, minimum=1
    )
    max_logprobs: int = setting(
        20, "the likeliest tokens that a request may ask for", group=ENGINE, minimum=0
    )
    gpu_memory_utilization: float | None = setting(
        None,
        "the share of the device's memory to use (default: 0.9, or more if the model needs it)",
        group=ENGINE,
        positive=True,
        maximum=1,
        metavar="SHARE",
        aliases=("--device-memory-utilization",),
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        "the KV cache's size with any recurrent state, in place of a share",
        group=ENGINE,
        minimum=1,
    )
    kv_cache_dtype: str = setting(
        "auto",
        "fp8 halves the KV cache; auto is dtype, or fp8 if the checkpoint asks for that",
        group=ENGINE,
        choices=KV_CACHE_DTYPES,
        metavar="DTYPE",
    )
    block_size: int = setting(
        16, "tokens in a block of the KV cache", group=ENGINE, minimum=1, maximum=256
    )
    enable_prefix_caching: bool = setting(
        True, "reuse the KV cache of a prompt's start", group=ENGINE
    )
    scheduling_policy: str = setting(
        "auto",
        "fcfs ignores the priority of requests; auto honours it, but not below 0 on a server with "
        "several API keys",
        group=ENGINE,
        choices=("auto", "priority", "fcfs"),
    )
    enforce_eager: bool = setting(False, "do not capture graphs", group=ENGINE)
    async_scheduling: bool | None = setting(
        None, "prepare each step while the last one runs (default: on a GPU)", group=ENGINE
    )

    language_model_only: bool = setting(
        False, "take only text, and leave out the vision and audio encoders", group=MEDIA
    )
    limit_mm_per_prompt: Mapping[str, Any] = setting(
        {}, 'such as {"image": 4, "video": 1, "audio": 0}', group=MEDIA
    )
    mm_processor_kwargs: Mapping[str, Any] = setting(
        {}, 'such as {"max_pixels": 1048576, "fps": 1}', group=MEDIA
    )
    media_io_kwargs: Mapping[str, Any] = setting(
        {}, 'such as {"video": {"num_frames": 32}}', group=MEDIA
    )
    allowed_local_media_path: str | None = setting(
        None,
        "the folder that file: URLs in a chat may name (default: none)",
        group=MEDIA,
        metavar="FOLDER",
    )

    @classmethod
    def from_arguments(cls, model: str | os.PathLike[str], **arguments: Any) -> "EngineConfig":
        """Builds a config from the arguments of `LLM`, where None means the default.

        Each argument is either honoured or refused by name, and the error names all that are.
        """
        arguments = {name: _as_plain_data(name, value) for name, value in arguments.items()}
        supported = [field.name for field in fields(cls)]
        no_effect = no_effect_engine_settings(str(model), arguments.get("revision"))
        tuning = {field.name for field in ENGINE_TUNING}
        problems = Problems()
        for name, value in arguments.items():
            with problems.collecting():
                if name not in tuning:
                    check_arguments({name: value}, supported=supported, no_effect=no_effect)
                elif value is not None:
                    check_tuning(name, value)

        settings = {name: value for name, value in arguments.items() if value is not None}
        config = build_with_valid(cls(model=_as_plain_data("model", model)), settings, problems)
        check_engine_variables(config.model, problems)
        problems.raise_if_any()
        return config

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise ValueError(f"model must be {MODEL_HELP}, not {self.model!r}")
        check_settings(self)
        if int(self.block_size).bit_count() != 1:
            raise ValueError(f"block_size must be a power of two, not {self.block_size}")
        check_generation_overrides(self.override_generation_config)
        _check_is_json("hf_overrides", self.hf_overrides)
        read_config_switches(self.compilation_config, self.quantization_config)
        check_reasoning_config(self.reasoning_config)
        # Reading the media settings checks them.
        read_counts(self.limit_mm_per_prompt)
        read_io_options(self.media_io_kwargs)
        fps = MediaOptions.read(self.mm_processor_kwargs).fps
        if fps is not None and len(fps) > 1:
            raise ValueError("the engine's mm_processor_kwargs must have one fps for all videos")

    @property
    def media_counts(self) -> dict[str, int]:
        """The most items in a prompt, for each kind of media that has a limit."""
        if self.language_model_only:
            return dict.fromkeys(MEDIA_KINDS, 0)
        return read_counts(self.limit_mm_per_prompt)

    @property
    def media_options(self) -> MediaOptions:
        """`mm_processor_kwargs`, as the default options for all media."""
        return MediaOptions.read(self.mm_processor_kwargs)

    @property
    def file_options(self) -> MediaOptions:
        """`media_io_kwargs`, as the default options for video files."""
        return read_io_options(self.media_io_kwargs)


def _check_is_json(name: str, value: object) -> None:
    try:
        is_json = json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        is_json = False
    if not is_json:
        raise InputError(f"{name} must hold only what JSON can: text keys, lists and plain values")


def _as_plain_data(name: str, value: object) -> Any:
    """Converts an argument to data that can be pickled for the engine's other processes."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if name in ("dtype", "kv_cache_dtype", "device") and value is not None:
        return str(value).removeprefix("torch.")
    return value
