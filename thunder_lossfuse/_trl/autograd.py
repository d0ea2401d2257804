"""A query for each token that prepares its gradient, if the last steps' losses were plain sums of its values.

A trainer reduces the values after the head has run. If it gives all tokens one grad_output, as SFT does, the gradient
that was prepared takes three GEMMs in all. If it does not, that gradient is dropped and computed again.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thunder_lossfuse._core.query import NO_GRADS, Readout
from thunder_lossfuse._head import passes
from thunder_lossfuse._head.shielding import snapshot
from thunder_lossfuse._ops.factory import keep, restore, save
from thunder_lossfuse._planner.predictor import Predictor
from thunder_lossfuse._platform import torch_internals


def read(readout: Readout, shares: Sequence[float], predictor: Predictor) -> tuple[Tensor, ...]:
    """Returns the sum of the first values times their `shares`, if there are any, and then each other value.

    The first statistics have the weights 0, 1 and so on, and the others none.
    """
    head = readout.logits
    wanted = [operand is not None and operand.requires_grad and torch.is_grad_enabled() for operand in head]
    query = replace(readout.query, grad_dtypes=head.grad_dtypes(readout.query.operand_dtype, wanted))
    return _Read.apply((readout._replace(query=query), shares, predictor), *head)


def _as_sum(readout: Readout, shares: Sequence[float]) -> Readout:
    full = partial(readout.logits.hidden.new_full, readout.logits.shape[:-1], dtype=readout.query.dtype)
    return readout._replace(query=replace(readout.query, is_summed=True), weights=tuple(map(full, shares)))


def _held(operand: Tensor) -> Tensor:
    """DeepSpeed's ZeRO-3 frees a parameter that TRL has gathered when the forward pass returns."""
    return snapshot(operand) if hasattr(torch_internals.viewed(operand), "ds_id") else operand


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Readout, Sequence[float], Predictor], *_: Tensor | None) -> tuple[Tensor, ...]:
        readout, ctx.shares, ctx.predictor = call
        readout, count, wanted = readout.with_heads_cast(), len(ctx.shares), readout.query.grad_dtypes or NO_GRADS
        # A frozen head prepares the gradient of each token anyway, if one statistic has it.
        ctx.could_sum = count > 0 and (wanted.weight or wanted.bias or (wanted.hidden and count > 1))
        ctx.expected = ctx.predictor.expected_shares if ctx.could_sum else {}
        row_stats, *ctx.from_forward = passes.forward(_as_sum(readout, ctx.shares) if ctx.expected else readout)
        ctx.set_materialize_grads(False)
        if any(wanted):
            teacher = readout.teacher and readout.teacher.map_classes(_held)
            readout = readout._replace(logits=readout.logits.map_classes(_held), teacher=teacher)
        # Nothing that depends on the guess, as a checkpoint's second run must save the same.
        (keep if torch_internals.is_offloading() else save)(ctx, readout)
        values = readout.query.results(row_stats)
        if count > 1:
            return torch.stack([*map(torch.mul, values, ctx.shares)]).sum(0), *values[count:]
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        (readout,), from_forward, shares = restore(ctx), ctx.from_forward, ctx.shares
        if not torch_internals.keeps_graph():
            del ctx.from_forward
        main, *others = grad_outputs if shares else (None, *grad_outputs)
        is_alone = main is not None and all(grad is None for grad in others)
        if main is not None and ctx.could_sum:
            factor = ctx.predictor.observe({"loss": main} if is_alone else {}, ctx.expected)
            if factor is not None:
                return None, *passes.backward(_as_sum(readout, shares), main[0], *from_forward)
        weights = [main if main is None or share == 1 else main * share for share in shares] + others
        if all(grad is None for grad in weights):
            return None, *NO_GRADS
        from_forward = from_forward if is_alone and not ctx.expected else ()
        return None, *passes.backward(readout.with_grad_outputs(weights), None, *from_forward)
