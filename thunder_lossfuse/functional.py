"""The losses on the Triton kernels, for eager code, `torch.compile` and Thunder.

The kernels take a call only if it is plainly valid. Any other call goes to torch's own function, which computes it or
raises. So does any on the CPU, unless it starts from hidden states or from a shard of the classes.
"""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core import tensors
from thunder_lossfuse._core.tensors import FLOATS, compute_dtype, torch_dtype
from thunder_lossfuse._deferred.linear import deferred_linear
from thunder_lossfuse._ops import checks, definitions, from_hidden, from_logits, head_calls, sharded, sharded_logits
from thunder_lossfuse._ops.checks import REDUCTIONS, cast_dtype
from thunder_lossfuse._ops.definitions import Inputs, classes_second
from thunder_lossfuse._platform import torch_internals

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "TokenStatistics",
    "cross_entropy",
    "deferred_linear",
    "kl_div",
    "linear_cross_entropy",
    "linear_js_div",
    "linear_kl_div",
    "linear_log_probs",
    "linear_statistics",
    "log_probs",
    "log_softmax",
    "softmax",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _in_graph(function: _Function) -> _Function:
    """Makes it one node for Dynamo, which thunderfx can hand to Thunder."""
    return torch.compiler.allow_in_graph(function)


def _in_graph_unless_sharded(function: _Function) -> _Function:
    in_graph = _in_graph(function)
    outside_graph = torch.compiler.disable(function, reason="the ranks compare their arguments")

    @wraps(function)
    def call(*args: Any, process_group: Any = None, **kwargs: Any) -> Any:
        if process_group is not None or sharded.has_dtensor((*args, *kwargs.values())):
            return outside_graph(*args, process_group=process_group, **kwargs)
        return in_graph(*args, **kwargs)

    return cast(_Function, call)


_statistics = _in_graph_unless_sharded(head_calls.linear_statistics)


@_in_graph_unless_sharded
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. On a GPU, a label out of range gives a NaN loss.

    Args:
        input: logits, or a DTensor of them that is sharded over the classes.
        process_group: its ranks hold consecutive shards of the classes, and the same labels and class weights.
    """
    ignore_index, label_smoothing = checks.constants(ignore_index, label_smoothing)
    ordinary = size_average is None and reduce is None and checks.are_ordinary(ignore_index, reduction, label_smoothing)
    settings = ignore_index, reduction, label_smoothing
    if process_group is not None or (ordinary and sharded_logits.splits_classes(input, target, weight)):
        if not ordinary:
            raise ValueError(f"with a process_group, ignore_index, reduction and label_smoothing cannot be {settings}")
        return sharded_logits.cross_entropy(input, target, weight, *settings, process_group)
    if ordinary and (dtype := checks.cross_entropy_dtype(input, target, weight, ignore_index)):
        return from_logits.cross_entropy(input, target, weight, *settings[:2], float(label_smoothing), dtype, 1.0)
    return F.cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)


@_in_graph_unless_sharded
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    adapter: tuple[Tensor, Tensor] | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    grad_precision: Literal["fp8"] | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """The cross-entropy of `F.linear(input, linear_weight, linear_bias)`, in chunks. The result is at least fp32.

    Args:
        input: hidden states of shape (..., H).
        linear_weight: of shape (V, H). It may be a DTensor that is sharded over V, here and in all functions below.
        target: int64 labels of shape (...).
        adapter: adds `F.linear(*adapter)` to the logits, as LoRA does. Its shapes are (..., R) and (V, R).
        weight: class weights, of shape (V,).
        ignore_index: None stands for -100, as in torch's function of this name.
        scale: multiplies the logits.
        softcap: then makes them `softcap * tanh(logits / softcap)`.
        memory_budget: bytes of scratch memory. Less is slower; None takes what full speed needs.
        grad_precision: "fp8" lets the gradients' GEMMs take the softmax's tail in 8 bits, where that is quicker.
        process_group: its ranks hold consecutive shards of the weights and the bias, and all else alike.
    """
    inputs = Inputs(
        *checks.head_of(input, linear_weight, linear_bias, adapter).layer, labels=target, class_weights=weight
    )
    options = ignore_index, reduction, grad_precision, label_smoothing, scale, softcap, memory_budget
    settings, suits_head = head_calls.cross_entropy_settings(inputs, *options)
    if suits_head and process_group is None and not torch_internals.derivatives_are_transformed():
        return from_hidden.operator(*inputs, *settings)
    if process_group is not None or sharded.split_of(linear_weight, 0):
        return head_calls.split_cross_entropy(inputs, settings, process_group)
    return definitions.cross_entropy(inputs, settings)


@_in_graph
def log_probs(input: Tensor, target: Tensor, *, temperature: float | Tensor = 1.0, ignore_index: int = -100) -> Tensor:
    """`log_softmax(input / temperature, -1)` at each label, and 0 at `ignore_index`. The result is at least fp32.

    Args:
        input: logits of shape (..., V).
        target: int64 labels of shape (...).
        temperature: a number; or a tensor, which is a scalar or has the shape (...) or (..., 1), with 1 for any size.
    """
    checks.check_tensors("log_probs", input, target)
    ignore_index, dtype = checks.ignored_label(ignore_index), torch_dtype(input)
    dtype = compute_dtype(dtype) if dtype.is_floating_point else dtype
    scale, row_scale = checks.inverse_of(temperature, input, dtype)
    checks.check_label_dtype(target)
    logits = classes_second(input if row_scale is None else tensors.cast(input, dtype) * row_scale.unsqueeze(-1))
    args = logits, target, None, ignore_index, "none", 0.0, dtype, scale
    if type(ignore_index) is int and checks.cross_entropy_dtype(logits, target, None, ignore_index):
        return 0.0 - from_logits.cross_entropy(*args)
    return 0.0 - from_logits.cross_entropy_in_torch(*args)


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    adapter: tuple[Tensor, Tensor] | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    memory_budget: int | None = None,
    grad_precision: Literal["fp8"] | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """`log_probs` of a linear layer, in chunks. The arguments are `linear_cross_entropy`'s; the cap comes first."""
    shared: dict[str, Any] = {
        "linear_bias": linear_bias,
        "adapter": adapter,
        "ignore_index": ignore_index,
        "memory_budget": memory_budget,
        "grad_precision": grad_precision,
        "process_group": process_group,
    }
    if isinstance(temperature, Tensor):
        return _statistics(input, linear_weight, target, temperature=temperature, softcap=softcap, **shared)[0]
    temperature, softcap, memory_budget = checks.constants(temperature, softcap, memory_budget)
    checks.check_temperature(temperature)
    checks.check_settings(1.0, softcap, memory_budget)
    return 0.0 - linear_cross_entropy(
        input,
        linear_weight,
        target,
        reduction="none",
        scale=1 / temperature,
        softcap=None if softcap is None else softcap / temperature,
        **shared,
    )


