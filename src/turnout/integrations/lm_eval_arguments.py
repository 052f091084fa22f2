"""From what users give lm_eval's `vllm` backend to Turnout's settings. Each is honoured or refused by name."""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from turnout import validation
from turnout.config.sampling import SamplingParams

_SEED = 1234  # the vllm backend's
# These are accepted where the value asks for what Turnout does anyway.
_GEN_KWARGS_WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "num_beams": (1,),
    "detokenize": (True,),
    "spaces_between_special_tokens": (False,),
}
_SAMPLING = [
    each.name for each in fields(SamplingParams) if each.name not in _GEN_KWARGS_WITHOUT_EFFECT
]


def read_batch_size(given: object) -> int | str:
    """`auto:N` asks the hf backend to search N times for a size. The scheduler needs no search."""
    if re.fullmatch(r"auto(:\d+)?", str(given)):
        return "auto"
    if not re.fullmatch(r"0*[1-9]\d*", str(given)):
        raise ValueError(f"batch_size must be auto or a positive integer, not {given!r}")
    return int(str(given))


def read_settings(model: str, model_args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `LLM`, which checks those that are left as they are."""
    settings = {name: value for name, value in model_args.items() if value is not None}
    settings.setdefault("seed", _SEED)
    for name in ("revision", "tokenizer_revision"):
        if name in settings:
            settings[name] = str(
                settings[name]
            )  # lm_eval makes a number of a revision that is all digits
    if "tokenizer" in settings and PurePath(str(settings["tokenizer"])) == PurePath(model):
        del settings["tokenizer"]
    settings.pop("swap_space", None)  # the vllm backend drops it too
    settings.pop("max_lora_rank", None)  # it limits an adapter, and there is none
    accepted = {
        "lora_local_path": (None,),
        "tokenizer_revision": (settings.get("revision"),),
    }
    validation.without_effect({name: settings.pop(name, None) for name in accepted}, accepted)
    length = settings.pop("max_length", None)
    if settings.setdefault("max_model_len", length) != length and length is not None:
        raise ValueError(
            f"max_length ({length}) and max_model_len ({settings['max_model_len']}) differ; give only one"
        )
    if settings["max_model_len"] in (-1, "auto"):
        settings["max_model_len"] = None
    settings.setdefault("max_num_seqs", settings.pop("max_batch_size", None))
    return settings


def read_gen_kwargs(
    gen_kwargs: Mapping[str, Any], max_gen_toks: int
) -> tuple[dict[str, Any], list[str], int]:
    """Fields of SamplingParams, the stop strings, and the most tokens to generate."""
    # lm_eval's command line makes a float of a negative integer, as in top_k=-1.
    given = {name: _whole(value) for name, value in gen_kwargs.items() if value is not None}
    validation.number("temperature", given.get("temperature", 0), 0)
    for name in given.keys() & {
        "max_gen_toks",
        "max_new_tokens",
        "max_tokens",
        "max_completion_tokens",
    }:
        validation.integer(name, given[name], 1)
    until = [
        text for name in ("until", "stop") for text in _strings(name, given.pop(name, [])) if text
    ]
    given = normalize_gen_kwargs(given, max_gen_toks)
    del given["until"]
    given.setdefault("temperature", 1.0 if given.pop("do_sample") else 0.0)
    count = given.pop("max_gen_toks")
    validation.without_effect(given, _GEN_KWARGS_WITHOUT_EFFECT, _SAMPLING)
    return {name: value for name, value in given.items() if name in _SAMPLING}, until, count


def _whole(value: object) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _strings(name: str, given: Any) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{name} must be a string or a list of them, not {given!r}")
    return texts
