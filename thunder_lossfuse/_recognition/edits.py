"""The rules for edits of a layer's logits: one number for each class, and a few entries of each row replaced."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from thunder_lossfuse._core.query import UNSCALED, Edits, Head, Scaling, are_linear
from thunder_lossfuse._core.tensors import (
    FLOATS,
    Tensor,
    are_static,
    asserted,
    cast,
    compute_dtype,
    in_each_row,
    is_empty,
    marked,
    numbered,
    reshape,
    same_sizes,
    sizes,
    where,
    within,
)
from thunder_lossfuse._core.trees import leaves
from thunder_lossfuse._recognition.derived import (
    Derived,
    derivation_of,
    is_scalar,
    layer_behind,
    logits_at,
    steps_after,
    times,
)
from thunder_lossfuse._recognition.layers import is_one_a_class
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.readers import is_last
from thunder_lossfuse._recognition.records import Diagonal, Known, Refusal, RowNumbers, rule
from thunder_lossfuse._recognition.steps import CASTS

Found = Derived | Refusal | None
VECTOR, CLASS_MASK, ENTRIES = "class vector", "class mask", "replaced entries"  # for `explain`
_TWO_CAPS = "they are edited both before and after a cap. Replace their entries after it, and cap them once"
_TWICE_REPLACED = "their entries are replaced twice. Join the indices for one scatter"
_LATE_VECTOR = "a vector that may train is added after a scatter of several finite values. Add it first"
_LATE_FACTOR = "each class has a factor of its own after a cap or a scatter. Multiply first"
_INDICES = (torch.int32, torch.int64)


@dataclass
class _Editor:
    """The operand is `scale` times the logits of a head with these `edits`, so each new value is divided by it."""

    result: Known
    logits: Logits
    edits: Edits
    scale: float

    def derived(self, name: str, change: Callable[[Head], Head], *constants: object, **edits: Any) -> Derived:
        def make(head: Head) -> list[Head]:
            if self.logits.scaling.cap is not None:
                head = head._replace(offset=self.vector(head, float(self.logits.is_sigmoid)))
            return [change(head if head.bias is None else head._replace(bias=cast(head.bias, self.dtype)))]

        derivation = derivation_of(name, [self.logits], edits=(replace(self.edits, **edits),))
        steps = steps_after(self.result, self.logits, Scaling(self.scale))
        tensors = tuple(known for known in constants if isinstance(known, Known))
        return Derived(derivation, (self.logits,), make, steps, tensors)

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.logits.root.dtype)

    @property
    def last_term(self) -> str:
        """The name of the head's vector that is added last."""
        return "offset" if self.edits.tanh_scale else "bias"

    def vector(self, head: Head, values: Any) -> Tensor:
        """Takes a number, a scalar or one row."""
        if isinstance(values, Known):
            values = reshape(values.tensor, (values.shape[-1], 1)) if values.ndim else values.tensor
        return in_each_row(head.weight, values, head.shape[-1:], self.dtype)

    def unscaled(self, values: Any, factor: float = 1.0) -> Any:
        """A finite value stays finite, as the dtype's lowest is often used in place of -inf."""
        if abs(self.scale) == abs(factor):
            return values if self.scale == factor else -values
        largest = torch.finfo(self.dtype).max * (1 - 2**-20) / max(1, abs(self.scale))
        quotient = values * (factor / self.scale)
        if isinstance(values, (int, float)):
            return min(max(quotient, -largest), largest) if math.isfinite(values) else quotient
        return where(values.abs() < math.inf, quotient.clamp(-largest, largest), quotient)


def _editor(result: Known, input: object) -> _Editor | Refusal | None:
    if not isinstance(logits := layer_behind(input), Logits):
        return logits
    if result.dtype not in FLOATS or not same_sizes(result.shape, logits.operand.shape):
        return None
    edits, scaling = logits.edits or Edits(), logits.scaling
    if scaling.cap is None:
        return _Editor(result, logits, edits, scaling.scale)
    if not are_linear(edits):
        return Refusal(_TWO_CAPS)
    return _Editor(result, logits, Edits(tanh_scale=scaling.scale), scaling.cap)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def _is_vector(values: object, input: object) -> bool:
    """Whether it is the same for all rows."""
    if not isinstance(input, Known) or not isinstance(values, Known):
        return isinstance(input, Known) and _is_number(values)
    return not values.dtype.is_complex and (is_scalar(values) or is_one_a_class(values, input))


