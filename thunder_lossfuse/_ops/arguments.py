"""Checks of the arguments that torch's functions do not have, for real and traced tensors alike."""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from thunder_lossfuse._core.tasks import Tensor
from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._ops.definitions import functions

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def constants(*options: Any) -> list[Any]:
    """Under torch.compile any number may be symbolic. This gives its value, and another one compiles again."""
    return [guard_scalar(each) if isinstance(each, _SYMBOLIC) else each for each in options]


def check_tensors(name: str, *tensors: Any) -> None:
    if not all(isinstance(each, functions().tensor_type) for each in tensors):
        raise TypeError(f"{name} takes tensors, not {[type(each).__name__ for each in tensors]}")


def check_budget(budget: object) -> None:
    if budget is not None and (type(budget) is not int or budget <= 0):
        raise ValueError(f"memory_budget must be a positive integer number of bytes, or None, not {budget!r}")


def check_settings(scale: object, softcap: object, memory_budget: object) -> None:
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


def operand_dtype(operands: list[Tensor]) -> torch.dtype:
    """Returns the dtype in which `F.linear` would multiply the operands."""
    given, autocast = [torch_dtype(each) for each in operands], functions().autocast_dtype(operands[0].device.type)
    used = {autocast if autocast and each.is_floating_point and each is not torch.float64 else each for each in given}
    if len(used) > 1 or not given[0].is_floating_point:
        raise RuntimeError(f"input, linear_weight and linear_bias must have one floating-point dtype, not {given}")
    return used.pop()


def check_labels(target: Tensor) -> None:
    if torch_dtype(target) is not torch.int64:
        raise TypeError(f"target must hold int64 labels, not {torch_dtype(target)}")
