"""Logits that an engine only passes along: to another device, into a larger tensor, or to hooks that offload."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import leaves
from thunder_lossfuse._deferred import lazy
from thunder_lossfuse._deferred.tracked import Tracked
from thunder_lossfuse._recognition.joins import JOINS
from thunder_lossfuse._recognition.steps import CASTS

PASSING = frozenset((*JOINS, *CASTS, "cpu", "cuda"))


def passed_along(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tracked | None:
    """Returns a stand-in that no loss can read, or None if the table must decide."""
    tensors = leaves(Tensor, given := (*args, *kwargs.values()))
    sources = leaves(Tracked, tensors)
    names_a_device = name in ("cpu", "cuda") or not {str, int, torch.device}.isdisjoint(map(type, given))
    if len(sources) < len(tensors) or not (name in JOINS or names_a_device or sources[0].is_only_passed_along):
        return None
    result = lazy.recorded(function, args, kwargs)
    if result is sources[0]:
        return result
    if name in JOINS or sources[0].is_only_passed_along:
        result.origin = name if name in JOINS else sources[0].origin
    elif result.device != sources[0].device:
        result.origin = "a move to another device"
    else:
        return None
    return result.carry(sources)


def _kept(tensor: Tensor) -> Tensor:
    return tensor.copied() if isinstance(tensor, Tracked) and tensor.memory.recipe else tensor.detach()


# Hooks that offload would compute each stand-in that a step saves, and save a few vectors for the readers.
UNSEEN_BY_OFFLOADING = torch.autograd.graph.saved_tensors_hooks(_kept, lambda tensor: tensor)
