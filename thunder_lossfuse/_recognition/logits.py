"""Restates what a loss reads on an earlier tensor. Only the loss knows which dimension holds the classes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeGuard

import torch

from thunder_lossfuse._core.query import UNSCALED, Edits, Scaling, is_moderate
from thunder_lossfuse._core.tasks import DivergenceOptions
from thunder_lossfuse._core.tensors import (
    Dims,
    Tensor,
    are_static,
    in_each_row,
    inverse,
    is_empty,
    row_shape,
    same_sizes,
    sizes,
)
from thunder_lossfuse._recognition.records import ADJUSTMENTS, CAPS, SOFTMAXES, Kind, Known, Step, stands_between
from thunder_lossfuse._recognition.rows import (
    Filling,
    Permuting,
    Reshaping,
    RowMap,
    RowSet,
    Selecting,
    Slicing,
    forwards,
)

CLASSES_MIXED = "a view mixes the classes with another dimension. Keep the layer's outputs as the classes"
_CUT = "a slice has a step, or cuts the classes twice or at a symbolic place. Slice the weight or the hidden states"
_OBSTACLES = {
    Kind.RESHAPE: CLASSES_MIXED,
    Kind.SLICE: _CUT,
    Kind.INDEX: _CUT,
    Kind.SCALE: "the logits' scale is no ordinary constant. Scale the hidden states",
    Kind.ROW_SCALE: (
        "a second tensor scales the logits, or one does before a soft cap or where the classes are not last. "
        "Multiply the factors first, and keep the classes last"
    ),
    Kind.DOWNCAST: stands_between("a downcast").reason,
}
# If a step's result is the second of these, its source is the first.
_CONVERSIONS = {
    Kind.EXP: (Kind.LOG_SOFTMAX, Kind.SOFTMAX),
    Kind.LOG: (Kind.SOFTMAX, Kind.LOG_SOFTMAX),
    Kind.NORMALIZATION: (None, Kind.LOG_SOFTMAX),
}


@dataclass(frozen=True, eq=False)
class RowScale:
    """A temperature that is a tensor."""

    result: Known  # of the step that applies it
    factor: Known
    divides: bool
    later_maps: int  # how many of the row maps come after that step

    def values(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the factor of each of the step's rows."""
        values = in_each_row(like, self.factor.tensor, self.result.shape[:-1], dtype)
        return 1.0 / values if self.divides else values


