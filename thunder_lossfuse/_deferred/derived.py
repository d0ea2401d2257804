"""Gives edited, transposed or joined logits the heads that the table has derived for them.

Their operands get a history that leads to the heads behind them, so autograd does the rest.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from thunder_lossfuse._core.query import Edits, Head, Scaling
from thunder_lossfuse._deferred.call import HeadCall
from thunder_lossfuse._deferred.head import DeferredHead, total
from thunder_lossfuse._deferred.joined import JoinedHead
from thunder_lossfuse._deferred.lineage import Lineage
from thunder_lossfuse._deferred.nodes import Deferred
from thunder_lossfuse._deferred.readers import Heads, why_no_head
from thunder_lossfuse._recognition.derived import Derived, joined_shape
from thunder_lossfuse._recognition.records import Kind, Known, Linear, Step

Anchors = Mapping[Known, Sequence[Tensor]]
_SPLIT = "the logits of a split head are edited or joined. Edit the weight or the bias"


def why_not_derived(derived: Derived, heads: Heads) -> str | None:
    if missing := next((source for source in derived.sources if source.root not in heads), None):
        return why_no_head(missing)
    if any(heads[source.root].split for source in derived.sources):
        return _SPLIT
    if any(known.tensor.is_meta for known in (*derived.constants, *derived.row_scales)):
        return "they are edited with values that are deferred logits too"
    return None


def derive(
    stand_in: Tensor, known: Known, derived: Derived, heads: Heads, anchors: Anchors, lineage: Lineage
) -> tuple[Known, Heads, Anchors]:
    """Returns what is known of the stand-in instead, and the new head and its anchors by their result."""
    roots, edits = [source.root for source in derived.sources], derived.derivation.edits
    parents = [heads[root] for root in roots]
    with torch.set_grad_enabled(not known.is_detached):
        made = derived.heads([_with_history(heads[root], [stand_in, *anchors.get(root, ())]) for root in roots])
        parts = zip(parents * len(made), made, edits, strict=False)
        pairs = [_anchored(parent.call, head, own, is_joined=len(made) > 1) for parent, head, own in parts]
    own_heads = [head for head, _ in pairs]
    for constant in derived.constants:
        if id(constant.tensor) in lineage.sources:
            lineage.sources[id(constant.tensor)].is_in_head = True
    for source, parent in zip(derived.sources, parents, strict=True):
        parent.call.watchers.hooks_count |= source.trains_row_scale
    root = _root(known, derived, [head.operands for head in own_heads])
    head = JoinedHead(own_heads, derived.derivation.dim) if own_heads[1:] else own_heads[0]
    return _after_steps(root, derived, known), {root: head}, {root: [own for _, own in pairs if own.requires_grad]}


def _with_history(head: DeferredHead, later: Sequence[Tensor]) -> Head:
    """The head's own node runs after those of the `later` tensors, and so after this one."""
    if not (torch.is_grad_enabled() and any(head.grad_dtypes)):
        return head.operands

    def differentiate(*grads: Tensor | None) -> list[None]:
        found = iter(grads)
        head.add_ready(Head(*[dtype and next(found) for dtype in head.grad_dtypes]))
        return [None] * count

    pairs, count = list(zip(head.operands, head.grad_dtypes, strict=True)), len(later)
    trained = iter(Deferred.apply(lambda: tuple(own.detach() for own, dtype in pairs if dtype), differentiate, *later))
    return Head(*[next(trained) if dtype else own for own, dtype in pairs])


def _anchored(call: HeadCall, operands: Head, edits: Edits | None, is_joined: bool) -> tuple[DeferredHead, Tensor]:
    """Returns the head, and a tensor whose node hands the operands that head's gradients."""
    wanted = [own is not None and own.requires_grad for own in operands]
    own = (
        operands.map_rows(Tensor.detach).map_classes(Tensor.detach),
        operands.grad_dtypes(operands.hidden.dtype, wanted),
    )
    head = DeferredHead(call, derived=own, edits=edits, own_forecast=call.derived_forecast())
    return head, Deferred.apply(partial(operands.hidden.new_empty, 0), lambda _: _total_of(head, is_joined), *operands)


def _total_of(head: DeferredHead, is_joined: bool) -> Head:
    """As in eager, a joined head of which no row is read gets zeros."""
    if parts := head.grads():
        return total(parts)
    return head.operands.empty_like(head.grad_dtypes, lambda like, _: torch.zeros_like(like)) if is_joined else Head()


def _root(result: Known, derived: Derived, heads: Sequence[Head]) -> Known:
    """No tensor of the program's has these logits."""
    derivation, first = derived.derivation, heads[0]
    meta = _meta(result, joined_shape(heads, derivation.dim), derivation.dtype)
    product, bias = Known(meta, result.is_detached), None if first.bias is None else Known(first.bias, True)
    linear = Linear(product, product, Known(first.weight), False, bias, derivation=derivation)
    return Known(meta, result.is_detached, linear=linear)


def _after_steps(root: Known, derived: Derived, result: Known) -> Known:
    known = root
    for kind, scale in derived.steps:
        meta = _meta(result, result.shape if kind is Kind.RESHAPE else known.shape, result.dtype)
        known = Known(meta, result.is_detached, step=Step(kind, known, scaling=Scaling(scale)))
    return known


def _meta(result: Known, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta", requires_grad=not result.is_detached)
