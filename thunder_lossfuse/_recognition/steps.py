"""The rules for operations that a loss can look through."""

from functools import partial
from typing import Any

import torch

from thunder_lossfuse._core.options import SoftmaxOptions
from thunder_lossfuse._core.tasks import Scaling, is_moderate
from thunder_lossfuse._core.tensors import are_static
from thunder_lossfuse._recognition.logits import logits_of
from thunder_lossfuse._recognition.records import SOFTMAXES, Kind, Known, Step
from thunder_lossfuse._recognition.table import is_one, rule

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone", "detach")
RESHAPES = ("view", "view_as", "reshape", "flatten", "unflatten", "squeeze")
PERMUTATIONS = ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t")


@rule(*CASTS)
def _cast(result: Known, source: Known, *_: Any, **__: Any) -> Step | None:
    if result.tensor.device != source.tensor.device:
        return None
    if result.dtype is source.dtype:
        return Step(Kind.SAME, source)
    if not all(each.dtype.is_floating_point and each.dtype.itemsize > 1 for each in (source, result)):
        return None
    return Step(Kind.UPCAST if source.dtype.itemsize < result.dtype.itemsize else Kind.DOWNCAST, source)


@rule(*RESHAPES)
def _reshape(result: Known, source: Known, *_: Any, **__: Any) -> Step | None:
    return Step(Kind.RESHAPE, source) if result.dtype is source.dtype else None


def _permutation(name: str, result: Known, source: Known, *args: Any, **kwargs: Any) -> Step | None:
    given = [dim for each in (*args, *kwargs.values()) for dim in (each if isinstance(each, (tuple, list)) else [each])]
    if not are_static(*given):
        return None
    numbered = torch.empty(tuple(range(source.ndim)), device="meta")  # each size is its dimension's number
    return Step(Kind.PERMUTE, source, tuple(getattr(numbered, name)(*args, **kwargs).shape))


for _name in PERMUTATIONS:
    rule(_name)(partial(_permutation, _name))


@rule("__getitem__")
def _slice(result: Known, source: Known, key: Any) -> Step | None:
    parts = list(key) if type(key) is tuple else [key]
    at = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * (source.ndim - sum(part is not ... for part in parts))
    if not all(type(part) in (slice, int) for part in parts):
        return None
    dims = tuple(dim for dim, part in enumerate(parts) if type(part) is slice)
    kind = Kind.SLICE if len(dims) == source.ndim else Kind.INDEX
    parts = [part if type(part) is slice else slice(part, part + 1 or None) for part in parts]
    numbers = [each for part in parts for each in (part.start, part.stop, part.step) if each is not None]
    if not are_static(*source.shape, *numbers) or any(part.step not in (None, 1) for part in parts):
        return Step(kind, source, dims)
    bounds = [part.indices(size) for part, size in zip(parts, source.shape, strict=True)]
    return Step(kind, source, dims, ([each[0] for each in bounds], [each[1] for each in bounds]))


def _pointwise(kind: Kind, result: Known, source: Any) -> Step | None:
    is_plain = isinstance(source, Known) and source.dtype is result.dtype and result.dtype.is_floating_point
    return Step(kind, source) if is_plain else None


for _name, _kind in {"tanh": Kind.TANH, "exp": Kind.EXP, "log": Kind.LOG, "neg": Kind.NEGATION}.items():
    rule(_name)(partial(_pointwise, _kind))


def _scale(result: Known, source: Any, number: Any, divides: bool) -> Step | None:
    if isinstance(number, Known) or not _pointwise(Kind.SCALE, result, source):
        return None
    is_ordinary = isinstance(number, (int, float)) and is_moderate(number)
    return Step(Kind.SCALE, source, scaling=Scaling(1 / number if divides else float(number)) if is_ordinary else None)


@rule("mul")
def _multiplied(result: Known, input: Any, other: Any) -> Step | None:
    return _scale(result, input, other, divides=False) or _scale(result, other, input, divides=False)


@rule("div", "true_divide")
def _divided(result: Known, input: Any, other: Any, *, rounding_mode: str | None = None) -> Step | None:
    return None if rounding_mode else _scale(result, input, other, divides=True)


def _softmax(kind: Kind, result: Known, source: Known, options: SoftmaxOptions) -> Step:
    return Step(kind, source, options.dims, scaling=options.scaling)


for _kind in SOFTMAXES:
    rule(f"lossfuse_{_kind.value}")(partial(_softmax, _kind))


@rule("unsqueeze")
def _unsqueeze(result: Known, source: Known, dim: Any) -> Step:
    return Step(Kind.UNSQUEEZE, source)


@rule("sub")
def _difference(result: Known, input: Any, other: Any, *, alpha: Any = None) -> Step | None:
    if not isinstance(other, Known) or not is_one(alpha) or not (logits := logits_of(input)):
        return None
    if logits_of(input, Kind.LOG_SOFTMAX) and logits_of(other, Kind.LOG_SOFTMAX) and input.shape == other.shape:
        return Step(Kind.LOG_RATIO, input, subtracted=other)
    total = other.before(Kind.UNSQUEEZE)
    if not (total and total.reader and total.reader.name == "logsumexp" and other.shape == (*input.shape[:-1], 1)):
        return None
    (summed,) = total.reader.logits
    has_same_gradient = logits.is_detached == (summed.is_detached or total.is_detached or other.is_detached)
    is_its_own = has_same_gradient and logits.has_values_of(summed)
    return Step(Kind.NORMALIZATION, input, (input.ndim - 1,)) if is_its_own else None
