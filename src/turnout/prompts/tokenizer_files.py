"""Reads a model's tokenizer.json, and the tokens and chat templates that the files beside it add.

Those files give added tokens in three ways. A listed token has an id in `added_tokens_decoder` or
in added_tokens.json. A named token has a key such as `eos_token`. An extra token is a special
token with no name.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from turnout.checkpoint.files import ModelFiles
from turnout.config.family import Family
from turnout.config.schema import Schema
from turnout.models.families import find_family
from turnout.models.hf_config.sections import read_section, read_sections
from turnout.prompts.tokenizer_classes import find_tokenizer_class

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which transformers gives new ones their ids.
_STANDARD_NAMES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)
# add_bos_token and add_eos_token are not here: beside a tokenizer.json, transformers ignores them.
_UNSUPPORTED = Schema(
    restricted={"split_special_tokens": (False, None), "fast_tokenizer_files": (None,)}
)

logger = logging.getLogger(__name__)


def read_tokenizer(files: ModelFiles, for_media: bool) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer that transformers would build, and its special tokens by name.

    With `for_media`, it must agree with config.json about the ids of the media tokens.
    """
    backend = _read_backend(files)
    config = _read_tokenizer_config(files)
    _refuse_unsupported(config, backend)
    model_config = files.json("config.json")
    family = find_family(model_config)
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    tokenizer_class = find_tokenizer_class(declared, family, backend)

    listed = _listed_tokens(files, config, backend)
    if tokenizer_class:
        config = {**tokenizer_class.default_tokens, **config}
        backend = _without_unlisted_tokens(backend, listed)
        tokenizer_class.set_pipeline(backend, config)
    named = _named_tokens(config)
    extra = _extra_tokens(config)
    _add_tokens(backend, listed, named, extra)
    if tokenizer_class and tokenizer_class.forces_special:
        special_tokens = [*named.values(), *extra]
        backend.add_tokens([AddedToken(token.content, special=True) for token in special_tokens])

    texts_by_name = {name: token.content for name, token in named.items()}
    if for_media and family and family.media_tokens:
        _check_media_token_ids(backend, texts_by_name, model_config, family)
    return backend, texts_by_name


def read_templates(files: ModelFiles) -> dict[str, str]:
    """Returns a model's chat templates by name. Most models have one, which is named "default"."""
    templates = {}
    for path in sorted(files.folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = files.text(f"additional_chat_templates/{path.name}")
    if (files.folder / "chat_template.jinja").is_file():
        return {**templates, "default": files.text("chat_template.jinja")}
    for file_name in ("processor_config.json", "chat_template.json", "tokenizer_config.json"):
        match files.json(file_name).get("chat_template"):
            case str(source):
                return {**templates, "default": source}
            case list(entries):
                return {entry["name"]: entry["template"] for entry in entries} | templates
            case dict(sources_by_name):
                return sources_by_name | templates
    return templates


def _read_backend(files: ModelFiles) -> Tokenizer:
    """Loads tokenizer.json with the `tokenizers` library."""
    path = files.folder / "tokenizer.json"
    if not path.is_file():
        raise ValueError(f"{files.name} has no tokenizer.json")
    text = files.text("tokenizer.json")
    try:
        backend = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"cannot read {path}: {error}") from error
    # Training scripts leave these two settings behind.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_tokenizer_config(files: ModelFiles) -> dict[str, Any]:
    """Returns tokenizer_config.json, with special_tokens_map.json over it in the older layout."""
    config = files.json("tokenizer_config.json")
    if "additional_special_tokens" in config and not config.get("extra_special_tokens"):
        config["extra_special_tokens"] = config.pop("additional_special_tokens")
    if isinstance(config.get("extra_special_tokens"), dict):
        config |= config.pop("extra_special_tokens")
    if "added_tokens_decoder" in config:  # the newer layout
        return config

    tokens_map = files.json("special_tokens_map.json")
    if isinstance(tokens_map.get("extra_special_tokens"), dict):
        tokens_map |= tokens_map.pop("extra_special_tokens")
    elif tokens_map.get("extra_special_tokens"):
        tokens_map["extra_special_tokens"] = [
            *(config.get("extra_special_tokens") or []),
            *tokens_map["extra_special_tokens"],
        ]
    return config | tokens_map


