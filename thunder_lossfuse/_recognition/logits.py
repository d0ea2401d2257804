"""Restates what a loss reads on an earlier tensor. Only the loss knows which dimension holds the classes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from thunder_lossfuse._core.options import DivergenceOptions
from thunder_lossfuse._core.tasks import UNSCALED, Dims, Scaling, Tensor, is_moderate, row_shape
from thunder_lossfuse._core.tensors import are_static, inverse, is_empty, same_sizes
from thunder_lossfuse._recognition.records import ADJUSTMENTS, SOFTMAXES, Kind, Known, Step
from thunder_lossfuse._recognition.rows import Permuting, Reshaping, RowMap, Slicing
from thunder_lossfuse._recognition.table import stands_between

CLASSES_MIXED = "a view mixes the classes with another dimension. Keep the layer's outputs as the classes"
_CUT = "a slice cuts the classes, or has a step or a symbolic bound. Slice the weight or the hidden states"
_OBSTACLES = {
    Kind.RESHAPE: CLASSES_MIXED,
    Kind.SLICE: _CUT,
    Kind.INDEX: _CUT,
    Kind.SCALE: "the logits' scale is no ordinary constant. Scale the hidden states",
    Kind.DOWNCAST: stands_between("a downcast").reason,
}
# If a step's result is the second of these, its source is the first.
_CONVERSIONS = {
    Kind.EXP: (Kind.LOG_SOFTMAX, Kind.SOFTMAX),
    Kind.LOG: (Kind.SOFTMAX, Kind.LOG_SOFTMAX),
    Kind.NORMALIZATION: (None, Kind.LOG_SOFTMAX),
}


@dataclass(frozen=True, eq=False)
class Logits:
    """An operand of a loss, as the tensor `root` and the steps that are pending on it."""

    root: Known
    dims: Dims  # of the root's classes; none if the loss takes any
    scaling: Scaling = UNSCALED
    normalized: Kind | None = None  # the kind of softmax that the root holds, while the logits are not reached yet
    skipped: tuple[Known, ...] = ()  # the tensors after the root, in program order
    row_maps: tuple[RowMap, ...] = ()  # from the root's rows to the operand's

    @property
    def is_detached(self) -> bool:
        return any(each.is_detached for each in self.skipped)

    @property
    def obstacle(self) -> str:
        """Why the root is no linear layer's result, and cannot be looked behind."""
        return _OBSTACLES.get(self.root.step.kind, self.root.obstacle) if self.root.step else self.root.obstacle

    def unwound(self, allows: Callable[[Step, "Logits"], bool]) -> "Logits":
        """Restates them on the earliest tensor that gives the same values. `allows(step, restated)` may stop sooner."""
        logits = self
        while (step := logits.root.step) and (earlier := logits.before(step)):
            earlier = replace(earlier, root=step.source, skipped=(logits.root, *logits.skipped))
            if not allows(step, earlier):
                break
            logits = earlier
        return logits

    def to_operand_rows(self, values: Tensor) -> Tensor:
        for row_map in self.row_maps:
            values = row_map.forwards(values)
        return values

    def to_root_rows(self, values: Tensor, filler: int = 0) -> Tensor:
        """The rows that a slice has cut off get the filler."""
        for row_map in reversed(self.row_maps):
            values = row_map.backwards(values, filler) if isinstance(row_map, Slicing) else row_map.backwards(values)
        return values

    @property
    def is_sliced(self) -> bool:
        return any(isinstance(each, Slicing) for each in self.row_maps)

    @property
    def roundings(self) -> list[torch.dtype | None]:
        """The dtype of each cast that loses bits of the root, with None for a scale before one."""
        found: list[torch.dtype | None] = []
        for each in reversed(self.skipped):
            if each.before(Kind.DOWNCAST) and torch.promote_types(each.dtype, self.root.dtype) is not each.dtype:
                found.append(each.dtype)
            elif found and each.before(Kind.SCALE, Kind.TANH):
                found.append(None)
        return found

    def has_rows_of(self, other: "Logits") -> bool:
        """Whether each row of the two operands is the same row of their roots."""
        rows = [each.root.shape[:-1] for each in (self, other)]
        numbers = [torch.arange(math.prod(each), device="cpu").view(each) for each in rows]
        are_alike = math.prod(self.root.shape) == math.prod(other.root.shape)
        return are_alike and self.to_operand_rows(numbers[0]).equal(other.to_operand_rows(numbers[1]))

    def has_values_of(self, other: "Logits") -> bool:
        return self.root is other.root and self.scaling == other.scaling and self.has_rows_of(other)

    def before(self, step: Step) -> "Logits | None":
        """Returns them with the settings that the step's source needs, or None if no settings give the same values."""
        if step.kind in (Kind.SAME, Kind.UPCAST, Kind.DOWNCAST):
            return self
        if step.kind in (Kind.RESHAPE, Kind.PERMUTE, Kind.SLICE, Kind.INDEX):
            return self._before_view(step) if len(self.dims) == 1 else None
        if step.kind in _CONVERSIONS:
            earlier, later = _CONVERSIONS[step.kind]
            fits = self.normalized is later and step.dims in ((), self.dims)
            return replace(self, normalized=earlier) if fits else None
        if step.kind in SOFTMAXES and step.kind is self.normalized and step.dims and self.dims in ((), step.dims):
            return replace(self, normalized=None, dims=step.dims, scaling=step.scaling or UNSCALED)
        if step.kind is Kind.TANH and not self.normalized and self.scaling.cap is None:
            return replace(self, scaling=Scaling(cap=self.scaling.scale))
        if step.kind is Kind.SCALE and not self.normalized and step.scaling:
            scale = self.scaling.scale * step.scaling.scale
            return replace(self, scaling=Scaling(scale, self.scaling.cap)) if is_moderate(scale) else None
        return None

    def _before_view(self, step: Step) -> "Logits | None":
        """The view must keep each row's classes whole and in their order."""
        before, after = step.source.shape, self.root.shape
        rows, maps = row_shape(after, self.dims), list[RowMap]()
        if step.kind is Kind.RESHAPE:
            dims, fits = (len(before) - 1,), len(before) > 1 and self.dims == (len(after) - 1,)
            maps.append(Reshaping(before[:-1], rows))
        elif step.kind is Kind.PERMUTE:
            dims, fits, origins = (step.dims[self.dims[0]],), True, row_shape(step.dims, self.dims)
            maps += [] if [*origins] == sorted(origins) else [Permuting(inverse(inverse(origins)))]
        elif step.bounds:
            dims, fits = (step.dims[self.dims[0]],), len(before) > 1 and not is_empty(after)
            starts, ends = (row_shape(each, dims) for each in step.bounds)
            maps.append(Slicing(row_shape(before, dims), (starts, ends)))
            kept = tuple(end - start for start, end in zip(starts, ends, strict=True))
            maps += [Reshaping(kept, rows)] if step.kind is Kind.INDEX else []
        else:
            return None
        fits = fits and same_sizes([before[dims[0]]], [after[self.dims[0]]])
        return replace(self, dims=dims, row_maps=(*maps, *self.row_maps)) if fits else None