class TokenStatistics(NamedTuple):
    """What `linear_statistics` returns. Those that it was not asked for are None."""

    log_probs: Tensor | None = None  # in the shape of the labels
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logit: Tensor | None = None
    top_log_probs: Tensor | None = None  # of shape (..., top_k), from the likeliest class down
    top_classes: Tensor | None = None


def linear_statistics(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor | None = None,
    *,
    entropy: bool = False,
    logsumexp: bool = False,
    mean_logit: bool = False,
    top_k: int = 0,
    linear_bias: Tensor | None = None,
    adapter: tuple[Tensor, Tensor] | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    memory_budget: int | None = None,
    grad_precision: Literal["fp8"] | None = None,
    process_group: "ProcessGroup | None" = None,
) -> TokenStatistics:
    """Statistics of each token's logits, after the cap and the temperature, from one pass in chunks.

    They are at least fp32, and all but the classes have a gradient. The other arguments are `linear_log_probs`'s.

    Args:
        target: int64 labels of shape (...), or (..., K) for K of each token. One that is `ignore_index` gives 0. A
            token that has no other is skipped, and all its statistics are 0.
        top_k: asks for so many of the likeliest classes, and their log-probabilities.
    """
    asked = [target is not None, entropy, logsumexp, mean_logit, top_k, top_k]
    options: dict[str, Any] = {"temperature": temperature, "ignore_index": ignore_index, "softcap": softcap}
    head: dict[str, Any] = {"linear_bias": linear_bias, "adapter": adapter, "memory_budget": memory_budget}
    head |= {"grad_precision": grad_precision, "process_group": process_group}
    found = list(_statistics(input, linear_weight, target, entropy, logsumexp, mean_logit, top_k, **options, **head))
    return TokenStatistics(*[found.pop(0) if is_asked else None for is_asked in asked])


