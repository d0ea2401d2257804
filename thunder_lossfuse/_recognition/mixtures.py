"""The rules for a weighted sum of two softmaxes, which a Jensen-Shannon divergence compares each of them with."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from thunder_lossfuse._core.query import UNSCALED
from thunder_lossfuse._core.tasks import SoftmaxOptions
from thunder_lossfuse._core.tensors import are_static, same_sizes
from thunder_lossfuse._recognition.logits import Logits, is_matrix, is_one_a_row, logits_of
from thunder_lossfuse._recognition.records import Kind, Known, Mixture, Part, RowValue, Terms
from thunder_lossfuse._recognition.table import is_one, rule


def mixture_of(known: Any, is_logarithm: bool, stacked_in: int | None = None) -> Mixture | None:
    """Its parts count the tensor among those that they skip."""
    if not is_matrix(known):
        return None
    if stacked_in is None and (logits := logits_of(known, Kind.LOG_SOFTMAX if is_logarithm else Kind.SOFTMAX)):
        return Mixture((Part(logits),), is_logarithm)
    found = known.mixture or mixture_of(known.before(Kind.SAME, Kind.UPCAST, Kind.FILL), is_logarithm, stacked_in)
    if found is None or (found.is_logarithm, found.stacked_in) != (is_logarithm, stacked_in):
        return None
    parts = (replace(each, logits=replace(each.logits, skipped=(*each.logits.skipped, known))) for each in found.parts)
    return replace(found, parts=tuple(parts))


def compared_with(p: Logits | None, log_mixture: Any) -> Terms | None:
    """Recognises p·(log p - log m), where p is one of the two parts of m."""
    mixture = mixture_of(log_mixture, is_logarithm=True)
    if p is None or mixture is None or len(mixture.parts) != 2:
        return None
    for own, other in (mixture.parts, mixture.parts[::-1]):
        trains_alike = (own.logits.is_detached, own.logits.trains_row_scale) == (p.is_detached, p.trains_row_scale)
        if trains_alike and own.logits.has_values_of(p):
            return Terms((RowValue("mixture", p, other.logits, parts=(own, other)),), skipped=own.logits.skipped)
    return None


def _weighted(operand: Any, weight: Any, sign: int, is_logarithm: bool) -> Mixture | None:
    if isinstance(weight, Known) and not (is_matrix(operand) and is_one_a_row(weight, operand)):
        return None
    is_number = isinstance(weight, (int, float)) and math.isfinite(weight) and (is_logarithm or weight > 0)
    if not (is_number or isinstance(weight, Known)) or not (mixture := mixture_of(operand, is_logarithm)):
        return None
    if is_number:
        number = sign * (weight if is_logarithm else math.log(weight))
        parts = [replace(each, number=each.number + number) for each in mixture.parts]
    else:
        parts = [replace(each, terms=(*each.terms, (weight, sign, is_logarithm))) for each in mixture.parts]
    return replace(mixture, parts=tuple(parts))


def _joined(is_logarithm: bool, result: Known, input: Any, other: Any) -> Mixture | None:
    if not (is_matrix(input) and is_matrix(other) and same_sizes(input.shape, other.shape)):
        return None
    if not ((first := mixture_of(input, is_logarithm)) and (second := mixture_of(other, is_logarithm))):
        return None
    parts = first.parts + second.parts
    is_on_one_device = len({each.logits.root.tensor.device for each in parts}) == 1
    return Mixture(parts, is_logarithm) if len(parts) == 2 and is_on_one_device else None


rule("logaddexp")(partial(_joined, True))


@rule("add")
def _added(result: Known, input: Any, other: Any, *, alpha: Any = None) -> Mixture | None:
    if not is_one(alpha):
        return None
    return _weighted(input, other, 1, True) or _weighted(other, input, 1, True) or _joined(False, result, input, other)


@rule("sub")
def _subtracted(result: Known, input: Any, other: Any, *, alpha: Any = None) -> Mixture | None:
    return _weighted(input, other, -1, True) if is_one(alpha) else None


@rule("mul")
def _multiplied(result: Known, input: Any, other: Any) -> Mixture | None:
    return _weighted(input, other, 1, False) or _weighted(other, input, 1, False)


@rule("div", "true_divide")
def _divided(result: Known, input: Any, other: Any, *, rounding_mode: str | None = None) -> Mixture | None:
    return None if rounding_mode else _weighted(input, other, -1, False)


@rule("log")
def _logarithm(result: Known, input: Any) -> Mixture | None:
    mixture = mixture_of(input, is_logarithm=False)
    return replace(mixture, is_logarithm=True) if mixture and len(mixture.parts) == 2 else None


@rule("stack")
def _stacked(result: Known, tensors: Any, dim: Any = 0) -> Mixture | None:
    if len(tensors) != 2 or not are_static(dim) or dim % result.ndim == result.ndim - 1:
        return None
    mixture = _joined(True, result, *tensors)
    return mixture and replace(mixture, stacked_in=dim % result.ndim)


@rule("lossfuse_logsumexp")
def _summed(result: Known, input: Known, options: SoftmaxOptions) -> Mixture | None:
    is_plain = len(options.dims) == 1 and options.scaling == UNSCALED
    mixture = mixture_of(input, True, options.dims[0]) if is_plain else None
    return mixture and replace(mixture, stacked_in=None)
