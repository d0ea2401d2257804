"""Whether the program looks at a gradient that a fused reader would skip. The reader then sends the real one."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from thunder_lossfuse._platform import torch_internals


@dataclass(eq=False)
class Watchers:
    """It is true if the running backward pass has one. It holds no node, as the nodes hold the call."""

    is_certain: bool = False  # the program has asked a stand-in for its gradient
    _hooks: dict[int, Mapping[int, object]] = field(default_factory=dict)
    _tensors: list[weakref.ref[Tensor]] = field(default_factory=list)

    def __bool__(self) -> bool:
        held = [each for ref in self._tensors if (each := ref()) is not None]
        # Nothing says which tensors `autograd.grad` was given, but the program must hold them.
        may_be_asked_for = bool(held) and torch_internals.backward_pass_has_inputs()
        return self.is_certain or may_be_asked_for or any([*self._hooks.values(), *[own.retains_grad for own in held]])

    def add_node(self, node: Any) -> None:
        """Takes a `grad_fn` that the program has seen, and so may hook."""
        if node is not None:
            self._add_hooks(node.register_hook(_nothing), node.register_prehook(_nothing))

    def add_tensor(self, tensor: Tensor) -> None:
        """Takes an ordinary tensor, which reports nothing that is done to it."""
        if tensor.requires_grad:
            self._tensors.append(weakref.ref(tensor))
            self._add_hooks(tensor.register_hook(_nothing))
            self.add_node(tensor.grad_fn)

    def _add_hooks(self, *handles: RemovableHandle) -> None:
        """A handle leads to the dictionary that has all hooks of its kind, earlier and later ones too."""
        for handle in handles:
            if (hooks := handle.hooks_dict_ref()) is not None:
                self._hooks[id(hooks)] = hooks
            handle.remove()


def _nothing(*_: Any) -> None:
    pass
