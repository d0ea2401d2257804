"""What can be decided about a query before its rows are counted: whether it prepares its gradients, and where."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from thunder_lossfuse._core.query import (
    MOST_CLASSES_FOR_ARGMAX,
    NO_GRADS,
    STUDENT,
    Edits,
    Head,
    Query,
    Scaling,
    Statistic,
    are_linear,
)
from thunder_lossfuse._core.tensors import compute_dtype
from thunder_lossfuse._planner.hardware import LARGEST_CAP, LARGEST_CHUNK, MOST_SMOOTHING, TILE_CLASSES, Hardware
from thunder_lossfuse._planner.walk import round_up

OTHER_SMOOTHING = (
    f"8 bits need smoothing of at most {MOST_SMOOTHING} on a large head, without class weights, a cap or an adapter"
)
OTHER_STATISTICS = "8 bits serve only the gradient of one label's log-probability, with a number as its temperature"
_EDITED = "8 bits need logits with no entries replaced, and no edit after a cap"


class HeadShape(NamedTuple):
    """All that a plan needs to know of a head. Logits that are in memory have a hidden size of 0."""

    rows: int
    hidden_size: int
    vocab_size: int
    dtype: torch.dtype
    rank: int = 0  # of the adapter
    has_bias: bool = False
    is_contiguous: bool = True  # the hidden states
    weight_suits_gemm: bool = True  # a contiguous copy would be no faster
    # Whether tensor descriptors can read the weights, and the hidden states where they are not copied.
    weights_are_aligned: bool = True
    hidden_is_aligned: bool = True
    replaced: int = 0  # entries of each row

    @property
    def work(self) -> int:
        """A measure of a step's time on a GPU. The passes over a logit take as long as GEMMs of 256 features."""
        return self.rows * self.vocab_size * (self.hidden_size + 256)


def prepared_dtypes(query: Query) -> Head:
    """Returns the dtypes in which a forward pass would prepare the gradients."""
    wanted = query.grad_dtypes or NO_GRADS
    wide = Head(*[dtype and compute_dtype(dtype) for dtype in wanted])
    if not query.is_summed:
        factors = [(statistic.weight, statistic.slope, statistic.width) for statistic in query.trained]
        return Head(wide.hidden if query.loss or factors == [(0, None, None)] else None)
    # fp16 lacks the range for a gradient whose loss scale is still unknown. The small gradients are rounded once.
    return wide if query.operand_dtype is torch.float16 else wide._replace(hidden=wanted.hidden, weight=wanted.weight)


def preparing_query(query: Query, shape: HeadShape, hardware: Hardware) -> Query | None:
    """Returns the query with which the forward pass prepares the gradients, or None if they wait for grad_output.

    A sum has its gradients up to one factor while its logits exist. So has each row of a frozen head's.
    """
    wanted, dtypes, is_fp16 = query.grad_dtypes or NO_GRADS, prepared_dtypes(query), shape.dtype is torch.float16
    if not any(dtypes) or (not query.is_summed and any(wanted._replace(hidden=None))):
        return None
    if is_fp16 and not query.loss:  # its gradient has no bound from which to take a loss scale
        return None
    if query.is_summed and not is_fp16:
        return replace(query, grad_dtypes=dtypes)
    rows, hidden_size, vocab_size, _, rank, *_ = shape
    layer = rows * hidden_size, vocab_size * hidden_size, vocab_size, rows * rank, vocab_size * rank
    sizes = Head(*layer, vocab_size, 0, rows * shape.replaced)
    # A prepared gradient is scratch memory unless it becomes the final one in place.
    is_held = [dtype and not (query.is_summed and dtype.itemsize >= 4) for dtype in wanted]
    held = Head(*[size * dtype.itemsize if own else 0 for size, dtype, own in zip(sizes, dtypes, is_held, strict=True)])
    if query.memory_budget is None:
        fits = held.hidden <= hardware.chunk_rows * vocab_size * shape.dtype.itemsize
        return replace(query, grad_dtypes=dtypes) if fits else None
    left = query.memory_budget - sum(held)
    return replace(query, grad_dtypes=dtypes, memory_budget=left) if 2 * left >= query.memory_budget else None