def read_by(loss: str, operands: Sequence[Known], options: Any) -> list[Logits]:
    """Returns the N×V operands of one of the losses of `signatures`, as that loss reads them."""
    if isinstance(options, DivergenceOptions):
        kinds = Kind.LOG_SOFTMAX, Kind.LOG_SOFTMAX if options.log_target else Kind.SOFTMAX
        sides = zip(operands, (options.input_scaling, options.target_scaling), kinds, strict=True)
        return [Logits(each, options.dims, by or UNSCALED, None if by else kind) for each, by, kind in sides]
    first = Logits(operands[0], options.dims, options.scaling, Kind.LOG_SOFTMAX if loss == "nll_loss" else None)
    if loss == "soft_cross_entropy":
        return [first, Logits(operands[1], options.dims, normalized=Kind.SOFTMAX)]
    return [first]


def names_of(skipped: Sequence[Known], before_softmax: Callable[[Known], Sequence[str]] = lambda _: ()) -> list[str]:
    """Names the steps that made these tensors, for `explain`. A front end may have merged some into a softmax."""
    names: list[str] = []
    for known in skipped:
        kind = known.step and known.step.kind
        if kind is not Kind.SAME and kind in (*ADJUSTMENTS, *SOFTMAXES):
            names += before_softmax(known) if kind in SOFTMAXES else ()
            names += [Kind.SLICE.value, Kind.RESHAPE.value] if kind is Kind.INDEX else [kind.value]
    is_capped = Kind.TANH.value in names  # its two factors are part of it
    return [name for name in names if not is_capped or name != Kind.SCALE.value]


def is_matrix(known: Any) -> bool:
    """Whether a readout could take it as logits."""
    if not isinstance(known, Known) or not known.dtype.is_floating_point or known.dtype.itemsize < 2:
        return False
    return known.ndim > 1 and are_static(*known.shape) and not is_empty(known.shape)


def for_readout(operand: Logits) -> Logits | None:
    """Restates the operand on the earliest logits with the classes last, if any. It crosses no downcast."""

    def suits(logits: Logits) -> bool:
        return is_matrix(logits.root) and logits.dims == (logits.root.ndim - 1,)

    logits = replace(operand, dims=operand.dims or (operand.root.ndim - 1,))
    if not suits(logits):
        return None
    logits = logits.unwound(lambda step, earlier: step.kind is not Kind.DOWNCAST and suits(earlier))
    return None if logits.normalized else logits


def logits_of(known: Any, normalized: Kind | None = None) -> Logits | None:
    """Finds the logits behind a tensor that holds them, or that holds this kind of softmax of them."""
    return for_readout(Logits(known, (), normalized=normalized)) if is_matrix(known) else None
