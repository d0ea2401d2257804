"""How a lazy tensor's layout is found, and how its values are computed once they are needed."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._platform import torch_internals

# Takes the reason why the values are needed, and None or a meta tensor: a view of them, which is all that is needed.
Compute = Callable[[str, Tensor | None], Tensor]
_LARGEST_PIECE = 0.5  # of a memory. For a larger view all is computed, which other views can then share.
_MOST_RESULTS = 512


class Memory:
    """Stands for the storage that a lazy tensor shares with its views."""

    def __init__(self, compute: Compute, meta: Tensor, device: torch.device, length: int = 1, depth: int = 1) -> None:
        self.recipe: Recipe | None = Recipe(compute, meta, length, depth, weakref.ref(self))
        self.device = device
        self.value: Tensor | None = None
        self.may_change = False  # it has been written, or an ordinary tensor views it

    def compute(self, reason: str) -> Tensor:
        """The recipe has had its casts, and its history is the lazy tensor's."""
        if self.recipe:
            with torch.no_grad(), torch_internals.without_autocast():
                return self.recipe.value(reason)
        assert self.value is not None
        return self.value


class Recipe(NamedTuple):
    """Gives a memory's values of one time, also once that has changed or is gone."""

    compute: Compute
    meta: Tensor
    length: int
    depth: int
    memory: weakref.ref[Memory]

    def value(self, reason: str, view: Tensor | None = None) -> Tensor:
        memory = self.memory()
        if memory and memory.value is not None and not memory.may_change:
            return viewed(memory.value, view)
        is_wanted_whole = memory is not None and memory.recipe is self
        if view is not None and not is_wanted_whole and view.numel() <= _LARGEST_PIECE * self.meta.numel():
            return self.compute(reason, view)
        value = _laid_out_as(self.meta, self.compute(reason, None))
        if memory and is_wanted_whole:
            memory.value, memory.recipe = value, None
        return viewed(value, view)


class Operand(NamedTuple):
    """A lazy tensor as it was when an operation read it."""

    recipe: Recipe
    meta: Tensor

    def value(self, reason: str) -> Tensor:
        with torch.no_grad(), torch_internals.without_autocast():
            return self.recipe.value(reason, self.meta)


def run(operation: Any, operands: tuple[Any, Any], result: Tensor, reason: str, view: Tensor | None) -> Tensor:
    """A view of a pointwise operation's `result` needs only that view of its operands."""
    if view is not None and _is_pointwise(operation, operands, result):
        operands, view = map_arguments(Operand, partial(Operand._replace, meta=view), *operands), None
    args, kwargs = map_arguments(Operand, lambda operand: operand.value(reason), *operands)
    value = operation(*args, **kwargs)
    return value if view is None else viewed(_laid_out_as(result, value), view)


def run_in_place(operation: object, operands: tuple[Any, Any], reason: str, view: Tensor | None) -> Tensor:
    """Returns all of the memory that the first operand views, or this other view of it."""
    (target, *others), kwargs = operands
    whole = target.recipe.value(reason)
    run(operation, ([viewed(whole, target.meta), *others], kwargs), target.meta, reason, None)
    return viewed(whole, view)


def _is_pointwise(operation: object, operands: tuple[Any, Any], result: Tensor) -> bool:
    """Whether each element of the result comes from the same place in the memories of its operands."""
    given = [*operands[0], *operands[1].values()]
    layouts = {
        (operand.meta.shape, operand.meta.stride(), operand.meta.storage_offset()) for operand in leaves(Operand, given)
    }
    are_alike = layouts == {(result.shape, result.stride(), 0)} and not any(
        tensor.ndim for tensor in leaves(Tensor, given)
    )
    return are_alike and torch_internals.is_pointwise(operation)


def _laid_out_as(meta: Tensor, value: Tensor) -> Tensor:
    """The views of a memory count on its strides, and on an offset of 0."""
    if value.stride() == meta.stride() and not value.storage_offset():
        return value
    return value.new_empty_strided(meta.shape, meta.stride()).copy_(value)


def viewed(values: Tensor, view: Tensor | None) -> Tensor:
    return values if view is None else values.as_strided(view.shape, view.stride(), view.storage_offset())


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
    """Takes a `Layout` for each tensor. Returns None unless the result is one tensor.

    It is remembered, as torch works many out in Python, at up to 0.3 ms a call.
    """
    key = operation, repr((args, kwargs)), torch.get_default_dtype()  # as keys, 1, 1.0 and True would be equal
    if (layout := _results.get(key, key)) is key:
        if len(_results) >= _MOST_RESULTS:
            _results.clear()
        args, kwargs = map_arguments(Layout, Layout.meta, args, kwargs)
        result = operation(*args, **kwargs)
        layout = _results[key] = Layout.of(result) if isinstance(result, Tensor) else None
    return layout and layout.meta()  # type: ignore[union-attr]