@dataclass(frozen=True, eq=False)
class Plan:
    query: Query
    shape: HeadShape
    teacher: HeadShape | None
    hardware: Hardware
    has_kernels: bool
    is_small: bool  # its GEMMs take less time than a host sync, so its ignored rows are not counted
    prepares: bool = False
    preparing: "Plan | None" = None  # the plan with which the forward pass prepares the gradients

    @cached_property
    def has_epilogue(self) -> bool:
        """Whether the softmax inside the GEMM can give the values, and is the quicker.

        Neither the rows that count nor the gradients decide, so a reference model gets its policy's bits.
        """
        if not self.why_no_fp8:
            return True
        widest = self.hardware.widest_in_gemm  # but a pass over logits in fp32 is the slower at any width
        is_quicker = widest > 0 if self.query.edits else self.shape.hidden_size <= widest
        is_quicker = is_quicker and self.has_kernels and not self.is_small
        return is_quicker and not self._why_no_epilogue()

    @cached_property
    def why_no_fp8(self) -> str | None:
        """As far as the same facts decide it."""
        if not self.query.precision:
            return "it is not asked for"
        if self.hardware.fewest_in_fp8 is None or not self.has_kernels:
            return "8 bits need a GPU of compute capability 9.0"
        if self.shape.vocab_size >= MOST_CLASSES_FOR_ARGMAX:  # a pick's class is kept as a float too
            return f"8 bits need fewer than {MOST_CLASSES_FOR_ARGMAX} classes"
        if not are_linear(self.query.edits):
            return _EDITED
        return self._why_no_epilogue() or self.why_too_small_for_fp8(self.shape.rows)

    def why_too_small_for_fp8(self, rows: int) -> str | None:
        shape, hardware = self.shape, self.hardware
        if shape.hidden_size < hardware.narrowest_fp8:
            return f"8 bits are no quicker with fewer than {hardware.narrowest_fp8} features"
        is_little = rows * shape.vocab_size * shape.hidden_size < hardware.least_fp8_work
        if is_little or min(rows, shape.vocab_size) < (hardware.fewest_in_fp8 or 0):
            return "8 bits are no quicker for so few tokens or classes"
        return None

    def _why_no_epilogue(self) -> str | None:
        query, shape, scaling = self.query, self.shape, self.query.scalings[STUDENT]
        # fp16 lacks the range for the exponentials.
        if shape.dtype is not torch.bfloat16 or query.dtype is not torch.float32 or query.rounding:
            return "8 bits need operands in bf16, and logits that are not cast to a narrower dtype"
        if abs(scaling.cap or 0) > LARGEST_CAP:
            return f"8 bits need a cap of at most {LARGEST_CAP:g}"
        is_edited = not are_linear(query.edits)
        if is_edited and not _has_edits_in_epilogue(query):
            return _EDITED
        if query.loss:  # under a cap, a smoothed target is not linear in the operands
            is_linear = scaling.cap is None and not (shape.rank or is_edited)
            is_linear = is_linear and query.loss.smoothing <= MOST_SMOOTHING
            is_large = shape.rows * shape.vocab_size >= self.hardware.fewest_smoothed_in_gemm
            return None if not query.loss.smoothing or (is_linear and is_large) else OTHER_SMOOTHING
        labels = {statistic.label for statistic in query.statistics} - {None}
        is_plain = labels == {0} and query.row_scales[STUDENT] is None and not query.needs_row_max
        return None if is_plain and all(_is_in_epilogue(own, scaling) for own in query.statistics) else OTHER_STATISTICS

    @cached_property
    def has_grad_in_gemm(self) -> bool:
        trained = [(statistic.name, statistic.slope) for statistic in self.query.trained]
        return self.query.loss is not None or trained in ([], [("log_prob", None)])


def _has_edits_in_epilogue(query: Query) -> bool:
    """It has one cap, takes the argmax before that, and gives neither an offset nor replacements a gradient."""
    edits, scaling = query.edits or Edits(), query.scalings[STUDENT]
    if edits.tanh_scale and (scaling.cap or abs(scaling.scale) > LARGEST_CAP or (query.grad_dtypes or NO_GRADS).offset):
        return False
    return (not edits.replaces or edits.filler is not None) and all(own.name != "argmax" for own in query.statistics)


def _is_in_epilogue(statistic: Statistic, scaling: Scaling) -> bool:
    """Of the statistics that compare two softmaxes, the epilogue has only the entropy."""
    if statistic.p != STUDENT or statistic.width or statistic.q not in (None, STUDENT):
        return False
    if statistic.name == "argmax":  # of the logits before their scaling
        return min(scaling.scale, scaling.cap or 1) > 0
    return statistic.q is None or statistic.name == "cross_entropy"


def _for_classes_of(shape: HeadShape, hardware: Hardware) -> Hardware:
    """A chunk of very many classes has fewer rows, as long as the weight's gradient stays small beside it."""
    fitting = round_up(LARGEST_CHUNK // max(shape.vocab_size, 1) + 1) - TILE_CLASSES
    rows = max(fitting, 2 * shape.hidden_size, hardware.fewest_chunk_rows, TILE_CLASSES)
    return hardware._replace(chunk_rows=rows) if rows < hardware.chunk_rows else hardware


@lru_cache(1024)
def make_plan(query: Query, shape: HeadShape, teacher: HeadShape | None, hardware: Hardware) -> Plan:
    has_kernels = hardware.has_kernels or query.forces_kernels
    is_small = has_kernels and shape.work < hardware.least_work_for_sync
    plan = Plan(query, shape, teacher, _for_classes_of(shape, hardware), has_kernels, is_small)
    preparing = preparing_query(query, shape, hardware)
    return replace(plan, preparing=replace(plan, query=preparing, prepares=True) if preparing else None)
