"""The rules for N×V terms whose sum over the classes is a formula of row statistics, such as `p * (log_p - log_q)`.

There q may be a weighted sum of two softmaxes, as in a Jensen-Shannon divergence.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from thunder_lossfuse._core.query import UNSCALED, Scaling, StatisticName
from thunder_lossfuse._core.tasks import DivergenceOptions, SoftmaxOptions
from thunder_lossfuse._core.tensors import Tensor, are_static, exp, same_sizes, sizes, where
from thunder_lossfuse._recognition.logits import Logits, as_readout_logits, is_matrix, is_one_a_row, logits_of, read_by
from thunder_lossfuse._recognition.records import SOME_ROWS, Kind, Known, is_one, rule
from thunder_lossfuse._recognition.values import Mixture, Part, RowValue, Terms


def terms_of(known: object) -> Terms | None:
    if not isinstance(known, Known) or not (known.is_matrix or known.fact(Terms) is not None):  # of one row
        return None
    if log_p := logits_of(known, Kind.LOG_SOFTMAX):
        return Terms((RowValue("log_prob_sum", log_p),))
    terms = known.fact(Terms) or terms_of(known.before(Kind.SAME, Kind.UPCAST)) or _in_other_rows(known)
    return terms and terms.through(known)


def _in_other_rows(known: Known) -> Terms | None:
    """Looks behind a view or a selection that keeps the classes whole and last."""
    source = known.before(Kind.RESHAPE, Kind.PERMUTE, Kind.SLICE, *SOME_ROWS)
    if source is None or known.step is None or not (terms := terms_of(source)):
        return None
    view = Logits(known, (known.ndim - 1,)).before(known.step)
    if view is None or view.classes or view.dims != (source.ndim - 1,):
        return None
    return terms.then(view.to_operand_rows)


def comparing(name: StatisticName, p: Logits | None, q: Logits | None) -> Terms | None:
    return Terms((RowValue(name, p, q),)) if p and q and p.root.tensor.device == q.root.tensor.device else None


def _are_alike(*operands: Any) -> bool:
    return all(map(is_matrix, operands)) and len({sizes(operand.shape) for operand in operands}) == 1


@rule("lossfuse_kl_div")
def divergence(result: Known, input: Known, target: Known, options: DivergenceOptions) -> Terms | None:
    if not _are_alike(input, target):
        return None
    q, p = map(as_readout_logits, read_by("kl_div", (input, target), options))
    terms = comparing("divergence" if options.log_target else "kl_div", p, q)
    return terms or (None if options.input_scaling else compared_with(p, input))


def _combined(
    combine: Callable[..., Tensor], result: Known, input: object, other: object, alpha: object = None
) -> Terms | None:
    if not (is_one(alpha) and _are_alike(input, other) and (first := terms_of(input)) and (second := terms_of(other))):
        return None
    count = len(first.values)
    return Terms(
        first.values + second.values,
        lambda *values: combine(first.formula(*values[:count]), second.formula(*values[count:])),
        first.constants + second.constants,
        first.skipped + second.skipped,
        first.is_detached or second.is_detached,
    )


rule("add")(partial(_combined, operator.add))
rule("sub")(partial(_combined, operator.sub))


def _row_wise(result: Known, operand: object, function: Callable[[Tensor, Any], Tensor], other: Any) -> Terms | None:
    """The function must commute with the sum over the classes, if `other` is the same for all of them."""
    terms = terms_of(operand) if _are_alike(result, operand) else None
    if terms and not isinstance(other, Known):
        return terms.then(lambda total: function(total, other))
    if terms and sizes(other.shape[-1:]) in ((), (1,)):
        return terms.then(lambda total: function(total, other.tensor), other)
    return None


@rule("neg")
def _negated(result: Known, input: object) -> Terms | None:
    terms = terms_of(input)
    return terms and terms.then(operator.neg)


@rule("div", "true_divide")
def _divided(result: Known, input: object, other: object, *, rounding_mode: str | None = None) -> Terms | None:
    return None if rounding_mode else _row_wise(result, input, operator.truediv, other)


def _is_mask_with_zeros(mask: object, value: object) -> bool:
    return isinstance(mask, Known) and isinstance(value, (int, float)) and value == 0


@rule("masked_fill")
def _masked(result: Known, input: Known, mask: object, value: object) -> Terms | None:
    terms = _row_wise(result, input, lambda total, is_masked: where(is_masked, 0.0, total), mask)
    return terms if _is_mask_with_zeros(mask, value) else None


@rule("where")
def _selected(result: Known, condition: object, input: object, other: object) -> Terms | None:
    terms = _row_wise(result, input, lambda total, is_kept: where(is_kept, total, 0.0), condition)
    return terms if _is_mask_with_zeros(condition, other) else None


@rule("mul")
def _multiplied(result: Known, input: Any, other: Any) -> Terms | None:
    if input is other:
        return _squared(result, input)
    if _are_alike(input, other):
        return _expectation(input, other) or _expectation(other, input)
    return _row_wise(result, input, operator.mul, other) or _row_wise(result, other, operator.mul, input)


@rule("square", "pow", "__pow__")
def _squared(result: Known, input: object, exponent: object = 2) -> Terms | None:
    """Σp² = exp(logsumexp(2z) - 2·logsumexp(z))."""
    if not isinstance(exponent, (int, float)) or exponent != 2 or not (p := logits_of(input, Kind.SOFTMAX)):
        return None
    scale, cap = p.scaling.scale, p.scaling.cap
    doubled = replace(p, scaling=Scaling(2 * scale) if cap is None else Scaling(scale, 2 * cap))
    values = RowValue("logsumexp", doubled), RowValue("logsumexp", p)
    return Terms(values, lambda of_doubled, total: exp(of_doubled - 2 * total))


def _expectation(weights: Known, logs: Known) -> Terms | None:
    """Recognises `weights * logs`, where the weights are a softmax p."""
    for negated, factors in ((weights, lambda plain: (plain, logs)), (logs, lambda plain: (weights, plain))):
        if plain := negated.before(Kind.NEGATION):
            terms = _expectation(*factors(plain))
            return terms and terms.then(operator.neg).through(negated)
    if not (p := logits_of(weights, Kind.SOFTMAX)):
        return None
    if cross_entropy := comparing("cross_entropy", p, logits_of(logs, Kind.LOG_SOFTMAX)):
        return cross_entropy.then(operator.neg)
    if logs.step and logs.step.kind is Kind.LOG_RATIO:
        first, second = logs.step.source, logs.step.other
        for log_p, log_q in ((first, second), (second, first)):
            own = logits_of(log_p, Kind.LOG_SOFTMAX)
            is_p = own and own.has_values_of(p) and own.is_detached == p.is_detached
            if not own or not is_p or own.trains_row_scale != p.trains_row_scale:
                continue
            if terms := comparing("divergence", p, logits_of(log_q, Kind.LOG_SOFTMAX)) or compared_with(p, log_q):
                terms = replace(terms, skipped=(*terms.skipped, *own.skipped))
                return (terms if log_p is first else terms.then(operator.neg)).through(logs)
    logits = logits_of(logs)
    if logits is None or logits.root is not p.root:
        return None
    # Σ p·z = logsumexp(z) + Σ p·log softmax(z)
    return Terms((RowValue("logsumexp", logits), RowValue("cross_entropy", p, logits)), operator.sub)


def mixture_of(known: object, is_logarithm: bool, stacked_in: int | None = None) -> Mixture | None:
    """Its parts count the tensor among those that they skip."""
    if not is_matrix(known):
        return None
    if stacked_in is None and (logits := logits_of(known, Kind.LOG_SOFTMAX if is_logarithm else Kind.SOFTMAX)):
        return Mixture((Part(logits),), is_logarithm)
    found = known.fact(Mixture) or mixture_of(known.before(Kind.SAME, Kind.UPCAST, Kind.FILL), is_logarithm, stacked_in)
    if found is None or (found.is_logarithm, found.stacked_in) != (is_logarithm, stacked_in):
        return None
    parts = (replace(part, logits=replace(part.logits, skipped=(*part.logits.skipped, known))) for part in found.parts)
    return replace(found, parts=tuple(parts))


def compared_with(p: Logits | None, log_mixture: object) -> Terms | None:
    """Recognises p·(log p - log m), where p is one of the two parts of m."""
    mixture = mixture_of(log_mixture, is_logarithm=True)
    if p is None or mixture is None or len(mixture.parts) != 2:
        return None
    for own, other in (mixture.parts, mixture.parts[::-1]):
        trains_alike = (own.logits.is_detached, own.logits.trains_row_scale) == (p.is_detached, p.trains_row_scale)
        if trains_alike and own.logits.has_values_of(p):
            return Terms((RowValue("mixture", p, other.logits, parts=(own, other)),), skipped=own.logits.skipped)
    return None


def _weighted(operand: object, weight: Any, sign: int, is_logarithm: bool) -> Mixture | None:
    if isinstance(weight, Known) and not (is_matrix(operand) and is_one_a_row(weight, operand)):
        return None
    is_number = isinstance(weight, (int, float)) and math.isfinite(weight) and (is_logarithm or weight > 0)
    if not (is_number or isinstance(weight, Known)) or not (mixture := mixture_of(operand, is_logarithm)):
        return None
    if is_number:
        number = sign * (weight if is_logarithm else math.log(weight))
        parts = [replace(part, number=part.number + number) for part in mixture.parts]
    else:
        parts = [replace(part, terms=(*part.terms, (weight, sign, is_logarithm))) for part in mixture.parts]
    return replace(mixture, parts=tuple(parts))


def _joined(is_logarithm: bool, result: Known, input: object, other: object) -> Mixture | None:
    if not (is_matrix(input) and is_matrix(other) and same_sizes(input.shape, other.shape)):
        return None
    if not ((first := mixture_of(input, is_logarithm)) and (second := mixture_of(other, is_logarithm))):
        return None
    parts = first.parts + second.parts
    is_on_one_device = len({part.logits.root.tensor.device for part in parts}) == 1
    return Mixture(parts, is_logarithm) if len(parts) == 2 and is_on_one_device else None


rule("logaddexp")(partial(_joined, True))


@rule("add")
def _added(result: Known, input: object, other: object, *, alpha: object = None) -> Mixture | None:
    if not is_one(alpha):
        return None
    return _weighted(input, other, 1, True) or _weighted(other, input, 1, True) or _joined(False, result, input, other)


@rule("sub")
def _subtracted(result: Known, input: object, other: object, *, alpha: object = None) -> Mixture | None:
    return _weighted(input, other, -1, True) if is_one(alpha) else None


@rule("mul")
def _times_weight(result: Known, input: object, other: object) -> Mixture | None:
    return _weighted(input, other, 1, False) or _weighted(other, input, 1, False)


@rule("div", "true_divide")
def _over_weight(result: Known, input: object, other: object, *, rounding_mode: str | None = None) -> Mixture | None:
    return None if rounding_mode else _weighted(input, other, -1, False)


@rule("log")
def _logarithm(result: Known, input: object) -> Mixture | None:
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
