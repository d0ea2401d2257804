"""Cuts work on the CPU into pieces, so that torch's wide temporaries are small beside a chunk."""

_PIECES = 16
_SMALLEST_PIECE = 2**14


def pieces(rows: int, columns: int, whole: int | None = None) -> list[slice]:
    """Of a matrix's rows, each with a small share of its elements, or of `whole`."""
    size = max(1, max((whole or rows * columns) // _PIECES, _SMALLEST_PIECE) // columns)
    return [slice(start, start + size) for start in range(0, rows, size)]
