"""Remembers what an operation gives on meta tensors. torch works many out in Python, at up to 0.3 ms a call."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import map_arguments

_MOST_RESULTS = 512


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


_results: dict[Hashable, Layout | None] = {}


def meta_result(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Takes a `Layout` for each tensor. Returns None unless the result is one tensor."""
    key = operation, repr((args, kwargs)), torch.get_default_dtype()  # as keys, 1, 1.0 and True would be equal
    if (layout := _results.get(key, key)) is key:
        if len(_results) >= _MOST_RESULTS:
            _results.clear()
        args, kwargs = map_arguments(Layout, Layout.meta, args, kwargs)
        result = operation(*args, **kwargs)
        layout = _results[key] = Layout.of(result) if isinstance(result, Tensor) else None
    return layout and layout.meta()  # type: ignore[union-attr]
