"""Running a chat template, in the Jinja dialect that they are written for."""

import json
import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from turnout.errors import InputError
from turnout.prompts.limits import MAX_RENDER_SECONDS
from turnout.validation import one_line

Message = dict[str, Any]
_SAMPLE = "271828\n314159"  # digits survive filters, and a template that merely prints a list escapes the newline
_CHUNKS = 32  # of a template's output, between two looks at the clock


class TemplateFailedError(InputError):
    """The template raised an error of its own, or cannot be run."""


class ChatTemplate:
    """Runs in a sandbox, since a template is code that came with a download."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": False,
            **special_tokens,
        }
        self.writes_harmony = "<|channel|>" in source and "<|message|>" in source
        self.thinks = self.writes_harmony or "<think>" in source

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], deadline: float = math.inf
    ) -> str:
        """Returns the template's output. It gives up once `time.thread_time()` passes `deadline`."""
        output: list[str] = []
        try:
            chunks = _compile(self.source).generate(
                {**self._defaults, **variables, "messages": messages}
            )
            while time.thread_time() <= deadline:
                batch = list(islice(chunks, _CHUNKS))
                if not batch:
                    return "".join(output)
                output += batch
        except Exception as error:  # a template's expressions can raise whatever Python's can
            raise TemplateFailedError(
                f"the chat template failed: {one_line(error)[:500]}"
            ) from error
        raise InputError(
            f"the chat template takes over {MAX_RENDER_SECONDS} s to render these messages and tools"
        )

    def render_unfinished(
        self, messages: Sequence[Message], variables: Mapping[str, Any], deadline: float = math.inf
    ) -> str:
        """Stop where the last message's text does, so that the model carries on with it."""
        end, content = secrets.token_hex(16), messages[-1].get("content")
        # The space shows whether the template trims the text.
        if isinstance(content, str):
            content = f"{content}{end} "
        elif isinstance(content, list) and (
            texts := [i for i, part in enumerate(content) if "text" in part]
        ):
            content = list(content)
            content[texts[-1]] = {
                **content[texts[-1]],
                "text": f"{content[texts[-1]]['text']}{end} ",
            }
        marked = [*messages[:-1], {**messages[-1], "content": content}]
        text, found, after = self.render(marked, variables, deadline).rpartition(end)
        if not found:
            raise InputError(
                "continue_final_message needs a last message whose text the chat template shows"
            )
        return text if after.startswith(" ") else text.rstrip()

    def shows(self, role: str, as_parts: bool) -> bool:
        """Whether this role's content comes out right when it is a list of parts, or when it is a string."""
        return _SAMPLE in self._probe(role, as_parts, first=role in ("system", "user"))

    def mentions(self, role: str, first: bool) -> bool:
        """Whether this role's content comes out at all, in the first message or in a later one."""
        return any(
            _SAMPLE.split()[0] in self._probe(role, as_parts, first) for as_parts in (False, True)
        )

    def reads(self, variable: str) -> bool:
        return variable in _variables(self.source)

    def reads_field(self, key: str) -> bool:
        """Returns whether the source looks up `key`, as an attribute or in quotes."""
        return re.search(rf"""[.'"]{re.escape(key)}\b""", self.source) is not None

    def opens_reasoning(self) -> bool:
        """Returns whether the generation prompt ends in <think>, which replies then lack."""
        variables = (*self._defaults.items(), ("add_generation_prompt", True))
        return _probe(self.source, variables, "user", False, True).rstrip().endswith("<think>")

    def _probe(self, role: str, as_parts: bool, first: bool) -> str:
        return _probe(self.source, tuple(self._defaults.items()), role, as_parts, first)


@lru_cache(maxsize=16)
def _variables(source: str) -> set[str]:
    try:
        return {
            node.name
            for node in _environment().parse(source).find_all(jinja2.nodes.Name)
            if node.ctx == "load"
        }
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template is not valid Jinja: {error}") from error


@lru_cache(maxsize=256)
def _probe(
    source: str, variables: tuple[tuple[str, Any], ...], role: str, as_parts: bool, first: bool
) -> str:
    message: Message = {
        "role": role,
        "content": [{"type": "text", "text": _SAMPLE}] if as_parts else _SAMPLE,
    }
    question: Message = {"role": "user", "content": "?"}
    messages = (
        [message] if role == "user" else [message, question] if first else [question, message]
    )
    try:
        return ChatTemplate(source, {}).render(messages, dict(variables))
    except InputError:
        return ""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
        )


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is made for HTML: it sorts keys and escapes angle brackets."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    return environment
