"""The losses of given logits, on the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op

from thunder_lossfuse import _kernel_calls
from thunder_lossfuse._core.class_losses import label_task, soft_task
from thunder_lossfuse._core.divergence import divergence_task
from thunder_lossfuse._core.options import ClassOptions, DivergenceOptions
from thunder_lossfuse._library import modes
from thunder_lossfuse._tasks import Divergence, Scaling, Softmax, Task, can_prepare, compute_dtype, saves_result


@dataclass(frozen=True)
class _Loss:
    """Both functions take the operator's arguments, which are its tensors and then its settings."""

    task: Callable[..., Task]
    in_torch: Callable[..., Tensor]  # for the derivatives beyond the first
    tensors: int


def _forward(loss: _Loss, *args: Any) -> tuple[Tensor, Tensor]:
    result, stats, *_ = _kernel_calls.forward(loss.task(*args))
    return result, result.new_empty(0) if stats is None else stats


def _fake_forward(loss: _Loss, *args: Any) -> tuple[Tensor, Tensor]:
    result, stats, *_ = _kernel_calls.empty_outputs(
        loss.task(*args), lambda shape, dtype: args[0].new_empty(shape, dtype=dtype)
    )
    return result, result.new_empty(0) if stats is None else stats


def _backward(loss: _Loss, upstream: Tensor, stats: Tensor, operand: int, *args: Any, **options: Any) -> Tensor:
    task = loss.task(*args)
    if isinstance(task, Divergence):
        options["for_input"] = operand == 0
    return _kernel_calls.backward(task, stats=stats if stats.numel() else None, upstream=upstream, **options)


def _save(loss: _Loss, ctx: Any, args: Sequence[Any], result: Tensor, *for_kernel: Tensor | None) -> None:
    tensors, ctx.settings = list(args[: loss.tensors]), args[loss.tensors :]
    task = loss.task(*args) if loss is _SOFTMAX else None
    ctx.saved_result = isinstance(task, Softmax) and saves_result(task, args[0].dtype)
    ctx.save_for_backward(result if ctx.saved_result else tensors[0], *tensors[1:], *for_kernel)


def _gradients(
    loss: _Loss, ctx: Any, upstream: Tensor, needed: Sequence[bool], kernel: Callable[..., Tensor]
) -> list[Tensor | None]:
    """`kernel(saved for it, operand, arguments)` computes one gradient."""
    saved = ctx.saved_tensors
    args = (*saved[: loss.tensors], *ctx.settings)
    if not modes.needs_torch(upstream):
        return [
            kernel(saved[loss.tensors :], operand, args) if wanted else None for operand, wanted in enumerate(needed)
        ]
    if not ctx.saved_result:
        return modes.gradients_in_torch(loss.in_torch, args, upstream, needed)
    probabilities, wide = (each.to(compute_dtype(upstream.dtype)) for each in (args[0], upstream))
    gradient = probabilities * (wide - (wide * probabilities).sum(args[1], keepdim=True))
    return [gradient.to(upstream.dtype), *[None] * (len(needed) - 1)]


class _Eager(torch.autograd.Function):
    """Spares the dispatcher's time, and may hand out a prepared gradient, as no operator can return its input."""

    @staticmethod
    def forward(ctx: Any, loss: _Loss, trains: bool, *args: Any) -> Tensor:
        task = loss.task(*args)
        options = {"prepare": True} if trains and can_prepare(task) else {}
        result, stats, prepared, _ = _kernel_calls.forward(task, **options)
        ctx.loss = loss
        _save(loss, ctx, args, result, result.new_empty(0) if stats is None else stats, prepared)
        return result

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        def kernel(saved: Sequence[Tensor], operand: int, args: Sequence[Any]) -> Tensor:
            options = {} if saved[1] is None else {"prepared": saved[1]}
            return _backward(ctx.loss, upstreams[0], saved[0], operand, *args, **options)

        return None, None, *_gradients(ctx.loss, ctx, upstreams[0], ctx.needs_input_grad[2:], kernel)


def _define(name: str, parameters: str, loss: _Loss) -> Callable[..., Tensor]:
    """Registers `lossfuse::<name>`, which returns the result and its statistics, and `lossfuse::<name>_backward`."""
    forward_schema = f"({parameters}) -> (Tensor, Tensor)"
    backward_schema = f"(Tensor upstream, Tensor stats, int operand, {parameters}) -> Tensor"
    forward = custom_op(f"lossfuse::{name}", partial(_forward, loss), mutates_args=(), schema=forward_schema)
    backward = custom_op(
        f"lossfuse::{name}_backward", partial(_backward, loss), mutates_args=(), schema=backward_schema
    )
    forward.register_fake(partial(_fake_forward, loss))
    backward.register_fake(lambda upstream, stats, operand, *args: torch.empty_like(args[operand]))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        _save(loss, ctx, inputs, *output)

    def differentiate(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        def kernel(saved: Sequence[Tensor], operand: int, args: Sequence[Any]) -> Tensor:
            return backward(upstream, saved[0], operand, *args)

        return tuple(_gradients(loss, ctx, upstream, ctx.needs_input_grad, kernel))

    forward.register_autograd(differentiate, setup_context=setup_context)

    def call(*args: Any) -> Tensor:
        if modes.needs_operator(args[: loss.tensors]):
            return forward(*args)[0]
        return _Eager.apply(loss, torch.is_grad_enabled() and args[0].requires_grad, *args)

    return call


def _cross_entropy_task(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: Any,
    scale: float = 1.0,
) -> Task:
    options = ClassOptions(min(1, input.ndim - 1), dtype, reduction, ignore_index, smoothing, Scaling(scale))
    return (soft_task if target.is_floating_point() else label_task)(input, target, weight, options)


def cross_entropy_in_torch(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: Any,
    scale: float = 1.0,
) -> Tensor:
    target = target.to(dtype) if target.is_floating_point() else target
    weight = None if weight is None else weight.to(dtype)
    logits = input.to(dtype) if scale == 1 else input.to(dtype) * scale
    return F.cross_entropy(logits, target, weight, None, ignore_index, None, reduction, smoothing)


def _kl_div_in_torch(input: Tensor, target: Tensor, reduction: str, log_target: bool, dtype: torch.dtype) -> Tensor:
    return F.kl_div(input.to(dtype), target.to(dtype), reduction=reduction, log_target=log_target)


_SOFTMAX = _Loss(
    lambda input, dim, log, dtype: Softmax(input, (dim,), dtype, "log_softmax" if log else "softmax"),
    lambda input, dim, log, dtype: (torch.log_softmax if log else torch.softmax)(input, dim, dtype),
    tensors=1,
)
softmax = _define("softmax", "Tensor input, int dim, bool log, ScalarType dtype", _SOFTMAX)
cross_entropy = _define(
    "cross_entropy",
    "Tensor input, Tensor target, Tensor? weight, int ignore_index, str reduction, float smoothing, "
    "ScalarType dtype, float scale=1.0",
    _Loss(_cross_entropy_task, cross_entropy_in_torch, tensors=3),
)
kl_div = _define(
    "kl_div",
    "Tensor input, Tensor target, str reduction, bool log_target, ScalarType dtype",
    _Loss(
        lambda input, target, reduction, log_target, dtype: divergence_task(
            input, target, DivergenceOptions(dtype, reduction, log_target)
        ),
        _kl_div_in_torch,
        tensors=2,
    ),
)
