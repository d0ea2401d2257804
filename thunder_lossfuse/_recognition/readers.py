"""The rules for operations that turn logits into a few numbers for each row, or into a sum of such numbers."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from thunder_lossfuse._core.query import MOST_CLASSES_FOR_ARGMAX, StatisticName
from thunder_lossfuse._core.tasks import (
    ClassOptions,
    DivergenceOptions,
    SoftmaxOptions,
    divergence_task,
    from_log_probabilities,
    label_task,
    soft_task,
)
from thunder_lossfuse._core.tensors import (
    Tensor,
    are_static,
    cast,
    checked,
    exp,
    not_recomputed,
    reshape,
    same_sizes,
    sizes,
    sum_over,
    where,
)
from thunder_lossfuse._core.trees import leaves
from thunder_lossfuse._recognition.logits import Logits, as_readout_logits, is_matrix, logits_of, read_by
from thunder_lossfuse._recognition.records import Kind, Known, RowNumbers, rule
from thunder_lossfuse._recognition.terms import comparing, divergence, terms_of
from thunder_lossfuse._recognition.values import BoundReader, Reader, RowValue, Terms

BOTH_TRAINED = "both sides of a divergence need a gradient. Detach the teacher"
OTHER_ROWS = "their rows are cut or arranged otherwise than the teacher's. Do that to the hidden states"
EDITED_TEACHER = (
    "a divergence has joined logits, or a teacher's that are edited after a cap or have entries replaced. "
    "Compare each part by itself, and edit only by class"
)
TRAINED_CLASS_WEIGHTS = "the class weights need a gradient"
TRAINED_MIXTURE = "the weights of a mixture need a gradient. Detach them"
TOP_K, OF_LOGITS, GATHER, RANK = "topk", "mean logit", "gather", "rank"  # for `explain`


def is_last(dim: object, operand: object) -> bool:
    return is_matrix(operand) and are_static(dim) and dim in (-1, operand.ndim - 1)


def _has_few_classes(operand: Known) -> bool:
    return sizes(operand.shape)[-1] <= MOST_CLASSES_FOR_ARGMAX


def _unchanged(value: Tensor) -> Tensor:
    return value


def _of_one_value(name: StatisticName, result: Known, logits: Logits | None) -> Reader | None:
    return Reader(name, result, (RowValue(name, logits),), lambda: BoundReader(_unchanged)) if logits else None


@rule("lossfuse_logsumexp")
def _logsumexp(result: Known, input: Known, options: SoftmaxOptions) -> Reader | None:
    return _of_one_value("logsumexp", result, as_readout_logits(*read_by("logsumexp", [input], options)))


@rule("argmax", "max")
def _argmax(result: Known, input: Known, dim: object = None, keepdim: bool = False) -> Reader | None:
    """For `max`, a front end gives the indices as the result."""
    dim = -1 if dim is None and input.ndim == 1 else dim
    if result.dtype is not torch.int64 or not is_last(dim, input) or not _has_few_classes(input):
        return None
    logits = logits_of(input, Kind.LOG_SOFTMAX) or logits_of(input, Kind.SOFTMAX) or logits_of(input)
    return _of_one_value("argmax", result, logits)


@rule("topk")
def _top(
    result: Known, input: Known, k: Any, dim: object = None, largest: object = True, sorted: object = True
) -> Reader | None:
    if not (is_last(-1 if dim is None else dim, input) and are_static(k) and k and largest is True):
        return None
    if not _has_few_classes(input) or not (found := _at_classes(result, input)) or found.finish is operator.neg:
        return None
    if result.place:
        return Reader(TOP_K, result, (RowValue("top", found.logits, width=k),), lambda: BoundReader(_unchanged))
    return _at_top(TOP_K, result, found, k)


def _at_top(name: str, result: Known, found: "_AtClasses", count: int) -> Reader:
    values = RowValue("top", found.logits, width=count), RowValue(found.name, found.logits, width=count, is_at_top=True)
    return Reader(name, result, values, lambda: BoundReader(lambda _, value: found.finish(value)), (), found.skipped)


@rule("gather")
def _gather(result: Known, input: Known, dim: object, index: Known, wraps: bool = False) -> Reader | None:
    fits = is_last(dim, input) and same_sizes(index.shape[:-1], input.shape[:-1]) and sizes(index.shape)[-1] > 0
    return _at_labels(result, input, index, wraps) if fits else None


@rule("take_along_dim")
def _take_along_dim(result: Known, input: Known, indices: Known, dim: object) -> Reader | None:
    return _gather(result, input, dim, indices, wraps=True)


@rule("arange")
def _arange(result: Known, start: object = 0, end: object = None, step: object = 1, **_: object) -> RowNumbers | None:
    first = 0 if end is None else start
    return RowNumbers() if are_static(first, step) and (first, step) == (0, 1) else None


@rule("unsqueeze", "view", "reshape", "__getitem__")
def _as_column(result: Known, input: Known, *args: object, **_: object) -> RowNumbers | None:
    is_reshaped = not leaves(Known, args) and input.ndim == 1 and same_sizes(result.shape, (*input.shape, 1))
    return input.fact(RowNumbers) if is_reshaped else None


@rule("__getitem__")
def _index(result: Known, input: Known, key: object) -> Reader | None:
    """`x[torch.arange(len(x)), labels]`, or `row[labels]`."""
    if is_matrix(input) and input.ndim == 1 and isinstance(key, Known) and key.ndim == 1 and sizes(key.shape)[0]:
        return _at_labels(result, input, key, wraps=True)
    if not is_matrix(input) or input.ndim != 2 or type(key) is not tuple or len(key) != 2:
        return None
    fits = all(isinstance(known, Known) and same_sizes(known.shape, input.shape[:1]) for known in key) and key[0].fact(
        RowNumbers
    )
    return _at_labels(result, input, key[1], wraps=True) if fits else None


class _AtClasses(NamedTuple):
    """How the operand's value at a class comes from a statistic."""

    name: StatisticName
    logits: Logits
    finish: Callable[[Tensor], Tensor]
    skipped: tuple[Known, ...] = ()


