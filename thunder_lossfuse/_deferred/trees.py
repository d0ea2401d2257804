"""Finds and replaces the arguments of a call. A pytree would take the host several times as long."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

_Kind = TypeVar("_Kind")


def among(kind: type[_Kind], values: Sequence[Any]) -> list[_Kind]:
    """Looks into lists and tuples too."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif type(value) in (list, tuple):
            found += among(kind, value)
    return found


def replaced(kind: Any, change: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Changes the arguments that `among` would find."""
    named = dict(zip(kwargs, _changed(kind, change, kwargs.values()), strict=True)) if kwargs else kwargs
    return _changed(kind, change, args), named


def _changed(kind: Any, change: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    changed = list(values)
    for place, value in enumerate(changed):
        if isinstance(value, kind):
            changed[place] = change(value)
        elif type(value) in (list, tuple):
            changed[place] = type(value)(_changed(kind, change, value))
    return changed
