"""The divergences between a student's and a teacher's linear layer, in chunks."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.losses import readout_task, student_and_teacher
from thunder_lossfuse._core.options import ReadoutOptions
from thunder_lossfuse._core.tasks import NO_ROW_SCALES, STUDENT, TEACHER, Readout, Scaling, Statistic, compute_dtype
from thunder_lossfuse._core.tensors import cast, torch_dtype
from thunder_lossfuse._ops import arguments, eligibility
from thunder_lossfuse._ops.definitions import functions, head_logits
from thunder_lossfuse._ops.readouts import READOUT_PARAMETERS, HeadReadout, packed, with_tangents


class Arguments(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    adapter_hidden: Tensor | None
    adapter_weight: Tensor | None
    row_scale: Tensor | None
    earlier: Tensor | None
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    mask: Tensor | None
    scale: float
    beta: float  # the teacher's share of the mixture; 0 and 1 stand for the two KL divergences
    reduction: str
    learns_scale: bool
    operand_dtype: torch.dtype
    teacher_dtype: torch.dtype
    budget: int | None
    uses_kernels: bool

    def dtype(self) -> torch.dtype:
        return compute_dtype(torch.promote_types(self.operand_dtype, self.teacher_dtype))


_PARAMETERS = (
    f"{READOUT_PARAMETERS}, Tensor teacher_hidden, Tensor teacher_weight, Tensor? teacher_bias, Tensor? mask, "
    "float scale, float beta, str reduction, bool learns_scale, ScalarType operand_dtype, ScalarType teacher_dtype, "
    "int? budget, bool uses_kernels"
)


class Terms(NamedTuple):
    """A divergence as a weighted sum of statistics."""

    statistics: tuple[Statistic, ...]
    shares: tuple[float, ...]
    constants: tuple[float, ...] = ()


def terms_for(beta: float) -> Terms:
    if beta == 0:
        return Terms((Statistic("divergence", TEACHER, STUDENT, weight=0, trains_p=False),), (1.0,))
    if beta == 1:
        return Terms((Statistic("divergence", STUDENT, TEACHER, weight=0, trains_q=False),), (1.0,))
    of_teacher = Statistic("mixture", TEACHER, STUDENT, weight=0, trains_p=False, trains_q=False, mixture=(0, 1))
    of_student = Statistic("mixture", STUDENT, TEACHER, weight=1, trains_q=False, mixture=(1, 0), trains_mixture=False)
    return Terms((of_teacher, of_student), (beta, 1 - beta), (math.log(beta), math.log1p(-beta)))


def _terms_in_torch(args: Arguments) -> list[Tensor]:
    heads = (args[:5], args.operand_dtype), (args[7:10], args.teacher_dtype)
    settings = args.dtype(), args.scale, None, args.row_scale
    logits = [head_logits(head, dtype, *settings, widens_logits=True) for head, dtype in heads]
    student, teacher = (functions().log_softmax(each, -1) for each in logits)
    pairs = [(student, teacher) if args.beta == 0 else (teacher, student)]
    if weights := terms_for(args.beta).constants:
        mixture = functions().logaddexp(teacher + weights[0], student + weights[1])
        pairs = [(mixture, teacher), (mixture, student)]
    return [functions().kl_div(*pair, reduction="none", log_target=True).sum(-1) for pair in pairs]


def _token_weights(args: Arguments) -> Any:
    """An integer mask counts each token at most once."""
    if args.mask is None:
        return None
    return cast(args.mask if torch_dtype(args.mask).is_floating_point else args.mask != 0, args.dtype())


def _reduced(terms: Any, args: Arguments) -> Tensor:
    shares, weights = terms_for(args.beta).shares, _token_weights(args)
    losses = terms[0] + 0.0 if len(shares) == 1 else terms[0] * shares[0] + terms[1] * shares[1]
    if weights is not None:
        losses = losses.masked_fill(weights == 0, 0.0) * weights  # a token that is skipped may hold NaN
    if args.reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if args.reduction == "sum" else losses


def _in_torch(args: Arguments) -> Tensor:
    return _reduced(_terms_in_torch(args), args)


def _operator_in_torch(*given: Any) -> Tensor:
    args = Arguments(*given)
    if args.reduction != "none":
        return _in_torch(args)
    return packed(_terms_in_torch(args), args.hidden.shape[:-1], args.dtype(), args.earlier)


def _task(*given: Any) -> Readout:
    args = Arguments(*given)
    (statistics, shares, numbers), dtype, rows = terms_for(args.beta), args.dtype(), args.hidden.shape[:-1]
    constants = tuple(args.hidden.new_full(rows, each, dtype=dtype) for each in numbers)
    row_scales: Any = NO_ROW_SCALES
    if args.row_scale is not None:
        row_scales, constants = (len(constants), None, len(constants)), (*constants, args.row_scale)
    scaling, dtypes = Scaling(args.scale), (args.operand_dtype, args.teacher_dtype)
    statistics = with_tangents(statistics) if args.learns_scale else statistics
    options = ReadoutOptions(
        statistics, dtype, scaling, None, scaling, dtypes, args.budget, row_scales, widens_logits=True
    )
    weights: tuple[Tensor, ...] = ()
    if args.reduction != "none":
        mask = _token_weights(args)
        each = args.hidden.new_ones(rows, dtype=dtype) if mask is None else mask
        each = each if args.reduction == "sum" else each / (math.prod(rows) if mask is None else mask.sum())
        weights = tuple(each if share == 1 else each * share for share in shares)
    heads = student_and_teacher(args[:5], args[7:10], options, args.uses_kernels)
    return readout_task(*heads, constants, (), weights, None if args.mask is None else args.mask != 0, None, options)


_operator = HeadReadout("linear_divergence", _PARAMETERS, _task, _operator_in_torch)


def _in_chunks(args: Arguments) -> Tensor:
    """A sum prepares its gradient, unless the temperature needs one too."""
    if args.reduction != "none" and not args.learns_scale:
        return _operator(*args)
    return _reduced(_operator(*args._replace(reduction="none")).unbind(-1), args)


def divergence(
    name: str,
    student: tuple[Any, ...],
    adapter: Any,
    teacher: tuple[Any, ...],
    mask: Tensor | None,
    temperature: float | Tensor,
    beta: float,
    reduction: str,
    budget: int | None,
) -> Tensor:
    """Checks the arguments of the function with this `name`. Each model gives its hidden states, weight and bias."""
    heads = [[*head[:2], *arguments.given(head[2])] for head in (student, teacher)]
    arguments.check_tensors(name, *heads[0], *heads[1], *arguments.given(mask))
    budget = arguments.checked_budget(budget)
    arguments.check_distillation(heads[0], heads[1], mask, reduction)
    low_rank, dtypes = arguments.adapter_operands(adapter, *student[:2]), [*map(arguments.operand_dtype, heads)]
    scale, row_scale = arguments.inverse_of(temperature, student[0], compute_dtype(torch.promote_types(*dtypes)))
    frozen = [None if each is None else each.detach() for each in (*teacher, mask)]
    settings: tuple[Any, ...] = (
        scale,
        beta,
        reduction,
        arguments.is_learned(row_scale),
        *dtypes,
        budget,
        eligibility.uses_kernels(student[0]),
    )
    tensors: tuple[Any, ...] = *student, *low_rank, row_scale, None, *frozen
    args = Arguments(*tensors, *settings)
    fits = eligibility.runs_in_chunks(*heads[0], *heads[1], *arguments.given(*low_rank, row_scale, mask))
    return (_in_chunks if fits else _in_torch)(args)
