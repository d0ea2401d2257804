"""The rules for operations that a loss can look through."""

from functools import lru_cache, partial
from typing import Any

import torch

from thunder_lossfuse._core.query import Scaling, is_moderate
from thunder_lossfuse._core.tasks import SoftmaxOptions
from thunder_lossfuse._core.tensors import FLOATS, are_static, same_sizes
from thunder_lossfuse._recognition.logits import is_matrix, is_one_a_row, logits_of
from thunder_lossfuse._recognition.records import SOFTMAXES, Chosen, Kind, Known, Step, is_one, rule
from thunder_lossfuse._recognition.terms import mixture_of
from thunder_lossfuse._recognition.values import Reader

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone", "detach")
RESHAPES = ("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
PERMUTATIONS = ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t")


@rule(*CASTS)
def _cast(result: Known, source: Known, *_: object, **__: object) -> Step | None:
    if result.tensor.device != source.tensor.device:
        return None
    if result.dtype is source.dtype:
        return Step(Kind.SAME, source)
    if not (source.dtype in FLOATS and result.dtype in FLOATS):
        return None
    return Step(Kind.UPCAST if source.dtype.itemsize < result.dtype.itemsize else Kind.DOWNCAST, source)


@rule(*RESHAPES)
def _reshape(result: Known, source: Known, *_: object, **__: object) -> Step | None:
    return Step(Kind.RESHAPE, source) if result.dtype is source.dtype else None


def permutation(name: str, result: Known, source: Known, *args: object, **kwargs: object) -> Step | None:
    given = [dim for arg in (*args, *kwargs.values()) for dim in (arg if isinstance(arg, (tuple, list)) else [arg])]
    if not are_static(*given):
        return None
    numbered = torch.empty(tuple(range(source.ndim)), device="meta")  # each size is its dimension's number
    return Step(Kind.PERMUTE, source, tuple(getattr(numbered, name)(*args, **kwargs).shape))


for _name in PERMUTATIONS:
    rule(_name)(partial(permutation, _name))


@rule("__getitem__")
def _slice(result: Known, source: Known, key: Any) -> Step | None:
    if isinstance(key, Chosen):
        return Step(Kind.SELECTION, source, other=key.indices) if len(key.indices) < source.ndim else None
    parts = list(key) if type(key) is tuple else [key]
    if any(part is None for part in parts):
        is_whole = all(part is None or part is ... or (type(part) is slice and part == slice(None)) for part in parts)
        return Step(Kind.RESHAPE, source) if is_whole else None
    at = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * (source.ndim - sum(part is not ... for part in parts))
    if not all(type(part) in (slice, int) for part in parts):
        return None
    dims = tuple(dim for dim, part in enumerate(parts) if type(part) is slice)
    kind = Kind.SLICE if len(dims) == source.ndim else Kind.INDEX
    parts = [part if type(part) is slice else slice(part, part + 1 or None) for part in parts]
    numbers = [bound for part in parts for bound in (part.start, part.stop, part.step) if bound is not None]
    if not are_static(*source.shape, *numbers) or any(part.step not in (None, 1) for part in parts):
        return Step(kind, source, dims)
    bounds = [part.indices(size) for part, size in zip(parts, source.shape, strict=True)]
    return Step(kind, source, dims, ([bound[0] for bound in bounds], [bound[1] for bound in bounds]))


@rule("lossfuse_fill")
def _filled(result: Known, source: Known, is_left_out: Known, filler: object) -> Step:
    return Step(Kind.FILL, source, other=is_left_out)


def _along(result: Known, source: Known, dim: Any, part: Any) -> Step | None:
    return _slice(result, source, (*[slice(None)] * (dim % source.ndim), part)) if are_static(dim) else None


@rule("select")
def _select(result: Known, source: Known, dim: object, index: object) -> Step | None:
    return _along(result, source, dim, index)


@rule("narrow")
def _narrow(result: Known, source: Known, dim: Any, start: Any, length: Any) -> Step | None:
    if not are_static(start, length) or not length:
        return None
    return _along(result, source, dim, slice(start, start + length or None))


@rule("unbind")
def _unbind(result: Known, source: Known, dim: object = 0) -> Step | None:
    return _along(result, source, dim, result.place) if are_static(*source.shape) else None


def _split(name: str, result: Known, source: Known, *args: object, dim: Any = 0, **named: object) -> Step | None:
    """Each of these functions has another name for its sizes."""
    given, dim = (*args, *named.values(), dim)[:2] if args or named else (None, dim)
    given = tuple(given) if isinstance(given, (tuple, list)) else given
    if not are_static(*source.shape, dim, *(given if isinstance(given, tuple) else (given,))):
        return None
    return _along(result, source, dim, _parts(name, source.shape[dim], given)[result.place])


@lru_cache(16)
def _parts(name: str, size: int, given: object) -> list[slice]:
    parts = getattr(torch.empty(size, device="meta"), name)(given)
    return [slice(part.storage_offset(), part.storage_offset() + len(part)) for part in parts]


for _name in ("split", "split_with_sizes", "chunk", "tensor_split"):
    rule(_name)(partial(_split, _name))


def _pointwise(kind: Kind, result: Known, source: Any) -> Step | None:
    is_plain = isinstance(source, Known) and source.dtype is result.dtype and result.dtype.is_floating_point
    return Step(kind, source) if is_plain else None


_POINTWISE = {"tanh": Kind.TANH, "sigmoid": Kind.SIGMOID, "exp": Kind.EXP, "log": Kind.LOG, "neg": Kind.NEGATION}
for _name, _kind in _POINTWISE.items():
    rule(_name)(partial(_pointwise, _kind))


def _row_scale(result: Known, source: Any, factor: Known, divides: bool) -> Step | None:
    fits = is_matrix(source) and is_one_a_row(factor, source) and result.dtype.itemsize >= source.dtype.itemsize
    return Step(Kind.ROW_SCALE, source, other=factor, divides=divides) if fits else None


def _scale(result: Known, source: Any, number: Any, divides: bool) -> Step | None:
    if isinstance(number, Known):
        return _row_scale(result, source, number, divides)
    if not _pointwise(Kind.SCALE, result, source):
        return None
    is_ordinary = isinstance(number, (int, float)) and is_moderate(number)
    return Step(Kind.SCALE, source, scaling=Scaling(1 / number if divides else float(number)) if is_ordinary else None)


@rule("mul")
def _multiplied(result: Known, input: object, other: object) -> Step | None:
    return _scale(result, input, other, divides=False) or _scale(result, other, input, divides=False)


@rule("div", "true_divide")
def _divided(result: Known, input: object, other: object, *, rounding_mode: str | None = None) -> Step | None:
    return None if rounding_mode else _scale(result, input, other, divides=True)


def _softmax(kind: Kind, result: Known, source: Known, options: SoftmaxOptions) -> Step:
    return Step(kind, source, options.dims, scaling=options.scaling)


for _kind in SOFTMAXES:
    rule(f"lossfuse_{_kind.value}")(partial(_softmax, _kind))


@rule("sub")
def _difference(result: Known, input: Any, other: Any, *, alpha: object = None) -> Step | None:
    if not isinstance(other, Known) or not is_one(alpha) or not (logits := logits_of(input)):
        return None
    if same_sizes(input.shape, other.shape) and mixture_of(input, True) and mixture_of(other, True):
        return Step(Kind.LOG_RATIO, input, other=other)
    total = other.before(Kind.RESHAPE)
    reader = total and total.fact(Reader)
    if not (total and reader and reader.name == "logsumexp" and same_sizes(other.shape, (*input.shape[:-1], 1))):
        return None
    (summed,) = reader.logits
    has_same_gradient = logits.is_detached == (summed.is_detached or total.is_detached or other.is_detached)
    has_same_gradient &= logits.trains_row_scale == (
        summed.trains_row_scale and not (total.is_detached or other.is_detached)
    )
    is_its_own = has_same_gradient and logits.has_values_of(summed)
    return Step(Kind.NORMALIZATION, input, (input.ndim - 1,)) if is_its_own else None