@dataclass(frozen=True, eq=False)
class Logits:
    """An operand of a loss, as the tensor `root` and the steps that are pending on it."""

    root: Known
    dims: Dims  # of the root's classes; none if the loss takes any
    scaling: Scaling = UNSCALED
    normalized: Kind | None = None  # the kind of softmax that the root holds, while the logits are not reached yet
    skipped: tuple[Known, ...] = ()  # the tensors after the root, in program order
    row_maps: tuple[RowMap, ...] = ()  # from the root's rows to the operand's
    classes: tuple[int, int] | None = None  # the start and the end of those of the root that the operand has
    row_scale: RowScale | None = None  # it follows the scaling
    is_sigmoid: bool = False  # the cap is added after the scaling, as 2·sigmoid(2x) = tanh(x) + 1

    @property
    def is_detached(self) -> bool:
        return True in [known.is_detached for known in self.skipped]

    @property
    def edits(self) -> Edits | None:
        """Of the root, if that is a derived head's result."""
        return self.root.linear.edits if self.root.linear else None

    @property
    def obstacle(self) -> str:
        """Why the root is no linear layer's result, and cannot be looked behind."""
        return _OBSTACLES.get(self.root.step.kind, self.root.obstacle) if self.root.step else self.root.obstacle

    def unwound(self, allows: Callable[[Step, "Logits"], bool] | None = None) -> "Logits":
        """Restates them on the earliest tensor that gives the same values. `allows(step, restated)` may stop sooner."""
        logits = self
        while (step := logits.root.step) and not logits.root.linear and (earlier := logits.before(step)):
            earlier = replace(earlier, root=step.source, skipped=(logits.root, *logits.skipped))
            if allows and not allows(step, earlier):
                break
            logits = earlier
        return logits

    def to_operand_rows(self, values: Tensor) -> Tensor:
        return forwards(self.row_maps, values)

    @property
    def operand(self) -> Known:
        return self.skipped[-1] if self.skipped else self.root

    @cached_property
    def rows(self) -> RowSet:
        """Those of the root that the operand has."""
        return RowSet(self.root.shape[:-1], self.row_maps)

    @cached_property
    def scaled_rows(self) -> RowSet:
        """Those that the row scale has a factor for."""
        return RowSet(self.root.shape[:-1], self.maps_around_row_scale[0])

    @property
    def row_scale_key(self) -> Hashable:
        """Equal for row scales with the same factors for the same rows."""
        scale = self.row_scale
        return scale and (scale.factor, scale.divides, sizes(scale.result.shape[:-1]), self.scaled_rows.key)

    @property
    def maps_around_row_scale(self) -> tuple[tuple[RowMap, ...], tuple[RowMap, ...]]:
        assert self.row_scale
        count = len(self.row_maps) - self.row_scale.later_maps
        return self.row_maps[:count], self.row_maps[count:]

    @property
    def trains_row_scale(self) -> bool:
        """Whether the operand's gradient would reach the factor."""
        if self.row_scale is None or self.row_scale.factor.is_detached:
            return False
        return not any(known.is_detached for known in self.skipped[self.skipped.index(self.row_scale.result) :])

    @cached_property
    def roundings(self) -> list[torch.dtype | None]:
        """The dtype of each cast that loses bits of the root, with None for a scale before one."""
        found: list[torch.dtype | None] = []
        for known in reversed(self.skipped):
            if known.before(Kind.DOWNCAST) and torch.promote_types(known.dtype, self.root.dtype) is not known.dtype:
                found.append(known.dtype)
            elif found and known.before(Kind.SCALE, *CAPS):
                found.append(None)
        return found

    def has_rows_of(self, other: "Logits") -> bool:
        """Whether each row of the two operands is the same row of their roots."""
        return same_sizes(self.operand.shape[:-1], other.operand.shape[:-1]) and self.rows.key == other.rows.key

    def has_values_of(self, other: "Logits") -> bool:
        is_alike = self.root is other.root and (self.scaling, self.classes) == (other.scaling, other.classes)
        is_alike = is_alike and self.is_sigmoid == other.is_sigmoid
        return is_alike and self.row_scale_key == other.row_scale_key and self.has_rows_of(other)

    def before(self, step: Step) -> "Logits | None":
        """Returns them with the settings that the step's source needs, or None if no settings give the same values."""
        if step.kind in (Kind.SAME, Kind.UPCAST, Kind.DOWNCAST):
            return self
        if step.kind is Kind.FILL:
            return None if 0 in self.dims else replace(self, row_maps=(Filling(step.other.tensor), *self.row_maps))
        if step.kind in (Kind.RESHAPE, Kind.PERMUTE, Kind.SLICE, Kind.INDEX, Kind.SELECTION):
            return self._before_view(step) if len(self.dims) == 1 else None
        if step.kind in _CONVERSIONS:
            earlier, later = _CONVERSIONS[step.kind]
            fits = self.normalized is later and step.dims in ((), self.dims)
            return replace(self, normalized=earlier) if fits else None
        if step.kind in SOFTMAXES and step.kind is self.normalized and step.dims and self.dims in ((), step.dims):
            return replace(self, normalized=None, dims=step.dims, scaling=step.scaling or UNSCALED)
        if step.kind is Kind.TANH and not self.normalized and self.scaling.cap is None:
            return replace(self, scaling=Scaling(cap=self.scaling.scale))
        if step.kind is Kind.SIGMOID and not (self.normalized or self.row_scale) and self.scaling.cap is None:
            return replace(self, scaling=Scaling(0.5, self.scaling.scale / 2), is_sigmoid=True)
        if step.kind is Kind.SCALE and not self.normalized and step.scaling:
            scale = self.scaling.scale * step.scaling.scale
            return replace(self, scaling=Scaling(scale, self.scaling.cap)) if is_moderate(scale) else None
        if step.kind is Kind.ROW_SCALE and self.dims == (self.root.ndim - 1,):
            fits = not (self.normalized or self.row_scale) and self.scaling.cap is None
            row_scale = RowScale(self.root, step.other, step.divides, len(self.row_maps))
            return replace(self, row_scale=row_scale) if fits else None
        return None

    def _before_view(self, step: Step) -> "Logits | None":
        """The view must keep each row's classes in their order, and whole once they are normalised."""
        before, after = step.source.shape, self.root.shape
        kept_rows, maps, classes = row_shape(after, self.dims), list[RowMap](), self.classes
        if step.kind is Kind.RESHAPE:
            has_rows = len(before) > 1 or step.source.is_matrix
            dims, fits = (len(before) - 1,), has_rows and self.dims == (len(after) - 1,)
            maps.append(Reshaping(before[:-1], kept_rows))
        elif step.kind is Kind.SELECTION:
            dims, fits = (len(before) - 1,), self.dims == (len(after) - 1,) and not is_empty(after)
            maps.append(Selecting(before[:-1], step.other))
        elif step.kind is Kind.PERMUTE:
            dims, fits, origins = (step.dims[self.dims[0]],), True, row_shape(step.dims, self.dims)
            maps += [] if [*origins] == sorted(origins) else [Permuting(inverse(inverse(origins)))]
        elif step.bounds:
            dims, fits = (step.dims[self.dims[0]],), step.source.is_matrix and not is_empty(after)
            starts, ends = (row_shape(bound, dims) for bound in step.bounds)
            kept = row_shape(
                [after[step.dims.index(dim)] if dim in step.dims else 1 for dim in range(len(before))], dims
            )
            is_whole = are_static(*kept, *before) and kept == row_shape(before, dims)
            maps += [] if is_whole else [Slicing(row_shape(before, dims), (starts, ends))]
            maps += [Reshaping(kept, kept_rows)] if step.kind is Kind.INDEX else []
            cut = step.bounds[0][dims[0]], step.bounds[1][dims[0]]
            if are_static(*cut) and cut != (0, *sizes([before[dims[0]]])) and not (self.normalized or classes):
                classes = cut
        else:
            return None
        fits = fits and (classes != self.classes or same_sizes([before[dims[0]]], [after[self.dims[0]]]))
        return replace(self, dims=dims, row_maps=(*maps, *self.row_maps), classes=classes) if fits else None


