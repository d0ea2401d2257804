"""Merges the linear layer that makes the logits into a cross-entropy, or says why not."""

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.options import HeadOptions
from thunder_lossfuse._core.tensors import is_detached
from thunder_lossfuse._recognition.layers import DETACHED, operands_of
from thunder_lossfuse._recognition.logits import CLASSES_MIXED, Logits
from thunder_lossfuse._recognition.records import Kind, Known
from thunder_lossfuse._thunder.operators.losses import cross_entropy, linear_cross_entropy
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.passes.absorb import labels_for, names_of, operands_read_by
from thunder_lossfuse._thunder.traces.environment import requested_budget
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.sites import site_of


def merge_head(loss: BoundSymbol, flow: Knowledge) -> TensorProxy | None:
    """Ignored rows cost nothing here, so any slice will do. A reshape that mixes symbolic sizes fails on the labels."""
    if loss.sym is not cross_entropy:
        return None
    (operand,), site = operands_read_by(loss, flow), site_of(loss)
    logits = operand.unwound(lambda _, earlier: not _why_needed(earlier.skipped[0], loss, flow))
    root, roundings = logits.root, _roundings(logits)
    reason = _why_needed(root, loss, flow) or refusals.of_layer(root, flow)
    if not reason and logits.dims != (root.ndim - 1,):
        reason = CLASSES_MIXED
    if not reason and len(set(roundings)) > 1:
        reason = "the logits are cast down after a scale or another such cast. Cast once, first"
    if reason or not root.linear:
        site.notes += refusals.notes(reason, operand.root.tensor, flow) or refusals.notes(reason, root.tensor, flow)
        return None
    _, labels, class_weights, given = loss.args
    options = HeadOptions(
        **vars(given) | {"dim": logits.dims[0], "scaling": logits.scaling},
        operand_dtype=root.dtype,
        rounding=roundings[0] if roundings else None,
        memory_budget=site.memory_budget or requested_budget(),
    )
    site.fused[:0] = ["linear", *names_of(logits.skipped, flow)]
    labels = labels_for(logits, labels, options.ignore_index, flow)
    result = linear_cross_entropy(*operands_of(root.linear), labels, class_weights, options)
    return logits.to_operand_rows(result) if options.reduction == "none" else result


def _why_needed(logits: Known, loss: BoundSymbol, flow: Knowledge) -> str | None:
    """Logits can be skipped only if nothing but the way to the loss sees them, and their gradient passes."""
    if not flow.has_one_consumer(logits.tensor):
        return refusals.of_readers(logits.tensor, flow, [loss])
    return DETACHED if logits.is_detached and not is_detached(loss.output) else None


def _roundings(logits: Logits) -> list[torch.dtype | None]:
    """Lists the dtype of each cast that loses bits of the layer's result, with None for a scale before one."""
    found: list[torch.dtype | None] = []
    for each in reversed(logits.skipped):
        if each.before(Kind.DOWNCAST) and torch.promote_types(each.dtype, logits.root.dtype) is not each.dtype:
            found.append(each.dtype)
        elif found and each.before(Kind.SCALE, Kind.TANH):
            found.append(None)
    return found