def _at_classes(result: Known, input: Known) -> _AtClasses | None:
    finish: Any = _unchanged
    skipped: tuple[Known, ...] = ()
    if (plain := input.before(Kind.NEGATION)) and input.is_detached <= result.is_detached:
        finish, skipped, input = operator.neg, (input,), plain
    if logits := logits_of(input, Kind.LOG_SOFTMAX):
        return _AtClasses("log_prob", logits, finish, skipped)
    if not skipped and (logits := logits_of(input, Kind.SOFTMAX)):
        return _AtClasses("log_prob", logits, exp)
    return _AtClasses("logit", logits, finish, skipped) if (logits := logits_of(input)) else None


def _at_labels(result: Known, input: Known, index: Known, wraps: bool) -> Reader | None:
    """With `wraps`, a negative index counts from the last class."""
    if not (found := _at_classes(result, input)) or index.dtype not in (torch.int32, torch.int64):
        return None
    count = sizes(index.shape)[-1] if index.ndim == input.ndim else 1
    if (top := index.fact(Reader)) and top.name == TOP_K and top.logits[0].has_values_of(found.logits):
        return _at_top(GATHER, result, found, count)
    width = None if count == 1 else count

    def bind() -> BoundReader:
        label, classes = cast(index.tensor, torch.int64), input.shape[-1]
        label = label if width else reshape(label, input.shape[:-1])
        label = where(label < 0, label + classes, label) if wraps else label
        return BoundReader(found.finish, checked(label, classes, None))

    return Reader(GATHER, result, (RowValue(found.name, found.logits, width=width),), bind, (index,), found.skipped)


