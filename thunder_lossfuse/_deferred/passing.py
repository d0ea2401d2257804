"""Logits that an engine only passes along: to another device, into a larger tensor, or to hooks that offload."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import leaves
from thunder_lossfuse._deferred import lazy
from thunder_lossfuse._deferred.tracked import Tracked
from thunder_lossfuse._recognition.steps import CASTS
from thunder_lossfuse._recognition.terms import mixture_of

_JOINS = ("cat", "concat", "concatenate", "stack")
PASSING = frozenset((*_JOINS, *CASTS, "cpu", "cuda"))


def passed_along(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tracked | None:
    """Returns a stand-in that no loss can read, or None if the table must decide."""
    tensors = leaves(Tensor, given := (*args, *kwargs.values()))
    sources = leaves(Tracked, tensors)
    names_a_device = name in ("cpu", "cuda") or not {str, int, torch.device}.isdisjoint(map(type, given))
    is_mixture = name == "stack" and all(source.known and mixture_of(source.known, True) for source in sources)
    if len(sources) < len(tensors) or is_mixture or not (name in _JOINS or names_a_device or sources[0].carries):
        return None
    result = lazy.recorded(function, args, kwargs)
    if result is sources[0]:
        return result
    if name in _JOINS or sources[0].carries:
        result.origin = name if name in _JOINS else sources[0].origin
    elif result.device != sources[0].device:
        result.origin = "a move to another device"
    else:
        return None
    return result.carry(sources)


def _kept(tensor: Tensor) -> Tensor:
    return tensor.copied() if isinstance(tensor, Tracked) and tensor.memory.recipe else tensor.detach()


# Hooks that offload would compute each stand-in that a step saves, and save a few vectors for the readers.
UNSEEN_BY_OFFLOADING = torch.autograd.graph.saved_tensors_hooks(_kept, lambda tensor: tensor)
