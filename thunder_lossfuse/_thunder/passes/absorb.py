"""Lets a loss look through the casts, views, scaling and softmax before it, and its linear layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace

from thunder_lossfuse._core.query import label_loss_query
from thunder_lossfuse._core.tasks import ClassOptions, DivergenceOptions
from thunder_lossfuse._core.tensors import (
    are_static,
    broadcast_shape,
    cast,
    detached,
    is_detached,
    padded,
    reshape,
    same_sizes,
)
from thunder_lossfuse._recognition.derived import layer_behind
from thunder_lossfuse._recognition.layers import DETACHED, heads_of, layer_names, why_no_class_loss
from thunder_lossfuse._recognition.logits import Logits, names_of, read_by
from thunder_lossfuse._recognition.records import VIEWS, Kind, Known, Step
from thunder_lossfuse._recognition.rows import Reshaping, Slicing
from thunder_lossfuse._thunder.operators import (
    LABEL_LOSSES,
    cross_entropy,
    kl_div,
    linear_cross_entropy,
    nll_loss,
    softmax,
)
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.traces.edits import in_place_of, recorded
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import head_options, is_operator, name_of
from thunder_lossfuse._thunder.traces.sites import own_site, site_of, walk

ARITHMETIC = frozenset((prims.add, prims.sub, prims.mul, prims.div, prims.neg, prims.tanh, prims.where))


def with_losses_rewritten(trace: TraceCtx, rewrite: Callable[[BoundSymbol, Knowledge], Any]) -> list[BoundSymbol]:
    """Replaces each loss with what `rewrite` traces for it, unless that returns None."""
    flow = Knowledge(trace.bound_symbols)
    for position, bsym in enumerate(trace.bound_symbols):
        rewritten = [bsym]
        if is_operator(bsym.sym):
            with recorded(from_trace(trace)) as traced:
                result = rewrite(bsym, flow)
            rewritten = rewritten if result is None else in_place_of(bsym, traced, [(result, bsym.output)])
        flow.replace(position, rewritten)  # also if it is unchanged, since what is known of its operands may not be
    return flow.operations()


def absorb_steps(trains: bool, loss: BoundSymbol, flow: Knowledge) -> TensorProxy | None:
    operator, (*operands, options) = loss.sym, loss.args
    found = []
    for index, operand in enumerate(operands_read_by(loss, flow)):
        operand = replace(operand, dims=options.dims)
        found.append(logits := operand.unwound(partial(_may_absorb, loss, flow)))
        site_of(loss).fused += fused_steps(logits.skipped, flow)
        operands[index] = detached(logits.root.tensor) if logits.is_detached else logits.root.tensor
        options = _options_for(logits, index, options)
    if operator in LABEL_LOSSES:
        operator = nll_loss if found[0].normalized else cross_entropy
        operands[1] = labels_for(found[0], operands[1], options.ignore_index, flow)
        # nvFuser does such arithmetic, as for a bias or a mask, inside the loss's kernel.
        maker = flow.producer(operands[0])
        options = replace(options, in_memory=not (maker and any(inner.sym in ARITHMETIC for inner in walk(maker))))
    if trains and not is_detached(loss.output) and loss.sym is not softmax:
        for arg in operands:
            if arg is not None and dtypes.is_float_dtype(arg.dtype):
                _recompute_from_narrow_source(flow.known(arg), flow)
    if options == loss.args[-1] and not any(logits.skipped for logits in found):
        return None
    result = operator(*operands, options)
    if is_detached(loss.output):  # which a view of the result would otherwise hide from the later passes
        result.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    return found[0].to_operand_rows(result) if found[0].row_maps and options.reduction == "none" else result


def operands_read_by(loss: BoundSymbol, flow: Knowledge) -> list[Logits]:
    *operands, options = loss.args
    return read_by(name_of(loss.sym), [flow.known(operand) for operand in operands[:2]], options)


def _may_absorb(loss: BoundSymbol, flow: Knowledge, step: Step, earlier: Logits) -> bool:
    result, is_private = earlier.skipped[0], all(flow.has_one_consumer(known.tensor) for known in earlier.skipped)
    match step.kind:
        case Kind.UPCAST | Kind.SCALE | Kind.TANH:
            return is_private  # or else the gradients must be summed before they are rounded
        case Kind.RESHAPE:  # nvFuser is half as fast when the logits are reshaped inside its kernel
            return loss.sym in LABEL_LOSSES and are_static(*step.source.shape, *result.shape)
        case Kind.PERMUTE | Kind.FILL:  # the labels of filled rows are ignored
            # Of a layer's own matrix, it may yet go into a head of its own, or else give the reason why not.
            return loss.sym in LABEL_LOSSES and not (result.ndim == 2 and layer_behind(step.source))
        case Kind.SLICE if are_static(*step.source.shape, *result.shape):
            # nvFuser would copy it. The rows that it cuts off are ignored instead, but are still read.
            return (
                loss.sym in LABEL_LOSSES
                and not earlier.classes
                and 2 * math.prod(result.shape) > math.prod(step.source.shape)
            )
        case Kind.SOFTMAX | Kind.LOG_SOFTMAX:
            is_whole_operand = loss.sym is kl_div and same_sizes(result.shape, broadcast_shape(*loss.args[:2]))
            fits = loss.sym is nll_loss or is_whole_operand
            if fits and not is_private:
                site_of(loss).notes.append(refusals.of_shared_softmax(step))
            return fits and is_private
    return step.kind is Kind.SAME


def _options_for(logits: Logits, index: int, options: Any) -> Any:
    if isinstance(options, DivergenceOptions):
        scaling = {("input_scaling", "target_scaling")[index]: None if logits.normalized else logits.scaling}
        return replace(options, dims=logits.dims, **scaling)  # type: ignore[arg-type]
    if index:  # a target of probabilities
        return options
    options = replace(options, scaling=logits.scaling)
    return replace(options, dim=logits.dims[0]) if isinstance(options, ClassOptions) else options


def labels_for(logits: Logits, labels: TensorProxy, ignore_index: int, flow: Knowledge) -> TensorProxy:
    """Rearranges the labels for the root's rows. Their own view or slice is undone first, to save an operation."""
    for row_map in reversed(logits.row_maps):
        if isinstance(row_map, Slicing):
            known = flow.known(cast(labels, torch.int64))  # which holds any `ignore_index`
            while earlier := known.before(Kind.SAME):
                known = earlier
            uncut = known.before(Kind.SLICE)
            taken = known.step.bounds if uncut and known.step else None
            given = uncut if uncut and taken else known
            labels = padded(given.tensor, row_map.before, row_map.bounds, ignore_index, taken)
        elif isinstance(row_map, Reshaping) and (earlier := flow.known(labels).before(Kind.RESHAPE)):
            labels = reshape(earlier.tensor, row_map.before)
        else:
            labels = row_map.backwards(labels, ignore_index)
    return labels


