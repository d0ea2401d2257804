"""Lets a loss read the tensor from before the casts, views, slices, scaling and softmax that lead up to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy, pyval
from thunder.core.symbol import BoundSymbol
from thunder.core.utils import same_shape

from thunder_lossfuse._backends.padding import Bounds, padded
from thunder_lossfuse._backends.primitives import untransposed
from thunder_lossfuse._core.tensors import are_static, broadcast_shape, cast
from thunder_lossfuse._patterns import refusals
from thunder_lossfuse._patterns.dataflow import Dataflow
from thunder_lossfuse._patterns.steps import Kind, Step, is_computed, is_detached, step_before, with_step
from thunder_lossfuse._rules import cross_entropy, kl_div
from thunder_lossfuse._sites import Site, own_site
from thunder_lossfuse._tasks import row_shape

LABEL_LOSSES = (cross_entropy.cross_entropy, cross_entropy.nll_loss)


def names_of(steps: Sequence[Step]) -> list[str]:
    """For `explain`."""
    names = []
    for step in steps:
        if step.kind is not Kind.SAME:
            inner = own_site(step.bsym)
            names += [*(inner.fused if inner else ()), step.kind.value]
    is_capped = Kind.TANH.value in names  # its two factors are part of it
    return [name for name in names if not is_capped or name != Kind.SCALE.value]


class Absorber:
    """Rewrites one operator, a step at a time. Whatever it traces goes just before the operator."""

    _least_kept = 0.5  # of the rows, by a slice that is absorbed: the decomposition reads ignored rows too
    _takes_symbolic_sizes = False

    def __init__(self, bsym: BoundSymbol, flow: Dataflow) -> None:
        self.operator = bsym.sym
        *self.operands, self.options = bsym.args
        self.changed = False
        self._loss, self._flow = bsym, flow
        self._site = own_site(bsym) or Site(bsym.sym.name, "")
        # From the result of the rewritten operator back to the shape of the original's, last step first.
        self._restore: list[Callable[[TensorProxy], TensorProxy]] = []

    def absorb(self) -> None:
        self._absorb_into(0)
        if self.operator in (kl_div.kl_div, cross_entropy.soft_cross_entropy):
            self._absorb_into(1)
        elif self.operator in LABEL_LOSSES and is_computed(self.operands[0], self._flow):
            self.options, self.changed = replace(self.options, in_memory=False), True

    def trace(self) -> TensorProxy:
        result = self.operator(*self.operands, self.options)
        if self._restore and self.options.reduction == "none":
            for restore in reversed(self._restore):
                result = restore(result)
        return result

    def _absorb_into(self, index: int) -> None:
        exclusive, frozen = True, False
        crossed: list[Step] = []
        while step := step_before(self.operands[index], self._flow):
            exclusive = exclusive and self._flow.has_one_reader(step.result)
            if not self._cross(step, index, exclusive):
                break
            self.operands[index] = step.source
            self.changed = True
            frozen = frozen or is_detached(step.result)
            crossed.append(step)
        self._site.fused += names_of(crossed[::-1])
        if frozen:
            self.operands[index] = prims.shallow_copy(self.operands[index])
            self.operands[index].tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)

    def _cross(self, step: Step, index: int, exclusive: bool) -> bool:
        """Adapts the operator to read the step's source, or returns False."""
        match step.kind:
            case Kind.SAME:
                return True
            case Kind.UPCAST:
                # With other readers, the gradients must be summed before they are rounded.
                return exclusive
            case Kind.RESHAPE:
                return self.operator in LABEL_LOSSES and self._cross_reshape(step)
            case Kind.PERMUTE:
                return self.operator in LABEL_LOSSES and self._cross_permute(step)
            case Kind.SLICE:
                return self.operator in LABEL_LOSSES and self._cross_slice(step)
            case Kind.SCALE | Kind.TANH:
                return exclusive and self._cross_scaling(step, index)
            case Kind.SOFTMAX | Kind.LOG_SOFTMAX:
                return self._cross_softmax(step, index, exclusive)
        return False

    def _cross_reshape(self, step: Step) -> bool:
        """Reshapes the labels instead: nvFuser is half as fast when the logits are reshaped inside its kernel."""
        before, after = step.source.shape, step.result.shape
        if not (self._takes_symbolic_sizes or are_static(*before, *after)):
            return False
        if len(before) < 2 or self.options.dim != len(after) - 1 or pyval(before[-1]) != pyval(after[-1]):
            return False
        labels = self.operands[1]
        earlier = step_before(labels, self._flow)
        if earlier and earlier.kind is Kind.RESHAPE:
            labels = earlier.source
        self.operands[1] = clang.reshape(labels, before[:-1])
        self.options = replace(self.options, dim=len(before) - 1)
        self._restore.append(partial(clang.reshape, shape=after[:-1]))
        return True

    def _cross_permute(self, step: Step) -> bool:
        permutation = step.bsym.args[1]
        if not are_static(*permutation):
            return False
        permutation = [dim % len(permutation) for dim in permutation]
        # Where each dimension of the labels comes from in the source.
        origins = row_shape(permutation, (self.options.dim,))
        to_source = sorted(range(len(origins)), key=origins.__getitem__)
        if to_source != sorted(to_source):
            self.operands[1] = prims.transpose(self.operands[1], tuple(to_source))
            self._restore.append(partial(untransposed, permutation=to_source))
        self.options = replace(self.options, dim=permutation[self.options.dim])
        return True

    def _cross_slice(self, step: Step) -> bool:
        """Ignores the rows that were cut off, as by the causal shift: nvFuser would copy the slice and its gradient."""
        shape, dims = step.source.shape, (self.options.dim,)
        if step.bounds is None:
            return False
        keeps_classes = shape[self.options.dim] == step.result.shape[self.options.dim]
        if not keeps_classes or len(shape) == 1 or math.prod(step.result.shape) <= self._least_kept * math.prod(shape):
            return False
        starts, ends = (row_shape(each, dims) for each in step.bounds)
        labels, taken = self._labels_before_their_slice()
        self.operands[1] = padded(labels, row_shape(shape, dims), (starts, ends), self.options.ignore_index, taken)
        self._restore.append(
            partial(prims.slice_prim, start_indices=starts, end_indices=ends, strides=(1,) * len(ends))
        )
        return True

    def _labels_before_their_slice(self) -> tuple[TensorProxy, Bounds | None]:
        """In int64, which holds any `ignore_index`. The causal shift then needs no other operation on them."""
        labels = cast(self.operands[1], dtypes.int64)
        while (step := step_before(labels, self._flow)) and step.kind is Kind.SAME:
            labels = step.source
        return (step.source, step.bounds) if step and step.kind is Kind.SLICE and step.bounds else (labels, None)

    def _cross_scaling(self, step: Step, index: int) -> bool:
        name = ("input_scaling", "target_scaling")[index] if self.operator is kl_div.kl_div else "scaling"
        scaling = getattr(self.options, name)
        if scaling is None or self.operator is cross_entropy.nll_loss or (index and name == "scaling"):
            return False  # the operand holds no logits
        if (scaling := with_step(scaling, step)) is None:
            return False
        self.options = replace(self.options, **{name: scaling})
        return True

    def _cross_softmax(self, step: Step, index: int, exclusive: bool) -> bool:
        rewritten = self._with_softmax(step, index)
        if rewritten is None:
            return False
        if not exclusive:
            self._site.notes.append(refusals.of_shared_softmax(step))
            return False
        self.operator, self.options = rewritten
        return True

    def _with_softmax(self, step: Step, index: int) -> tuple[Any, Any] | None:
        """The operator and options that take this softmax themselves."""
        options, is_log = self.options, step.kind is Kind.LOG_SOFTMAX
        dims, scaling = step.bsym.args[-1].dims, step.bsym.args[-1].scaling
        if self.operator is cross_entropy.nll_loss and is_log and dims == (options.dim,):
            return cross_entropy.cross_entropy, replace(options, scaling=scaling)
        if self.operator is not kl_div.kl_div or not dims or options.dims not in ((), dims):
            return None
        if not same_shape(step.result.shape, broadcast_shape(*self.operands)):
            return None
        if index == 0 and is_log and options.input_scaling is None:
            return self.operator, replace(options, input_scaling=scaling, dims=dims)
        if index == 1 and is_log == options.log_target and options.target_scaling is None:
            return self.operator, replace(options, target_scaling=scaling, dims=dims)
        return None
