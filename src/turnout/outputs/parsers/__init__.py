"""The reply formats, which parse tool calls and reasoning. Each is one module or package.

To add a format:

1. Add a file here whose `FORMAT` is a subclass of `ReplyFormat` (outputs/reply_format.py). Files
   are found by being in this folder. tests/outputs/test_reply_format.py has a minimal one.
2. In `detect`, recognize the model by its tokens or its chat template. --tool-call-parser selects
   nothing: it is only checked against the format that was detected.
3. In `open_turn`, return a `Turn`. That makes the `Parser`, which turns tokens into deltas, and the
   `Framing`, which is the grammar around a constrained answer or call.

A format with Qwen's <think> and <tool_call> tags needs only a `CallSyntax` (outputs/tagged/).

hermes.py has the lowest priority, and also takes the models that write only plain text. prompts/
needs a change only if the model's chat template cannot render its conversations, as for harmony.
"""

import importlib
import pkgutil
from collections.abc import Mapping

import tokenizers

from turnout.outputs.reply_format import ReplyFormat


def reply_formats() -> list[type[ReplyFormat]]:
    """Returns the formats in this folder, from the lowest priority to the highest."""
    formats: list[type[ReplyFormat]] = [
        importlib.import_module(f"{__name__}.{module.name}").FORMAT
        for module in pkgutil.iter_modules(__path__)
    ]
    return sorted(formats, key=lambda format_class: format_class.priority)


def detect_reply_format(
    tokenizer: tokenizers.Tokenizer, chat_template: str | Mapping[str, str] | None = None
) -> ReplyFormat:
    """Returns the format that a model writes. It may have several chat templates, by name."""
    if isinstance(chat_template, Mapping):
        chat_template = "\n".join(chat_template.values())
    for format_class in reversed(reply_formats()):
        reply_format = format_class.detect(tokenizer, chat_template or "")
        if reply_format is not None:
            return reply_format
    raise AssertionError("the format of the lowest priority takes every model")


def reasoning_parser_names() -> tuple[str, ...]:
    """Returns the values that --reasoning-parser accepts."""
    names: list[str] = []
    for format_class in reply_formats():
        names += format_class.reasoning_parser_names
    return tuple(dict.fromkeys(names))


def tool_call_parser_names() -> tuple[str, ...]:
    """Returns the values that --tool-call-parser accepts."""
    names: list[str] = []
    for format_class in reply_formats():
        names += format_class.tool_call_parser_names
    return tuple(dict.fromkeys(names))
