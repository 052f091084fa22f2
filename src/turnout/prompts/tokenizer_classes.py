"""Applies a checkpoint's tokenizer class to its tokenizer.json.

In transformers 5, a class such as `Qwen2Tokenizer` takes only the vocabulary, the merges and the
post-processor from that file. It supplies the normalizer, the pre-tokenizer and the decoder itself.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from turnout.config.family import Family

_QWEN2_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The same, but a combining mark stays in its word.
_QWEN3_5_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END_OF_TEXT = "<|endoftext|>"


class TokenizerClass(NamedTuple):
    """What one of transformers' tokenizer classes changes in the tokenizer that it loads."""

    # Replaces the normalizer, pre-tokenizer and decoder. It takes tokenizer_config.json's content.
    set_pipeline: Callable[[Tokenizer, Mapping[str, Any]], None]
    default_tokens: Mapping[str, str]  # the named tokens that tokenizer_config.json may leave out
    forces_special: bool = False  # A named or extra token is special, whatever its flags say.


def find_tokenizer_class(
    declared: object, family: Family | None, backend: Tokenizer
) -> TokenizerClass | None:
    """Returns the class that transformers would use, or None if tokenizer.json applies unchanged.

    `declared` is the `tokenizer_class` in the checkpoint's files, if they have one.
    """
    name = declared
    if family and (family.forces_tokenizer_class or not declared):
        name = family.tokenizer_class
    name = str(name).removesuffix("Fast")
    if not isinstance(backend.model, models.BPE):
        return None
    if name == "LlamaTokenizer" and _is_byte_level(backend):
        return None  # DeepSeek's checkpoints declare this class, and do not mean it.
    return _CLASSES.get(name)


def _is_byte_level(backend: Tokenizer) -> bool:
    steps = (backend.pre_tokenizer, backend.post_processor, backend.decoder)
    return any(step is not None and b'"ByteLevel"' in step.__getstate__() for step in steps)


def _reset_bpe_options(backend: Tokenizer, byte_fallback: bool) -> None:
    """Sets the BPE model's options to those that a class builds it with."""
    model = backend.model
    model.dropout = None
    model.unk_token = None
    model.continuing_subword_prefix = None
    model.end_of_word_suffix = None
    model.ignore_merges = False
    model.fuse_unk = byte_fallback
    model.byte_fallback = byte_fallback


def _set_gpt2_pipeline(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    _reset_bpe_options(backend, byte_fallback=False)
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space"))
    )
    backend.decoder = decoders.ByteLevel()


def _set_qwen_pipeline(split_pattern: str, backend: Tokenizer, config: Mapping[str, Any]) -> None:
    _reset_bpe_options(backend, byte_fallback=False)
    words = pre_tokenizers.Split(Regex(split_pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False
    )
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()


def _set_llama_pipeline(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """Sets SentencePiece's steps.

    Llama 2's tokenizer.json puts a space after every special token. The config's `legacy` says
    whether that is wanted.
    """
    _reset_bpe_options(backend, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if config.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)


def _set_code_llama_pipeline(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    _set_llama_pipeline(backend, {"add_prefix_space": config.get("add_prefix_space")})


_GPT2_TOKENS = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT}
_QWEN2_TOKENS = {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_CLASSES = {
    "GPT2Tokenizer": TokenizerClass(_set_gpt2_pipeline, _GPT2_TOKENS),
    "Qwen2Tokenizer": TokenizerClass(
        partial(_set_qwen_pipeline, _QWEN2_SPLIT_PATTERN), _QWEN2_TOKENS, forces_special=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(
        partial(_set_qwen_pipeline, _QWEN3_5_SPLIT_PATTERN), _QWEN2_TOKENS
    ),
    "LlamaTokenizer": TokenizerClass(_set_llama_pipeline, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(_set_code_llama_pipeline, _LLAMA_TOKENS),
}
