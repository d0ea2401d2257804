"""The functions that torch does not have, under Thunder: the plain programs, which the patterns then fuse."""

from functools import partial
from typing import Any

import thunder.torch as ltorch
from thunder.core.proxies import TensorProxy

from thunder_lossfuse import _internals
from thunder_lossfuse._capture.guards import pinned
from thunder_lossfuse._core.options import SoftmaxOptions
from thunder_lossfuse._core.tensors import cast, torch_dtype
from thunder_lossfuse._library import arguments
from thunder_lossfuse._library.definitions import classes_second, like_logits, over_tokens, widened
from thunder_lossfuse._rules import softmax


def _logits(operands: list[TensorProxy]) -> TensorProxy:
    dtype = arguments.operand_dtype(operands, _internals.autocast_dtype(operands[0].device.type))
    return ltorch.linear(*(cast(each, dtype) for each in operands))


def log_probs_as_cross_entropy(
    input: TensorProxy, target: TensorProxy, *, temperature: float, ignore_index: int
) -> dict[str, Any]:
    arguments.check_temperature(temperature := pinned(temperature))
    arguments.check_labels(target)
    logits = classes_second(widened(input, 1 / temperature))
    return {"input": logits, "target": target, "ignore_index": ignore_index, "reduction": "none", "finish": _negated}


def _negated(losses: TensorProxy) -> TensorProxy:
    return ltorch.sub(0.0, losses)


def as_kl_div(
    input: TensorProxy,
    linear_weight: TensorProxy,
    teacher_input: TensorProxy,
    teacher_weight: TensorProxy,
    *,
    linear_bias: TensorProxy | None,
    teacher_bias: TensorProxy | None,
    mask: TensorProxy | None,
    temperature: float,
    reverse: bool,
    reduction: str,
    memory_budget: int | None,
) -> dict[str, Any]:
    temperature, reverse, reduction, memory_budget = pinned((temperature, reverse, reduction, memory_budget))
    student = [each for each in (input, linear_weight, linear_bias) if each is not None]
    teacher = [each for each in (teacher_input, teacher_weight, teacher_bias) if each is not None]
    arguments.check_temperature(temperature)
    arguments.check_budget(memory_budget)
    arguments.check_distillation(student, teacher, mask, reduction)
    q, p = widened(_logits(student), 1 / temperature), widened(ltorch.detach(_logits(teacher)), 1 / temperature)
    q, p = (p, q) if reverse else (q, p)
    log_q, log_p = (softmax.log_softmax(each, SoftmaxOptions((each.ndim - 1,), torch_dtype(each))) for each in (q, p))
    finish = partial(over_tokens, mask=mask, reduction=reduction)
    return {"input": log_q, "target": log_p, "reduction": "none", "log_target": True, "finish": finish}


def as_cross_entropy(
    input: TensorProxy,
    linear_weight: TensorProxy,
    target: TensorProxy,
    *,
    linear_bias: TensorProxy | None,
    weight: TensorProxy | None,
    scale: float,
    softcap: float | None,
    memory_budget: int | None,
    **options: Any,
) -> dict[str, Any]:
    """Traces the logits, and returns the arguments of `F.cross_entropy`."""
    scale, softcap = pinned(scale), pinned(softcap)
    arguments.check_settings(scale, softcap, pinned(memory_budget))
    logits = widened(
        _logits([each for each in (input, linear_weight, linear_bias) if each is not None]), scale, softcap
    )
    return {"input": classes_second(logits), "target": target, "weight": like_logits(weight, logits), **options}
