"""A lazy tensor, with what the table knows of it."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from thunder_lossfuse._deferred.call import HeadCall, Watchers
from thunder_lossfuse._deferred.head import DeferredHead
from thunder_lossfuse._deferred.lazy import Lazy, Needed
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.records import Kind, Known, stands_between

_WATCHED = "the program asks for their gradient"
_WRITTEN = "they were changed in place through another view. Read the tensor that was written"
_IN_A_CHECKPOINT = "they are read in a checkpoint, or under saved-tensor hooks. Call the head there too"


class Tracked(Lazy):
    """The records hold meta tensors, so that they keep no history alive. Its methods need subclass functions off."""

    known: Known | None = None
    heads: Mapping[Known, DeferredHead] = {}  # that it is made from, by what is known of their results
    calls: Sequence[weakref.ref[HeadCall]] = ()  # of those heads, which it lets go once it has its values
    node: Any = None  # the `grad_fn` for which `known` holds
    recipe: object = None  # of its memory, likewise

    def described(self) -> Tensor:
        """Returns the tensor that the table sees."""
        return self.meta.requires_grad_() if self.grad_fn else self.meta

    def track(self, known: Known, heads: Mapping[Known, DeferredHead]) -> "Tracked":
        self.known, self.heads, self.node, self.recipe = known, heads, self.grad_fn, self.memory.recipe
        self.calls = [weakref.ref(head.call) for head in heads.values()]
        for head in heads.values():
            head.call.stand_ins.append(weakref.ref(self))
            head.call.memories.add(self.memory)
        return self

    def facts(self) -> Known:
        """Raises `Needed` if a loss may not look through it."""
        if self.has_data or torch_internals.derivatives_are_transformed():
            raise Needed
        if self.known is None:
            raise Needed(stands_between(self.origin).reason)
        hooks = torch_internals.saved_tensor_hooks()
        for head in self.heads.values():
            if head.call.watchers.is_certain:
                raise Needed(_WATCHED)
            if head.call.is_whole:
                raise Needed("the teacher's or the student's are whole already")
            if hooks != head.call.saved_tensor_hooks and hooks is not None:
                raise Needed(_IN_A_CHECKPOINT)
        if self.recipe is not self.memory.recipe:
            raise Needed(_WRITTEN)
        node = self.grad_fn
        if node is not self.node and torch_internals.is_ddp_output(node) and (source := self.known.before(Kind.SAME)):
            self.known, self.node = replace(self.known, is_detached=source.is_detached), node
        if node is not self.node or (node is None and self.requires_grad and self._is_leaf_by_choice()):
            raise Needed(stands_between("a custom autograd function, or requires_grad_,").reason)
        return self.known

    def _is_leaf_by_choice(self) -> bool:
        """A view that is made under no_grad claims to need a gradient, and gets none."""
        return torch_internals.viewed(self) is self or not torch_internals.viewed(self).requires_grad

    def watchers(self) -> list[Watchers]:
        """Those of its calls. They make its readers, earlier ones too, send their gradient through it."""
        return [call.watchers for ref in self.calls if (call := ref()) is not None]

    def fill(self, reason: str) -> None:
        super().fill(reason)
        self.known, self.heads, self.node, self.recipe = None, {}, None, None