def read_by(loss: str, operands: Sequence[Known], options: Any) -> list[Logits]:
    """Returns the N×V operands of one of the losses of `signatures`, as that loss reads them."""
    if isinstance(options, DivergenceOptions):
        kinds = Kind.LOG_SOFTMAX, Kind.LOG_SOFTMAX if options.log_target else Kind.SOFTMAX
        sides = zip(operands, (options.input_scaling, options.target_scaling), kinds, strict=True)
        return [Logits(operand, options.dims, by or UNSCALED, None if by else kind) for operand, by, kind in sides]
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
    is_capped = any(kind.value in names for kind in CAPS)  # its two factors are part of it
    return [name for name in names if not is_capped or name != Kind.SCALE.value]


def is_matrix(known: object) -> TypeGuard[Known]:
    """Whether a readout could take it as logits."""
    return isinstance(known, Known) and known.is_matrix


def is_one_a_row(constant: object, matrix: Known) -> bool:
    """Whether it is a tensor that is the same for all classes, and does not broadcast the matrix."""
    if not isinstance(constant, Known) or constant.ndim > matrix.ndim or constant.dtype.is_complex:
        return False
    own, rows = sizes(constant.shape), (*sizes(matrix.shape[:-1]), 1)
    return all(size in (1, wanted) for size, wanted in zip(own[::-1], rows[::-1], strict=False))


def as_readout_logits(operand: Logits) -> Logits | None:
    """Restates the operand on the earliest logits with the classes last, if any. It crosses no downcast."""

    def suits(logits: Logits) -> bool:
        return is_matrix(logits.root) and logits.dims == (logits.root.ndim - 1,)

    logits = replace(operand, dims=operand.dims or (operand.root.ndim - 1,))
    if not suits(logits):
        return None
    logits = logits.unwound(lambda step, earlier: step.kind is not Kind.DOWNCAST and suits(earlier))
    return None if logits.normalized or logits.root.ndim < 2 else logits


def logits_of(known: Any, normalized: Kind | None = None) -> Logits | None:
    """Finds the logits behind a tensor that holds them, or that holds this kind of softmax of them."""
    may_fit = isinstance(known, Known) and (normalized is None or _has_softmax(known)) and is_matrix(known)
    return as_readout_logits(Logits(known, (), normalized=normalized)) if may_fit else None


def _has_softmax(known: Known) -> bool:
    """Spares most rules the unwinding, which a loop over deferred logits repeats for each row."""
    while (step := known.step) and step.kind is not Kind.NORMALIZATION and step.kind not in SOFTMAXES:
        known = step.source
    return step is not None
