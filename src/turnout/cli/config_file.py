"""Reads a `--config` file.

The flag decides a value's type, not YAML, so `012345` and `3.10` stay as they are written.
"""

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from turnout.config.flags import json_value
from turnout.config.vllm_compat import alternative_to
from turnout.errors import Problems

# Any other flag that is left blank keeps its default. For these, that would leave a server open.
_NEVER_BLANK = ("--api-key", "--ssl-certfile")
_STANDARD_TAGS = "tag:yaml.org,2002:"
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_QUOTE_HINT = "put quotes around a value that starts with #, !, &, * or {"
FlagUse = tuple[str, list[str]]  # a flag, and the words that would follow it on the command line


def read_config_file(
    path: Path, actions: Mapping[str, argparse.Action], problems: Problems
) -> list[FlagUse]:
    """Returns the flags that the file gives, and records its bad entries in `problems`.

    `actions` are the parser's, by flag. Raises ValueError if the file cannot be read at all.
    """
    bad_entries = Problems()
    try:
        # Given a file rather than text, YAML's errors quote no line, which could hold an API key.
        with path.open("rb") as file:
            loader = yaml.SafeLoader(file)
            uses = list(_read_flags(loader, actions, bad_entries))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except yaml.composer.ComposerError as error:
        # Its text quotes a value that starts with *, as if that were an alias.
        place = str(error.problem_mark).strip()
        raise ValueError(f"cannot read the alias or document {place}; {_QUOTE_HINT}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error
    problems.messages += [f"{path}: {message}" for message in bad_entries.messages]
    return uses


def _read_flags(
    loader: yaml.SafeLoader, actions: Mapping[str, argparse.Action], problems: Problems
) -> Iterator[FlagUse]:
    root = loader.get_single_node()
    if root is None or _is_null(root):
        return
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must map flags to their values, as in `port: 8000`")
    loader.flatten_mapping(root)
    for key, node in root.value:
        with problems.collecting():
            yield from _read_entry(loader, str(key.value), node, actions)


def _read_entry(
    loader: yaml.SafeLoader, key: str, node: yaml.Node, actions: Mapping[str, argparse.Action]
) -> Iterator[FlagUse]:
    """Yields the uses of a flag that one entry of the file stands for."""
    if ":" in key.partition(".")[0]:  # as in {api-key:KEY}, whose value must not be quoted
        raise ValueError(f"the colon after {key.partition(':')[0]} needs a space after it")
    name, dot, subkeys = key.partition(".")
    flag = f"--{name}" if f"--{name}" in actions else f"--{name.replace('_', '-')}"
    action = actions.get(flag) or _switch_action(_negated(flag), actions)
    if action is None or flag in ("--config", "--help") or (dot and action.type is not json_value):
        hint = alternative_to(name.replace("-", "_"))
        raise ValueError(f"there is no flag {flag}{dot}{subkeys}{hint}")

    if _is_blank(node):
        if flag in _NEVER_BLANK:
            raise ValueError(f"{name} has no value; {_QUOTE_HINT}")
    elif action.nargs == 0:
        yield from _read_switch(flag, loader.construct_document(node), actions)
    elif dot or (action.type is not None and isinstance(node, yaml.MappingNode)):
        yield flag + dot + subkeys, [json.dumps(_to_json(loader, node))]
    elif isinstance(action, argparse._AppendAction) and action.nargs is None:
        for text in _read_texts(name, node):
            yield flag, [text]
    else:
        texts = _read_texts(name, node)
        if len(texts) > 1 and action.nargs in (None, "?"):
            raise ValueError(f"{name} takes one value, not a list")
        yield flag, texts


def _to_json(loader: yaml.SafeLoader, node: yaml.Node) -> object:
    """Returns a nested value.

    Only what JSON takes for a number is one, so `012345` and `12:30` are text.
    """
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        return {str(key.value): _to_json(loader, value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_to_json(loader, item) for item in node.value]
    if _is_null(node) or node.tag == f"{_STANDARD_TAGS}bool":
        return loader.construct_object(node)
    if isinstance(node, yaml.ScalarNode) and not node.style and _JSON_NUMBER.fullmatch(node.value):
        return json.loads(node.value)
    return node.value


def _switch_action(flag: str, actions: Mapping[str, argparse.Action]) -> argparse.Action | None:
    action = actions.get(flag)
    return action if action and action.nargs == 0 else None


def _read_switch(
    flag: str, value: object, actions: Mapping[str, argparse.Action]
) -> Iterator[FlagUse]:
    """Yields the flag or its negation, or nothing for a false value that has no flag."""
    if not isinstance(value, bool):
        raise ValueError(f"{flag.removeprefix('--')} must be true or false")
    spelling = flag if value else _negated(flag)
    if spelling in actions:
        yield spelling, []
    elif value:
        raise ValueError(f"there is no flag {flag}")


def _read_texts(name: str, node: yaml.Node) -> list[str]:
    """Returns a value, or the items of a list, as they are written."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        is_scalar = isinstance(item, yaml.ScalarNode) and item.tag.startswith(_STANDARD_TAGS)
        if not is_scalar or _is_null(item):
            raise ValueError(f"YAML does not read a value of {name} as text; {_QUOTE_HINT}")
    return [item.value for item in items]


def _negated(flag: str) -> str:
    if flag.startswith("--no-"):
        return flag.replace("--no-", "--", 1)
    return flag.replace("--", "--no-", 1)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == f"{_STANDARD_TAGS}null"


def _is_blank(node: yaml.Node) -> bool:
    return _is_null(node) or (isinstance(node, yaml.SequenceNode) and not node.value)
