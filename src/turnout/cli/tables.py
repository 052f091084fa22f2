"""Tables on standard output."""

import sys
from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_MIN_LABEL_WIDTH = 9


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str] = ()
) -> None:
    """Prints a table, with the columns that `numeric` names aligned to the right."""
    columns = [
        Column(name, justify="right" if name in numeric else "left", overflow="fold")
        for name in headers
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    width = None if sys.stdout.isatty() else 200  # a file has room for whole lines
    Console(width=width).print(table)


def print_labelled(lines: Sequence[tuple[str, str]], indent: int = 0) -> None:
    """Prints texts in a column beside their labels."""
    width = max([_MIN_LABEL_WIDTH, *(len(label) for label, _ in lines)])
    for label, text in lines:
        print(f"{'':<{indent}}{label:<{width}} {text}")
