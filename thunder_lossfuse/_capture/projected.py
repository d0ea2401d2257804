"""`functional.linear_cross_entropy` under Thunder: the plain program, which the patterns then fuse."""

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
from thunder_lossfuse._tasks import Tensor, compute_dtype


def check_settings(scale: object, softcap: object, memory_budget: object) -> None:
    """Of the arguments that torch's functions do not have."""
    check_budget(memory_budget)
    if isinstance(scale, bool) or not isinstance(scale, (int, float)) or not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, not {scale!r}")
    if softcap is not None and (not isinstance(softcap, (int, float)) or not 0 < softcap < math.inf):
        raise ValueError(f"softcap must be a positive number or None, not {softcap!r}")


def operand_dtype(operands: list[Tensor], autocast: torch.dtype | None) -> torch.dtype:
    """The dtype in which `F.linear` multiplies them."""
    given = [torch_dtype(each) for each in operands]
    used = {autocast if autocast and each.is_floating_point and each is not torch.float64 else each for each in given}
    if len(used) > 1 or not given[0].is_floating_point:
        raise RuntimeError(f"input, linear_weight and linear_bias must have one floating-point dtype, not {given}")
    return used.pop()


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
    operands = [each for each in (input, linear_weight, linear_bias) if each is not None]
    dtype = operand_dtype(operands, _internals.autocast_dtype(input.device.type))
    logits = cast(ltorch.linear(*(cast(each, dtype) for each in operands)), compute_dtype(dtype))
    if scale != 1:
        logits = ltorch.mul(logits, scale)
    if softcap is not None:
        logits = ltorch.mul(ltorch.tanh(ltorch.true_divide(logits, softcap)), softcap)
    if logits.ndim > 2:
        logits = ltorch.movedim(logits, -1, 1)
    if weight is not None and dtypes.is_float_dtype(weight.dtype):
        weight = cast(weight, logits.dtype)
    return {"input": logits, "target": target, "weight": weight, **options}