def _label_loss(
    name: str, result: Known, input: Known, target: Known, weight: Known | None, options: ClassOptions
) -> Reader | None:
    if not (logits := as_readout_logits(*read_by(name, [input], options))):
        return None

    def bind() -> BoundReader:
        labels = checked(cast(target.tensor, torch.int64), input.shape[-1], options.ignore_index)
        task = label_task(input.tensor, not_recomputed(labels), weight and weight.tensor, options)
        return BoundReader(partial(from_log_probabilities, task), where(task.valid, task.label, 0), task.valid)

    values = (RowValue("log_prob", logits), RowValue("log_prob_sum", logits))[: 2 if options.smoothing else 1]
    return Reader(name, result, values, bind, (target, weight) if weight else (target,), class_weights=weight)


for _name in ("cross_entropy", "nll_loss"):
    rule(f"lossfuse_{_name}")(partial(_label_loss, _name))


def _summed(
    name: str, result: Known, terms: Terms | None, dims: Sequence[int], divisor: Callable[[], Any]
) -> Reader | None:
    """Sums the terms over the classes and over these other dimensions. The divisor may be made of symbolic sizes."""
    if terms is None or (terms.is_detached and not result.is_detached):
        return None

    def finish(*values: Tensor) -> Tensor:
        columns = [reshape(value, (*value.shape, 1)) for value in values]
        total = terms.formula(*columns)
        total = sum_over(reshape(total, total.shape[:-1]), tuple(dims))
        return total if (count := divisor()) is None else total / count

    return Reader(name, result, terms.values, lambda: BoundReader(finish), terms.constants, terms.skipped)


@rule("lossfuse_soft_cross_entropy")
def _soft_labels(result: Known, input: Known, target: Known, weight: object, options: ClassOptions) -> Reader | None:
    if weight or options.smoothing or not is_matrix(input):
        return None
    q, p = map(as_readout_logits, read_by("soft_cross_entropy", (input, target), options))
    task = partial(soft_task, input.tensor, target.tensor, None, options)
    dims = () if options.reduction == "none" else range(input.ndim - 1)
    return _summed("cross_entropy", result, comparing("cross_entropy", p, q), dims, lambda: task().divisor)


@rule("lossfuse_kl_div")
def _kl_div(result: Known, input: Known, target: Known, options: DivergenceOptions) -> Reader | None:
    if options.reduction == "none" or not (terms := divergence(result, input, target, options)):
        return None
    task = partial(divergence_task, input.tensor, target.tensor, options)
    return _summed("kl_div", result, terms, range(input.ndim - 1), lambda: task().divisor)


def _as_terms(input: Any) -> Terms | None:
    """A linear layer's logits are their log-probabilities plus their logsumexp."""
    if not (logits := logits_of(input)) or not logits.root.linear:
        return None
    values = RowValue("log_prob_sum", logits), RowValue("logsumexp", logits)
    return Terms(values, lambda summed, total: summed + total * input.shape[-1])


def _total(
    averages: bool, result: Known, input: Known, dim: object = None, keepdim: bool = False, *, dtype: object = None
) -> Reader | None:
    given = dim if isinstance(dim, (tuple, list)) else () if dim is None else (dim,)
    if not (terms := terms_of(input) or _as_terms(input)) or not are_static(*given):
        return None
    *dims, last = sorted(axis % input.ndim for axis in given or range(input.ndim))
    if last != input.ndim - 1 or not result.dtype.is_floating_point or result.dtype.itemsize < input.dtype.itemsize:
        return None
    p, q = terms.values[-1].p, terms.values[-1].q
    name = "sum" if q is None else "entropy" if p.root is q.root else "divergence"
    name = name if terms_of(input) else OF_LOGITS
    return _summed(
        name, result, terms, dims, lambda: math.prod(input.shape[axis] for axis in (*dims, last)) if averages else None
    )


rule("sum")(partial(_total, False))
rule("mean")(partial(_total, True))
