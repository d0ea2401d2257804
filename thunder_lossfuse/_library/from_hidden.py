"""Cross-entropy of a linear layer, in chunks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op

from thunder_lossfuse._library import modes
from thunder_lossfuse._linear import in_torch, passes
from thunder_lossfuse._rules.cross_entropy import label_task
from thunder_lossfuse._rules.options import ProjectionOptions
from thunder_lossfuse._rules.projection import projection
from thunder_lossfuse._tasks import CrossEntropy, Scaling, compute_dtype


class Arguments(NamedTuple):
    hidden: Tensor
    linear_weight: Tensor
    bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    scale: float
    softcap: float | None
    operand_dtype: torch.dtype
    budget: int | None
    uses_kernels: bool


_TENSORS = 5
_OPERANDS, _VECTORS = ("hidden", "weight", "bias"), ("label", "label_weight", "live", "divisor", "class_weights")
_PARAMETERS = (
    "Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, int ignore_index, "
    "str reduction, float smoothing, float scale, float? softcap, ScalarType operand_dtype, int? budget, "
    "bool uses_kernels"
)


def with_whole_logits(*arguments: Any) -> Tensor:
    """The definition, in torch's operations."""
    args = Arguments(*arguments)
    logits = F.linear(*(each.to(args.operand_dtype) for each in args[:3] if each is not None))
    logits = logits.to(compute_dtype(logits.dtype)) * args.scale
    if args.softcap is not None:
        logits = args.softcap * torch.tanh(logits / args.softcap)
    weight = (
        args.weight.to(logits.dtype) if args.weight is not None and args.weight.is_floating_point() else args.weight
    )
    logits = logits.movedim(-1, min(1, logits.ndim - 1))
    return F.cross_entropy(logits, args.target, weight, None, args.ignore_index, None, args.reduction, args.smoothing)


def _task(wanted: Sequence[bool], *arguments: Any) -> CrossEntropy:
    args = Arguments(*arguments)
    options = ProjectionOptions(
        args.hidden.ndim - 1,
        compute_dtype(args.operand_dtype),
        args.reduction,
        args.ignore_index,
        args.smoothing,
        Scaling(args.scale / (args.softcap or 1), args.softcap),
        operand_dtype=args.operand_dtype,
        memory_budget=args.budget,
    )
    scores = projection(args[:3], args.operand_dtype, args.budget, args.uses_kernels)
    dtypes = tuple(
        dtype if is_wanted else None for dtype, is_wanted in zip(scores.gradient_dtypes, wanted, strict=True)
    )
    return label_task(replace(scores, gradient_dtypes=dtypes), args.target, args.weight, options)


class _Eager(torch.autograd.Function):
    """Hands out the prepared gradients themselves, as no operator can return its input."""

    @staticmethod
    def forward(ctx: Any, wanted: list[bool], *args: Any) -> Tensor:
        task = _task(wanted, *args)
        result, *for_backward = passes.forward(task)
        # With the operands as autocast has made them, so that the backward pass casts nothing.
        tensors = [getattr(task.scores, name) for name in _OPERANDS] + [getattr(task, name) for name in _VECTORS]
        ctx.task, ctx.settings = _with_tensors(task, [None] * len(tensors)), args[_TENSORS:]
        ctx.save_for_backward(*args[:_TENSORS], *for_backward, *tensors)
        return result

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args, (unit, *others) = (*saved[:_TENSORS], *ctx.settings), saved[_TENSORS:]
        if modes.needs_torch(upstreams[0]):
            return None, *modes.gradients_in_torch(with_whole_logits, args, upstreams[0], ctx.needs_input_grad[1:])
        task = _with_tensors(ctx.task, others[3:])
        return None, *passes.backward(task, upstreams[0], unit, tuple(others[:3])), *_no_gradients(args)


def _with_tensors(task: CrossEntropy, tensors: Sequence[Any]) -> CrossEntropy:
    scores = replace(task.scores, **dict(zip(_OPERANDS, tensors[:3], strict=True)))
    return replace(task, scores=scores, **dict(zip(_VECTORS, tensors[3:], strict=True)))


def _no_gradients(args: Sequence[Any]) -> list[None]:
    return [None] * (len(args) - 3)


def _or_empty(tensors: Sequence[Tensor | None], task: CrossEntropy) -> tuple[Tensor, ...]:
    return tuple(task.scores.hidden.new_empty(0) if each is None else each for each in tensors)


def _like(operand: Tensor, dtype: torch.dtype) -> Tensor:
    return operand.new_empty(operand.shape, dtype=dtype)


@custom_op(
    "lossfuse::linear_cross_entropy",
    mutates_args=(),
    schema=f"(bool[] wanted, {_PARAMETERS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _forward(wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    task = _task(wanted, *args)
    result, unit, *prepared = passes.forward(task, always_prepares=True)
    return result, unit, *_or_empty(prepared if passes.for_preparing(task) else [None] * 3, task)


@_forward.register_fake
def _(wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    task = _task(wanted, *args)
    preparing, hidden = passes.for_preparing(task), task.scores.hidden
    results = [hidden.new_empty(shape, dtype=task.dtype) for shape in (() if task.sums else hidden.shape[:-1], ())]
    return *results, *_or_empty(preparing.scores.gradients(_like) if preparing else [None] * 3, task)


@custom_op(
    "lossfuse::linear_cross_entropy_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor unit, bool[] wanted, {_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
)
def _backward(upstream: Tensor, unit: Tensor, wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    """For gradients that were not prepared."""
    task = _task(wanted, *args)
    return _or_empty(passes.backward(task, upstream, unit, ()), task)


@_backward.register_fake
def _(upstream: Tensor, unit: Tensor, wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    task = _task(wanted, *args)
    return _or_empty(task.scores.gradients(_like), task)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.wanted, ctx.is_prepared = inputs[0], any(each.shape != (0,) for each in output[2:])
    ctx.settings = inputs[1 + _TENSORS :]
    ctx.save_for_backward(*inputs[1 : 1 + _TENSORS], *output[1:])


def _differentiate(ctx: Any, upstream: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    args, (unit, *prepared) = (*saved[:_TENSORS], *ctx.settings), saved[_TENSORS:]
    if modes.needs_torch(upstream):
        return None, *modes.gradients_in_torch(with_whole_logits, args, upstream, ctx.needs_input_grad[1:])
    # In torch's operations, which Inductor fuses and may do in place.
    found = (
        [in_torch.rescaled(each, upstream * unit) for each in prepared]
        if ctx.is_prepared
        else _backward(upstream, unit, ctx.wanted, *args)
    )
    triples = zip(found, args[:3], ctx.wanted, strict=True)
    return (
        None,
        *(each.to(like.dtype) if is_wanted else None for each, like, is_wanted in triples),
        *_no_gradients(args),
    )


_forward.register_autograd(_differentiate, setup_context=_setup_context)


def in_chunks(args: Arguments) -> Tensor:
    wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in args[:3]]
    return _forward(wanted, *args)[0] if modes.needs_operator(args[:_TENSORS]) else _Eager.apply(wanted, *args)
