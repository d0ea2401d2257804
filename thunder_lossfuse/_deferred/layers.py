"""Makes the stand-in for a linear layer's result, with the node that gives the layer's operands their gradients."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._core.tensors import compute_dtype
from thunder_lossfuse._deferred import gradients
from thunder_lossfuse._deferred.call import HeadCall
from thunder_lossfuse._deferred.head import DeferredHead, total
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.lineage import Lineage
from thunder_lossfuse._deferred.nodes import Deferred, with_history_of
from thunder_lossfuse._deferred.recipes import Memory
from thunder_lossfuse._deferred.tracked import Tracked
from thunder_lossfuse._head import ranks
from thunder_lossfuse._recognition.layers import DETACHED, why_not_in_chunks
from thunder_lossfuse._recognition.records import Kind, Known, Linear, Step


def stand_in(kind: type[Tracked], call: HeadCall, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tracked:
    """`hidden` is the call's own copy, with its history."""
    head, operands, lineage = DeferredHead(call), call.operands, Lineage(None, is_in_head=call.trains)
    meta = torch.empty(call.shape, dtype=operands.hidden.dtype, device="meta")
    make = partial(kind.of, Memory(call.logits, meta, call.device), meta)
    if call.trains:
        call.backward_passes.add(differentiate := partial(_differentiate, head, lineage, hidden, weight))
        result = Deferred.apply(make, differentiate, hidden, weight, bias)
    else:
        result = make()
    product = Known(result.described(), not call.trains)
    # The table reads nothing of the hidden states, so the product stands for them.
    layer = operands.map_classes(partial(_of_all_classes, call.split)) if call.split else operands
    linear = Linear(product, product, Known(layer.weight), False, None if bias is None else Known(layer.bias, True))
    known = Known(meta, not call.trains, linear=linear)
    return result.track(known, {known: head}, lineage)


def _of_all_classes(split: Split, shard: Tensor) -> Tensor:
    """The table reads only its shape and its dtype."""
    return shard.new_empty(()).expand(split.classes, *shard.shape[1:])


def _gathered(split: Split | None, shard: Any) -> Any:
    """Joins the ranks' rows of a weight, a bias or their gradient."""
    return shard if shard is None or not split else ranks.side_by_side(split, shard.movedim(0, -1)).movedim(-1, 0)


def _differentiate(
    head: DeferredHead, lineage: Lineage, hidden: Tensor, weight: Tensor, dense: Tensor | None
) -> Sequence[Tensor | None]:
    """`dense` is the gradient from whatever has read the whole logits."""
    parts, dense = head.grads(), gradients.completed(lineage, dense)
    head.call.log.end_step()
    if dense is not None and torch.is_grad_enabled():
        parts.append(_with_history(head, hidden, weight, dense))
    elif dense is not None:
        split = head.split
        grads = _of_dense(head.operands, head.grad_dtypes, dense[..., split.own] if split else dense)
        if split and grads.hidden is not None:
            grads = grads._replace(hidden=ranks.summed(split, grads.hidden.to(compute_dtype(dense.dtype))))
        parts.append(grads)
    grads = parts[0] if len(parts) == 1 else total(parts)
    return grads.hidden, grads.weight, grads.bias


def _of_dense(operands: Head, wanted: Head, dense: Tensor) -> Head:
    hidden = operands.hidden
    rows = dense.reshape(hidden.shape[:-1].numel(), len(operands.weight))
    grad_hidden = wanted.hidden and rows.mm(operands.weight.to(dense.dtype)).view(hidden.shape)
    grad_weight = wanted.weight and rows.t().mm(hidden.to(dense.dtype).reshape(len(rows), -1))
    return Head(grad_hidden, grad_weight, wanted.bias and rows.sum(0))


def _with_history(head: DeferredHead, hidden: Tensor, weight: Tensor, dense: Tensor) -> Head:
    """For a second derivative. Each rank of a split head takes all classes, and keeps its own of the results."""
    if (split := head.split) is None:
        return _of_dense(Head(hidden, with_history_of(weight, head.operands.weight.detach)), head.grad_dtypes, dense)

    def own(whole: Tensor) -> Tensor:
        return Deferred.apply(whole[split.own].clone, lambda grad: [_gathered(split, grad)], whole)

    gather = partial(_gathered, split, head.operands.weight)
    weight = Deferred.apply(gather, lambda grad: [grad if grad is None else grad[split.own]], weight)
    return _of_dense(Head(hidden, weight), head.grad_dtypes, dense).map_classes(own)


