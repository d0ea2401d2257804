"""Compares a region of nvFuser with torch, once for each layout of its operands.

Beside a transposed tensor, nvFuser miscompiles some reductions without an error, as Qwen3's norm of queries and keys
before the rotary product. No rule on the trace is known that tells which.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from thunder.core import prims
from thunder.core.symbol import BoundSymbol
from torch import Tensor

from thunder_lossfuse import _internals
from thunder_lossfuse._sites import walk

_TOLERANCE = 1 / 16  # of the largest element: far above rounding, and far below a read of the wrong elements
_ROUNDINGS = 4  # where terms cancel, the result is only as exact as this many roundings of the operands


def reduces(region: BoundSymbol) -> bool:
    return any(prims.OpTags.REDUCTION_OP in (each.sym.tags or ()) for each in walk(region))


class Comparison:
    def __init__(self, region: BoundSymbol) -> None:
        self._region = region
        self._transposes = any(each.sym is prims.transpose for each in walk(region))
        self._seen: set[Any] = set()

    def refutes(self, args: Sequence[Any], results: Sequence[Any]) -> bool:
        layouts = tuple((each.shape, each.stride()) for each in args if isinstance(each, Tensor))
        if layouts in self._seen:
            return False
        self._seen.add(layouts)
        is_at_risk = self._transposes or any(_is_transposed(*each) for each in layouts)
        return is_at_risk and self._differs_from_torch(args, results)

    def _differs_from_torch(self, args: Sequence[Any], results: Sequence[Any]) -> bool:
        """A difference stands unless rounding is shown to explain it."""
        differs = False
        with suppress(RuntimeError):  # torch may lack the memory, or an operation of nvFuser's own
            in_torch = _internals.region_in_torch(self._region)
            expected = in_torch(*args)
            if differs := any(map(_differ, results, expected)):
                differs = any(map(_differ, results, expected, in_torch(*map(_rounded_up, args))))
        return differs


def _is_transposed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]
    return steps != sorted(steps, reverse=True)


def _rounded_up(operand: Any) -> Any:
    """Half precision is computed in fp32, so its own coarse rounding would hide real faults."""
    if not isinstance(operand, Tensor) or operand.dtype not in (torch.float32, torch.float64):
        return operand
    return operand * (1 + torch.finfo(operand.dtype).eps * operand.sign())


def _differ(actual: Any, expected: Any, after_rounding: Any = None) -> bool:
    """Rounding may decide a comparison or an index, so only floats count."""
    if not (isinstance(expected, Tensor) and expected.is_floating_point() and expected.numel()):
        return False
    expected = _finite(expected)
    noise = 0 if after_rounding is None else (_finite(after_rounding) - expected).abs_().max()
    return bool((_finite(actual) - expected).abs_().max() > _TOLERANCE * expected.abs().max() + _ROUNDINGS * noise)


def _finite(values: Tensor) -> Tensor:
    return values.float().nan_to_num(0, 0, 0)
