"""Keeps from nvFuser the views on which it gives wrong results without an error. torch makes them instead.

Once a cut to one element is reshaped, nvFuser may read consecutive elements in place of every n-th. And it miscompiles
some reductions whose region also transposes, as Qwen3's norm of queries and keys before the rotary product. It follows
the strides of such a view if that is an operand.
"""

from collections.abc import Callable, Sequence
from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.extend import FusionExecutor

from thunder_lossfuse._core.tensors import are_static
from thunder_lossfuse._thunder import patches
from thunder_lossfuse._thunder.traces.environment import active_executors
from thunder_lossfuse._thunder.traces.registry import registry


def _slices_to_one(
    a: TensorProxy, start_indices: Sequence[int], end_indices: Sequence[int], strides: object = None
) -> bool:
    """A symbolic bound may do so in a later call."""
    return any(
        not are_static(start, end) or (end - start == 1 and not (are_static(size) and size == 1))
        for size, start, end in zip(a.shape, start_indices, end_indices, strict=True)
    )


def _crops_to_one(a: TensorProxy, padding_value: object, padding_config: Sequence[tuple[int, int, int]]) -> bool:
    return any(
        not are_static(low, high) or (min(low, high) < 0 and (not are_static(size) or size + low + high == 1))
        for size, (low, high, _) in zip(a.shape, padding_config, strict=True)
    )


def keep_from(nvfuser: FusionExecutor) -> None:
    refusals: dict[Any, Callable[..., bool]] = {
        prims.slice_prim: _slices_to_one,
        prims.pad: _crops_to_one,
        prims.transpose: lambda *_, **__: True,
    }
    for symbol, refuses in refusals.items():
        patches.add_refusal(nvfuser, symbol, refuses, lambda: registry in active_executors())
