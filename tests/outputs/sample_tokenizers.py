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


def byte_level() -> Tokenizer:
    """Its merges cross the edges of characters, as Qwen's and Llama 3's do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def harmony() -> Tokenizer:
    tokenizer = byte_level()
    names = ["start", "channel", "constrain", "message", "end", "return", "call"]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    return tokenizer


def qwen() -> Tokenizer:
    """Its tags are added tokens, but not special ones. Some merges cross the edges of a call's parts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS, '{"name": "f", "arguments": {"a": "b"}} {}}\n'], trainer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "<think>", "</think>"])
    return tokenizer


def sentence_piece() -> Tokenizer:
    """Laid out like Llama 2's tokenizer.json."""
    special = ["<unk>", "<s>", "</s>"]
    merges = [
        ("▁", "t"),
        ("h", "e"),
        ("▁t", "he"),
        ("▁", "s"),
        ("k", "y"),
        ("▁s", "ky"),
        ("▁", "▁"),
        ("a", "E"),
    ]
    pieces = [
        *special,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁theskyaENDb<>/",
        *map("".join, merges),
    ]
    vocab = {piece: index for index, piece in enumerate(pieces)}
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
    """It has no decoder, so words are joined with spaces."""
    words = ["t0", "<s>", "</s>", "the", "sky", "END"]
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="t0")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer
