"""What the losses that torch lacks are made of. Thunder traces the same definitions that eager falls back to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F

from thunder_lossfuse._core.tasks import Tensor, compute_dtype
from thunder_lossfuse._core.tensors import cast, torch_dtype


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def linear_in(dtype: torch.dtype, *operands: Tensor) -> Tensor:
    return functions().linear(*(cast(each, dtype) for each in operands))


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


def head_logits(
    operands: Sequence[Tensor],
    dtype: torch.dtype,
    wide: torch.dtype,
    scale: float,
    softcap: float | None = None,
    row_scale: Tensor | None = None,
    widens_logits: bool = False,
) -> Tensor:
    """The linear layer multiplies in `dtype`, and its logits are scaled and capped in `wide`."""
    linear = functions().wide_linear if widens_logits else linear_in
    layer, adapter = ([each for each in part if each is not None] for part in (operands[:3], operands[3:]))
    logits = linear(dtype, *layer)
    logits = cast(logits + linear(dtype, *adapter) if adapter else logits, wide)
    logits = logits if scale == 1 else logits * scale
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    return logits if row_scale is None else logits * row_scale.unsqueeze(-1)


def classes_second(logits: Tensor) -> Tensor:
    return logits.permute(0, -1, *range(1, logits.ndim - 1)) if logits.ndim > 2 else logits


def like_logits(operand: Tensor | None, logits: Tensor) -> Tensor:
    """Casts a target or class weights to the logits' dtype, unless they are integers."""
    is_float = operand is not None and torch_dtype(operand).is_floating_point
    return cast(operand, logits.dtype) if is_float else operand
