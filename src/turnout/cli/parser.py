"""An argument parser that takes vLLM's spellings: underscores, dotted keys and `--config FILE`."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from turnout.config.flags import whole_number

CONFIG_FLAG = "--config"


class FlexibleArgumentParser(argparse.ArgumentParser):
    """An `ArgumentParser` that also reads these forms of the flags that it has:

    - `--max_model_len` for `--max-model-len`;
    - `--limit-mm-per-prompt.video 0` for `--limit-mm-per-prompt '{"video": 0}'`;
    - `--config FILE`, a YAML file of flags that the command line overrules, unless the parser has
      a `--config` of its own.
    """

    # Flags whose value may start with a dash, as in `--kernels -triton`. argparse would take that
    # value for a flag.
    free_text_flags: tuple[str, ...] = ("--kernels",)

    def __init__(self, *arguments: Any, add_json_tip: bool = False, **options: Any) -> None:
        """Makes a parser. `add_json_tip` is for vLLM's help text, and has no effect."""
        super().__init__(*arguments, **options)
        self.config_files: list[Path] = []  # those of the last command line

    def add_config_flag(self) -> None:
        """Shows `--config` in the help."""
        about = "flags in YAML; the command line overrules them"
        self.add_argument(CONFIG_FLAG, metavar="FILE", help=about, dest=argparse.SUPPRESS)

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        """Applies the config files, and parses the command line in argparse's own spelling."""
        namespace = argparse.Namespace() if namespace is None else namespace
        from_files: set[argparse.Action] = set()
        try:
            words = self._normalize(sys.argv[1:] if args is None else args)
            if self._reads_config_files():
                paths = _pop_flag(words, CONFIG_FLAG)
                self.config_files = [Path(path).expanduser() for path in paths]
            for path in self.config_files:
                from_files |= self._apply_config(path, words, namespace)
        except ValueError as error:
            self.error(str(error))
        self._warn_of_repeats(words)
        with _made_optional(from_files):
            return super().parse_known_args(words, namespace)

    def _reads_config_files(self) -> bool:
        own_flag = self._option_string_actions.get(CONFIG_FLAG)
        if own_flag:
            return own_flag.dest == argparse.SUPPRESS
        return self._subparsers is None  # otherwise the flag is left to the subcommand

    def _apply_config(
        self, path: Path, words: list[str], namespace: argparse.Namespace
    ) -> set[argparse.Action]:
        """Stores the file's flags that the command line lacks, and returns their actions."""
        from turnout.cli.config_file import read_config_file

        actions = self._option_string_actions
        on_command_line = {actions.get(word.partition("=")[0]) for word in words}
        applied = set()
        for flag, texts in self._join_dotted(read_config_file(path, actions)):
            action = actions[flag]
            if action in on_command_line:
                continue
            try:
                values = [self._get_value(action, text) for text in texts]
                for value in values:
                    self._check_value(action, value)
            except argparse.ArgumentError as error:
                raise ValueError(f"{path}: {error}") from None
            takes_one_value = action.nargs in (None, "?")
            action(self, namespace, values[0] if takes_one_value else values, flag)
            applied.add(action)
        return applied

    def _join_dotted(self, uses: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
        """Merges a file's dotted keys into the JSON value of their flag."""
        nested = {flag.partition(".")[0] for flag, _ in uses if "." in flag}
        joined = []
        words = []
        for flag, texts in uses:
            if flag.partition(".")[0] in nested:
                words.append(f"{flag}={texts[0]}")
            else:
                joined.append((flag, texts))
        for word in self._normalize(words):
            flag, _, text = word.partition("=")
            joined.append((flag, [text]))
        return joined

    def _normalize(self, argv: Iterable[str]) -> list[str]:
        """Returns the same command line in the spelling that argparse takes."""
        actions = self._option_string_actions
        normalized: list[str] = []
        dotted_values: dict[str, dict[str, Any]] = {}  # the JSON object that each flag builds
        words = iter(argv)
        for word in words:
            name, equals, value = word.partition("=")
            spelling, dot, keys = name.partition(".")
            action = actions.get(spelling) or actions.get(spelling.replace("_", "-"))
            if action is None or " " in name or (dot and action.nargs == 0):
                normalized.append(word)
                continue
            flag = self._canonical_flag(action, spelling)
            if dot:
                if not equals:
                    value = _next_value(words, name)
                self._set_dotted(dotted_values.setdefault(flag, {}), name, keys, value)
            elif flag in self.free_text_flags and action.nargs is None and not equals:
                following = next(words, None)
                normalized.append(flag if following is None else f"{flag}={following}")
            else:
                normalized.append(flag + equals + value)

        for flag, tree in dotted_values.items():
            self._add_json_flag(normalized, flag, tree)
        return normalized

    def _add_json_flag(self, words: list[str], flag: str, tree: dict[str, Any]) -> None:
        """Adds a flag with the JSON value `tree`, merged into any that the words already give."""
        json_texts = _pop_flag(words, flag)
        if len(json_texts) > 1:
            self._warn_of_repeat(flag)
        base = _json_or_text(json_texts[-1]) if json_texts else {}
        if not isinstance(base, dict):
            raise ValueError(f"{flag} must be a JSON object to go with {flag}.{next(iter(tree))}")
        words.append(f"{flag}={json.dumps(_deep_merge(base, tree))}")

    @staticmethod
    def _canonical_flag(action: argparse.Action, spelling: str) -> str:
        """Returns one name for all the names of a flag that has a value.

        A switch keeps its name, since that says whether it is on.
        """
        if action.nargs != 0:
            return max(action.option_strings, key=len)
        return spelling if spelling in action.option_strings else spelling.replace("_", "-")

    def _set_dotted(self, tree: dict[str, Any], name: str, keys: str, value: str) -> None:
        """Stores the value of a dotted flag in the JSON object that the flag builds."""
        *parents, last = keys.split(".")
        for key in parents:
            tree = tree.setdefault(key, {})
            if not isinstance(tree, dict):
                raise ValueError(f"{name} contradicts an earlier flag")
        if last.endswith("+"):  # appends to a list
            earlier = tree.get(last[:-1], [])
            items = earlier if isinstance(earlier, list) else [earlier]
            tree[last[:-1]] = items + [_json_or_text(item) for item in value.split(",")]
            return
        if last in tree:
            self._warn_of_repeat(name)
        tree[last] = _json_or_text(value)

    def _warn_of_repeats(self, words: list[str]) -> None:
        flags = Counter(word.partition("=")[0] for word in words)
        for flag, count in flags.items():
            action = self._option_string_actions.get(flag)
            if count > 1 and isinstance(action, argparse._StoreAction):
                self._warn_of_repeat(flag)

    def _warn_of_repeat(self, flag: str) -> None:
        program = self.prog.split()[0]
        message = f"{flag} is given more than once; the last one holds"
        print(f"{program}: warning: {message}", file=sys.stderr)


@contextmanager
def _made_optional(actions: set[argparse.Action]) -> Iterator[None]:
    """Lets the command line leave out these flags, even if they are required."""
    required = [action for action in actions if action.required]
    for action in required:
        action.required = False
    try:
        yield
    finally:
        for action in required:
            action.required = True


def _next_value(words: Iterator[str], flag: str) -> str:
    value = next(words, None)
    if value is None or value.startswith("--"):
        raise ValueError(f"{flag} needs a value")
    return value


def _pop_flag(words: list[str], flag: str) -> list[str]:
    """Removes every use of a flag from the words, and returns its values in order."""
    values = []
    kept = []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name == flag:
            values.append(value if equals else _next_value(remaining, flag))
        else:
            kept.append(word)
    words[:] = kept
    return values


def _deep_merge(base: Any, changes: Any) -> Any:
    """Returns `base` with the changes applied, key by key in nested objects."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _deep_merge(base.get(key), value) for key, value in changes.items()}


def _json_or_text(text: str) -> Any:
    """Returns a dotted flag's value as JSON, as a number with a suffix, or else as text."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(argparse.ArgumentTypeError):
        if text[-1:].isalpha():  # such as 1M
            return whole_number(text)
    return text
