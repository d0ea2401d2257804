"""All that a step may change, so that each run starts alike and the caller finds nothing changed."""

import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from thunder_lossfuse._platform import torch_internals


class State:
    """The copies are on the CPU, where they do not count towards a step's peak on a GPU."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._modes = {module: module.training for module in modules}
        self._buffers = [(module, *named) for module in modules for named in module.named_buffers(recurse=False)]
        self._values = {own: own.detach().to("cpu", copy=True) for own in (*model.parameters(), *model.buffers())}
        self._versions: dict[Tensor, list[int]] = {own: torch_internals.versions([own]) for own in model.parameters()}
        self._grads: dict[Tensor, Tensor | None] = {own: own.grad for own in model.parameters()}
        self._random = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def set_aside_grads_behind(self, loss: Tensor) -> None:
        """The loss may also train tensors outside the model, such as a temperature."""
        for leaf in _leaves(loss):
            self._grads.setdefault(leaf, leaf.grad)
            leaf.grad = None

    @property
    def trained(self) -> list[Tensor]:
        return list(self._grads)

    def reset(self, trusts_versions: bool = True) -> None:
        """Also clears the gradients. Between runs it skips the parameters that have had no write in place."""
        for module, is_training in self._modes.items():
            module.training = is_training
        for module, name, buffer in self._buffers:
            setattr(module, name, buffer)
        for tensor, values in self._values.items():
            if not (trusts_versions and self._versions.get(tensor) == torch_internals.versions([tensor])):
                tensor.data.copy_(values)  # through `data`, or a graph that the caller still holds would break
        for tensor in self._grads:
            tensor.grad = None
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
        torch.cuda.set_rng_state_all(self._on_gpus)

    def restore(self) -> None:
        self.reset(trusts_versions=False)
        for tensor, grad in self._grads.items():
            tensor.grad = grad


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting, seen = [loss.grad_fn], {None}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)  # type: ignore[arg-type]
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else ()
