"""A lazy tensor, with what the table knows of it."""

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from thunder_lossfuse._deferred import engines
from thunder_lossfuse._deferred.call import HeadCall, Watchers
from thunder_lossfuse._deferred.head import DeferredHead
from thunder_lossfuse._deferred.lazy import Lazy, Needed
from thunder_lossfuse._deferred.lineage import Lineage
from thunder_lossfuse._deferred.recipes import Operand
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.records import Kind, Known, stands_between

_WRITTEN = "they were changed in place through another view. Read the tensor that was written"
_IN_A_CHECKPOINT = "they are read in a checkpoint. Call the head there too"


class Tracked(Lazy):
    """The records hold meta tensors, so that they keep no history alive. Its methods need subclass functions off."""

    known: Known | None = None
    heads: Mapping[Known, DeferredHead] = {}  # that it is made from, by what is known of their results
    calls: Sequence[weakref.ref[HeadCall]] = ()  # of those heads, which it lets go once it has its values
    # For each derived head, the results of the nodes that collect its gradients. A reader's node takes them as inputs.
    anchors: Mapping[Known, Sequence[Tensor]] = {}
    lineage: Any = None
    refusal: str | None = None  # why the table knows nothing of it, if there is more to say than its origin
    node: Any = None  # the `grad_fn` for which `known` holds
    recipe: object = None  # of its memory, likewise
    # If it is joined or only passed along, the calls that it keeps alive, each with its bytes of their logits.
    carries: Mapping[weakref.ref[HeadCall], int] = {}

    @property
    def is_only_passed_along(self) -> bool:
        return bool(self.carries) and self.known is None

    def described(self) -> Tensor:
        """Returns the tensor that the table sees."""
        return self.meta.requires_grad_() if self.grad_fn else self.meta

    def track(self, known: Known, heads: Mapping[Known, DeferredHead], lineage: Lineage) -> "Tracked":
        recipe = self.memory.recipe
        assert recipe
        self.known, self.heads, self.lineage, self.node, self.recipe = known, heads, lineage, self.grad_fn, recipe
        lineage.value, lineage.trains = Operand(recipe, self.meta).value, not known.is_detached
        self.calls = [weakref.ref(head.call) for head in heads.values()]
        for head in heads.values():
            head.call.stand_ins.append(weakref.ref(self))
            head.call.memories[self.memory] = recipe.meta.nbytes
        return self

    def carry(self, sources: Sequence["Tracked"]) -> "Tracked":
        """Shares its bytes out among its sources' calls. They may compute it if that frees more than it takes."""
        self.carries = carries = Counter[weakref.ref[HeadCall]]()
        for source in sources:
            for ref, size in (source.carries or dict.fromkeys(source.calls, source.meta.nbytes)).items():
                carries[ref] += size if source.device == self.device else 0
        for ref, size in carries.items():
            if (call := ref()) is not None:
                call.memories[self.memory] = size
        return self

    def facts(self) -> Known:
        """Raises `Needed` if a loss may not look through it."""
        if self.has_data or torch_internals.derivatives_are_transformed():
            raise Needed
        if self.known is None:
            raise Needed(self.refusal or stands_between(self.origin).reason)
        hooks = torch_internals.saved_tensor_hooks()
        for head in self.heads.values():
            if head.call.watchers.reason:
                raise Needed(head.call.watchers.reason)
            if head.call.cause:
                raise Needed("the teacher's or the student's are whole already")
            if hooks != head.call.saved_tensor_hooks and torch_internals.is_in_checkpoint():
                raise Needed(_IN_A_CHECKPOINT)
        if self.recipe is not self.memory.recipe:
            raise Needed(_WRITTEN)
        node = self.grad_fn
        if node is not self.node and (source := self.known.before(Kind.SAME)) and engines.passes_on(node):
            self.known, self.node = replace(self.known, is_detached=source.is_detached), node
            self.lineage = replace(self.lineage, function=_same, trains=not source.is_detached)
        if node is not self.node or (node is None and self.requires_grad and self._is_leaf_by_choice()):
            raise Needed(stands_between("a custom autograd function, or requires_grad_,").reason)
        if node is not None:  # it may have come since, and a loss works out its casts on the meta tensor
            self.meta.requires_grad_()
        return self.known

    def _is_leaf_by_choice(self) -> bool:
        """A view that is made under no_grad claims to need a gradient, and gets none."""
        return torch_internals.viewed(self) is self or not torch_internals.viewed(self).requires_grad

    def watchers(self) -> list[Watchers]:
        """Those of its calls. They make its readers, earlier ones too, send their gradient through it."""
        return [call.watchers for ref in self.calls if (call := ref()) is not None]

    def fill(self, reason: str) -> None:
        super().fill(reason)
        self.known, self.heads, self.lineage, self.node, self.recipe = None, {}, None, None, None
        self.anchors = {}


def _same(tensor: Tensor, *_: object) -> Tensor:
    return tensor
