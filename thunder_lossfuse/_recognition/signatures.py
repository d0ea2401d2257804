"""From each of torch's ways to call a loss to one of seven losses and its options. Eager has accepted the arguments.

The losses are cross_entropy, soft_cross_entropy, nll_loss, kl_div, softmax, log_softmax and logsumexp. Each takes its
tensors and then its options.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from thunder_lossfuse._core.tasks import ClassOptions, DivergenceOptions, SoftmaxOptions
from thunder_lossfuse._core.tensors import Tensor, cast, torch_dtype
from thunder_lossfuse._platform import torch_internals

Apply = Callable[..., Tensor]  # a front end's way to run a loss: apply(name, *tensors, options)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}


@dataclass(frozen=True)
class Call:
    fused: Callable[[Apply, torch.dtype], Tensor]  # given the result's dtype
    plain: partial[Tensor]  # the same call of torch, in the simplest spelling


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is not None or reduce is not None:
        return torch_internals.legacy_reduction(size_average, reduce)
    return "mean" if reduction == "elementwise_mean" else reduction


def _cross_entropy(
    function: Callable[..., torch.Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Call:
    """`nll_loss` has the same parameters but for the last."""
    name = "soft_cross_entropy" if torch_dtype(target).is_floating_point else function.__name__
    reduction = _reduction(size_average, reduce, reduction)
    smoothing = float(label_smoothing) if float(label_smoothing) > 0 else 0.0

    def fused(apply: Apply, dtype: torch.dtype) -> Tensor:
        # An unbatched input accepts a label of shape (1,), and some ranks of input accept class weights of any shape.
        labels = target.reshape(()) if name != "soft_cross_entropy" and input.ndim == target.ndim else target
        flat_weight = weight if weight is None or weight.ndim == 1 else weight.reshape((-1,))
        options = ClassOptions(min(1, input.ndim - 1), dtype, reduction, int(ignore_index), smoothing)
        loss = apply(name, input, labels, flat_weight, options)
        # On a GPU, eager's mean of one ignored label is 0 unless it is smoothed. Any other mean of none is NaN.
        if labels.device.type == "cuda" and not labels.ndim and reduction == "mean" and not smoothing:
            return loss.masked_fill(cast(labels, torch.int64) == options.ignore_index, 0.0)
        return loss

    plain = partial(function, input, target, weight, ignore_index=ignore_index, reduction=reduction)
    return Call(fused, partial(plain, label_smoothing=smoothing) if smoothing else plain)


def _kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Call:
    chosen = _reduction(size_average, reduce, reduction)

    def fused(apply: Apply, dtype: torch.dtype) -> Tensor:
        result = apply("kl_div", input, target, DivergenceOptions(dtype, chosen, bool(log_target)))
        # Eager divides by the batch size even when the legacy arguments chose the reduction.
        return result / input.shape[0] if reduction == "batchmean" != chosen and input.ndim else result

    return Call(fused, partial(F.kl_div, input, target, size_average, reduce, reduction, log_target))


def _kl_div_by_code(input: Tensor, target: Tensor, reduction: int = 0, *, log_target: bool = False) -> Call:
    return _kl_div(input, target, reduction={1: "mean", 2: "sum"}.get(reduction, "none"), log_target=log_target)


def _dims(input: Tensor, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(int(dim) % input.ndim for dim in dims)) if input.ndim else ()


def _softmax(name: str, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Call:
    def fused(apply: Apply, result: torch.dtype) -> Tensor:
        logits = input if torch_dtype(input) == result else input.to(result)
        return apply(name, logits, SoftmaxOptions(_dims(input, [dim]), result))

    return Call(fused, partial(getattr(torch, name), input, dim, dtype=dtype))


def _functional_softmax(
    name: str, input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Call:
    implicit = 0 if input.ndim in (0, 1, 3) else 1
    return _softmax(name, input, implicit if dim is None else dim, dtype)


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Call:
    def fused(apply: Apply, dtype: torch.dtype) -> Tensor:
        dims = _dims(input, (dim or range(input.ndim)) if isinstance(dim, Sequence) else [dim])
        result = apply("logsumexp", input, SoftmaxOptions(dims, dtype))
        for kept in dims if keepdim else ():
            result = result.unsqueeze(kept)
        return result

    return Call(fused, partial(torch.logsumexp, input, dim, keepdim))


@dataclass(frozen=True)
class Function:
    """One of torch's functions or methods."""

    loss: str
    eager: Callable[..., torch.Tensor]
    signature: Callable[..., Call]

    def parse(self, args: Sequence[object], kwargs: dict[str, Any]) -> Call:
        named = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items() if name != "out"}
        return self.signature(*args, **named)


_OWNERS, _SOFTMAXES = (torch, torch.special, torch.Tensor), ("softmax", "log_softmax")
FUNCTIONS: dict[Callable[..., Any], Function] = {
    function.eager: function
    for function in (
        Function("cross_entropy", F.cross_entropy, partial(_cross_entropy, F.cross_entropy)),
        Function("nll_loss", F.nll_loss, partial(_cross_entropy, F.nll_loss)),
        Function("kl_div", F.kl_div, _kl_div),
        Function("kl_div", torch.kl_div, _kl_div_by_code),
        *(Function(name, getattr(F, name), partial(_functional_softmax, name)) for name in _SOFTMAXES),
        *(Function(name, getattr(owner, name), partial(_softmax, name)) for name in _SOFTMAXES for owner in _OWNERS),
        *(Function("logsumexp", owner.logsumexp, _logsumexp) for owner in _OWNERS),
    )
}
