"""vLLM's settings that have no effect in Turnout, and the one check of argument names.

A no-effect setting is accepted at the values that ask for what Turnout does anyway, so that a
script written for vLLM runs unchanged. Any other value is refused, and so is an unknown name.
"""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from turnout import validation
from turnout.config.settings import Setting
from turnout.errors import InputError

# The values at which each no-effect setting is accepted. Messages quote the first. None is always
# accepted, because it means that the setting was left out.
NoEffect = Mapping[str, tuple[object, ...]]

# Keyword arguments of `LLM.generate` and `LLM.chat`.
NO_EFFECT_CALL_ARGUMENTS: NoEffect = {
    "lora_request": (None,),
    "chat_template_content_format": ("auto",),
}

# The `gen_kwargs` of lm_eval's vllm backend.
NO_EFFECT_GEN_KWARGS: NoEffect = {
    "n": (1,),
    "num_beams": (1,),
    "detokenize": (True,),
    "spaces_between_special_tokens": (False,),
}

# What takes the place of some of vLLM's settings that are refused.
_ALTERNATIVES = {
    "hf_token": "set the variable HF_TOKEN",
    "rope_scaling": "give it as a key of hf_overrides",
    "rope_theta": "give it as a key of hf_overrides",
    "num_gpu_blocks_override": "kv_cache_memory_bytes sets the KV cache's size",
    "device_ids": "set the variable CUDA_VISIBLE_DEVICES",
    "kv_transfer_config": "each server runs both prefill and decode",
}

_MAX_COMPARED_LENGTH = 100  # A name may come from a request, and difflib takes quadratic time.


def _accepted(*values: object, aliases: tuple[str, ...] = ()) -> Any:
    """Returns the field of a setting that is accepted at these values."""
    return field(default=None, metadata={"setting": Setting(aliases=aliases), "accepted": values})


@dataclass(frozen=True, kw_only=True)
class NoEffectSettings:
    """The no-effect arguments of `LLM`. Each is also a field of `EngineArgs` and a hidden flag."""

    pipeline_parallel_size: int | None = _accepted(1, aliases=("-pp",))
    data_parallel_size: int | None = _accepted(1, aliases=("-dp",))
    decode_context_parallel_size: int | None = _accepted(1, aliases=("-dcp",))
    prefill_context_parallel_size: int | None = _accepted(1, aliases=("-pcp",))
    distributed_executor_backend: str | None = _accepted("mp", "uni")
    enable_expert_parallel: bool | None = _accepted(False, aliases=("-ep",))
    # These accept only the model's own; `no_effect_engine_settings` fills that in.
    tokenizer: str | None = _accepted()
    tokenizer_revision: str | None = _accepted()
    tokenizer_mode: str | None = _accepted("auto", "hf")
    skip_tokenizer_init: bool | None = _accepted(False)
    config_format: str | None = _accepted("auto", "hf")
    model_impl: str | None = _accepted("auto", "vllm")
    # The recurrent state is always in float32, and its snapshots need no mode.
    mamba_ssm_cache_dtype: str | None = _accepted("auto", "float32")
    mamba_cache_dtype: str | None = _accepted("auto")
    mamba_cache_mode: str | None = _accepted("align")
    runner: str | None = _accepted("auto", "generate")
    convert: str | None = _accepted("auto", "none")
    logprobs_mode: str | None = _accepted("raw_logprobs")
    cpu_offload_gb: float | None = _accepted(0)
    # A checkpoint's code is never run.
    trust_remote_code: bool | None = _accepted(True, False)
    disable_log_stats: bool | None = _accepted(True, False)


@dataclass(frozen=True, kw_only=True)
class NoEffectServerSettings:
    """The no-effect flags of `turnout serve`."""

    enable_auto_tool_choice: bool | None = _accepted(True, False)
    disable_fastapi_docs: bool | None = _accepted(True, False)
    chat_template_content_format: str | None = _accepted("auto")
    response_role: str | None = _accepted("assistant")
    trust_request_chat_template: bool | None = _accepted(False)
    trust_request_mm_kwargs: bool | None = _accepted(True)
    sse_keep_alive_interval: int | None = _accepted(0)


def accepted_values(settings_class: type[Any]) -> dict[str, tuple[object, ...]]:
    """Returns the values at which each of a class's no-effect settings is accepted."""
    return {setting.name: setting.metadata["accepted"] for setting in fields(settings_class)}


def no_effect_engine_settings(model: str, revision: object) -> NoEffect:
    """Returns the values at which each of `NoEffectSettings` is accepted for a model."""
    accepted = accepted_values(NoEffectSettings)
    name = model.rstrip("/")
    accepted["tokenizer"] = (name, f"{name}/")
    accepted["tokenizer_revision"] = (revision or "main",)
    return accepted


def find_unsupported(
    arguments: Mapping[str, object], supported: Collection[str], no_effect: NoEffect
) -> str | None:
    """Returns the name of the first argument that must be refused, or None if there is none."""
    for name, value in arguments.items():
        if name in supported:
            continue
        if name not in no_effect:
            return name
        if value is not None and value not in no_effect[name]:
            return name
    return None


def did_you_mean(name: str, supported: Collection[str], cutoff: float = 0.6) -> str:
    """Returns "; did you mean X?" for the closest supported name, or "" if none is close.

    `cutoff` is difflib's: the similarity, from 0 to 1, below which nothing is suggested.
    """
    matches = difflib.get_close_matches(name[:_MAX_COMPARED_LENGTH], supported, n=1, cutoff=cutoff)
    return f"; did you mean {matches[0]}?" if matches else ""


def alternative_to(name: str) -> str:
    """Returns "; " and what to do in place of a refused setting, or "" if there is no advice."""
    return f"; {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else ""


def check_arguments(
    arguments: Mapping[str, object],
    *,
    supported: Collection[str] = (),
    no_effect: NoEffect | None = None,
) -> None:
    """Raises InputError for an unknown argument, or a no-effect one that asks for an effect."""
    no_effect = no_effect or {}
    name = find_unsupported(arguments, supported, no_effect)
    if name is None:
        return
    if name in no_effect:
        value = validation.short_repr(arguments[name])
        raise InputError(f"{name}={value} is not supported; only {no_effect[name][0]!r} is")
    hint = alternative_to(name) or did_you_mean(name, supported)
    raise InputError(f"{name} is not a setting of Turnout{hint}")
