"""The table that `explain` returns, for either front end."""

from collections import Counter
from typing import Any, NamedTuple

from tabulate import tabulate

_HEADERS = ("loss", "source", "calls", "fused with", "back end", "note")


class Row(NamedTuple):
    loss: str
    source: str
    fused_with: str
    backend: str
    note: str = ""


class PrecisionLog:
    """Stands for grad_precision="fp8" in the queries of one head, and keeps what became of it.

    The count of the rows decides that, so it is known only once a gradient has been computed.
    """

    def __init__(self) -> None:
        self._note = ""

    def note_gradient(self, why_no_fp8: str | None) -> None:
        self._note = f"default precision, as {why_no_fp8}" if why_no_fp8 else "the gradient's tail is in fp8"

    def added_to(self, row: Row) -> Row:
        return row._replace(note="; ".join(filter(None, (row.note, self._note))))


class WalkLog:
    """The walks over one head's logits in its last step, from which `explain` tells its costs."""

    def __init__(self, rows: int | None = None) -> None:
        self.rows = rows  # of the head, if a walk may be planned for only some of them
        self.walks: list[Any] = []


def noted(calls: Counter[Row], precision: PrecisionLog | None) -> Counter[Row]:
    """Adds the precision to the rows of a fused head."""
    if precision is None:
        return calls
    return Counter(
        {precision.added_to(row) if "linear" in row.fused_with else row: count for row, count in calls.items()}
    )


class Table(str):
    """Shows as a table in a REPL or a notebook too."""

    def __repr__(self) -> str:
        return str(self)


def table(calls: Counter[Row], if_empty: str, heads: str = "") -> str:
    """`heads` is a second table."""
    cells = [[*row[:2], count, *row[2:]] for row, count in calls.items()]
    return Table("\n\n".join(filter(None, (tabulate(cells, headers=_HEADERS) if cells else if_empty, heads))))


def in_mebibytes(size: float) -> str:
    return f"{size / 2**20:.0f} MiB" if size >= 100 * 2**20 else f"{size / 2**20:.3g} MiB"
