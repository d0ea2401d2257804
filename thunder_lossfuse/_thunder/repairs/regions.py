"""Keeps nvFuser from what it gets wrong, and runs a region in torch if nvFuser fails on it or gives another result.

On an H100, a softmax of wide rows that cannot be read in vectors hits an internal assertion. That depends on strides
and alignment, which a trace does not know, so the region is tried first. A loss with several sums over very long rows
is not tried, as its kernel crashes the process.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy, pyval
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.executors.passes import del_last_used, transform_for_execution
from thunder.extend import FusionExecutor, get_always_executors
from torch import Tensor

from thunder_lossfuse._core.tensors import are_static
from thunder_lossfuse._thunder import internals, patches
from thunder_lossfuse._thunder.nvfuser import LONGEST_ROW_BYTES, NVFUSER
from thunder_lossfuse._thunder.traces.registry import active_executors, registry
from thunder_lossfuse._thunder.traces.sites import sites_within, walk

_TOLERANCE = 1 / 16  # of the largest element: far above rounding, and far below a read of the wrong elements
_ROUNDINGS = 4  # where terms cancel, the result is only as exact as this many roundings of the operands
# torch would draw other random numbers than the rest of the trace, or write a second time.
_NOT_REPEATABLE = (prims.uniform, prims.uniform_philox, prims.copy_)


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
    """Has torch make the views on which nvFuser gives wrong results without an error.

    Once a cut to one element is reshaped, nvFuser may read consecutive elements in place of every n-th. And it
    miscompiles some reductions whose region also transposes, as Qwen3's norm before the rotary product.
    """
    refusals: dict[Any, Callable[..., bool]] = {
        prims.slice_prim: _slices_to_one,
        prims.pad: _crops_to_one,
        prims.transpose: lambda *_, **__: True,
    }
    for symbol, refuses in refusals.items():
        patches.add_refusal(nvfuser, symbol, refuses, lambda: registry in active_executors())


def with_rescue(bsym: BoundSymbol) -> BoundSymbol:
    """Any operation but a region of nvFuser is returned as it is."""
    if not bsym.sym.is_fusion or getattr(bsym.sym.executor, "name", None) != NVFUSER:
        return bsym
    return internals.with_wrapped_call(bsym, partial(_Rescued, bsym))


class _Rescued:
    def __init__(self, region: BoundSymbol, fused: Callable[..., Any]) -> None:
        self._region, self._fused = region, fused
        self._in_torch: Callable[..., Any] | None = None
        self._sites = [site for site in sites_within(region) if not site.fallback]
        self._pads = any(inner.sym is prims.pad for inner in walk(region))
        self._is_repeatable = not any(inner.sym in _NOT_REPEATABLE for inner in walk(region))
        # torch would take several copies of a loss's logits. The soak tries those regions in each layout.
        self._comparison = Comparison(region) if self._is_repeatable and not self._sites and reduces(region) else None
        if self._is_repeatable and self._sites and _would_crash(region):
            self._give_up_fusing()

    def __getattr__(self, name: str) -> Any:
        """Thunder's tools inspect a region through its attributes."""
        return getattr(object.__getattribute__(self, "_fused"), name)

    def __call__(self, *args: Any) -> Any:
        for arg in args:
            if not getattr(arg, "has_data", True):
                arg.data_ptr()  # the logits of `defer_logits` are computed when Python asks for this, but not C++
        if self._pads:
            args = tuple(map(_with_a_unit_stride, args))
        if self._in_torch is None:
            try:
                results = self._fused(*args)
            except RuntimeError as error:
                if not (self._is_repeatable and _is_nvfusers_own(str(error))):
                    raise
            else:
                if self._comparison is None or not self._comparison.refutes(args, results):
                    return results
            self._give_up_fusing()
        assert self._in_torch is not None
        return [result.contiguous() if isinstance(result, torch.Tensor) else result for result in self._in_torch(*args)]

    def _give_up_fusing(self) -> None:
        note = 'nvFuser fails on these operands, so torch runs it, slowly and in much memory. Try backend="triton"'
        for site in self._sites:
            site.notes.append(note)
            warnings.warn(f"thunder_lossfuse: {site.loss} at {site.source}: {note}", stacklevel=1)
        if not self._sites:
            warnings.warn("thunder_lossfuse: nvFuser fails on a region without a loss, so torch runs it", stacklevel=1)
        self._in_torch = region_in_torch(self._region)


