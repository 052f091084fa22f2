"""Messages, tools and published chat templates that several test modules share."""

import os
from pathlib import Path

import pytest

from turnout.checkpoint.files import ModelFiles

USER = {"role": "user", "content": "Weather?"}


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "<Zürich>"}},
    "required": ["city"],
}
TOOLS = [tool("weather", description="It's & more", parameters=_CITY)]


def call(number, name, arguments="{}"):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": function}


def calling(*calls, **fields):
    """Returns an assistant's message that makes these calls."""
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **fields}


def result(number, text):
    """Returns the message with the result of `call(number, ...)`."""
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": text}


def published_models():
    """Returns a test parameter for each folder under $PUBLISHED_MODELS that has a chat template.

    The folders need no weights and no tokenizer.
    """
    root = os.environ.get("PUBLISHED_MODELS")
    if not root:
        return [pytest.param(None, marks=pytest.mark.skip(reason="PUBLISHED_MODELS is not set"))]
    folders = sorted(Path(root).iterdir())
    return [pytest.param(folder, id=folder.name) for folder in folders if template_in(folder)]


def published_harmony_models():
    """Returns those of `published_models` whose template writes harmony."""
    return [
        model
        for model in published_models()
        if model.marks or "<|channel|>" in template_in(model.values[0])
    ]


def template_in(folder):
    """Returns the chat template in a model's folder, or None."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text()
    for name in ("chat_template.json", "tokenizer_config.json"):
        config = ModelFiles("", folder).json(name)
        if "chat_template" in config:
            return config["chat_template"]
    return None