def can_add(known: Known) -> bool:
    """Whether a sum is its layer with a bias or adapters. BART adds zeros, which stay in fp32 under autocast."""
    assert known.linear
    bias, product = known.linear.bias, known.linear.product
    is_widened = known.dtype.itemsize > product.dtype.itemsize and bias is not None and _is_nothing(bias.tensor)
    return not why_not_in_chunks(known.linear, known, knows_gradients=True) or is_widened


def _is_nothing(bias: Tensor) -> bool:
    return not (bias.is_meta or bias.requires_grad or bias.any())


def with_addends(result: Tracked, known: Known, heads: Mapping[Known, DeferredHead], lineage: Lineage) -> Tracked:
    """Makes a head of its own for logits with a bias or adapters added, which hands the layers their gradients."""
    linear, by_product = known.linear, {id(root.tensor): root for root in heads}
    assert linear is not None
    layers = [linear, *(adapter for adapter, _ in linear.adapters)]
    if any(id(layer.product.tensor) not in by_product for layer in layers):
        raise Needed
    root, *others = (by_product[id(layer.product.tensor)] for layer in layers)
    has_own_bias = root.linear is not None and linear.bias is root.linear.bias
    bias = None if has_own_bias or linear.bias is None else linear.bias.tensor
    if bias is not None and bias.is_meta:
        raise Needed
    if known.dtype.itemsize > root.dtype.itemsize:
        if linear.adapters:  # PEFT casts the sum back
            return result.track(known, heads, lineage)
        if bias is not None and _is_nothing(bias):
            return result.track(Known(known.tensor, known.is_detached, step=Step(Kind.UPCAST, root)), heads, lineage)
    if reason := why_not_in_chunks(linear, known, knows_gradients=bool(linear.adapters)):
        raise Needed(reason)
    parent = heads[root]
    adapters = [(heads[other], scale) for other, (_, scale) in zip(others, linear.adapters, strict=True)]
    if _stops_a_gradient(linear, known):
        raise Needed(DETACHED)
    split = parent.split
    if any(adapter.split and not adapter.split.is_like(split) for adapter, _ in adapters):
        raise Needed("their adapter's classes are split otherwise than their own")
    flat_bias = None if bias is None else bias.detach().reshape(-1)[split.own if split else slice(None)]
    if id(bias) in lineage.sources:
        lineage.sources[id(bias)].is_in_head = True
    head = DeferredHead(parent.call, flat_bias, bias is not None and bias.requires_grad, adapters)

    def differentiate(dense: Tensor | None) -> Sequence[Tensor | None]:
        if not (parts := head.grads()):
            return dense, None
        grads, start = total(parts), 0
        parent.add_ready(Head(grads.hidden, grads.weight, grads.bias if bias is None else None))
        for adapter, scale in adapters:
            own = slice(start, start := start + adapter.operands.weight.shape[1])
            grad_hidden = None if grads.adapter_hidden is None else grads.adapter_hidden[..., own] * scale
            grad_weight = None if grads.adapter_weight is None else grads.adapter_weight[:, own]
            adapter.add_ready(Head(grad_hidden, grad_weight if adapter.split else _gathered(split, grad_weight)))
        return dense, None if grads.bias is None or bias is None else _gathered(split, grads.bias).view(bias.shape)

    if not known.is_detached:
        for call in (parent.call, *(adapter.call for adapter, _ in adapters)):
            call.backward_passes.add(differentiate)
        result = Deferred.apply(partial(result.of, result.memory, result.meta), differentiate, result, bias)
    return result.track(known, {**heads, known: head}, lineage)


def _stops_a_gradient(linear: Linear, known: Known) -> bool:
    """Whether a layer that trains has gone into a partial sum under no_grad."""
    sums = [step.linear for step in linear.skipped if step.is_detached and step.linear and not known.is_detached]
    products = [layer.product for total in sums for layer in (total, *(adapter for adapter, _ in total.adapters))]
    return any(not product.is_detached for product in products) or any(
        total.bias and not total.bias.is_detached for total in sums
    )
