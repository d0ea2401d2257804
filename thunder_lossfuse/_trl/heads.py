"""What TRL's two chunked functions return, from our head. The parameters are theirs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._core.query import (
    MOST_CLASSES_FOR_ARGMAX,
    RESCALED_STUDENT,
    Head,
    Query,
    Readout,
    Scaling,
    Statistic,
    is_moderate,
)
from thunder_lossfuse._ops import checks
from thunder_lossfuse._ops.definitions import functions
from thunder_lossfuse._ops.from_hidden import ENTROPY, divergences_for
from thunder_lossfuse._planner.predictor import Predictor
from thunder_lossfuse._trl.autograd import read

_LOGGED = {
    "entropy": (ENTROPY,),
    "mean_logits": (Statistic("log_prob_sum"), Statistic("logsumexp")),
    "is_top1": (Statistic("argmax"),),
}
OUTPUTS = (*_LOGGED, "log_sum_sq_probs")  # that TRL may ask for
_TILE_TOKENS, _TILE_CLASSES = 4096, 32768  # of the logits that TRL holds at once


class Unsuited(Exception):
    """Its argument is the reason why TRL's own function must take the call."""


def _scaling(scale: float, cap: float | None, temperature: float) -> Scaling:
    scale, cap, temperature = checks.constants(scale, cap, temperature)
    scaling = Scaling(scale / temperature) if cap is None else Scaling(scale / cap, cap / temperature)
    if not is_moderate(scaling.scale) or not is_moderate(scaling.cap or 1):
        raise Unsuited("the logits' scale is 0, or far from 1")
    return scaling


def _check(*operands: Tensor | None) -> None:
    given = checks.given(*operands)
    if any(hasattr(tensor, "ds_id") for tensor in given):
        raise Unsuited("DeepSpeed's ZeRO-3 frees the head's weight before the backward pass")
    if not checks.runs_in_chunks(*given) or len(given[1]) > MOST_CLASSES_FOR_ARGMAX:
        raise Unsuited("the head's operands are of a subclass, or on a device without our kernels")


def _first_classes(count: int, *operands: Any) -> list[Any]:
    """Cuts a weight and a bias, which are padded beyond the vocabulary."""
    if not 0 < count <= len(operands[0]):
        raise Unsuited(f"a head has not the {count} classes that are asked for")
    return [operand if operand is None or len(operand) == count else operand[:count] for operand in operands]


