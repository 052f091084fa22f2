"""Translates the arguments of lm_eval's `vllm` backend into Turnout's settings.

Each argument is either honoured or refused by name.
"""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import PurePath
from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs

from turnout import validation
from turnout.config.sampling import SamplingParams
from turnout.config.vllm_compat import NO_EFFECT_GEN_KWARGS, check_arguments

_DEFAULT_SEED = 1234  # the vllm backend's
_SAMPLING_FIELDS = [
    field.name for field in fields(SamplingParams) if field.name not in NO_EFFECT_GEN_KWARGS
]
_MAX_TOKENS_ALIASES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


class GenKwargs(NamedTuple):
    """A task's `gen_kwargs`, checked."""

    sampling: dict[str, Any]  # fields of SamplingParams
    stop_strings: list[str]
    max_tokens: int


def read_batch_size(value: object) -> int | str:
    """Returns the batch size as an integer, or as "auto".

    `auto:N` asks the hf backend to search N times for a size. The scheduler needs no search.
    """
    if re.fullmatch(r"auto(:\d+)?", str(value)):
        return "auto"
    if not re.fullmatch(r"0*[1-9]\d*", str(value)):
        raise ValueError(f"batch_size must be auto or a positive integer, not {value!r}")
    return int(str(value))


def read_settings(model: str, model_args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `LLM`. Those that need no translation are left for it to check."""
    settings = {name: value for name, value in model_args.items() if value is not None}
    settings.setdefault("seed", _DEFAULT_SEED)
    # lm_eval makes a number of a revision that is all digits.
    for name in ("revision", "tokenizer_revision"):
        if name in settings:
            settings[name] = str(settings[name])
    if "tokenizer" in settings and PurePath(str(settings["tokenizer"])) == PurePath(model):
        del settings["tokenizer"]
    settings.pop("swap_space", None)  # the vllm backend drops it too
    settings.pop("max_lora_rank", None)  # it limits an adapter, and there is none

    no_effect = {"lora_local_path": (None,), "tokenizer_revision": (settings.get("revision"),)}
    backend_only = {name: settings.pop(name, None) for name in no_effect}
    check_arguments(backend_only, no_effect=no_effect)

    max_length = settings.pop("max_length", None)
    max_model_len = settings.get("max_model_len", max_length)
    if max_length is not None and max_length != max_model_len:
        raise ValueError(
            f"max_length ({max_length}) and max_model_len ({max_model_len}) differ; give only one"
        )
    settings["max_model_len"] = None if max_model_len in (-1, "auto") else max_model_len
    max_batch_size = settings.pop("max_batch_size", None)
    settings.setdefault("max_num_seqs", max_batch_size)
    return settings


def read_gen_kwargs(gen_kwargs: Mapping[str, Any], default_max_tokens: int) -> GenKwargs:
    """Checks a task's `gen_kwargs`, and resolves their aliases as the vllm backend does."""
    kwargs = {name: _restore_int(value) for name, value in gen_kwargs.items() if value is not None}
    validation.number("temperature", kwargs.get("temperature", 0), 0)
    for name in _MAX_TOKENS_ALIASES:
        if name in kwargs:
            validation.integer(name, kwargs[name], 1)
    stop_strings = []
    for name in ("until", "stop"):
        stop_strings += [text for text in _read_strings(name, kwargs.pop(name, [])) if text]

    kwargs = normalize_gen_kwargs(kwargs, default_max_tokens)
    del kwargs["until"]
    do_sample = kwargs.pop("do_sample")
    kwargs.setdefault("temperature", 1.0 if do_sample else 0.0)
    max_tokens = kwargs.pop("max_gen_toks")
    check_arguments(kwargs, supported=_SAMPLING_FIELDS, no_effect=NO_EFFECT_GEN_KWARGS)
    sampling = {name: value for name, value in kwargs.items() if name in _SAMPLING_FIELDS}
    return GenKwargs(sampling, stop_strings, max_tokens)


def _restore_int(value: object) -> Any:
    """Returns a whole float as an int. lm_eval's command line makes a float of `top_k=-1`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_strings(name: str, value: Any) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{name} must be a string or a list of them, not {value!r}")
    return texts
