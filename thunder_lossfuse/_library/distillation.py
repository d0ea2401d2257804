"""The KL divergence of a student's linear layer from a teacher's, in chunks."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._core.heads import projections, readout_task
from thunder_lossfuse._core.options import ReadoutOptions
from thunder_lossfuse._library import chunked
from thunder_lossfuse._library.definitions import over_tokens
from thunder_lossfuse._tasks import FIRST_VIEW, OTHER_VIEW, Reader, Readout, Scaling, compute_dtype


class _Arguments(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    mask: Tensor | None
    temperature: float
    reverse: bool
    reduction: str
    operand_dtype: torch.dtype
    teacher_dtype: torch.dtype
    budget: int | None
    uses_kernels: bool

    def dtype(self) -> torch.dtype:
        return compute_dtype(torch.promote_types(self.operand_dtype, self.teacher_dtype))


_PARAMETERS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor teacher_hidden, Tensor teacher_weight, Tensor? teacher_bias, "
    "Tensor? mask, float temperature, bool reverse, str reduction, ScalarType operand_dtype, ScalarType teacher_dtype, "
    "int? budget, bool uses_kernels"
)


def with_whole_logits(*arguments: Any) -> Tensor:
    """The definition, in torch's operations."""
    args = _Arguments(*arguments)
    log_q, log_p = (
        (
            F.linear(*(each.to(dtype) for each in head if each is not None)).to(args.dtype()) / args.temperature
        ).log_softmax(-1)
        for head, dtype in ((args[:3], args.operand_dtype), (args[3:6], args.teacher_dtype))
    )
    log_q, log_p = (log_p, log_q) if args.reverse else (log_q, log_p)
    return over_tokens(F.kl_div(log_q, log_p, reduction="none", log_target=True), args.mask, args.reduction)


def _task(*arguments: Any) -> Readout:
    args = _Arguments(*arguments)
    views = (FIRST_VIEW, OTHER_VIEW) if args.reverse else (OTHER_VIEW, FIRST_VIEW)
    reader = Reader("divergence", *views, weight=0, trains_view=args.reverse, trains_partner=not args.reverse)
    scaling, dtypes = Scaling(1 / args.temperature), (args.operand_dtype, args.teacher_dtype)
    options = ReadoutOptions((reader,), args.dtype(), scaling, None, scaling, dtypes, args.budget)
    rows, live = args.hidden.shape[:-1], None if args.mask is None else args.mask != 0
    weights: tuple[Tensor, ...] = ()
    if args.reduction != "none":
        ones = args.hidden.new_ones(rows, dtype=options.dtype)
        weights = (ones if args.reduction == "sum" else ones / (math.prod(rows) if live is None else live.sum()),)
    return readout_task(*projections(args[:3], args[3:6], options, args.uses_kernels), (), weights, live, None, options)


in_chunks = chunked.define("linear_kl_div", _PARAMETERS, chunked.Loss(_task, with_whole_logits, tensors=7))
