"""Runs a fused reader again in eager, for a backward pass that needs the gradient of the logits themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import map_arguments
from thunder_lossfuse._deferred import lazy
from thunder_lossfuse._deferred.lazy import Lazy
from thunder_lossfuse._deferred.nodes import with_history_of

_ASKED_FOR = "the program asks for their gradient, or for a second derivative"


class Replay:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Lazy]
    ) -> None:
        """Keeps lazy copies of the `operands`, which the program may write to before the backward pass."""
        copies = {id(each): with_history_of(each, each.copied) for each in operands}
        self._function, self._operands = function, list(copies.values())
        self._args, self._kwargs = map_arguments(Lazy, lambda each: copies[id(each)], args, kwargs)
        device = operands[0].device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def gradients(self, upstream: Tensor) -> list[Tensor | None]:
        """Returns one for each operand."""
        again = torch.is_grad_enabled()
        with lazy.computing(_ASKED_FOR), torch.enable_grad():
            with torch.autocast(*self._autocast):
                result = self._function(*self._args, **self._kwargs)
                result = (result[0] if isinstance(result, tuple) else result).view_as(upstream)
            trained = [each for each in self._operands if each.requires_grad]
            found = iter(torch.autograd.grad(result, trained, upstream, create_graph=again, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in self._operands]