def _shifted(result: Known, input: object, values: object, factor: object) -> Found:
    if not _is_number(factor) or not _is_vector(values, input):
        return None
    if not isinstance(editor := _editor(result, input), _Editor):
        return editor
    name, filler = editor.last_term, editor.edits.filler
    keeps_filler = filler is not None and math.isinf(filler)
    if editor.edits.are_several and not keeps_filler and isinstance(values, Known) and not values.is_detached:
        return Refusal(_LATE_VECTOR)  # an index that repeats would give it its gradient twice

    def change(head: Head) -> Head:
        vector, earlier = editor.unscaled(editor.vector(head, values), factor), getattr(head, name)  # type: ignore[arg-type]
        if head.replaced is not None and not keeps_filler:
            added = vector[within(head.replaced, head.shape[-1])[0]]
            head = head._replace(replacements=added + (head.replacements if filler is None else filler))
        return head._replace(**{name: vector if earlier is None else earlier + vector})

    return editor.derived(VECTOR, change, values, filler=filler if keeps_filler else None)


@rule("add")
def _added(result: Known, input: object, other: object, *, alpha: object = 1) -> Found:
    return _shifted(result, input, other, alpha) or (_shifted(result, other, input, 1) if alpha == 1 else None)


@rule("sub")
def _subtracted(result: Known, input: object, other: object, *, alpha: Any = 1) -> Found:
    return _shifted(result, input, other, -alpha) if _is_number(alpha) else None


def _by_class(divides: bool, result: Known, input: object, other: object) -> Found:
    if not (isinstance(other, Known) and _is_vector(other, input)) or sizes(other.shape[-1:]) in ((), (1,)):
        return None
    if not isinstance(editor := _editor(result, input), _Editor):
        return editor
    if not are_linear(editor.edits):
        return Refusal(_LATE_FACTOR)

    def change(head: Head) -> Head:
        factors = 1.0 / editor.vector(head, other) if divides else editor.vector(head, other)
        return head.map_classes(lambda rows: times(rows, factors.unsqueeze(1) if rows.ndim > 1 else factors))

    return editor.derived(VECTOR, change, other)


@rule("mul")
def _multiplied(result: Known, input: object, other: object) -> Found:
    return _by_class(False, result, input, other) or _by_class(False, result, other, input)


rule("div", "true_divide")(partial(_by_class, True))


def _filled(result: Known, input: object, mask_of: Callable[[Head], Tensor], value: object, *keys: object) -> Found:
    """The masked classes get a weight of 0, so that no gradient passes them."""
    if not _is_vector(value, input):
        return None
    if not isinstance(editor := _editor(result, input), _Editor):
        return editor

    def change(head: Head) -> Head:
        mask, name = mask_of(head), editor.last_term
        head = head.map_classes(lambda rows: where(mask.unsqueeze(1) if rows.ndim > 1 else mask, 0.0, rows))
        if head.replaced is not None:
            head = head._replace(replaced=where(mask[within(head.replaced, head.shape[-1])[0]], -1, head.replaced))
        others = 0.0 if getattr(head, name) is None else getattr(head, name)
        return head._replace(**{name: where(mask, editor.unscaled(editor.vector(head, value)), others)})

    return editor.derived(CLASS_MASK, change, value, *keys)


@rule("masked_fill")
def _masked(result: Known, input: object, mask: object, value: object, is_inverted: bool = False) -> Found:
    if not (isinstance(input, Known) and isinstance(mask, Known) and mask.dtype is torch.bool):
        return None
    if mask.fact(Diagonal) and not is_inverted and same_sizes(mask.shape, input.shape):
        return _on_diagonal(result, input, value)

    def mask_of(head: Head) -> Tensor:
        flat = reshape(mask.tensor, mask.shape[-1:])
        return ~flat if is_inverted else flat

    return _filled(result, input, mask_of, value, mask) if is_one_a_class(mask, input) else None


@rule("where")
def _selected(result: Known, condition: object, input: object, other: object) -> Found:
    return _masked(result, other, condition, input) or _masked(result, input, condition, other, is_inverted=True)


def _at_classes(result: Known, input: Known, key: Any, value: object) -> Found:
    """Takes an index into the classes alone. The value is one number."""
    if isinstance(key, Known):
        fits = key.ndim <= 1 and key.dtype in (*_INDICES, torch.bool) and (key.ndim or key.dtype is not torch.bool)
    else:
        bounds = [own for own in (key.start, key.stop, key.step) if own is not None] if type(key) is slice else key
        fits = are_static(*bounds) if type(bounds) is list else are_static(key)
    if not fits or (isinstance(value, Known) and not is_scalar(value)):
        return None
    given = key.tensor if isinstance(key, Known) else key.copy() if type(key) is list else key
    return _filled(result, input, lambda head: marked(head.weight, head.shape[-1], given), value, key)


