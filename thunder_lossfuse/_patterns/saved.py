"""Looks after what a loss saves for its backward pass."""

import torch
from thunder.core.proxies import ProxyTag, TensorProxy

from thunder_lossfuse._patterns.dataflow import Dataflow
from thunder_lossfuse._patterns.steps import Kind, step_before
from thunder_lossfuse._rules.operators import pass_through

# Opaque, because nvFuser would see through a clone and save the original after all.
snapshot = pass_through("lossfuse_snapshot", torch.clone)


def recompute_from_narrow_source(tensor: TensorProxy, flow: Dataflow) -> None:
    """If `tensor` comes cheaply from an upcast, has the backward pass redo that, so the narrow tensor is saved."""
    chain = []
    while (step := step_before(tensor, flow)) and step.kind not in (Kind.DOWNCAST, Kind.SOFTMAX, Kind.LOG_SOFTMAX):
        if flow.is_returned(tensor):
            return  # it stays alive anyway
        chain.append(tensor)
        if step.kind is Kind.UPCAST:
            for wide in chain:
                wide.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
            return
        tensor = step.source
