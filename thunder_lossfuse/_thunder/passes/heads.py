"""Merges the linear layer that makes the logits into a cross-entropy, or says why not."""

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.query import label_loss_query
from thunder_lossfuse._core.tensors import is_detached
from thunder_lossfuse._recognition.layers import DETACHED, layer_names, operands_of, why_no_class_loss
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._thunder.operators.losses import cross_entropy, linear_cross_entropy
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.passes.absorb import fused_steps, labels_for, operands_read_by
from thunder_lossfuse._thunder.traces.environment import requested_budget
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.sites import site_of


def merge_head(loss: BoundSymbol, flow: Knowledge) -> TensorProxy | None:
    """Ignored rows cost nothing here, so any slice will do. A reshape that mixes symbolic sizes fails on the labels."""
    if loss.sym is not cross_entropy:
        return None
    (operand,), site = operands_read_by(loss, flow), site_of(loss)
    logits = operand.unwound(lambda _, earlier: not _why_needed(earlier.skipped[0], loss, flow))
    root = logits.root
    reason = _why_needed(root, loss, flow) or refusals.of_layer(root, flow) or why_no_class_loss(logits)
    if reason or not root.linear:
        site.notes += refusals.notes(reason, operand.root.tensor, flow) or refusals.notes(reason, root.tensor, flow)
        return None
    _, labels, class_weights, given = loss.args
    budget, rounding = site.memory_budget or requested_budget(), next(iter(logits.roundings), None)
    query = label_loss_query(
        given.as_loss(), logits.scaling, operand_dtype=root.dtype, rounding=rounding, memory_budget=budget
    )
    site.fused[:0] = [*layer_names(root.linear), *fused_steps(logits.skipped, flow)]
    labels = labels_for(logits, labels, given.ignore_index, flow)
    result = linear_cross_entropy(tuple(operands_of(root.linear, logits.classes)), labels, class_weights, query)
    return result if query.is_summed else logits.to_operand_rows(result)


def _why_needed(logits: Known, loss: BoundSymbol, flow: Knowledge) -> str | None:
    """Logits can be skipped only if nothing but the way to the loss sees them, and their gradient passes."""
    if not flow.has_one_consumer(logits.tensor):
        return refusals.of_readers(logits.tensor, flow, [loss])
    return DETACHED if logits.is_detached and not is_detached(loss.output) else None