@rule("index_fill")
def _index_filled(result: Known, input: Known, dim: object, index: object, value: object) -> Found:
    return _at_classes(result, input, index, value) if is_last(dim, input) else None


@rule("setitem")
def _assigned(result: Known, input: Known, key: Any, value: object) -> Found:
    if type(key) is not tuple or len(key) < 2:
        return None
    *rows, classes = key
    if all(part is ... or (type(part) is slice and part == slice(None)) for part in rows):
        reaches_classes = any(part is ... for part in rows) or len(key) == input.ndim
        return _at_classes(result, input, classes, value) if reaches_classes else None
    if input.ndim != 2 or len(key) != 2 or not all(isinstance(part, Known) for part in key):
        return None
    shape = input.shape[:1] if classes.ndim == 1 else (input.shape[0], 1)
    if not (rows[0].fact(RowNumbers) and same_sizes(rows[0].shape, shape) and classes.ndim == len(shape)):
        return None
    return _scattered(result, input, -1, classes, value, wraps=True)


def _replaced(
    result: Known,
    input: Known,
    classes_of: Callable[[Head], Tensor],
    are_several: bool,
    value: Any,
    *keys: Known,
    adds: bool = False,
) -> Found:
    if not isinstance(editor := _editor(result, input), _Editor):
        return editor
    if editor.edits.replaces or (adds and not are_linear(editor.edits)):
        return Refusal(_TWICE_REPLACED if editor.edits.replaces else _TWO_CAPS)

    def change(head: Head) -> Head:
        head = head._replace(replaced=classes_of(head))
        if not isinstance(value, Known):
            return head
        values = editor.unscaled(cast(value.tensor, editor.dtype))
        values = values.expand(head.replaced.shape) if not value.ndim else reshape(values, head.replaced.shape)
        if adds:
            values = values + logits_at(head, head.replaced.squeeze(-1), UNSCALED, editor.dtype).unsqueeze(-1)
        return head._replace(replacements=values)

    filler = None if isinstance(value, Known) else float(editor.unscaled(value))
    return editor.derived(ENTRIES, change, value, *keys, replaces=True, are_several=are_several, filler=filler)


def _scattered(
    result: Known, input: Known, dim: object, index: Known, value: object, wraps: bool = False, adds: bool = False
) -> Found:
    """With `wraps`, a negative index counts from the last class. An index may lack the last dimension."""
    rows = input.shape[:-1]
    if not is_last(dim, input) or index.dtype not in _INDICES or not same_sizes(index.shape[: len(rows)], rows):
        return None
    (width,) = index.shape[len(rows) :] or (1,)
    are_several = not are_static(width) or width > 1
    if isinstance(value, Known):
        fits = (not value.ndim or same_sizes(value.shape, index.shape)) and value.tensor.device == index.tensor.device
    else:
        fits = _is_number(value)
    if not fits or is_empty(index.shape) or (adds and are_several):
        return None

    def classes_of(head: Head) -> Tensor:
        classes = reshape(cast(index.tensor, torch.int64), (*rows, width))
        return asserted(where(classes < 0, classes + head.shape[-1], classes) if wraps else classes, head.shape[-1])

    return _replaced(result, input, classes_of, are_several, value, index, adds=adds)


@rule("scatter")
def _scatter(result: Known, input: Known, dim: object, index: Known, src: object = None, value: object = None) -> Found:
    return _scattered(result, input, dim, index, value if src is None else src)


@rule("scatter_add")
def _scatter_add(result: Known, input: Known, dim: object, index: Known, src: Known) -> Found:
    return _scattered(result, input, dim, index, src, adds=True)


@rule("fill_diagonal")
def _on_diagonal(result: Known, input: Known, fill_value: object) -> Found:
    """In a row past the last class, the diagonal's entry is out of range and so replaces nothing."""
    if input.ndim != 2 or not _is_number(fill_value):
        return None
    return _replaced(result, input, lambda head: numbered(head.weight, input.shape[0]).unsqueeze(1), False, fill_value)


@rule("eye")
def _eye(result: Known, *_: object, **__: object) -> Diagonal:
    return Diagonal()


@rule(*CASTS, "bool")
def _cast_diagonal(result: Known, input: Known, *_: object, **__: object) -> Diagonal | None:
    return input.fact(Diagonal)


@rule("eq")
def _equal_numbers(result: Known, *operands: object) -> Diagonal | None:
    """`rows[:, None] == rows`."""
    numbers = [own for own in leaves(Known, operands) if own.dtype in _INDICES and own.fact(RowNumbers) is not None]
    fits = sorted(own.ndim for own in numbers) == [1, 2] and are_static(*result.shape) and min(result.shape) > 1
    return Diagonal() if fits else None
