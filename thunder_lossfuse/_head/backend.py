"""What the driver asks of a back end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from thunder_lossfuse._core.query import Head, Readout
from thunder_lossfuse._head.rows import ActiveRows
from thunder_lossfuse._planner.walk import Walk


class Tile(NamedTuple):
    """The factors of the gradient GEMMs. A back end may move a factor for each row from the first to the others."""

    grad_logits: Tensor
    extended: Tensor  # the same for the parameters' GEMMs, perhaps with more rows
    hidden: Any  # these three may be None where no gradient needs them
    adapter_hidden: Any
    ones: Any  # its columns add up to 1


@dataclass
class Kept:
    """The exponentials of a forward pass's first rows, which spare its backward pass their logits."""

    walk: Walk
    rows: ActiveRows
    _arguments: dict[str, Any]

    def take(self) -> dict[str, Any]:
        """They are freed once the caller is done with them."""
        arguments, self._arguments = self._arguments, {}
        return arguments


class RowResults(NamedTuple):
    values: Tensor  # each row's loss, or else all the query's columns
    row_stats: Any = None  # what spares a later walk of the same back end some work
    kept: Kept | None = None


@dataclass
class Backend(ABC):
    """Makes the tiles of one walk, and holds its buffers. The readout's vectors have only the rows that take part."""

    walk: Walk
    readout: Readout
    head: Head  # whose weights the GEMMs read
    rows: ActiveRows
    grad_output: Any  # multiplies the readout's weights: None, a float or a tensor
    row_stats: Any  # for a walk `from_row_stats`
    kept: Any = None  # for one that also has `kept_rows`

    @abstractmethod
    def __post_init__(self) -> None: ...

    @abstractmethod
    def tile(self, part: slice, classes: slice) -> Tile | None:
        """Computes the values of these rows and, if the walk has gradients, the gradient of these logits."""

    def add_grads(self, tile: Any, part: slice, classes: slice, grads: Head) -> None:
        """For a back end that multiplies its tiles itself, and so makes no `Tile`."""
        raise NotImplementedError

    def finish(self, grads: Head) -> None:  # noqa: B027
        """Adds what a back end has left for after the last tile."""

    @abstractmethod
    def product_buffer(self, part: slice, grad: Tensor) -> Tensor:
        """Returns where the GEMMs write these rows' part of a gradient of hidden states."""

    @abstractmethod
    def finish_rows(self, part: slice, products: Head, grads: Head) -> None:
        """Takes the `products` to their place in `grads`, after the rows' last tile."""

    @abstractmethod
    def results(self) -> RowResults: ...
