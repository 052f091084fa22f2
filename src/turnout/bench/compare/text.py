"""The text on which quality is measured: reading it, and cutting it into windows of tokens."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from turnout import validation
from turnout.bench.text_files import read_text
from turnout.engine.startup.model_setup import ModelSetup
from turnout.ops.launch import ceil_div
from turnout.prompts.tokenizer import Tokenizer

DEFAULT_WINDOW_LEN = 512
_DEFAULT_FILE = Path(__file__).with_name("default_text.txt")


@dataclass(frozen=True)
class QualityText:
    """A text, and the most tokens that the model sees of it at once."""

    path: Path | None = None  # None for the text that comes with Turnout
    window_len: int | None = None  # None for the default, or for less if the engines need that

    def __post_init__(self) -> None:
        if self.window_len is not None:
            validation.integer("--text-window", self.window_len, 2)

    def tokenize(self, setup: ModelSetup) -> "TextTokens":
        """Reads the text, and returns its tokens."""
        path = self.path or _DEFAULT_FILE
        text = read_text(path)
        if not text.strip():
            raise ValueError(f"{path} has no text")
        tokenizer = Tokenizer(setup.files)
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        if len(token_ids) < 2:
            raise ValueError(f"{path} is too short: it has fewer than 2 tokens")
        vocab_size = setup.model_config.vocab_size
        if max(token_ids) >= vocab_size:
            token = tokenizer.convert_ids_to_tokens(max(token_ids))
            raise ValueError(
                f"{path} has the token {token!r}, which is outside the model's vocabulary of "
                f"{vocab_size:,}"
            )
        adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        return TextTokens(token_ids, tokenizer.bos_token_id if adds_bos else None)


@dataclass(frozen=True)
class TextTokens:
    """A text's tokens, and the start token if the model expects one."""

    token_ids: list[int]
    bos_token_id: int | None

    def windows(self, max_len: int) -> list[list[int]]:
        """Returns the fewest windows of up to `max_len` tokens that predict each token once.

        Nothing predicts a window's first token, so that is the start token, or else the last token
        of the window before. The windows are of nearly one length: a short last one would run
        other kernels than the rest.
        """
        first_target = 1 if self.bos_token_id is None else 0
        num_targets = len(self.token_ids) - first_target
        count = ceil_div(num_targets, max_len - 1)
        bounds = [first_target + num_targets * index // count for index in range(count + 1)]
        windows = []
        for start, stop in itertools.pairwise(bounds):
            first = self.token_ids[start - 1] if self.bos_token_id is None else self.bos_token_id
            windows.append([first, *self.token_ids[start:stop]])
        return windows
