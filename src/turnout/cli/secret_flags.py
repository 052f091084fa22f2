"""Keeps a key that is misplaced on the command line out of the errors about it."""

import re
from collections.abc import Sequence

from turnout.errors import Problems

# More words after the name, as in `--api-key-file`, make another flag.
_SECRET_FLAG = re.compile(r"--(api[-_]key|hf[-_]token)(?![a-z_-]+(=|$))")
# A random key that starts with a dash hardly ever has one of these forms.
_LIKELY_FLAG = re.compile(r"(-[a-zO]{0,4}\d*|--[a-z][a-z0-9_-]*)([=. ].*)?", re.DOTALL)


def has_secret(words: Sequence[str]) -> bool:
    """Returns whether a command line has a flag whose value is a key."""
    return any(map(_SECRET_FLAG.match, words))


def drop_misplaced_secrets(words: Sequence[str], problems: Problems) -> list[str]:
    """Returns the words without the keys that argparse would misread and quote, and records those.

    Such a key starts with a dash, or is in one word with its flag, as in `"--api-key KEY"`.
    """
    kept = []
    secret_flag = None  # the flag whose values come next
    for word in words:
        match = _SECRET_FLAG.match(word)
        if match and word[match.end() :][:1] not in ("", "="):
            problems.messages.append(f"{match[0]} and its value must be two arguments")
            continue
        if secret_flag and word.startswith("-") and not _LIKELY_FLAG.fullmatch(word):
            problems.messages.append(
                f"the argument after {secret_flag} is no flag; "
                f"write a key that starts with a dash as {secret_flag}=KEY"
            )
            continue
        if word.startswith("-"):
            secret_flag = word if _SECRET_FLAG.fullmatch(word) else None
        kept.append(word)
    return kept
