"""A model's tokenizer, with the commonly used methods of transformers' tokenizers."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.errors import InputError
from turnout.prompts.chat import ChatFormat, check_text
from turnout.prompts.tokenizer_files import read_templates, read_tokenizer

_ENCODING_OPTIONS = (
    "return_tensors",
    "return_dict",
    "padding",
    "truncation",
    "return_assistant_tokens_mask",
)


class Tokenizer:
    """Token ids are plain lists: there are no tensors, padding or truncation."""

    def __init__(self, files: ModelFiles) -> None:
        try:
            self.backend, self._named = read_tokenizer(files)
            templates = read_templates(files)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"{files.name}: a tokenizer file holds a value of the wrong kind: {error!r}"
            ) from error
        # A string, or strings by name if the model has several templates. Assign to it to replace them.
        self.chat_template: str | dict[str, str] | None = (
            templates["default"] if list(templates) == ["default"] else templates or None
        )
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self._chat = ChatFormat(self.backend, self._named)

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> "_Encoded":
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return _Encoded(input_ids=ids, attention_mask=[1] * len(ids))
        batch = [self.encode(each, add_special_tokens) for each in text]
        return _Encoded(input_ids=batch, attention_mask=[[1] * len(ids) for ids in batch])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this call skips the offsets and lets other threads run.
        (encoding,) = self.backend.encode_batch_fast(
            [check_text(text)], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(_listed(token_ids), skip_special_tokens=skip_special_tokens))

    def batch_decode(
        self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An id, or a list of them. A token that is not in the vocabulary gets the unknown token's, or None."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self.backend.token_to_id(tokens)
        return self._special("unk_token")[1] if token_id is None else token_id

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        """A token, or a list of them. An id that is not in the vocabulary gets None."""
        tokens = [self.backend.id_to_token(token_id) for token_id in _listed(ids)]
        return tokens[0] if isinstance(ids, Integral) else tokens

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """A conversation's token ids or text, or a list of those for a list of conversations.

        `kwargs` are variables for the template. In the token ids, a message that spells a special token stays text.
        """
        for name in _ENCODING_OPTIONS:
            if kwargs.pop(name, None):
                raise InputError(
                    f"{name} is not supported; apply_chat_template returns a string or a list of ids"
                )
        template = self._chat.template(self.chat_template, chat_template, tools)

        def apply(messages: Sequence[Any]) -> str | list[int]:
            chat = self._chat.render(
                template, messages, tools, add_generation_prompt, continue_final_message, kwargs
            )
            return self._chat.encode(chat) if tokenize else chat.text

        batched = (
            isinstance(conversation, list | tuple)
            and conversation
            and isinstance(conversation[0], list | tuple)
        )
        return [apply(messages) for messages in conversation] if batched else apply(conversation)

    def _special(self, name: str) -> tuple[str | None, int | None]:
        token = self._named.get(name)
        return token, None if token is None else self.backend.token_to_id(token)


class _Encoded(dict[str, list[Any]]):
    """Users write both `encoded["input_ids"]` and `encoded.input_ids`."""

    @property
    def input_ids(self) -> list[Any]:
        return self["input_ids"]

    @property
    def attention_mask(self) -> list[Any]:
        return self["attention_mask"]


def _listed(token_ids: Any) -> list[int]:
    token_ids = (
        token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    )  # an array or a tensor
    token_ids = token_ids if isinstance(token_ids, Iterable) else [token_ids]
    return [validation.integer("a token id", token_id, 0, 2**32 - 1) for token_id in token_ids]
