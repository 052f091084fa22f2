"""Small tokenizers of each kind that checkpoints come with."""

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

CORPUS = "aE N Db END the sky is blue, naïve café. 天空是蓝色的 天空 небо синее आकाश 🌍🌎 🙂\n\n"


def _train_byte_level(texts, special_tokens, normalizer=None) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=special_tokens,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def byte_level() -> Tokenizer:
    """Returns a tokenizer whose merges cross the edges of characters, as Qwen's do."""
    tokenizer = _train_byte_level([CORPUS], ["<s>", "</s>"])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def harmony() -> Tokenizer:
    """Returns a byte-level tokenizer with harmony's special tokens."""
    tokenizer = byte_level()
    names = ["start", "channel", "constrain", "message", "end", "return", "call"]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    return tokenizer


def qwen(*more_texts: str) -> Tokenizer:
    """Returns a tokenizer with Qwen's tags, which are added tokens but not special ones.

    Some merges cross the edges of a call's parts.
    """
    texts = [CORPUS, '{"name": "f", "arguments": {"a": "b"}} {}}\n', *more_texts]
    tokenizer = _train_byte_level(texts, ["<|im_start|>", "<|im_end|>"], normalizers.NFC())
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "<think>", "</think>"])
    return tokenizer


def llama3() -> Tokenizer:
    """Returns a tokenizer with the special tokens of Llama 3.1."""
    names = ["start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"]
    texts = [CORPUS, '{"name": "f", "parameters": {"a": "b"}}; {}}\n\n[f(a=1)] ><function=']
    return _train_byte_level(texts, [f"<|{name}|>" for name in names])


def sentence_piece() -> Tokenizer:
    """Returns a tokenizer that is laid out like Llama 2's tokenizer.json."""
    special = ["<unk>", "<s>", "</s>"]
    pairs = ["▁ t", "h e", "▁t he", "▁ s", "k y", "▁s ky", "▁ ▁", "a E"]
    merges = [tuple(pair.split()) for pair in pairs]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = [*special, *byte_tokens, *"▁theskyaENDb<>/", *map("".join, merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return tokenizer


def word_level() -> Tokenizer:
    """Returns a tokenizer with no decoder, so that words are joined with spaces."""
    words = ["t0", "<s>", "</s>", "the", "sky", "END"]
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="t0")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer
