"""The table that `explain` returns, for either front end."""

from collections import Counter
from typing import NamedTuple

from tabulate import tabulate

_HEADERS = ("loss", "source", "calls", "fused with", "back end", "note")


class Row(NamedTuple):
    loss: str
    source: str
    fused_with: str
    backend: str
    note: str = ""


class _Table(str):
    """Shows as a table in a REPL or a notebook too."""

    def __repr__(self) -> str:
        return str(self)


def table(calls: Counter[Row], if_empty: str) -> str:
    cells = [[*row[:2], count, *row[2:]] for row, count in calls.items()]
    return _Table(tabulate(cells, headers=_HEADERS) if cells else if_empty)
