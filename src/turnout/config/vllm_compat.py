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
    "tokenization_kwargs": (None,),
    "chat_template_content_format": ("auto",),
}

# The `gen_kwargs` of lm_eval's vllm backend.
NO_EFFECT_GEN_KWARGS: NoEffect = {
    "n": (1,),
    "num_beams": (1,),
    "detokenize": (True,),
    "spaces_between_special_tokens": (False,),
}

_MAX_COMPARED_LENGTH = 100  # A name may come from a request, and difflib takes quadratic time.


def _accepted(*values: object, aliases: tuple[str, ...] = ()) -> Any:
    """Returns the field of an engine setting that is accepted at these values."""
    return field(default=None, metadata={"setting": Setting(aliases=aliases), "accepted": values})


@dataclass(frozen=True, kw_only=True)
class NoEffectSettings:
    """The no-effect arguments of `LLM`. Each is also a field of `EngineArgs` and a hidden flag."""

    pipeline_parallel_size: int | None = _accepted(1, aliases=("-pp",))
    data_parallel_size: int | None = _accepted(1, aliases=("-dp",))
    distributed_executor_backend: str | None = _accepted("mp", "uni")
    # torch.distributed always does the all-reduce.
    disable_custom_all_reduce: bool | None = _accepted(True, False)
    enable_expert_parallel: bool | None = _accepted(False)
    # Both modes give the same results.
    mm_encoder_tp_mode: str | None = _accepted("weights", "data")
    mm_processor_cache_gb: float | None = _accepted(0)
    # Only the model's own name is accepted; `no_effect_engine_settings` fills it in.
    tokenizer: str | None = _accepted()
    tokenizer_mode: str | None = _accepted("auto")
    enable_chunked_prefill: bool | None = _accepted(True)
    # The recurrent state is always in float32, and its snapshots need no mode.
    mamba_ssm_cache_dtype: str | None = _accepted("auto", "float32")
    mamba_cache_mode: str | None = _accepted("align")
    runner: str | None = _accepted("auto", "generate")
    cpu_offload_gb: float | None = _accepted(0)
    hf_overrides: Mapping[str, Any] | None = _accepted({})
    # A checkpoint's code is never run.
    trust_remote_code: bool | None = _accepted(True, False)
    disable_log_stats: bool | None = _accepted(True, False)


def no_effect_engine_settings(model: str) -> NoEffect:
    """Returns the values at which each of `NoEffectSettings` is accepted for a model."""
    accepted = {setting.name: setting.metadata["accepted"] for setting in fields(NoEffectSettings)}
    name = model.rstrip("/")
    accepted["tokenizer"] = (name, f"{name}/")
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
    raise InputError(f"{name} is not a setting of Turnout{did_you_mean(name, supported)}")
