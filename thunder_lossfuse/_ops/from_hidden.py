"""One operator for all losses that start from hidden states. It turns their settings into a query of the head."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.query import (
    FIRST_VALUE_COLUMN,
    NO_GRADS,
    STUDENT,
    TEACHER,
    Head,
    LabelLoss,
    Query,
    Readout,
    Scaling,
    Statistic,
    label_loss_query,
)
from thunder_lossfuse._core.report import PrecisionLog
from thunder_lossfuse._core.split import split_from_text
from thunder_lossfuse._core.tensors import checked
from thunder_lossfuse._head import passes
from thunder_lossfuse._head.passes import saved_shape
from thunder_lossfuse._head.shielding import shielded
from thunder_lossfuse._ops import definitions
from thunder_lossfuse._ops.definitions import Inputs, Settings, token_weights
from thunder_lossfuse._ops.factory import Arguments, Loss, Tensors
from thunder_lossfuse._planner.hardware import HARDWARE
from thunder_lossfuse._planner.plan import HeadShape, preparing_query

ENTROPY = Statistic("cross_entropy", q=STUDENT)
PRECISION = PrecisionLog()  # of the latest call
_PARAMETERS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor? adapter_hidden, Tensor? adapter_weight, Tensor? row_scale, "
    "Tensor? teacher_hidden, Tensor? teacher_weight, Tensor? teacher_bias, Tensor? labels, Tensor? class_weights, "
    "Tensor? mask, str outputs, ScalarType operand_dtype, int? memory_budget, float scale, float? softcap, "
    "str reduction, int ignore_index, float smoothing, int top_k, ScalarType? teacher_dtype, float beta, "
    "bool learns_scale, str? split, bool permits_fp8"
)
_TENSOR_COUNT, _ROW_SCALE = len(Inputs._fields), Inputs._fields.index("row_scale")


class Divergences(NamedTuple):
    """A divergence as a weighted sum of statistics."""

    statistics: tuple[Statistic, ...]
    shares: tuple[float, ...]
    constants: tuple[float, ...] = ()


def divergences_for(beta: float) -> Divergences:
    if beta == 0:
        return Divergences((Statistic("divergence", TEACHER, STUDENT, weight=0, trains_p=False),), (1.0,))
    if beta == 1:
        return Divergences((Statistic("divergence", STUDENT, TEACHER, weight=0, trains_q=False),), (1.0,))
    of_teacher = Statistic("mixture", TEACHER, STUDENT, weight=0, trains_p=False, trains_q=False, mixture=(0, 1))
    of_student = Statistic("mixture", STUDENT, TEACHER, weight=1, trains_q=False, mixture=(1, 0), trains_mixture=False)
    return Divergences((of_teacher, of_student), (beta, 1 - beta), (math.log(beta), math.log1p(-beta)))


def tangents(statistics: Sequence[Statistic]) -> list[tuple[int, Statistic]]:
    """Returns the derivatives by the row scale that all softmaxes share, each with the place of its statistic."""
    return [
        (place, replace(statistic, weight=None, trains_p=True, trains_q=True, trains_mixture=True, tangent=which))
        for place, statistic in enumerate(statistics)
        for which in dict.fromkeys((statistic.p, statistic.q))
        if statistic.has_grad and which is not None
    ]


@lru_cache(256)
def query_for(settings: Settings, grad_dtypes: Head | None, label_count: int | None, has_row_scale: bool) -> Query:
    """`label_count` is None for one label a token, in no dimension of its own."""
    scaling = Scaling(settings.scale / (settings.softcap or 1), settings.softcap)
    head: dict[str, Any] = {"operand_dtype": settings.operand_dtype, "memory_budget": settings.memory_budget}
    head["split"] = split_from_text(settings.split) if settings.split else None
    head["precision"] = PRECISION if settings.permits_fp8 else None
    if settings.outputs == "loss":
        loss = LabelLoss(settings.dtype, settings.reduction, settings.ignore_index, settings.smoothing)
        return label_loss_query(loss, scaling, grad_dtypes=grad_dtypes, **head)
    if settings.teacher_dtype:
        statistics, _, constants = divergences_for(settings.beta)
        head |= {"teacher_dtype": settings.teacher_dtype, "widens_logits": True}
    else:
        known = {
            "log_probs": Statistic("log_prob", label=0, width=label_count),
            "entropy": ENTROPY,
            "top_log_probs": Statistic("log_prob", width=settings.top_k),
            "top_classes": Statistic("top", width=settings.top_k),
        }
        asked, constants = [known.get(name) or Statistic(name) for name in settings.outputs.split()], ()  # type: ignore[arg-type]
        statistics = tuple(replace(own, weight=None if own.name == "top" else at) for at, own in enumerate(asked))
    statistics += tuple(tangent for _, tangent in tangents(statistics) if settings.learns_scale)
    row_scale, is_summed = len(constants) if has_row_scale else None, settings.reduction != "none"
    row_scales = row_scale, None, row_scale
    return Query(statistics, settings.dtype, (scaling,) * 3, row_scales, is_summed, grad_dtypes=grad_dtypes, **head)


def _query_of(inputs: Inputs, settings: Settings, grad_dtypes: Head | None = None) -> Query:
    is_wide = inputs.labels is not None and inputs.labels.ndim == inputs.hidden.ndim
    label_count = int(inputs.labels.shape[-1]) if is_wide else None
    return query_for(settings, grad_dtypes, label_count, inputs.row_scale is not None)


class _FromHidden(Loss):
    """Its result is a loss or a sum, or else the row statistics, from which the query takes its values."""

    shielded = staticmethod(shielded)

    def task(self, args: Arguments, wanted: Sequence[bool]) -> Readout:
        inputs, settings = Inputs(*args[:_TENSOR_COUNT]), Settings(*args[_TENSOR_COUNT:])
        head, rows = inputs.student, inputs.hidden.shape[:-1]
        query = _query_of(inputs, settings, head.grad_dtypes(settings.operand_dtype, wanted))
        labels, mask = () if inputs.labels is None else (inputs.labels,), inputs.mask
        if query.loss:
            return Readout(query, head.to(settings.operand_dtype), labels=labels, class_weights=inputs.class_weights)
        teacher, weights, constants = None, tuple[Tensor, ...](), [] if inputs.row_scale is None else [inputs.row_scale]
        if settings.teacher_dtype:
            teacher, (_, shares, numbers) = inputs.teacher, divergences_for(settings.beta)
            constants[:0] = [head.hidden.new_full(rows, number, dtype=query.dtype) for number in numbers]
        if query.is_summed:
            own = head.hidden.new_ones(rows, dtype=query.dtype) if mask is None else token_weights(mask, query.dtype)
            own = own if settings.reduction == "sum" else own / (math.prod(rows) if mask is None else own.sum())
            weights = tuple(own if share == 1 else own * share for share in shares)
        valid = None if mask is None else mask != 0
        return Readout(query, head, teacher, labels, weights, tuple(constants), valid).with_heads_cast()

    def in_torch(self, args: Arguments) -> Tensor:
        inputs, settings = Inputs(*args[:_TENSOR_COUNT]), Settings(*args[_TENSOR_COUNT:])
        if settings.split:
            raise RuntimeError("A head whose classes are split has no second derivative, and no batch of gradients")
        if settings.outputs == "loss":
            return definitions.cross_entropy(inputs, settings)
        found, query = values(inputs, settings, is_fused=False), _query_of(inputs, settings)
        if query.is_summed:
            return definitions.reduced(found, inputs.mask, settings)
        row_stats = inputs.hidden.new_zeros(*inputs.hidden.shape[:-1], query.columns, dtype=query.dtype)
        for place, own in enumerate(found):  # autograd needs a new view for each write
            query.values(row_stats)[place].copy_(own)
        return row_stats

    def forward(self, task: Readout, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        query = task.query
        for labels in () if query.loss else task.labels:
            checked(labels, task.classes, ignore_index=0)
        result, saved, prepared = passes.forward(task, keeps_grads=not in_operator)
        if query.is_summed and not query.loss:
            result = (torch.stack(query.values(result)) * torch.stack(task.weights)).sum()
        # autograd would forbid writes to a view
        return (
            result.detach(),
            saved,
            *(prepared.layer if not in_operator or _prepared_in_operator(task, wanted) else ()),
        )

    def to_save(self, args: Arguments, result: Tensor) -> tuple[Arguments, Tensor | None]:
        return args, None if not result.ndim or Settings(*args[_TENSOR_COUNT:]).outputs == "loss" else result

    def backward(self, task: Readout, wanted: Sequence[bool], grad_output: Tensor, *from_forward: Any) -> Tensors:
        (result, saved, *prepared), query = from_forward, task.query
        if result is None:
            return passes.backward(task, grad_output, saved, Head(*prepared)).layer
        found, grad_outputs, grads = query.values(result), query.values(grad_output), NO_GRADS
        if any(query.grad_dtypes or ()):
            weights = [grad.contiguous() for grad in grad_outputs[: len(query.trained)]]  # those come first
            results = [
                own.long() if statistic.name == "top" else None
                for statistic, own in zip(query.statistics, found, strict=True)
            ]
            grads = passes.backward(
                task.with_top_labels(results).with_grad_outputs(weights), None, saved, Head(*prepared)
            )
        if not wanted[_ROW_SCALE]:
            return grads.layer
        places = [place for place, _ in tangents(query.statistics)]
        pairs = zip(found[-len(places) :], map(grad_outputs.__getitem__, places), strict=True)
        terms = [
            (tangent * grad).masked_fill_(grad == 0, 0.0).reshape(*result.shape[:-1], -1) for tangent, grad in pairs
        ]
        return *grads.layer, torch.cat(terms, -1).sum(-1)

    def finish(self, prepared: Tensor, grad_output: Tensor, saved: Tensor) -> Tensor:
        if grad_output.ndim < prepared.ndim:
            return passes.times(prepared, grad_output.unsqueeze(-1) if saved.ndim else grad_output * saved)
        factor = grad_output[..., FIRST_VALUE_COLUMN, None]
        return passes.times(prepared, factor).masked_fill_(factor == 0, 0)

    def empty_outputs(self, task: Readout, wanted: Sequence[bool]) -> Tensors:
        query, rows, head = task.query, task.logits.shape[:-1], task.logits
        shapes = () if query.is_summed else rows if query.loss else (*rows, query.columns), saved_shape(query, rows)
        prepared = head.empty_like(_prepared_in_operator(task, wanted) or NO_GRADS, _empty_like)
        return *[head.hidden.new_empty(shape, dtype=query.dtype) for shape in shapes], *prepared.layer

    def empty_grads(self, task: Readout, wanted: Sequence[bool], *_: Tensor) -> Tensors:
        grads = task.logits.empty_like(task.query.grad_dtypes or NO_GRADS, _empty_like)
        return *grads.layer, _empty_like(task.constants[-1], task.query.dtype) if wanted[_ROW_SCALE] else None


def _empty_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _prepared_in_operator(task: Readout, wanted: Sequence[bool]) -> Head | None:
    """Returns the dtypes of the gradients that the operator prepares. The sizes may be symbolic."""
    head, rank = task.logits, 0 if task.logits.adapter_weight is None else task.logits.adapter_weight.shape[1]
    classes = max(task.query.split.sizes) if task.query.split else head.shape[-1]
    shape = HeadShape(math.prod(head.shape[:-1]), head.weight.shape[1], classes, head.hidden.dtype, rank)
    preparing = preparing_query(task.query, shape, HARDWARE[head.hidden.device])
    return preparing.grad_dtypes if preparing and not wanted[_ROW_SCALE] else None


operator = _FromHidden("linear", _PARAMETERS)


def values(inputs: Inputs, settings: Settings, is_fused: bool) -> Sequence[Tensor]:
    """Returns each token's statistics, or the terms of its divergence."""
    if not is_fused:
        return (definitions.divergences if settings.teacher_dtype else definitions.statistics)(inputs, settings)
    query = _query_of(inputs, settings := settings._replace(reduction="none"))
    found = zip(query.results(operator(*inputs, *settings)), query.statistics, strict=True)
    return [own for own, statistic in found if statistic.tangent is None]