def _with_a_unit_stride(operand: object) -> Any:
    """nvFuser reads the wrong elements when it pads a slice of a tensor that has gaps between all its elements."""
    if not isinstance(operand, Tensor) or operand.is_contiguous():
        return operand
    return operand.contiguous() if min(_steps(operand.shape, operand.stride()), default=1) > 1 else operand


def _would_crash(region: BoundSymbol) -> bool:
    """Whether it has two sums over rows that, with all operands, exceed a cluster of eight thread blocks."""
    sums = [inner for inner in walk(region) if inner.sym is prims.sum and inner.output.ndim]
    return sum(_row_bytes(total, region) > LONGEST_ROW_BYTES for total in sums) > 1


def _row_bytes(total: BoundSymbol, region: BoundSymbol) -> int:
    size, rows = _size(total.args[0]), _size(total.output)
    operands = [arg for arg in region.flat_args if isinstance(arg, TensorProxy) and _size(arg) >= size]
    return sum(operand.dtype.bytes for operand in operands) * size // max(rows, 1)


def _size(tensor: TensorProxy) -> int:
    return math.prod(map(pyval, tensor.shape))


def _is_nvfusers_own(message: str) -> bool:
    return "fuser" in message.lower() and "CUDA error" not in message and "out of memory" not in message


def reduces(region: BoundSymbol) -> bool:
    return any(prims.OpTags.REDUCTION_OP in (inner.sym.tags or ()) for inner in walk(region))


def region_in_torch(region: BoundSymbol) -> Callable[..., Any]:
    """Returns a function of the region's arguments that runs its operations one by one."""
    trace = TraceCtx()
    trace.kwargs = {}
    internals.set_arguments(trace, "region", region.flat_args)
    trace.bound_symbols = [*region.subsymbols, prims.python_return.bind(tuple(region.flat_outs), output=None)]
    trace.names.update(value.name for bsym in walk(region) for value in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
    return del_last_used(transform_for_execution(trace, get_always_executors())).python_callable()


class Comparison:
    """Compares a region with torch, once for each layout of its operands.

    `keep_from` keeps nvFuser from the transposes that are known to spoil a reduction. Their cause inside nvFuser is not
    known, so a reduction beside a transposed operand is still checked.
    """

    def __init__(self, region: BoundSymbol) -> None:
        self._region = region
        self._transposes = any(inner.sym is prims.transpose for inner in walk(region))
        self._seen: set[Any] = set()

    def refutes(self, args: Sequence[object], results: Sequence[object]) -> bool:
        layouts = tuple((arg.shape, arg.stride()) for arg in args if isinstance(arg, Tensor))
        if layouts in self._seen:
            return False
        self._seen.add(layouts)
        is_at_risk = self._transposes or any(_is_transposed(*layout) for layout in layouts)
        return is_at_risk and self._differs_from_torch(args, results)

    def _differs_from_torch(self, args: Sequence[object], results: Sequence[object]) -> bool:
        """A difference stands unless rounding is shown to explain it."""
        differs = False
        with suppress(RuntimeError):  # torch may lack the memory, or an operation of nvFuser's own
            in_torch = region_in_torch(self._region)
            expected = in_torch(*args)
            if differs := any(map(_differ, results, expected)):
                differs = any(map(_differ, results, expected, in_torch(*map(_rounded_up, args))))
        return differs


def _steps(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The strides that lead to another element."""
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]


def _is_transposed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    steps = _steps(shape, strides)
    return steps != sorted(steps, reverse=True)


def _rounded_up(operand: object) -> Any:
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
