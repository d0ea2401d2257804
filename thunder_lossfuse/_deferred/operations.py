"""Feeds one call of torch on stand-ins to the table, and acts on what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.tasks import ClassOptions
from thunder_lossfuse._core.tensors import row_shape
from thunder_lossfuse._core.trees import leaves, map_arguments
from thunder_lossfuse._deferred import gradients, lazy, ordinary
from thunder_lossfuse._deferred.call import HeadCall
from thunder_lossfuse._deferred.derived import derive, why_not_derived
from thunder_lossfuse._deferred.joined import JoinedHead, JoinedLoss
from thunder_lossfuse._deferred.layers import can_add, with_addends
from thunder_lossfuse._deferred.lazy import Needed
from thunder_lossfuse._deferred.lineage import Lineage
from thunder_lossfuse._deferred.nodes import Deferred, Replay
from thunder_lossfuse._deferred.readers import ClassLoss, Reading, note_fused, why_no_head
from thunder_lossfuse._deferred.tracked import Tracked
from thunder_lossfuse._head import ranks
from thunder_lossfuse._ops import checks
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.derived import Derived, with_scalar_in_hidden
from thunder_lossfuse._recognition.layers import why_no_class_loss
from thunder_lossfuse._recognition.logits import Logits, read_by
from thunder_lossfuse._recognition.readers import GATHER
from thunder_lossfuse._recognition.records import CAPS, Chosen, Kind, Known, Refusal, stands_between
from thunder_lossfuse._recognition.signatures import Function
from thunder_lossfuse._recognition.table import recognize
from thunder_lossfuse._recognition.values import Reader, Terms

_META, _REQUIRES_GRAD, _HAS_HOOKS = map(attrgetter, ("meta", "requires_grad", "watchers.has_hooks"))


class Operation:
    """Each method returns the call's result, or raises `Needed`."""

    def __init__(self, function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, Any]) -> None:
        self._function, self._heads = function, dict[Known, Any]()
        self._anchors: dict[Known, Sequence[Tensor]] = {}
        self._known: dict[int, Known] = {}  # of each argument, and of each stand-in's meta tensor
        self._sources: dict[int, Lineage] = {}  # of each stand-in's meta tensor, and of each other tensor that trains
        tensors = leaves(Tensor, (*args, *kwargs.values()))
        self._operands = list({id(tensor): tensor for tensor in tensors if isinstance(tensor, Tracked)}.values())
        for operand in self._operands:
            self._known[id(operand)] = self._known[id(operand.meta)] = operand.facts()
            self._heads |= operand.heads
            self._anchors |= operand.anchors
            self._sources[id(operand.meta)] = operand.lineage
        if len(tensors) > len(self._operands):
            args, kwargs = map_arguments(Tensor, self._as_constant, args, kwargs)
        self._args: Sequence[Any] = args
        self._kwargs = kwargs
        self._on_meta = map_arguments(Tracked, _META, self._args, self._kwargs)
        device = self._operands[0].device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._lineage = Lineage(None, self._sources, function, self._on_meta, self._autocast)

    def by_name(self, name: str) -> Any:
        chosen = self._as_indices() if name == "__getitem__" else None
        results = lazy.recorded(self._function, self._args, self._kwargs)
        if id(results) in map(id, self._operands):
            return results
        parts = results if isinstance(results, (tuple, list)) else [results]
        if not all(map(isinstance, parts, repeat(Tracked))):
            raise Needed
        args, kwargs = ((self._known_of(self._args[0]), chosen), {}) if chosen else self._as_known()
        acted = [self._acted_on(name, part.described(), args, kwargs, part, place) for place, part in enumerate(parts)]
        return type(results)(acted) if parts is results else acted[0]

    def top_k(self) -> Any:
        """Its results are ordinary tensors, so only their shapes are worked out first."""
        args, kwargs = self._on_meta
        try:
            metas = self._function(*args, **kwargs)
        except (TypeError, RuntimeError, IndexError) as error:  # eager says it better
            raise Needed from error
        found = [recognize("topk", meta, *self._as_known(), place) for place, meta in enumerate(metas)]
        readers = [reader for known in found if isinstance(known, Known) and (reader := known.fact(Reader))]
        if len(readers) < len(found):
            raise Needed
        return type(metas)([self._read(Reading(reader, self._heads), self._lineage) for reader in readers])

    def in_place(self, name: str) -> Tensor:
        """`name` is that of the operation that would make a new tensor."""
        target = self._args[0]
        if self._operands[0] is not target or (target.requires_grad and not torch.is_grad_enabled()):
            raise Needed
        tensors = leaves(Tensor, (*self._args, *self._kwargs.values()))
        trains = torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors))
        meta = torch.empty_like(target.meta, requires_grad=trains)
        args, kwargs = self._as_known()
        found = recognize(name, meta, ordinary.with_facts_for(name, args), kwargs)
        if isinstance(found, Refusal):
            raise Needed if found == stands_between(name) else Needed(found.reason)
        lineage, derived = replace(self._lineage, function=partial(_on_a_copy, self._function)), found.fact(Derived)
        if not (derived or found.before(Kind.SCALE, Kind.ROW_SCALE, *CAPS)):
            raise Needed
        if derived and (reason := why_not_derived(derived, self._heads)):
            raise Needed(reason)
        returned = lazy.recorded(self._function, self._args, self._kwargs)
        self._tracked(target, found, lineage, derived)
        return returned

    def _as_known(self) -> tuple[Any, Any]:
        return map_arguments(Tensor, self._known_of, self._args, self._kwargs)

    def _as_indices(self) -> Chosen | None:
        """Replaces a mask over the first dimensions with its indices, from which the result's shape follows."""
        source, key = self._args
        mask, *rest = key if type(key) is tuple and key else (key,)
        if not isinstance(mask, Tensor) or mask.dtype is not torch.bool or not isinstance(source, Tracked):
            return None
        is_whole = all(index is ... or (type(index) is slice and index == slice(None)) for index in rest)
        if not is_whole or not 0 < mask.ndim < source.ndim or mask.shape != source.shape[: mask.ndim]:
            return None
        self._args = source, (*(indices := mask.nonzero(as_tuple=True)), *rest)
        self._lineage.arguments = self._on_meta = (source.meta, self._args[1]), {}
        return Chosen(indices)

    def as_loss(self, function: Function) -> Tensor:
        try:
            call = function.parse(*self._on_meta)
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:  # eager says it better
            raise Needed from error
        if function.loss in ("cross_entropy", "nll_loss") and not call.plain.args[1].is_floating_point():
            return call.fused(self._label_loss, self._label_loss_dtype(*call.plain.args, **call.plain.keywords))
        if function.loss == "kl_div" and call.plain.args[2:4] != (None, None):  # `size_average` and `reduce`
            raise Needed
        result = self._recorded()
        return call.fused(partial(self._other_loss, result), result.dtype)

    def _recorded(self) -> Tracked:
        result = lazy.recorded(self._function, self._args, self._kwargs)
        if not isinstance(result, Tracked):
            raise Needed
        return result

    def _as_constant(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Tracked):
            return tensor
        is_elsewhere = tensor.ndim and tensor.device != self._operands[0].device
        if is_elsewhere or not torch_internals.is_plain_or_traced(tensor):
            raise Needed
        known, lineage = ordinary.constant(tensor, self._heads.values())
        if lineage:
            self._sources[id(known.tensor)] = lineage
        self._known[id(known.tensor)] = known
        return known.tensor

    def _known_of(self, tensor: Tensor) -> Known:
        return self._known[id(tensor)]

    def _acted_on(
        self, name: str, meta: Tensor, args: Sequence[object], kwargs: dict[str, Any], result: Tracked, place: int = 0
    ) -> Tensor:
        found = recognize(name, meta, ordinary.with_facts_for(name, args), kwargs, place)
        lineage = replace(self._lineage, place=place) if place else self._lineage
        if isinstance(found, Refusal):
            if not any(result.memory is operand.memory for operand in self._operands):  # a view can wait
                raise Needed if found == stands_between(name) else Needed(found.reason)
            found = found.of(meta)
        if found.facts and (reader := found.fact(Reader)):
            values = self._read(Reading(reader, self._heads), lineage)
            if reader.name == "logsumexp" or (reader.name == GATHER and reader.values[-1].name == "logit"):
                call = self._heads[reader.logits[0].root].call
                call.handed_out[values.data_ptr()] = ordinary.HandedOut(values, found, lineage)
            return values
        if meta.shape != result.shape:  # a `keepdim` has yet to come
            raise Needed
        derived = found.fact(Derived)
        if found.linear and (not derived or can_add(found)):
            return with_addends(result, found, self._heads, lineage)
        if found.facts and (terms := found.fact(Terms)) and any(known.tensor.is_meta for known in terms.constants):
            raise Needed
        if derived and (reason := why_not_derived(derived, self._heads)):
            if not found.step:
                raise Needed(reason)
            found, derived = replace(found, facts=()), None
        return self._tracked(result, found, lineage, derived)

    def _tracked(self, result: Tracked, known: Known, lineage: Lineage, derived: Derived | None) -> Tracked:
        known = self._derived(result, known, derived, lineage) if derived else known
        result.anchors = self._anchors
        return result.track(known, self._heads, lineage)

    def _derived(self, stand_in: Tracked, known: Known, derived: Derived, lineage: Lineage) -> Known:
        known, heads, anchors = derive(stand_in, known, derived, self._heads, self._anchors, lineage)
        self._heads, self._anchors = {**self._heads, **heads}, {**self._anchors, **anchors}
        return known

    def _other_loss(self, result: Tracked, name: str, *given: Any) -> Tensor:
        *operands, options = given
        meta, source = result.described(), self._known_of(self._operands[0])
        if name == "logsumexp":  # its `keepdim` comes afterwards
            meta = meta.view(row_shape(source.shape, options.dims))
        # A softmax's `dtype` comes before.
        knowns = [
            operand if operand is None else self._known.get(id(operand)) or _cast_of(source, operand)
            for operand in operands
        ]
        return self._acted_on(f"lossfuse_{name}", meta, (*knowns, options), {}, result)

    def _label_loss_dtype(self, input: Tensor, target: Tensor, weight: Tensor | None, **options: object) -> torch.dtype:
        """Eager takes any call that is not plainly valid."""
        given = options["ignore_index"], options["reduction"], options.get("label_smoothing", 0.0)
        settings = checks.constants(*given)
        are_stand_ins = [tensor is not None and tensor.is_meta for tensor in (input, target, weight)]
        if are_stand_ins == [True, False, False] and input.ndim and checks.are_ordinary(*settings):
            dtype = checks.dtype_if_valid(self._operands[0], target, weight, settings[0])
            if dtype and target.numel():
                return dtype
        raise Needed("the loss has labels that are not int64, or class weights of another dtype or with a gradient")

    def _label_loss(
        self, name: str, input: Tensor, target: Tensor, weight: Tensor | None, options: ClassOptions
    ) -> Tensor:
        operand = self._known_of(input)
        logits = read_by(name, [operand], options)[0].unwound()
        if logits.row_scale and (derived := with_scalar_in_hidden(operand)):
            # Other readers that train could not share its GEMMs, and a hook would make the logits whole.
            calls = [head.call for head in self._heads.values()]
            is_alone = not any(call.watchers.has_hooks or call.forecast.shares_backward for call in calls)
            if is_alone and not why_not_derived(derived, self._heads):
                operand = self._derived(self._operands[0], operand, derived, self._lineage)
                logits = read_by(name, [operand], options)[0].unwound()
        head = self._heads.get(logits.root)
        if head is None or logits.normalized:
            raise Needed(why_no_head(logits) if head is None else "nll_loss reads them without a log_softmax")
        has_gradient = torch.is_grad_enabled() and not operand.is_detached
        head, trains = head.cut(logits.classes), has_gradient and not (logits.is_detached or logits.root.is_detached)
        heads, constants = self._heads, [own if own is None else Known(own, True) for own in (target, weight)]

        def as_reading() -> Reading | None:
            shape = target.shape if options.reduction == "none" else ()
            meta = torch.empty(shape, dtype=options.dtype, device="meta", requires_grad=has_gradient)
            found = recognize(f"lossfuse_{name}", meta, (operand, *constants, options), {})
            reader = found.fact(Reader) if isinstance(found, Known) else None
            return Reading(reader, heads) if reader and reader.logits[0].root is logits.root else None

        if reason := why_no_class_loss(logits):
            if reading := as_reading():
                return self._read(reading, self._lineage)
            raise Needed(reason)
        anchors = self._anchors_of([logits] if trains else [])
        if isinstance(head, JoinedHead):
            joined = JoinedLoss(logits, head, target, weight, options)
            result = joined.result(trains)
            note_fused(name, [logits], self._heads)
            return self._differentiable(joined, self._lineage, result, anchors, joined.share if trains else None)
        if head.split:
            ranks.meet(head.split)
        is_first_class_loss = trains and not head.has_class_loss
        is_alone = is_first_class_loss and not head.forecast.shares_backward if trains else not head.readers
        head.has_class_loss |= trains
        if not is_alone and (reading := as_reading()):
            return self._read(reading, self._lineage, is_first_class_loss)
        loss = ClassLoss(logits, head, target, weight, options.as_loss())
        share = partial(loss.share, as_reading, is_first_class_loss) if trains else None
        result = loss.result(trains)
        note_fused(name, [logits], self._heads)
        return self._differentiable(loss, self._lineage, result, anchors, share)

    def _read(self, reading: Reading, lineage: Lineage, is_first_class_loss: bool = False) -> Tensor:
        anchors = self._anchors_of(reading.trained)
        result = reading.result([*self._operands, *anchors], is_first_class_loss)
        return self._differentiable(reading, lineage, result, anchors)

    def _anchors_of(self, trained: Sequence[Logits]) -> list[Tensor]:
        """Those of any other head would run nodes and hooks that eager's backward pass does not reach."""
        return [own for root in dict.fromkeys(logits.root for logits in trained) for own in self._anchors.get(root, ())]

    def _differentiable(
        self,
        reader: object,
        lineage: Lineage,
        result: Tensor,
        anchors: Sequence[Tensor],
        share: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Adds the node that chooses between the fused gradient and eager's. `share` serves for a history."""
        # A view that is made under no_grad claims a gradient, and so does eager's result of it.
        is_claimed = torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, self._operands))
        if not result.is_floating_point() or not (share or result.requires_grad or is_claimed):
            return result
        calls, count = [head.call for head in self._heads.values()], len(self._operands) + len(anchors)
        replay = Replay(self._function, self._on_meta, self._autocast, self._operands)

        def differentiate(grad_output: Tensor | None) -> list[Tensor | None]:
            if grad_output is None:
                return [None] * (1 + count)
            if any(map(HeadCall.wants_dense_gradient, calls)) or torch_internals.is_beyond_kernels(grad_output):
                reason = next(filter(None, [call.watchers.reason for call in calls]), None)
                return [None, *replay.gradients(grad_output, reason), *[None] * len(anchors)]
            if any(map(_HAS_HOOKS, calls)):
                gradients.add_reader(reader, lineage, grad_output)
            return [share(grad_output) if share else grad_output, *[None] * count]

        for call in calls:
            call.backward_passes.add(differentiate)
        # The caller may change the result, which its history may have saved.
        make = result.detach if share else result.clone
        return Deferred.apply(make, differentiate, result, *self._operands, *anchors)


def _on_a_copy(write: Callable[..., object], target: Tensor, *args: object, **kwargs: object) -> Tensor:
    write(copy := target.clone(), *args, **kwargs)
    return copy


def _cast_of(source: Known, meta: Tensor) -> Known:
    if not meta.is_meta:
        raise Needed
    found = recognize("to", meta, (source,), {})
    return found if isinstance(found, Known) else found.of(meta)
