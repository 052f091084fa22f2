"""Reads a `--config` file. The flag decides a value's type, not YAML, so `012345` and `3.10` stay as written."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from turnout.config.flags import json_value

# Any other flag that is left blank keeps its default. For these that would leave a server unprotected.
_NEVER_BLANK = ("--api-key", "--ssl-certfile")
_STANDARD_TAGS = "tag:yaml.org,2002:"
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_QUOTE_HINT = "put quotes around a value that starts with #, !, &, * or {"
FlagUse = tuple[str, list[str]]  # a flag, and the words that would follow it on the command line


def read_config_file(path: Path, actions: Mapping[str, argparse.Action]) -> list[FlagUse]:
    """Returns the flags that the file gives. `actions` are the parser's, by flag."""
    try:
        with path.open(
            "rb"
        ) as file:  # errors then quote no line of the file, which could hold a key
            loader = yaml.SafeLoader(file)
            return list(_flags(loader, actions))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error


def _flags(loader: yaml.SafeLoader, actions: Mapping[str, argparse.Action]) -> Iterator[FlagUse]:
    root = loader.get_single_node()
    if root is None or _is_null(root):
        return
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must map flags to their values, as in `port: 8000`")
    loader.flatten_mapping(root)
    for key, node in root.value:
        name, dot, subkeys = str(key.value).partition(".")
        flag = f"--{name}" if f"--{name}" in actions else f"--{name.replace('_', '-')}"
        action = actions.get(flag) or _switch_action(_negated(flag), actions)
        if (
            action is None
            or flag in ("--config", "--help")
            or (dot and action.type is not json_value)
        ):
            raise ValueError(f"there is no flag {flag}{dot}{subkeys}")
        if _is_blank(node):
            if flag in _NEVER_BLANK:
                raise ValueError(f"{name} has no value; {_QUOTE_HINT}")
        elif action.nargs == 0:
            yield from _switch(flag, loader.construct_document(node), actions)
        elif dot or (action.type is not None and isinstance(node, yaml.MappingNode)):
            yield flag + dot + subkeys, [json.dumps(_json(loader, node))]
        elif isinstance(action, argparse._AppendAction) and action.nargs is None:
            yield from ((flag, [text]) for text in _texts(name, node))
        else:
            texts = _texts(name, node)
            if len(texts) > 1 and action.nargs in (None, "?"):
                raise ValueError(f"{name} takes one value, not a list")
            yield flag, texts


def _json(loader: yaml.SafeLoader, node: yaml.Node) -> object:
    """Returns a nested value. Only what JSON takes for a number is one, so `012345` and `12:30` are text."""
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        return {str(key.value): _json(loader, value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_json(loader, item) for item in node.value]
    if _is_null(node) or node.tag == f"{_STANDARD_TAGS}bool":
        return loader.construct_object(node)
    if isinstance(node, yaml.ScalarNode) and not node.style and _JSON_NUMBER.fullmatch(node.value):
        return json.loads(node.value)
    return node.value


def _switch_action(flag: str, actions: Mapping[str, argparse.Action]) -> argparse.Action | None:
    action = actions.get(flag)
    return action if action and action.nargs == 0 else None


def _switch(flag: str, value: object, actions: Mapping[str, argparse.Action]) -> Iterator[FlagUse]:
    if not isinstance(value, bool):
        raise ValueError(f"{flag[2:]} must be true or false")
    spelt = flag if value else _negated(flag)
    if spelt in actions:
        yield spelt, []
    elif value:
        raise ValueError(f"there is no flag {flag}")


def _texts(name: str, node: yaml.Node) -> list[str]:
    """Returns a value, or the items of a list, as they are written."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        if (
            not isinstance(item, yaml.ScalarNode)
            or not item.tag.startswith(_STANDARD_TAGS)
            or _is_null(item)
        ):
            raise ValueError(f"YAML does not read a value of {name} as text; {_QUOTE_HINT}")
    return [item.value for item in items]


def _negated(flag: str) -> str:
    return f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag == f"{_STANDARD_TAGS}null"


def _is_blank(node: yaml.Node) -> bool:
    return _is_null(node) or (isinstance(node, yaml.SequenceNode) and not node.value)
