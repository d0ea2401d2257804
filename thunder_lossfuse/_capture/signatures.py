"""torch's signatures, translated to operators.

Thunder's own symbols refuse some of these signatures and misread others, so the calls are caught before they
become symbols. Arguments arrive here after eager has accepted them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_lossfuse import _internals, _torch_internals
from thunder_lossfuse._core.options import ClassOptions, DivergenceOptions, SoftmaxOptions
from thunder_lossfuse._core.tensors import cast, torch_dtype
from thunder_lossfuse._environment import is_gpu
from thunder_lossfuse._rules import cross_entropy, kl_div, softmax


@dataclass(frozen=True)
class Call:
    """Two ways to trace one call: with an operator, given the result's dtype, or with Thunder's symbol."""

    ours: Callable[[torch.dtype], TensorProxy]
    stock: Callable[[], TensorProxy]


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is not None or reduce is not None:
        return _torch_internals.legacy_reduction(size_average, reduce)
    return "mean" if reduction == "elementwise_mean" else reduction


def _class_loss(
    operator: Callable[..., TensorProxy],
    input: TensorProxy,
    target: TensorProxy,
    weight: TensorProxy | None,
    *settings: Any,
) -> Callable[[torch.dtype], TensorProxy]:
    def trace(dtype: torch.dtype) -> TensorProxy:
        # An unbatched input accepts a label of shape (1,).
        is_boxed = operator is not cross_entropy.soft_cross_entropy and input.ndim == target.ndim
        labels = ltorch.reshape(target, ()) if is_boxed else target
        # Some ranks of input accept class weights of any shape.
        flat_weight = weight if weight is None or weight.ndim == 1 else ltorch.reshape(weight, (-1,))
        options = ClassOptions(min(1, input.ndim - 1), dtype, *settings)
        loss = operator(input, labels, flat_weight, options)
        # On a GPU, eager's mean of one ignored label is 0 unless it is smoothed. Any other mean of none is NaN.
        if is_gpu(input.device) and not labels.ndim and options.reduction == "mean" and not options.smoothing:
            return ltorch.where(ltorch.eq(cast(labels, torch.int64), options.ignore_index), 0.0, loss)
        return loss

    return trace


def _cross_entropy(
    input: TensorProxy,
    target: TensorProxy,
    weight: TensorProxy | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Call:
    reduction = _reduction(size_average, reduce, reduction)
    smoothing = float(label_smoothing) if float(label_smoothing) > 0 else 0.0
    operator = cross_entropy.soft_cross_entropy if dtypes.is_float_dtype(target.dtype) else cross_entropy.cross_entropy
    return Call(
        _class_loss(operator, input, target, weight, reduction, int(ignore_index), smoothing),
        lambda: ltorch.cross_entropy(input, target, weight, None, ignore_index, None, reduction, smoothing),
    )


def _nll_loss(
    input: TensorProxy,
    target: TensorProxy,
    weight: TensorProxy | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Call:
    reduction = _reduction(size_average, reduce, reduction)
    return Call(
        _class_loss(cross_entropy.nll_loss, input, target, weight, reduction, int(ignore_index), 0.0),
        lambda: ltorch.nll_loss(input, target, weight, ignore_index, reduction),
    )


def _kl_div(
    input: TensorProxy,
    target: TensorProxy,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Call:
    chosen = _reduction(size_average, reduce, reduction)

    def ours(dtype: torch.dtype) -> TensorProxy:
        result = kl_div.kl_div(input, target, DivergenceOptions(dtype, chosen, bool(log_target)))
        # Eager divides by the batch size even when the legacy arguments chose the reduction.
        return result / input.shape[0] if reduction == "batchmean" != chosen and input.ndim else result

    stock = _internals.torch_to_thunder[F.kl_div]
    return Call(ours, lambda: stock(input, target, size_average, reduce, reduction, log_target))


def _kl_div_by_code(input: TensorProxy, target: TensorProxy, reduction: int = 0, *, log_target: bool = False) -> Call:
    return _kl_div(input, target, reduction={1: "mean", 2: "sum"}.get(reduction, "none"), log_target=log_target)


def _dims(input: TensorProxy, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(int(dim) % input.ndim for dim in dims)) if input.ndim else ()


def _normalizer(
    operator: Callable[..., TensorProxy], stock: Callable[..., TensorProxy]
) -> tuple[Callable[..., Call], Callable[..., Call]]:
    """The `torch` and the `torch.nn.functional` signature of softmax or log_softmax."""

    def plain(input: TensorProxy, dim: int, dtype: torch.dtype | None = None) -> Call:
        def ours(result: torch.dtype) -> TensorProxy:
            scores = input if torch_dtype(input) == result else ltorch.to(input, result)
            return operator(scores, SoftmaxOptions(_dims(input, [dim]), result))

        return Call(ours, lambda: stock(input, dim, dtype=dtype))

    def functional(
        input: TensorProxy, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
    ) -> Call:
        implicit = 0 if input.ndim in (0, 1, 3) else 1
        return plain(input, implicit if dim is None else dim, dtype)

    return plain, functional


def _logsumexp(input: TensorProxy, dim: int | Sequence[int], keepdim: bool = False) -> Call:
    def ours(dtype: torch.dtype) -> TensorProxy:
        dims = _dims(input, (dim or range(input.ndim)) if isinstance(dim, Sequence) else [dim])
        result = softmax.logsumexp(input, SoftmaxOptions(dims, dtype))
        for kept in dims if keepdim else ():
            result = ltorch.unsqueeze(result, kept)
        return result

    return Call(ours, lambda: ltorch.logsumexp(input, dim, keepdim))


@dataclass(frozen=True)
class Function:
    """A torch function that is caught."""

    loss: str
    eager: Callable[..., torch.Tensor]
    parse: Callable[..., Call]


_softmax, _functional_softmax = _normalizer(softmax.softmax, _internals.stock_softmax)
_log_softmax, _functional_log_softmax = _normalizer(softmax.log_softmax, ltorch.log_softmax)

FUNCTIONS: dict[Callable[..., Any], Function] = {
    function.eager: function
    for function in (
        Function("cross_entropy", F.cross_entropy, _cross_entropy),
        Function("nll_loss", F.nll_loss, _nll_loss),
        Function("kl_div", F.kl_div, _kl_div),
        Function("kl_div", torch.kl_div, _kl_div_by_code),
        Function("softmax", F.softmax, _functional_softmax),
        Function("log_softmax", F.log_softmax, _functional_log_softmax),
        *(Function("softmax", owner.softmax, _softmax) for owner in (torch, torch.special, torch.Tensor)),
        *(Function("log_softmax", owner.log_softmax, _log_softmax) for owner in (torch, torch.special, torch.Tensor)),
        *(Function("logsumexp", owner.logsumexp, _logsumexp) for owner in (torch, torch.special, torch.Tensor)),
    )
}
# A method of a traced tensor resolves straight to Thunder's symbol.
FUNCTIONS[_internals.stock_softmax] = FUNCTIONS[torch.softmax]
FUNCTIONS[ltorch.log_softmax] = FUNCTIONS[torch.log_softmax]
FUNCTIONS[ltorch.logsumexp] = FUNCTIONS[torch.logsumexp]

# From each function of `thunder_lossfuse.functional` to its twin in torch. `own_functions` fills both tables.
TWINS: dict[Callable[..., Any], Callable[..., Any]] = {}
# For one of another signature: traces what comes before the twin, and returns the twin's keyword arguments.
# Among them, `finish` may trace what comes after it.
TRANSLATIONS: dict[Callable[..., Any], Callable[..., dict[str, Any]]] = {}

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}


def parse(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    named = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items() if name != "out"}
    return function.parse(*args, **named)