class Heads:
    def __init__(self, memory_budget: int | None) -> None:
        self._budget, self._predictors = memory_budget, defaultdict[Hashable, Predictor](Predictor)

    def log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: Sequence[str],
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Returns the log-probabilities, entropy, log Σp², mean logit, whether the label wins, and the ids' scores."""
        _check(hidden, weight, bias, targets, support_ids, score_ids)
        if unknown := set(outputs) - {"log_probs", *OUTPUTS}:
            raise Unsuited(f"patch_trl does not know the output {min(unknown)}")
        weight, bias = _first_classes(len(weight) if vocab_size is None else vocab_size, weight, bias)
        scaling = _scaling(logit_scale, final_logit_softcapping, temperature)
        logged = [statistic for name, statistics in _LOGGED.items() if name in outputs for statistic in statistics]
        ids = checks.given(support_ids, score_ids)
        columns = [targets, *(own.clamp(0, len(weight) - 1) for own in ids)]
        labels = torch.column_stack(columns) if ids else targets
        first = Statistic("log_prob", label=0, weight=None if ids else 0, width=labels.shape[1] if ids else None)
        head = Head(hidden, weight, bias)
        readout = Readout(self._query(head, (first, *logged), (scaling,), tile_bytes=2), head, labels=(labels,))
        log_probs, *values = read(readout, () if ids else (1.0,), self._predictors[frozenset(outputs), weight.shape])
        found, scores = dict(zip([statistic.name for statistic in logged], values, strict=True)), None
        if ids:
            log_probs, scores = _among_ids(log_probs, targets, support_ids, score_ids, len(weight))
        with torch.no_grad():
            mean = found["log_prob_sum"] / len(weight) + found["logsumexp"] if "mean_logits" in outputs else None
            squares = self._log_sum_of_squares(head, scaling) if "log_sum_sq_probs" in outputs else None
        wins = found["argmax"] == targets if "is_top1" in outputs else None
        return log_probs, found.get("cross_entropy"), squares, mean, wins, scores

    def _log_sum_of_squares(self, head: Head, scaling: Scaling) -> Tensor:
        """In a pass of its own, so that the log-probabilities have the bits of a reference model's."""
        doubled = replace(scaling, cap=2 * scaling.cap) if scaling.cap else Scaling(2 * scaling.scale)
        statistics = Statistic("logsumexp"), Statistic("logsumexp", RESCALED_STUDENT)
        readout = Readout(self._query(head, statistics, (scaling, doubled), tile_bytes=2), head)
        plain, of_squares = read(readout, (), Predictor())
        return of_squares - 2 * plain

    def divergence(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float,
        student_logit_scale: float,
        student_final_logit_softcapping: float | None,
        teacher_logit_scale: float,
        teacher_final_logit_softcapping: float | None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's divergence, and the student's entropy."""
        _check(student_hidden, student_weight, student_bias, teacher_hidden, teacher_weight, teacher_bias)
        classes = len(student_weight) if vocab_size is None else vocab_size
        student = Head(student_hidden, *_first_classes(classes, student_weight, student_bias))
        frozen = [
            None if tensor is None else tensor.detach() for tensor in (teacher_hidden, teacher_weight, teacher_bias)
        ]
        teacher = Head(frozen[0], *_first_classes(classes, *frozen[1:]))
        scaling = _scaling(student_logit_scale, student_final_logit_softcapping, temperature)
        teacher_scaling = _scaling(teacher_logit_scale, teacher_final_logit_softcapping, temperature)
        statistics, shares, numbers = divergences_for(beta := float(beta))
        constants = tuple(map(partial(student_hidden.new_full, student_hidden.shape[:1], dtype=torch.float32), numbers))
        query = self._query(student, (*statistics, ENTROPY), (scaling, scaling, teacher_scaling), tile_bytes=8)
        query = replace(query, teacher_dtype=_operand_dtype(teacher), widens_logits=True)
        readout = Readout(query, student, teacher, constants=constants)
        divergence, entropy = read(readout, shares, self._predictors[beta, student_weight.shape])
        return divergence, entropy.detach()

    def _query(
        self, head: Head, statistics: tuple[Statistic, ...], scalings: tuple[Scaling, ...], tile_bytes: int
    ) -> Query:
        """By default it takes the scratch memory that TRL would: a tile of logits, and the gradients in fp32."""
        tile = min(len(head.hidden), _TILE_TOKENS) * _TILE_CLASSES * tile_bytes
        budget = self._budget or tile + 4 * (head.weight if head.weight.requires_grad else head.hidden).numel()
        return Query(statistics, torch.float32, scalings, operand_dtype=_operand_dtype(head), memory_budget=budget)


def _operand_dtype(head: Head) -> torch.dtype:
    return functions().autocast_dtype(head.hidden.device.type) or head.hidden.dtype


def _among_ids(
    values: Tensor, targets: Tensor, support: Tensor | None, scored: Tensor | None, classes: int
) -> tuple[Tensor, Any]:
    """Takes the log-probabilities of the labels and of both ids, which -1 pads. A support renormalises them."""
    counts = [0 if own_ids is None else own_ids.shape[1] for own_ids in (support, scored)]
    at_label, in_support, scores = values.split([1, *counts], 1)
    if support is not None:
        ids, order = support.sort(1)
        is_member = (ids >= 0) & (ids < classes) & (ids.diff(prepend=ids[:, :1] - 1) != 0)  # a repeated id counts once
        # The lowest float, as an empty support would give the gradient of -inf a NaN.
        members = in_support.gather(1, order).masked_fill(~is_member, torch.finfo(values.dtype).min)
        at_label = _within_support(at_label, targets[:, None], members, ids)
        if scored is not None:
            largest, place = members.max(1, keepdim=True)
            likeliest = ids.gather(1, place)
            # From the likeliest id, whose own score would otherwise cancel if it is confident.
            shifted = (scores - largest).masked_fill(scored == likeliest, 0.0)
            scores = shifted + _within_support(largest, likeliest, members, ids)
    return at_label[:, 0].clone(), None if scored is None else scores.masked_fill(scored < 0, 0.0)


def _within_support(log_prob: Tensor, chosen: Tensor, members: Tensor, ids: Tensor) -> Tensor:
    """Renormalises one class of each token from its odds against the others, which keep their digits."""
    others = members.masked_fill(ids == chosen, torch.finfo(members.dtype).min).logsumexp(1, keepdim=True)
    return F.logsigmoid(log_prob - others)
