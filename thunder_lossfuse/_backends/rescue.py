"""Runs a region in torch if nvFuser fails on it.

On an H100, a softmax of wide rows that cannot be read in vectors hits an internal assertion. That depends on strides
and alignment, which a trace does not know, so the region is tried first. Wide rows in fp64 are not tried, as their
kernel can crash the process.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from thunder.core import prims
from thunder.core.proxies import pyval
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse import _internals
from thunder_lossfuse._backends.primitives import torch_dtype
from thunder_lossfuse._nvfuser import NVFUSER
from thunder_lossfuse._sites import sites_within, walk

WIDE_ROW = 16384  # classes
# torch would draw other random numbers than the rest of the trace, and a write may have happened already.
_NOT_REPEATABLE = (prims.copy_, prims.uniform, prims.uniform_philox)


def with_rescue(bsym: BoundSymbol) -> BoundSymbol:
    """Any operation but a region that holds a loss is returned as it is."""
    if not bsym.sym.is_fusion or getattr(bsym.sym.executor, "name", None) != NVFUSER:
        return bsym
    if all(site.fallback for site in sites_within(bsym)) or any(each.sym in _NOT_REPEATABLE for each in walk(bsym)):
        return bsym
    return _internals.with_wrapped_call(bsym, partial(_Rescued, bsym))


class _Rescued:
    def __init__(self, region: BoundSymbol, fused: Callable[..., Any]) -> None:
        self._region, self._fused = region, fused
        self._in_torch: Callable[..., Any] | None = None
        if any(map(_reduces_wide_rows_in_fp64, walk(region))):
            self._give_up_fusing()

    def __getattr__(self, name: str) -> Any:
        """Thunder's tools inspect a region through its attributes."""
        return getattr(object.__getattribute__(self, "_fused"), name)

    def __call__(self, *args: Any) -> Any:
        if self._in_torch is None:
            try:
                return self._fused(*args)
            except RuntimeError as error:
                if not _is_compile_failure(str(error)):
                    raise
            self._give_up_fusing()
        assert self._in_torch is not None
        return [each.contiguous() if isinstance(each, torch.Tensor) else each for each in self._in_torch(*args)]

    def _give_up_fusing(self) -> None:
        note = 'nvFuser fails on these operands, so torch runs it, slowly and in much memory. Try backend="triton"'
        for site in sites_within(self._region):
            site.notes.append(note)
            warnings.warn(f"thunder_lossfuse: {site.loss} at {site.source}: {note}", stacklevel=1)
        self._in_torch = _internals.region_in_torch(self._region)


def _reduces_wide_rows_in_fp64(bsym: BoundSymbol) -> bool:
    if bsym.sym not in (prims.amax, prims.sum) or torch_dtype(rows := bsym.args[0]) is not torch.float64:
        return False
    return bsym.output.ndim > 0 and any(pyval(rows.shape[dim]) > WIDE_ROW for dim in bsym.args[1])


def _is_compile_failure(message: str) -> bool:
    return "Fuser" in message and "CUDA error" not in message and "out of memory" not in message
