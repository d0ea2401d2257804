"""Makes a differentiable torch operation of a task whose scores are a projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from thunder_lossfuse._library import modes
from thunder_lossfuse._linear import passes
from thunder_lossfuse._linear.rescale import multiplied
from thunder_lossfuse._linear.sweeps import Gradients
from thunder_lossfuse._tasks import ChunkedTask, CrossEntropy, Projection, Readout


@dataclass(frozen=True)
class Loss:
    """Both functions take the operator's arguments: the projection's three operands, more tensors, and settings."""

    task: Callable[..., ChunkedTask]  # a readout has one reader, whose sum is taken with the task's weights
    with_whole_logits: Callable[..., Tensor]  # for the derivatives beyond the first
    tensors: int

    def task_for(self, wanted: Sequence[bool], args: Sequence[Any]) -> ChunkedTask:
        task = self.task(*args)
        return replace(task, scores=with_gradients(task.scores, wanted))


def with_gradients(scores: Projection, wanted: Sequence[bool]) -> Projection:
    pairs = zip(scores.gradient_dtypes, wanted, strict=True)
    return replace(scores, gradient_dtypes=tuple(dtype if is_wanted else None for dtype, is_wanted in pairs))


def _result(task: ChunkedTask, found: Any) -> Tensor:
    if isinstance(task, CrossEntropy):
        return found.detach()  # autograd would forbid writes to a view
    return (found[0] * task.weights[0]).sum() if task.sums else found[0]


def _gradients(task: ChunkedTask, upstream: Tensor, unit: Tensor, prepared: Gradients) -> Gradients:
    if isinstance(task, Readout) and not task.sums:
        return passes.backward(replace(task, weights=(upstream,)), None, unit, prepared)
    return passes.backward(task, upstream, unit, prepared)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Changes everything of one kind in a task, in a fixed order."""
    if isinstance(value, (CrossEntropy, Readout, Projection)):
        return type(value)(*[_mapped(each, kind, change) for each in vars(value).values()])
    if type(value) is tuple:
        return tuple([_mapped(each, kind, change) for each in value])
    return change(value) if isinstance(value, kind) else value


class _Saved:
    """Stands for a tensor of a task."""


class _Eager(torch.autograd.Function):
    """Hands out the prepared gradients themselves, as no operator can return its input."""

    @staticmethod
    def forward(ctx: Any, loss: Loss, wanted: list[bool], *args: Any) -> Tensor:
        task = loss.task_for(wanted, args)
        found, *saved = passes.forward(task)

        def save(tensor: Tensor) -> _Saved:
            saved.append(tensor)
            return _Saved()

        # With the operands as autocast has made them, so that the backward pass casts nothing.
        ctx.loss, ctx.task, ctx.settings = loss, _mapped(task, Tensor, save), args[loss.tensors :]
        ctx.save_for_backward(*args[: loss.tensors], *saved)
        return _result(task, found)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        loss, saved = ctx.loss, ctx.saved_tensors
        args, (unit, *others) = (*saved[: loss.tensors], *ctx.settings), saved[loss.tensors :]
        if modes.needs_torch(upstreams[0]):
            needed = ctx.needs_input_grad[2:]
            return None, None, *modes.gradients_in_torch(loss.with_whole_logits, args, upstreams[0], needed)
        tensors = iter(others[3:])
        task = _mapped(ctx.task, _Saved, lambda _: next(tensors))
        return None, None, *_gradients(task, upstreams[0], unit, tuple(others[:3])), *_no_gradients(args)


def _no_gradients(args: Sequence[Any]) -> list[None]:
    return [None] * (len(args) - 3)


def _or_empty(tensors: Sequence[Tensor | None], task: ChunkedTask) -> tuple[Tensor, ...]:
    return tuple(task.scores.hidden.new_empty(0) if each is None else each for each in tensors)


def _like(operand: Tensor, dtype: torch.dtype) -> Tensor:
    return operand.new_empty(operand.shape, dtype=dtype)


def _forward(loss: Loss, wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    task = loss.task_for(wanted, args)
    found, unit, *prepared = passes.forward(task, always_prepares=True)
    return _result(task, found), unit, *_or_empty(prepared if passes.for_preparing(task) else [None] * 3, task)


def _fake_forward(loss: Loss, wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    task = loss.task_for(wanted, args)
    preparing, hidden = passes.for_preparing(task), task.scores.hidden
    results = [hidden.new_empty(shape, dtype=task.dtype) for shape in (() if task.sums else hidden.shape[:-1], ())]
    return *results, *_or_empty(preparing.scores.gradients(_like) if preparing else [None] * 3, task)


def _backward(loss: Loss, upstream: Tensor, unit: Tensor, wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    """For gradients that were not prepared."""
    task = loss.task_for(wanted, args)
    return _or_empty(_gradients(task, upstream, unit, ()), task)


def _fake_backward(loss: Loss, upstream: Tensor, unit: Tensor, wanted: list[bool], *args: Any) -> tuple[Tensor, ...]:
    task = loss.task_for(wanted, args)
    return _or_empty(task.scores.gradients(_like), task)


def _setup_context(loss: Loss, ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.wanted, ctx.is_prepared = inputs[0], any(each.shape != (0,) for each in output[2:])
    ctx.settings = inputs[1 + loss.tensors :]
    ctx.save_for_backward(*inputs[1 : 1 + loss.tensors], *output[1:])


def _differentiate(loss: Loss, backward: Any, ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    args, (unit, *prepared) = (*saved[: loss.tensors], *ctx.settings), saved[loss.tensors :]
    if modes.needs_torch(upstream):
        return None, *modes.gradients_in_torch(loss.with_whole_logits, args, upstream, ctx.needs_input_grad[1:])
    # In torch's operations, which Inductor fuses and may do in place.
    found = (
        [multiplied(each, upstream * unit) for each in prepared]
        if ctx.is_prepared
        else backward(upstream, unit, ctx.wanted, *args)
    )
    triples = zip(found, args[:3], ctx.wanted, strict=True)
    gradients = [each.to(like.dtype) if is_wanted else None for each, like, is_wanted in triples]
    return None, *gradients, *_no_gradients(args)


def define(name: str, parameters: str, loss: Loss) -> Callable[..., Tensor]:
    """Registers `lossfuse::<name>` and `lossfuse::<name>_backward`."""
    forward_schema = f"(bool[] wanted, {parameters}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    backward_schema = f"(Tensor upstream, Tensor unit, bool[] wanted, {parameters}) -> (Tensor, Tensor, Tensor)"
    forward = custom_op(f"lossfuse::{name}", partial(_forward, loss), mutates_args=(), schema=forward_schema)
    backward = custom_op(
        f"lossfuse::{name}_backward", partial(_backward, loss), mutates_args=(), schema=backward_schema
    )
    forward.register_fake(partial(_fake_forward, loss))
    backward.register_fake(partial(_fake_backward, loss))
    forward.register_autograd(partial(_differentiate, loss, backward), setup_context=partial(_setup_context, loss))

    def call(*args: Any) -> Tensor:
        wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in args[:3]]
        if modes.needs_operator(args[: loss.tensors]):
            return forward(wanted, *args)[0]
        return _Eager.apply(loss, wanted, *args)

    return call
