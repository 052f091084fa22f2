"""Reading a model's tokenizer.json, and the tokens and chat templates that the files beside it add."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from turnout.config.files import ModelFiles

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(files: ModelFiles) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by name, such as `eos_token`."""
    path = files.folder / "tokenizer.json"
    if not path.is_file():
        raise ValueError(f"{files.name} has no tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"cannot read {path}: {error}") from error
    backend.no_truncation()  # training scripts leave these behind
    backend.no_padding()
    config = files.json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # the older layout
        config |= files.json("special_tokens_map.json")
    named = _named_tokens(config)
    _add_tokens(backend, config, named)
    _split_as_transformers_does(backend, config)
    return backend, named


def read_templates(files: ModelFiles) -> dict[str, str]:
    """A model's templates by name. Most have one, which is named "default"."""
    templates = {path.stem: _text(path) for path in sorted(files.folder.glob("additional_chat_templates/*.jinja"))}
    if (path := files.folder / "chat_template.jinja").is_file():
        return {**templates, "default": _text(path)}
    for name in ("chat_template.json", "tokenizer_config.json"):
        match files.json(name).get("chat_template"):
            case str(source):
                return {**templates, "default": source}
            case list(entries):
                return {entry["name"]: entry["template"] for entry in entries} | templates
            case dict(named):
                return named | templates
    return templates


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = {**config, **(extra if isinstance(extra, dict) else {})}
    spellings = {name: _spelling(token) for name, token in entries.items() if name.endswith("_token")}
    return {name: spelling for name, spelling in spellings.items() if spelling and isinstance(spelling, str)}


def _spelling(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _add_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: Mapping[str, str]) -> None:
    """Some checkpoints list tokens in tokenizer_config.json alone."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for _, token in sorted((int(i), token) for i, token in (config.get("added_tokens_decoder") or {}).items()):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            known.add(token["content"])
    backend.add_special_tokens([spelling for spelling in named.values() if spelling not in known])


def _split_as_transformers_does(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """transformers 5 lets the tokenizer's class overrule its file. These are the two cases where they disagree."""
    kind, splitter = str(config.get("tokenizer_class")).removesuffix("Fast"), backend.pre_tokenizer
    if kind == "LlamaTokenizer" and backend.normalizer and backend.normalizer.normalize_str("a b") == "▁a▁b":
        # Llama 2's file puts a space after every special token; the config says whether that is wanted.
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    first_step = splitter[0] if isinstance(splitter, pre_tokenizers.Sequence) else None
    if kind == "GPT2Tokenizer" and isinstance(first_step, pre_tokenizers.Digits):
        # SmolLM2's file cuts before each digit first, which changes how the whitespace before a number is split.
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