@_in_graph_unless_sharded
def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    adapter: tuple[Tensor, Tensor] | None = None,
    teacher_bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    reverse: bool = False,
    reduction: str = "mean",
    memory_budget: int | None = None,
    grad_precision: Literal["fp8"] | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """Each token's KL(teacher ‖ student) from both models' hidden states, in chunks. The teacher gets no gradient.

    Args:
        input: the student's hidden states, of shape (..., H). The teacher's may have another H and dtype.
        linear_weight: of shape (V, H).
        adapter: the student's, as for `linear_cross_entropy`.
        mask: of shape (...). The tokens where it is 0 are skipped. One of floats also weighs the others.
        temperature: divides both models' logits, as in `log_probs`. The result is not multiplied by its square.
        reverse: gives KL(student ‖ teacher).
        reduction: "mean" over the tokens that are not masked, "sum" or "none". The result is at least fp32.
        memory_budget: bytes of scratch memory. Less is slower; None takes what full speed needs.
        grad_precision: is checked, but a divergence's gradient keeps the default precision.
        process_group: as for `linear_cross_entropy`. The teacher's head is split alike, or whole.
    """
    student = checks.head_of(input, linear_weight, linear_bias, adapter)
    inputs = Inputs(*student.layer, None, teacher_input, teacher_weight, teacher_bias, mask=mask)
    beta = float(bool(*checks.constants(reverse)))
    return head_calls.divergence(
        "linear_kl_div", inputs, temperature, beta, reduction, memory_budget, grad_precision, process_group
    )


@_in_graph_unless_sharded
def linear_js_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    linear_bias: Tensor | None = None,
    adapter: tuple[Tensor, Tensor] | None = None,
    teacher_bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    reduction: str = "mean",
    memory_budget: int | None = None,
    grad_precision: Literal["fp8"] | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """Each token's β·KL(teacher ‖ m) + (1 - β)·KL(student ‖ m) for m = β·teacher + (1 - β)·student, in chunks.

    The other arguments are `linear_kl_div`'s.

    Args:
        beta: from 0 to 1. As in TRL and Liger, 0 gives KL(teacher ‖ student), and 1 the reverse.
    """
    (beta,) = checks.constants(beta)
    if type(beta) not in (int, float) or not 0 <= beta <= 1:
        raise ValueError(f"beta must be a number from 0 to 1, not {beta!r}")
    student = checks.head_of(input, linear_weight, linear_bias, adapter)
    inputs = Inputs(*student.layer, None, teacher_input, teacher_weight, teacher_bias, mask=mask)
    return head_calls.divergence(
        "linear_js_div", inputs, temperature, float(beta), reduction, memory_budget, grad_precision, process_group
    )


@_in_graph
def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax`."""
    result = _normalized(input, dim, dtype, log=False)
    return F.softmax(input, dim, _stacklevel + 1, dtype) if result is None else result


@_in_graph
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`."""
    result = _normalized(input, dim, dtype, log=True)
    return F.log_softmax(input, dim, _stacklevel + 1, dtype) if result is None else result


def _normalized(input: Tensor, dim: int | None, dtype: torch.dtype | None, log: bool) -> Tensor | None:
    (dim,) = checks.constants(dim)
    if not checks.suit_kernels(input) or type(dim) is not int or not -input.ndim <= dim < input.ndim:
        return None
    dtype = (cast_dtype(input) if input.is_cuda else input.dtype) if dtype is None else dtype
    if dtype not in FLOATS:
        return None
    logits = input if input.dtype.itemsize < dtype.itemsize else input.to(dtype)
    return from_logits.softmax(logits, dim % input.ndim, log, dtype)


@_in_graph
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`torch.nn.functional.kl_div`."""
    (log_target,) = checks.constants(log_target)
    ordinary = size_average is None and reduce is None and reduction in (*REDUCTIONS, "batchmean")
    ordinary = ordinary and type(log_target) is bool and checks.suit_kernels(input, target)
    ordinary = ordinary and target.dtype in FLOATS and target.shape == input.shape
    if not ordinary or _kernels.has_few_long_rows(input.shape, input.ndim - 1):
        return F.kl_div(input, target, size_average, reduce, reduction, log_target)
    if reduction == "mean":
        warnings.warn("reduction: 'mean' divides by the classes too. The KL divergence is 'batchmean'.", stacklevel=2)
    dtype = torch.promote_types(cast_dtype(input), cast_dtype(target))
    return from_logits.kl_div(input, target, reduction, log_target, dtype)
