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
from thunder_lossfuse._core.report import PrecisionLog, WalkLog
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._ops import checks, sharded
from thunder_lossfuse._ops.definitions import Inputs, functions
from thunder_lossfuse._ops.from_hidden import ENTROPY, divergences_for
from thunder_lossfuse._planner.hardware import HARDWARE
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


def _operands(given: Inputs, count: int | None, *others: Tensor | None) -> tuple[Head, Head, Split | None]:
    """Returns this rank's part of the first `count` classes, for the student and any teacher. The rest is padding."""
    count = len(given.weight) if count is None else count
    if not all(0 < count <= len(weight) for weight in checks.given(given.weight, given.teacher_weight)):
        raise Unsuited(f"a head has not the {count} classes that are asked for")
    teacher = given.teacher
    inputs, split = sharded.localized(given._replace(teacher_weight=None, teacher_bias=None), None)
    is_alike = split is not None and split.is_like(sharded.split_of(teacher.weight, 0))
    split, (_, end) = split.cut(0, count) if split else (None, (0, count))
    student = inputs.student.map_classes(partial(_rows, slice(0, end)))
    if is_alike:
        teacher = teacher.map_classes(lambda operand: operand.to_local()[:end])
    else:
        teacher = teacher.map_classes(sharded.whole).map_classes(partial(_rows, split.own if split else slice(0, end)))
    operands = (student.hidden, teacher.hidden) if split else (*student, *teacher)  # a shard may be empty
    if not checks.runs_in_chunks(*operands, *others) or count > MOST_CLASSES_FOR_ARGMAX:
        raise Unsuited("the head's operands are of a subclass, or on a device without our kernels")
    return student, teacher, split


def _rows(part: slice, operand: Tensor) -> Tensor:
    """A slice of all rows would copy their gradient."""
    return operand if part == slice(0, len(operand)) else operand[part]


class Heads:
    def __init__(self, memory_budget: int | None, precision: PrecisionLog | None = None) -> None:
        self.precision = precision
        self.walks: dict[Hashable, WalkLog] = {}  # of the last call of each kind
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
        head, _, split = _operands(Inputs(hidden, weight, bias), vocab_size, targets, support_ids, score_ids)
        classes = split.classes if split else len(head.weight)
        if unknown := set(outputs) - {"log_probs", *OUTPUTS}:
            raise Unsuited(f"patch_trl does not know the output {min(unknown)}")
        scaling = _scaling(logit_scale, final_logit_softcapping, temperature)
        logged = [statistic for name, statistics in _LOGGED.items() if name in outputs for statistic in statistics]
        ids = checks.given(support_ids, score_ids)
        columns = [targets, *(own.clamp(0, classes - 1) for own in ids)]
        labels = torch.column_stack(columns) if ids else targets
        first = Statistic("log_prob", label=0, weight=None if ids else 0, width=labels.shape[1] if ids else None)
        readout = Readout(self._query(head, split, (first, *logged), (scaling,), tile_bytes=2), head, labels=(labels,))
        log_probs, *values = read(readout, () if ids else (1.0,), self._predictors[frozenset(outputs), weight.shape])
        found, scores = dict(zip([statistic.name for statistic in logged], values, strict=True)), None
        if ids:
            log_probs, scores = _among_ids(log_probs, targets, support_ids, score_ids, classes)
        with torch.no_grad():
            mean = found["log_prob_sum"] / classes + found["logsumexp"] if "mean_logits" in outputs else None
            squares = self._log_sum_of_squares(head, split, scaling) if "log_sum_sq_probs" in outputs else None
        wins = found["argmax"] == targets if "is_top1" in outputs else None
        return log_probs, found.get("cross_entropy"), squares, mean, wins, scores

    def _log_sum_of_squares(self, head: Head, split: Split | None, scaling: Scaling) -> Tensor:
        """In a pass of its own, so that the log-probabilities have the bits of a reference model's."""
        doubled = replace(scaling, cap=2 * scaling.cap) if scaling.cap else Scaling(2 * scaling.scale)
        statistics = Statistic("logsumexp"), Statistic("logsumexp", RESCALED_STUDENT)
        readout = Readout(self._query(head, split, statistics, (scaling, doubled), tile_bytes=2), head)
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
        given = Inputs(student_hidden, student_weight, student_bias)
        given = given._replace(teacher_hidden=teacher_hidden, teacher_weight=teacher_weight, teacher_bias=teacher_bias)
        student, teacher, split = _operands(given, vocab_size)
        scaling = _scaling(student_logit_scale, student_final_logit_softcapping, temperature)
        teacher_scaling = _scaling(teacher_logit_scale, teacher_final_logit_softcapping, temperature)
        statistics, shares, numbers = divergences_for(beta := float(beta))
        constants = tuple(map(partial(student_hidden.new_full, student_hidden.shape[:1], dtype=torch.float32), numbers))
        query = self._query(student, split, (*statistics, ENTROPY), (scaling, scaling, teacher_scaling), tile_bytes=8)
        query = replace(query, teacher_dtype=_operand_dtype(teacher), widens_logits=True)
        readout = Readout(query, student, teacher, constants=constants)
        divergence, entropy = read(readout, shares, self._predictors[beta, student_weight.shape])
        return divergence, entropy.detach()

    def _query(
        self,
        head: Head,
        split: Split | None,
        statistics: tuple[Statistic, ...],
        scalings: tuple[Scaling, ...],
        tile_bytes: int,
    ) -> Query:
        """By default it takes the scratch memory that TRL would: a tile of logits, and the gradients in fp32."""
        tile = min(len(head.hidden), _TILE_TOKENS) * _TILE_CLASSES * tile_bytes
        classes, width = max(split.sizes) if split else len(head.weight), head.hidden.shape[1]
        budget = self._budget or tile + 4 * width * (classes if head.weight.requires_grad else len(head.hidden))
        if self.precision and not self._budget:  # 8 bits may raise the peak, of which the weight's gradient is a part
            grad = classes * width * head.weight.itemsize * head.weight.requires_grad
            budget = int(HARDWARE[head.hidden.device].largest_fp8_peak * (budget + grad)) - grad
        options: dict[str, Any] = {"memory_budget": budget, "precision": self.precision, "split": split}
        options["may_keep"] = self._budget is not None  # TRL holds none of its own while a reference model runs
        trains = torch.is_grad_enabled() and (head.hidden.requires_grad or head.weight.requires_grad)
        options["log"] = self.walks[statistics, trains] = WalkLog()
        return Query(statistics, torch.float32, scalings, operand_dtype=_operand_dtype(head), **options)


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
