"""Undoes a slice of the rows, for one value a row.

It is opaque, because nvFuser reads the wrong elements when it pads a slice of a strided tensor, and fails on an
expanded one. The host also runs it faster than a region.
"""

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from thunder_lossfuse._registry import opaque
from thunder_lossfuse._tasks import Shape

Bounds = tuple[Shape, Shape]  # the starts and the ends


def _padded(values: torch.Tensor, taken: Bounds | None, shape: Shape, at: Bounds, filler: int) -> torch.Tensor:
    result = values.new_full(shape, filler)
    result[tuple(map(slice, *at))] = values if taken is None else values[tuple(map(slice, *taken))]
    return result


PAD: Symbol = opaque(
    "lossfuse_pad",
    lambda values, taken, shape, at, filler: TensorProxy(like=values, shape=shape),
    _padded,
    lambda *args: PAD(*args),
)


def padded(values: TensorProxy, shape: Shape, at: Bounds, filler: int = 0, taken: Bounds | None = None) -> TensorProxy:
    """A tensor of `shape` that holds the values, or the `taken` slice of them. They get no gradient."""
    return PAD(values, taken and _as_tuples(taken), tuple(shape), _as_tuples(at), filler)


def _as_tuples(bounds: Bounds) -> Bounds:
    return tuple(bounds[0]), tuple(bounds[1])
