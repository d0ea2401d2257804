"""The gradient of logits that are only gathered at one label each, as for a margin. It needs no GEMM."""

from collections.abc import Mapping, Sequence

import torch

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.tensors import within
from thunder_lossfuse._deferred.vectors import take
from thunder_lossfuse._planner.packing import Column, Request
from thunder_lossfuse._recognition.derived import logits_at


def is_one_logit(request: Request) -> bool:
    (side, *_), is_wide = request.sides, request.width is not None
    return request.name == "logit" and not is_wide and side.row_scale is None and side.teacher is None


def of(operands: Head, wanted: Head, grad_outputs: Mapping[Request, Sequence[Column]]) -> Head:
    """A label out of range has a NaN value already."""
    head = Head(
        *[own if not dtype else own.detach().requires_grad_() for own, dtype in zip(operands, wanted, strict=True)]
    )
    values, grads = [], []
    with torch.enable_grad():
        for request, columns in grad_outputs.items():
            rows, (labels, in_range) = request.label.rows, within(request.label.values, head.shape[-1])
            own = head.map_rows(lambda hidden: take(rows, hidden.flatten(0, -2)))  # noqa: B023
            values += [logits_at(own, labels, request.sides[0].scaling, request.dtype)] * len(columns)
            grads += [column.values.where(in_range, torch.nan) for column in columns]
    found = iter(torch.autograd.grad(values, [own for own, dtype in zip(head, wanted, strict=True) if dtype], grads))
    return Head(*[dtype and next(found) for dtype in wanted])
