"""The functions that torch does not have, under Thunder: the plain programs, which the patterns then fuse."""

import math
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_lossfuse import _internals
from thunder_lossfuse._backends.primitives import cast, torch_dtype
from thunder_lossfuse._capture.guards import pinned
from thunder_lossfuse._linear.plan import check_budget
from thunder_lossfuse._rules import softmax
from thunder_lossfuse._rules.options import SoftmaxOptions
from thunder_lossfuse._tasks import Tensor, compute_dtype


def check_settings(scale: object, softcap: object, memory_budget: object) -> None:
    """Of the arguments that torch's functions do not have."""
    check_budget(memory_budget)
    if isinstance(scale, bool) or not isinstance(scale, (int, float)) or not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, not {scale!r}")
    if softcap is not None and (not isinstance(softcap, (int, float)) or not 0 < softcap < math.inf):
        raise ValueError(f"softcap must be a positive number or None, not {softcap!r}")


def check_temperature(temperature: object) -> None:
    if isinstance(temperature, bool) or not isinstance(temperature, (int, float)) or not 1e-9 < temperature < 1e9:
        raise ValueError(f"temperature must be a positive number between 1e-9 and 1e9, not {temperature!r}")


def check_distillation(student: list[Tensor], teacher: list[Tensor], mask: Tensor | None, reduction: object) -> None:
    """Each model gives its hidden states, its weight and perhaps its bias."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    rows, classes = tuple(student[0].shape[:-1]), tuple(student[1].shape[:1])
    for name, (hidden, *head) in (("student", student), ("teacher", teacher)):
        width = tuple(hidden.shape[-1:])
        given, expected = [tuple(each.shape) for each in (hidden, *head)], [rows + width, classes + width, classes]
        if not width or not classes or given != expected[: len(given)]:
            raise ValueError(
                f"the {name}'s hidden states and head have the shapes {given}, not {expected[: len(given)]}"
            )
    if mask is not None and (tuple(mask.shape) != rows or torch_dtype(mask).is_floating_point):
        raise ValueError(f"mask must be bool or integer and of shape {rows}, not {mask.dtype} and {tuple(mask.shape)}")


def operand_dtype(operands: list[Tensor], autocast: torch.dtype | None) -> torch.dtype:
    """The dtype in which `F.linear` multiplies them."""
    given = [torch_dtype(each) for each in operands]
    used = {autocast if autocast and each.is_floating_point and each is not torch.float64 else each for each in given}
    if len(used) > 1 or not given[0].is_floating_point:
        raise RuntimeError(f"input, linear_weight and linear_bias must have one floating-point dtype, not {given}")
    return used.pop()


def _logits(operands: list[TensorProxy]) -> TensorProxy:
    dtype = operand_dtype(operands, _internals.autocast_dtype(operands[0].device.type))
    return ltorch.linear(*(cast(each, dtype) for each in operands))


def _widened(logits: TensorProxy, scale: float) -> TensorProxy:
    logits = cast(logits, compute_dtype(torch_dtype(logits))) if dtypes.is_float_dtype(logits.dtype) else logits
    return logits if scale == 1 else ltorch.mul(logits, scale)


def _classes_second(logits: TensorProxy) -> TensorProxy:
    return ltorch.movedim(logits, -1, 1) if logits.ndim > 2 else logits


def check_labels(target: Tensor) -> None:
    if torch_dtype(target) is not torch.int64:
        raise TypeError(f"target must hold int64 labels, not {torch_dtype(target)}")


def log_probs_as_cross_entropy(
    input: TensorProxy, target: TensorProxy, *, temperature: float = 1.0, ignore_index: int = -100
) -> dict[str, Any]:
    check_temperature(temperature := pinned(temperature))
    check_labels(target)
    logits = _classes_second(_widened(input, 1 / temperature))
    return {"input": logits, "target": target, "ignore_index": ignore_index, "reduction": "none", "finish": _negated}


def _negated(losses: TensorProxy) -> TensorProxy:
    return ltorch.sub(0.0, losses)


def as_kl_div(
    input: TensorProxy,
    linear_weight: TensorProxy,
    teacher_input: TensorProxy,
    teacher_weight: TensorProxy,
    *,
    linear_bias: TensorProxy | None = None,
    teacher_bias: TensorProxy | None = None,
    mask: TensorProxy | None = None,
    temperature: float = 1.0,
    reverse: bool = False,
    reduction: str = "mean",
    memory_budget: int | None = None,
) -> dict[str, Any]:
    temperature, reverse, reduction, memory_budget = pinned((temperature, reverse, reduction, memory_budget))
    student = [each for each in (input, linear_weight, linear_bias) if each is not None]
    teacher = [each for each in (teacher_input, teacher_weight, teacher_bias) if each is not None]
    check_temperature(temperature)
    check_budget(memory_budget)
    check_distillation(student, teacher, mask, reduction)
    q, p = _widened(_logits(student), 1 / temperature), _widened(ltorch.detach(_logits(teacher)), 1 / temperature)
    q, p = (p, q) if reverse else (q, p)
    log_q, log_p = (softmax.log_softmax(each, SoftmaxOptions((each.ndim - 1,), torch_dtype(each))) for each in (q, p))

    def finish(terms: TensorProxy) -> TensorProxy:
        losses = ltorch.sum(terms, -1)
        live = None if mask is None else ltorch.ne(mask, 0)
        losses = losses if live is None else ltorch.where(live, losses, 0.0)
        if reduction == "none":
            return losses
        if reduction == "mean" and live is not None:
            return ltorch.true_divide(ltorch.sum(losses), ltorch.sum(live))
        return ltorch.sum(losses) if reduction == "sum" else ltorch.mean(losses)

    return {"input": log_q, "target": log_p, "reduction": "none", "log_target": True, "finish": finish}


def as_cross_entropy(
    input: TensorProxy,
    linear_weight: TensorProxy,
    target: TensorProxy,
    *,
    linear_bias: TensorProxy | None = None,
    weight: TensorProxy | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Traces the logits, and returns the arguments of `F.cross_entropy`."""
    scale, softcap = pinned(scale), pinned(softcap)
    check_settings(scale, softcap, pinned(memory_budget))
    logits = _widened(_logits([each for each in (input, linear_weight, linear_bias) if each is not None]), scale)
    if softcap is not None:
        logits = ltorch.mul(ltorch.tanh(ltorch.true_divide(logits, softcap)), softcap)
    if weight is not None and dtypes.is_float_dtype(weight.dtype):
        weight = cast(weight, logits.dtype)
    return {"input": _classes_second(logits), "target": target, "weight": weight, **options}
