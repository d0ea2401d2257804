"""Remembers what an operation gives on meta tensors. torch works many out in Python, at up to 0.3 ms a call."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


def meta_result(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Takes a `Layout` for each tensor. Returns None unless the result is one tensor."""
    layout = _result(operation, _frozen([*args]), _frozen([*kwargs.values()]), tuple(kwargs), torch.get_default_dtype())
    return layout and layout.meta()


@lru_cache(512)
def _result(operation: Any, args: Any, values: Any, names: tuple[str, ...], _: torch.dtype) -> Layout | None:
    result = operation(*_thawed(args), **dict(zip(names, _thawed(values), strict=True)))
    return Layout.of(result) if isinstance(result, Tensor) else None


def _frozen(value: Any) -> Any:
    """Keeps each type, since 1, 1.0 and True are equal keys."""
    return type(value), tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


def _thawed(frozen: Any) -> Any:
    kind, value = frozen
    return kind(map(_thawed, value)) if kind in (list, tuple) else value.meta() if kind is Layout else value
