"""Tells autograd of nvFuser's writes in place, which leave a tensor's version unchanged.

A loss saves its logits, where eager does not. Had another trace overwritten them unseen, its gradient would be wrong.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform

from thunder_lossfuse import _internals
from thunder_lossfuse._environment import nvfuser_runs_on
from thunder_lossfuse._patterns.dataflow import tensor_inputs, written_by
from thunder_lossfuse._patterns.edits import with_operations
from thunder_lossfuse._registry import opaque

_count_write = opaque("lossfuse_count_write", lambda tensor: None, torch.autograd.graph.increment_version)


def count_fused_writes(bsyms: Sequence[BoundSymbol]) -> None:
    """Arranges it for the compilation in progress. The regions do not exist yet."""
    if any(nvfuser_runs_on(tensor.device) for bsym in bsyms for tensor in written_by(bsym)):
        _internals.add_transform_once(_CountWrites)


def _counts_before(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
    written = {tensor.name for tensor in written_by(bsym)} if bsym.sym.is_fusion else set()
    return (_count_write.bind(tensor, output=None) for tensor in tensor_inputs(bsym) if tensor.name in written)


class _CountWrites(Transform):
    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        bsyms = [each for bsym in computation_trace.bound_symbols for each in (*_counts_before(bsym), bsym)]
        return with_operations(computation_trace, bsyms, "lossfuse write counts")
