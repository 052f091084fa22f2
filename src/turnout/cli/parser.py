"""An argument parser that takes vLLM's spellings: underscores, dotted keys and `--config FILE`."""

import argparse
import json
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from turnout.config.flags import deep_merge, whole_number
from turnout.errors import Problems

CONFIG_FLAG = "--config"
_LEVEL_FLAG = "--optimization-level"


class FlexibleArgumentParser(argparse.ArgumentParser):
    """An `ArgumentParser` that also reads these forms of the flags that it has:

    - `--max_model_len` for `--max-model-len`;
    - `--limit-mm-per-prompt.video 0` for `--limit-mm-per-prompt '{"video": 0}'`;
    - `-O2`, `-O=2` or `-O 2` for `--optimization-level 2`;
    - `--config FILE`, a YAML file of flags that the command line overrules, unless the parser has
      a `--config` of its own.

    It reads on after a bad value, so that its error has a line for each.
    """

    # Flags whose value may start with a dash, as in `--kernels -triton`. argparse would take that
    # value for a flag.
    free_text_flags: tuple[str, ...] = ("--kernels",)

    def __init__(self, *arguments: Any, add_json_tip: bool = False, **options: Any) -> None:
        """Makes a parser. `add_json_tip` is for vLLM's help text, and has no effect."""
        super().__init__(*arguments, **options)
        self.config_files: list[Path] = []  # those of the last command line
        self.problems = Problems()  # likewise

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
        self.problems = Problems()
        words = self._normalize(sys.argv[1:] if args is None else args)
        self.config_files = []
        if self._reads_config_files():
            with self.problems.collecting():
                paths = _pop_flag(words, CONFIG_FLAG)
                self.config_files = [Path(path).expanduser() for path in paths]
        for path in self.config_files:
            with self.problems.collecting():
                from_files |= self._apply_config(path, words, namespace)
        self._warn_of_repeats(words)
        with _made_optional(from_files):
            parsed = super().parse_known_args(words, namespace)
        self.report_problems()
        return parsed

    def report_problems(self) -> None:
        """Exits with an error if any flag of the last command line was malformed."""
        if self.problems.messages:
            self.error("\n".join(self.problems.messages))

    def _match_argument(self, action: argparse.Action, arg_strings_pattern: str) -> int:
        """Returns how many words a flag takes, and records a missing value."""
        try:
            return super()._match_argument(action, arg_strings_pattern)
        except argparse.ArgumentError as error:
            self.problems.messages.append(str(error))
            return 0

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """Converts a flag's words. For a bad or a missing value, argparse then skips the flag."""
        if not action.option_strings:
            return super()._get_values(action, arg_strings)
        if not arg_strings and action.nargs in (None, "+"):
            return argparse.SUPPRESS
        try:
            return super()._get_values(action, arg_strings)
        except argparse.ArgumentError as error:
            self.problems.messages.append(str(error))
            return argparse.SUPPRESS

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
        for flag, texts in self._join_dotted(read_config_file(path, actions, self.problems)):
            action = actions[flag]
            if action in on_command_line:
                continue
            try:
                values = [self._get_value(action, text) for text in texts]
                for value in values:
                    self._check_value(action, value)
            except argparse.ArgumentError as error:
                self.problems.messages.append(f"{path}: {error}")
                continue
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
        words = self._spell_out_levels(list(argv))
        while words:
            word = words.popleft()
            name, equals, value = word.partition("=")
            spelling, dot, keys = name.partition(".")
            action = actions.get(spelling) or actions.get(spelling.replace("_", "-"))
            if action is None or " " in name or (dot and action.nargs == 0):
                normalized.append(word)
                continue
            flag = self._canonical_flag(action, spelling)
            if dot:
                with self.problems.collecting():
                    if not equals:
                        value = _next_value(words, name)
                    self._set_dotted(dotted_values.setdefault(flag, {}), name, keys, value)
            elif equals and action.nargs == 0:
                self.problems.messages.append(f"{flag} takes no value")
            elif flag in self.free_text_flags and action.nargs is None and not equals:
                following = words.popleft() if words else None
                normalized.append(flag if following is None else f"{flag}={following}")
            else:
                normalized.append(flag + equals + value)

        for flag, tree in dotted_values.items():
            with self.problems.collecting():
                self._add_json_flag(normalized, flag, tree)
        return normalized

    def _spell_out_levels(self, words: list[str]) -> deque[str]:
        """Rewrites `-O` with a number. With JSON or a dotted key, it is --compilation-config."""
        if _LEVEL_FLAG not in self._option_string_actions:
            return deque(words)
        rewritten: deque[str] = deque()
        for word in words:
            previous = rewritten[-1] if rewritten else None
            level = re.fullmatch(r"-O=?(\d+)", word)
            if previous == "-O" and word.isdecimal():
                rewritten[-1] = f"{_LEVEL_FLAG}={word}"
            elif level and previous not in self.free_text_flags:
                rewritten.append(f"{_LEVEL_FLAG}={level[1]}")
            else:
                rewritten.append(word)
        return rewritten

    def _add_json_flag(self, words: list[str], flag: str, tree: dict[str, Any]) -> None:
        """Adds a flag with the JSON value `tree`, merged into any that the words already give."""
        json_texts = _pop_flag(words, flag)
        if len(json_texts) > 1:
            self._warn_of_repeat(flag)
        base = _json_or_text(json_texts[-1]) if json_texts else {}
        if not isinstance(base, dict):
            raise ValueError(f"{flag} must be a JSON object to go with {flag}.{next(iter(tree))}")
        words.append(f"{flag}={json.dumps(deep_merge(base, tree))}")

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
        self.warn(f"{flag} is given more than once; the last one holds")

    def warn(self, message: str) -> None:
        """Prints a warning about the command line."""
        program = self.prog.split()[0]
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


def _next_value(words: deque[str], flag: str) -> str:
    if not words or words[0].startswith("--"):
        raise ValueError(f"{flag} needs a value")
    return words.popleft()


def _pop_flag(words: list[str], flag: str) -> list[str]:
    """Removes every use of a flag from the words, and returns its values in order."""
    values = []
    kept = []
    remaining = deque(words)
    try:
        while remaining:
            word = remaining.popleft()
            name, equals, value = word.partition("=")
            if name == flag:
                values.append(value if equals else _next_value(remaining, flag))
            else:
                kept.append(word)
    finally:  # A use without a value goes too, or argparse would report it again.
        words[:] = [*kept, *remaining]
    return values


def _json_or_text(text: str) -> Any:
    """Returns a dotted flag's value as JSON, as a number with a suffix, or else as text."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(argparse.ArgumentTypeError):
        if text[-1:].isalpha():  # such as 1M
            return whole_number(text)
    return text
