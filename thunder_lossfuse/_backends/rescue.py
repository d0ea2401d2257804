"""Runs a region in torch if nvFuser fails on it.

On an H100, a softmax of wide rows that cannot be read in vectors hits an internal assertion. That depends on strides
and alignment, which a trace does not know, so the region is tried first. A loss with several sums over very long rows
is not tried, as its kernel crashes the process. A result that differs from torch's counts as a failure too.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy, pyval
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse import _internals
from thunder_lossfuse._backends.comparison import Comparison, reduces
from thunder_lossfuse._nvfuser import NVFUSER
from thunder_lossfuse._sites import sites_within, walk

LONGEST_ROW_BYTES = 2**19
# torch would draw other random numbers than the rest of the trace, or write a second time.
_NOT_REPEATABLE = (prims.uniform, prims.uniform_philox, prims.copy_)


def with_rescue(bsym: BoundSymbol) -> BoundSymbol:
    """Any operation but a region of nvFuser is returned as it is."""
    if not bsym.sym.is_fusion or getattr(bsym.sym.executor, "name", None) != NVFUSER:
        return bsym
    if any(each.sym in _NOT_REPEATABLE for each in walk(bsym)):
        return bsym
    return _internals.with_wrapped_call(bsym, partial(_Rescued, bsym))


class _Rescued:
    def __init__(self, region: BoundSymbol, fused: Callable[..., Any]) -> None:
        self._region, self._fused = region, fused
        self._in_torch: Callable[..., Any] | None = None
        self._sites = [site for site in sites_within(region) if not site.fallback]
        # torch would take several copies of a loss's logits. The soak tries those regions in each layout.
        self._comparison = Comparison(region) if not self._sites and reduces(region) else None
        if self._sites and _would_crash(region):
            self._give_up_fusing()

    def __getattr__(self, name: str) -> Any:
        """Thunder's tools inspect a region through its attributes."""
        return getattr(object.__getattribute__(self, "_fused"), name)

    def __call__(self, *args: Any) -> Any:
        if self._in_torch is None:
            try:
                results = self._fused(*args)
            except RuntimeError as error:
                if not _is_nvfusers_own(str(error)):
                    raise
            else:
                if self._comparison is None or not self._comparison.refutes(args, results):
                    return results
            self._give_up_fusing()
        assert self._in_torch is not None
        return [each.contiguous() if isinstance(each, torch.Tensor) else each for each in self._in_torch(*args)]

    def _give_up_fusing(self) -> None:
        note = 'nvFuser fails on these operands, so torch runs it, slowly and in much memory. Try backend="triton"'
        for site in self._sites:
            site.notes.append(note)
            warnings.warn(f"thunder_lossfuse: {site.loss} at {site.source}: {note}", stacklevel=1)
        if not self._sites:
            warnings.warn("thunder_lossfuse: nvFuser fails on a region without a loss, so torch runs it", stacklevel=1)
        self._in_torch = _internals.region_in_torch(self._region)


def _would_crash(region: BoundSymbol) -> bool:
    """Whether it has two sums over rows that, with all operands, exceed a cluster of eight thread blocks."""
    sums = [each for each in walk(region) if each.sym is prims.sum and each.output.ndim]
    return sum(_row_bytes(each, region) > LONGEST_ROW_BYTES for each in sums) > 1


def _row_bytes(total: BoundSymbol, region: BoundSymbol) -> int:
    size, rows = _size(total.args[0]), _size(total.output)
    operands = [each for each in region.flat_args if isinstance(each, TensorProxy) and _size(each) >= size]
    return sum(each.dtype.bytes for each in operands) * size // max(rows, 1)


def _size(tensor: TensorProxy) -> int:
    return math.prod(map(pyval, tensor.shape))


def _is_nvfusers_own(message: str) -> bool:
    return "fuser" in message.lower() and "CUDA error" not in message and "out of memory" not in message