def _refuse_unsupported(config: Mapping[str, Any], backend: Tokenizer) -> None:
    read_section(config, _UNSUPPORTED, "tokenizer_config.json")
    # With a BPE model, transformers removes the spaces before punctuation only if it is forced to.
    force_key = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    clean_up_applies = config.get(force_key) or not isinstance(backend.model, models.BPE)
    if config.get("clean_up_tokenization_spaces") and clean_up_applies:
        raise ValueError(
            "clean_up_tokenization_spaces is true in tokenizer_config.json, "
            "but Turnout supports only false"
        )


def _added_token(entry: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    """Returns a token that a file gives as its text alone, or as an object with flags."""
    fields: Mapping[str, Any] = {"content": entry} if isinstance(entry, str) else entry
    flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if flag in fields}
    return AddedToken(fields["content"], **(flags | overrides))


def _named_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """Returns the special tokens that have a name, such as eos_token, by that name."""
    names = [*_STANDARD_NAMES, *(name for name in config if name.endswith("_token"))]
    named = {}
    for name in names:
        entry = config.get(name)
        content = entry.get("content") if isinstance(entry, dict) else entry
        if content and isinstance(content, str):
            named[name] = _added_token(config[name], special=True)
    return named


def _extra_tokens(config: Mapping[str, Any]) -> list[AddedToken]:
    """Returns the special tokens that have no name."""
    entries = config.get("extra_special_tokens", config.get("additional_special_tokens"))
    return [_added_token(entry, special=True) for entry in entries or []]


def _listed_tokens(
    files: ModelFiles, config: Mapping[str, Any], backend: Tokenizer
) -> list[AddedToken]:
    """Returns the checkpoint's added tokens, in the order of their ids."""
    by_id = {}
    if "added_tokens_decoder" in config:
        for token_id, entry in (config["added_tokens_decoder"] or {}).items():
            if not token_id.isdecimal():
                raise ValueError(
                    f"{files.name}: added_tokens_decoder must have ids as keys, not {token_id!r}"
                )
            by_id[int(token_id)] = _added_token(entry)
    else:
        special_tokens = [*_named_tokens(config).values(), *_extra_tokens(config)]
        special_contents = {token.content for token in special_tokens}
        for content, token_id in files.json("added_tokens.json").items():
            by_id[token_id] = _added_token(content, special=content in special_contents)
        by_id |= backend.get_added_tokens_decoder()
    return [by_id[token_id] for token_id in sorted(by_id)]


def _without_unlisted_tokens(backend: Tokenizer, listed: list[AddedToken]) -> Tokenizer:
    """Returns the tokenizer with no added tokens, unless `listed` repeats them all.

    A tokenizer class takes its added tokens from the list alone. The library cannot remove one, so
    the tokenizer is parsed again; checkpoints whose files agree are spared that time.
    """
    listed_reprs = {repr(token) for token in listed}  # A token's repr has its flags too.
    added_tokens = backend.get_added_tokens_decoder().values()
    unlisted = [token for token in added_tokens if repr(token) not in listed_reprs]
    if not unlisted:
        return backend
    logger.warning(
        "tokenizer.json and added_tokens_decoder in tokenizer_config.json disagree about %s; "
        "as in transformers, the latter holds",
        unlisted[0].content,
    )
    state = json.loads(backend.to_str())
    state["added_tokens"] = []
    return Tokenizer.from_str(json.dumps(state))


def _add_tokens(
    backend: Tokenizer,
    listed: list[AddedToken],
    named: Mapping[str, AddedToken],
    extra: list[AddedToken],
) -> None:
    """Adds the tokens that tokenizer.json lacks or flags otherwise, in transformers' order."""
    named_contents = {token.content for token in named.values()}
    for token in listed:
        if token.content in named_contents:
            token.special = True
    known = {token.content for token in (*backend.get_added_tokens_decoder().values(), *listed)}
    unlisted = [token for token in (*named.values(), *extra) if token.content not in known]
    backend.add_tokens([*listed, *unlisted])


def _check_media_token_ids(
    backend: Tokenizer, named: Mapping[str, str], model_config: Mapping[str, Any], family: Family
) -> None:
    """Refuses a config whose id for a media placeholder or marker is not the tokenizer's."""
    composite = read_sections(model_config, family).composite
    for key, default_token in family.media_tokens.items():
        token_name = key.rpartition("_")[0]  # such as image_token, for image_token_id
        token = named.get(token_name, default_token)
        token_id = backend.token_to_id(token)
        if token_id not in (None, composite[key]):
            raise ValueError(
                f"{key} is {composite[key]} in config.json, "
                f"but the tokenizer's {token} is {token_id}"
            )
