"""Finds and replaces values in nested arguments. A pytree would take the host several times as long."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar

import torch

_Leaf = TypeVar("_Leaf")
# `isinstance` is slow to deny that one of these is a tensor.
_SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype))
_CONTAINERS = frozenset((tuple, list, dict))


def leaves(kind: type[_Leaf], values: Iterable[object]) -> list[_Leaf]:
    """Looks into lists and tuples, but not into their subclasses."""
    found = []
    for value in values:
        if type(value) in (list, tuple):
            found += leaves(kind, value)  # type: ignore[arg-type]
        elif type(value) not in _SCALARS and isinstance(value, kind):
            found.append(value)
    return found


def map_arguments(
    kind: type[_Leaf], change: Callable[[_Leaf], object], args: Sequence[object], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    changed = [
        change(arg) if isinstance(arg, kind) else map_leaves(kind, change, arg) if type(arg) in _CONTAINERS else arg
        for arg in (*args, *kwargs.values())
    ]
    return changed[: len(args)], dict(zip(kwargs, changed[len(args) :], strict=True))


def map_leaves(kind: type[_Leaf], change: Callable[[_Leaf], object], tree: Any, records: Container[type] = ()) -> Any:
    """Changes each leaf of this kind in a dictionary, a list, a tuple or one of the named tuples in `records`."""
    container = type(tree)
    items = list(tree.values() if container is dict else tree)
    for place, item in enumerate(items):
        if (own := type(item)) in _SCALARS:
            continue
        if own in _CONTAINERS or own in records:
            items[place] = map_leaves(kind, change, item, records) if item else item
        elif isinstance(item, kind):
            items[place] = change(item)
    if container is dict:
        return dict(zip(tree, items, strict=True))
    return container(*items) if container in records else container(items)
