"""What the losses that torch lacks are made of. Thunder traces the same definitions that eager falls back to."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.tensors import Tensor, cast, compute_dtype, torch_dtype


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def linear_in(dtype: torch.dtype, *operands: Tensor) -> Tensor:
    return functions().linear(*(cast(operand, dtype) for operand in operands))


def _wide_linear(dtype: torch.dtype, input: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    with torch.autocast(input.device.type, enabled=False) if _autocast_dtype(input.device.type) else nullcontext():
        return unrounded_linear(dtype, input, weight, *bias)


def unrounded_linear(dtype: torch.dtype, input: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """Rounds the factors to `dtype`, and nothing else."""
    return linear_in(compute_dtype(dtype), cast(input, dtype), cast(weight, dtype), *bias)


class Functions(NamedTuple):
    """All that the definitions use beside tensor methods."""

    tensor_type: type
    autocast_dtype: Callable[[str], torch.dtype | None]
    linear: Callable[..., Tensor]
    wide_linear: Callable[..., Tensor]  # takes the dtype of the factors first, and gives logits of at least fp32
    log_softmax: Callable[..., Tensor]
    cross_entropy: Callable[..., Tensor]
    kl_div: Callable[..., Tensor]
    logsumexp: Callable[..., Tensor]
    logaddexp: Callable[..., Tensor]


_IN_TORCH = Functions(
    torch.Tensor,
    _autocast_dtype,
    F.linear,
    _wide_linear,
    F.log_softmax,
    F.cross_entropy,
    F.kl_div,
    torch.logsumexp,
    torch.logaddexp,
)
_current = ContextVar("functions", default=_IN_TORCH)
functions = _current.get


@contextmanager
def computed_with(traced: Functions) -> Iterator[None]:
    token = _current.set(traced)
    try:
        yield
    finally:
        _current.reset(token)


class Inputs(NamedTuple):
    """The tensors of a loss that starts from hidden states."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor = None
    adapter_hidden: Tensor = None
    adapter_weight: Tensor = None
    row_scale: Tensor = None  # for each token, the inverse of its temperature
    teacher_hidden: Tensor = None
    teacher_weight: Tensor = None
    teacher_bias: Tensor = None
    labels: Tensor = None
    class_weights: Tensor = None
    mask: Tensor = None  # the tokens where it is 0 are skipped

    @property
    def student(self) -> Head:
        return Head(self.hidden, self.weight, self.bias, self.adapter_hidden, self.adapter_weight)

    @property
    def teacher(self) -> Head:
        return Head(self.teacher_hidden, self.teacher_weight, self.teacher_bias)


class Settings(NamedTuple):
    outputs: str  # "loss", "divergence", or names of statistics with spaces between them
    operand_dtype: torch.dtype
    memory_budget: int | None
    scale: float
    softcap: float | None = None
    reduction: str = "none"
    ignore_index: int = -100
    smoothing: float = 0.0
    top_k: int = 0
    teacher_dtype: torch.dtype | None = None
    beta: float = 0.0  # the teacher's share of the mixture; 0 and 1 stand for the two KL divergences
    learns_scale: bool = False
    split: str | None = None  # a `Split` as text
    permits_fp8: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(torch.promote_types(self.operand_dtype, self.teacher_dtype or self.operand_dtype))


def _logits(head: Head, dtype: torch.dtype, inputs: Inputs, settings: Settings) -> Tensor:
    """The linear layer multiplies in `dtype`. Beside a teacher, it does not round its result to that."""
    linear, cap = functions().wide_linear if settings.teacher_dtype else linear_in, settings.softcap
    logits = linear(dtype, head.hidden, head.weight, *(() if head.bias is None else (head.bias,)))
    if head.adapter_weight is not None:
        logits = logits + linear(dtype, head.adapter_hidden, head.adapter_weight)
    logits = cast(logits, settings.dtype) if settings.scale == 1 else cast(logits, settings.dtype) * settings.scale
    logits = logits if cap is None else (logits / cap).tanh() * cap
    return logits if inputs.row_scale is None else logits * inputs.row_scale.unsqueeze(-1)


def cross_entropy(inputs: Inputs, settings: Settings) -> Tensor:
    logits = classes_second(_logits(inputs.student, settings.operand_dtype, inputs, settings))
    options = None, settings.ignore_index, None, settings.reduction, settings.smoothing
    return functions().cross_entropy(logits, inputs.labels, like_logits(inputs.class_weights, logits), *options)


def divergences(inputs: Inputs, settings: Settings) -> list[Tensor]:
    """Returns each token's KL divergence, or the two halves of its Jensen-Shannon divergence."""
    heads, beta = ((inputs.student, settings.operand_dtype), (inputs.teacher, settings.teacher_dtype)), settings.beta
    logits = [_logits(head, dtype or settings.dtype, inputs, settings) for head, dtype in heads]
    student, teacher = (functions().log_softmax(own, -1) for own in logits)
    pairs = [(student, teacher) if beta == 0 else (teacher, student)]
    if 0 < beta < 1:
        mixture = functions().logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
        pairs = [(mixture, teacher), (mixture, student)]
    return [functions().kl_div(*pair, reduction="none", log_target=True).sum(-1) for pair in pairs]


def token_weights(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """An integer mask counts each token at most once."""
    return cast(mask if torch_dtype(mask).is_floating_point else mask != 0, dtype)


def reduced(terms: Sequence[Tensor], mask: Tensor | None, settings: Settings) -> Tensor:
    losses = terms[0] + 0.0 if len(terms) == 1 else terms[0] * settings.beta + terms[1] * (1 - settings.beta)
    if (weights := None if mask is None else token_weights(mask, settings.dtype)) is not None:
        losses = losses.masked_fill(weights == 0, 0.0) * weights  # a token that is skipped may hold NaN
    if settings.reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if settings.reduction == "sum" else losses


def statistics(inputs: Inputs, settings: Settings) -> list[Tensor]:
    logits, labels, found = _logits(inputs.student, settings.operand_dtype, inputs, settings), inputs.labels, []
    log_p = functions().log_softmax(logits, -1)
    if labels is not None:
        is_one = labels.ndim < log_p.ndim
        found.append(log_p.gather(-1, labels.unsqueeze(-1)).squeeze(-1) if is_one else log_p.gather(-1, labels))
    if "entropy" in settings.outputs:
        found.append(-(log_p.exp() * log_p).sum(-1))
    if "logsumexp" in settings.outputs:
        found.append(functions().logsumexp(logits, -1))
    if "log_prob_sum" in settings.outputs:
        found.append(log_p.sum(-1))
    found += log_p.topk(settings.top_k, -1) if settings.top_k else ()
    if inputs.mask is None:
        return found
    is_skipped = ~inputs.mask
    return [own.masked_fill(is_skipped.unsqueeze(-1) if own.ndim == log_p.ndim else is_skipped, 0) for own in found]


def classes_second(logits: Tensor) -> Tensor:
    return logits.permute(0, -1, *range(1, logits.ndim - 1)) if logits.ndim > 2 else logits


def like_logits(operand: Tensor | None, logits: Tensor) -> Tensor:
    """Casts a target or class weights to the logits' dtype, unless they are integers."""
    is_float = operand is not None and torch_dtype(operand).is_floating_point
    return cast(operand, logits.dtype) if is_float else operand