def fused_steps(skipped: Sequence[Known], flow: Knowledge) -> list[str]:
    return names_of(skipped, lambda softmax: getattr(own_site(flow.producer(softmax.tensor)), "fused", ()))


def _recompute_from_narrow_source(known: Known, flow: Knowledge) -> None:
    """If the tensor comes cheaply from an upcast, has the backward pass redo that, so the narrow tensor is saved."""
    chain = [known]
    while earlier := chain[-1].before(*VIEWS, Kind.SCALE, Kind.TANH):
        chain.append(earlier)
    # A tensor that is returned stays alive anyway.
    if chain[-1].before(Kind.UPCAST) and not any(flow.is_returned(known.tensor) for known in chain):
        for wide in chain:
            wide.tensor.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)


def merge_head(loss: BoundSymbol, flow: Knowledge) -> TensorProxy | None:
    """Ignored rows cost nothing here, so any slice will do. A reshape that mixes symbolic sizes fails on the labels."""
    if loss.sym is not cross_entropy:
        return None
    (operand,), site = operands_read_by(loss, flow), site_of(loss)
    logits = operand.unwound(lambda _, earlier: not _why_needed(earlier.skipped[0], loss, flow))
    root = logits.root
    reason = _why_needed(root, loss, flow) or refusals.of_layer(root, flow) or why_no_class_loss(logits)
    if reason or not root.linear or root.linear.is_joined:
        site.notes += refusals.notes(reason, operand.root.tensor, flow) or refusals.notes(reason, root.tensor, flow)
        return None
    _, labels, class_weights, given = loss.args
    options, rounding = head_options([site]), next(iter(logits.roundings), None)
    options |= {"edits": root.linear.edits, "widens_logits": root.linear.edits is not None}
    query = label_loss_query(given.as_loss(), logits.scaling, operand_dtype=root.dtype, rounding=rounding, **options)
    site.fused[:0] = [*layer_names(root.linear), *fused_steps(logits.skipped, flow)]
    labels = labels_for(logits, labels, given.ignore_index, flow)
    result = linear_cross_entropy(tuple(*heads_of(root.linear, logits.classes)), labels, class_weights, query)
    return result if query.is_summed else logits.to_operand_rows(result)


def _why_needed(logits: Known, loss: BoundSymbol, flow: Knowledge) -> str | None:
    """Logits can be skipped only if nothing but the way to the loss sees them, and their gradient passes."""
    if not flow.has_one_consumer(logits.tensor):
        return refusals.of_readers(logits.tensor, flow, [loss])
    return DETACHED if logits.is_detached and not is_detached(loss.output) else None
