"""A model's tokenizer, with the commonly used methods of transformers' tokenizers."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.errors import InputError
from turnout.outputs.parsers import detect_reply_format
from turnout.prompts.chat import ChatFormat, check_text
from turnout.prompts.tokenizer_files import read_templates, read_tokenizer

# Arguments of transformers' `apply_chat_template` that are refused unless they are off.
_UNSUPPORTED_OPTIONS = (
    "return_tensors",
    "return_dict",
    "padding",
    "truncation",
    "return_assistant_tokens_mask",
)
_MAX_TOKEN_ID = 2**32 - 1  # The `tokenizers` library stores ids in 32 bits.


class BatchEncoding(dict[str, list[Any]]):
    """What calling a tokenizer returns. Both `["input_ids"]` and `.input_ids` work."""

    @property
    def input_ids(self) -> list[Any]:
        return self["input_ids"]

    @property
    def attention_mask(self) -> list[Any]:
        return self["attention_mask"]


class Tokenizer:
    """The tokenizer that `LLM.get_tokenizer` returns, over the `tokenizers` library's `backend`.

    Token ids are plain lists: there are no tensors, padding or truncation.
    """

    def __init__(self, files: ModelFiles, for_media: bool = False) -> None:
        try:
            self.backend, self._named_tokens = read_tokenizer(files, for_media)
            templates = read_templates(files)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"{files.name}: a tokenizer file holds a value of the wrong kind: {error!r}"
            ) from error

        # One template, or several by name. Users may assign to it, as in transformers.
        self.chat_template: str | dict[str, str] | None = templates or None
        if list(templates) == ["default"]:
            self.chat_template = templates["default"]

        self.bos_token = self._named_tokens.get("bos_token")
        self.eos_token = self._named_tokens.get("eos_token")
        self.pad_token = self._named_tokens.get("pad_token")
        self.bos_token_id = self._named_token_id("bos_token")
        self.eos_token_id = self._named_token_id("eos_token")
        self.pad_token_id = self._named_token_id("pad_token")
        self.reply_format = detect_reply_format(self.backend, self.chat_template)
        self._chat = ChatFormat(self.backend, self._named_tokens, self.reply_format)

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> BatchEncoding:
        """Encodes one text or a list of them."""
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return BatchEncoding(input_ids=ids, attention_mask=[1] * len(ids))
        batch = [self.encode(item, add_special_tokens) for item in text]
        return BatchEncoding(input_ids=batch, attention_mask=[[1] * len(ids) for ids in batch])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns a text's token ids."""
        # Unlike the backend's `encode`, this call skips the offsets and releases the GIL.
        (encoding,) = self.backend.encode_batch_fast(
            [check_text(text)], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of one token id or of several."""
        ids = _as_token_ids(token_ids)
        return str(self.backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def batch_decode(
        self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        """Returns the text of each sequence."""
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Returns a token's id, or a list for several tokens.

        A token that is not in the vocabulary gets the id of `unk_token`, or None if there is none.
        """
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self.backend.token_to_id(tokens)
        return self._named_token_id("unk_token") if token_id is None else token_id

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        """Returns an id's token, or a list for several ids. An unknown id gets None."""
        tokens = [self.backend.id_to_token(token_id) for token_id in _as_token_ids(ids)]
        return tokens[0] if isinstance(ids, Integral) else tokens

    def get_vocab(self) -> dict[str, int]:
        """Returns every token's id, those of the added tokens included."""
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
        """Returns a conversation's token ids or text, or a list of those for several conversations.

        `kwargs` are variables for the template. If a message holds the text of a special token, it
        is encoded as ordinary text.
        """
        for name in _UNSUPPORTED_OPTIONS:
            if kwargs.pop(name, None):
                raise InputError(
                    f"{name} is not supported; "
                    "apply_chat_template returns a string or a list of ids"
                )
        template = self._chat.template(self.chat_template, chat_template, tools)

        def apply(messages: Sequence[Any]) -> str | list[int]:
            chat = self._chat.render(
                template, messages, tools, add_generation_prompt, continue_final_message, kwargs
            )
            return self._chat.encode(chat) if tokenize else chat.text

        if _is_batch(conversation):
            return [apply(messages) for messages in conversation]
        return apply(conversation)

    def _named_token_id(self, name: str) -> int | None:
        """Returns the id of a token such as "eos_token", or None if the model has no such token."""
        token = self._named_tokens.get(name)
        token_id: int | None = None if token is None else self.backend.token_to_id(token)
        return token_id


def _is_batch(conversation: object) -> bool:
    """Returns whether the argument is a list of conversations, and not a list of messages."""
    if not isinstance(conversation, list | tuple) or not conversation:
        return False
    return isinstance(conversation[0], list | tuple)


def _as_token_ids(values: Any) -> list[int]:
    """Returns one id, or an iterable, array or tensor of them, as a checked list."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Iterable):
        values = [values]
    return [validation.integer("a token id", value, low=0, high=_MAX_TOKEN_ID) for value in values]
