"""Makes the stand-in for a linear layer's result, with the node that gives the layer's operands their gradients."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from thunder_lossfuse._chunked.sweeps import Gradients
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._deferred.call import Call
from thunder_lossfuse._deferred.head import Head, total
from thunder_lossfuse._deferred.lazy import Memory, Needed
from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._deferred.operands import copy_trained_weights
from thunder_lossfuse._deferred.tracked import Tracked
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.layers import why_not_in_chunks
from thunder_lossfuse._recognition.records import Kind, Known, Linear, Step


def stand_in(kind: type[Tracked], call: Call, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tracked:
    head, operands = Head(call), call.operands.checked(compares=False)
    meta = torch.empty(operands.shape, dtype=operands.hidden.dtype, device="meta")
    make = partial(kind.of, Memory(call.logits, meta), meta, operands.device)
    differentiate = partial(_differentiate, head, hidden, weight)
    result = Deferred.apply(make, differentiate, hidden, weight, bias) if call.trains else make()
    product = Known(result.described(), not call.trains)
    # The table reads only the weight's shape and whether there is a bias, so the product stands for the others.
    factors = product, Known(operands.weight)
    known = Known(meta, not call.trains, linear=Linear(product, *factors, False, None if bias is None else product))
    return result.track(known, {known: head})


def _differentiate(head: Head, hidden: Tensor, weight: Tensor, dense: Tensor | None) -> Gradients:
    """`dense` is the gradient from whatever has read the whole logits."""
    head.call.awaits_backward = head.call.journal.awaits_backward = False
    torch_internals.after_backward_pass(copy_trained_weights)
    parts = head.gradients()
    if dense is not None:
        operands = head.operands(compares=False)
        # A second derivative needs the operands' history.
        factors = (hidden, weight) if torch.is_grad_enabled() else (operands.hidden, operands.weight)
        states, matrix = (cast(each, dense.dtype) for each in factors)
        rows, (for_hidden, for_weight, for_bias) = dense.reshape(-1, len(matrix)), operands.gradient_dtypes
        parts.append(
            (
                for_hidden and rows.mm(matrix).view(states.shape),
                for_weight and rows.t().mm(states.reshape(len(rows), -1)),
                for_bias and rows.sum(0),
            )
        )
    return total(parts)


def with_bias(result: Tracked, known: Known, heads: Mapping[Known, Head]) -> Tracked:
    """Makes a head of its own for `logits + bias`, which hands the other two gradients on to the first."""
    linear = known.linear
    assert linear is not None
    found = [(root, head) for root, head in heads.items() if root.tensor is linear.product.tensor]
    if not found or linear.bias is None or linear.bias.tensor.is_meta:
        raise Needed
    ((root, parent),), bias = found, linear.bias.tensor
    if known.dtype.itemsize > root.dtype.itemsize and not bias.requires_grad and not bias.any():
        # BART adds a buffer of zeros, which stays in fp32 under autocast.
        return result.track(Known(known.tensor, known.is_detached, step=Step(Kind.UPCAST, root)), heads)
    if reason := why_not_in_chunks(linear, known):
        raise Needed(reason)
    head = Head(parent.call, bias.detach().reshape(-1), bias.requires_grad)

    def differentiate(dense: Tensor | None) -> Gradients:
        if not (parts := head.gradients()):
            return dense, None
        *for_parent, for_bias = total(parts)
        parent.add_ready((*for_parent, None))
        return dense, None if for_bias is None else for_bias.view(bias.shape)

    if not known.is_detached:
        result = Deferred.apply(
            partial(result.of, result.memory, result.meta, result.device), differentiate, result, bias
        )
    return result.track(known, {known: head})
