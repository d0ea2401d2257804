"""The losses on the Triton kernels, for eager code, `torch.compile` and Thunder.

The kernels take a call only if it is plainly valid. Any other call goes to torch's own function, which computes it or
raises. So does any on the CPU, unless it starts from hidden states or from a shard of the classes.
"""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.tasks import compute_dtype
from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._ops import arguments, eligibility, from_hidden, from_logits, sharded
from thunder_lossfuse._ops.definitions import classes_second
from thunder_lossfuse._ops.eligibility import FLOATS, REDUCTIONS, cast_dtype, uses_kernels

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "cross_entropy",
    "kl_div",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "softmax",
]

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _in_graph(function: _Function) -> _Function:
    """Makes it one node for Dynamo, which thunderfx can hand to Thunder."""
    return torch.compiler.allow_in_graph(function)


def _in_graph_unless_sharded(function: _Function) -> _Function:
    in_graph = _in_graph(function)
    outside_graph = torch.compiler.disable(function, reason="the ranks exchange the sizes of their shards")

    @wraps(function)
    def call(*args: Any, process_group: Any = None, **kwargs: Any) -> Tensor:
        if process_group is not None or sharded.has_dtensor((*args, *kwargs.values())):
            return outside_graph(*args, process_group=process_group, **kwargs)
        return in_graph(*args, **kwargs)

    return cast(_Function, call)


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
    ignore_index, label_smoothing = arguments.constants(ignore_index, label_smoothing)
    ordinary = (
        size_average is None and reduce is None and eligibility.are_ordinary(ignore_index, reduction, label_smoothing)
    )
    settings = ignore_index, reduction, label_smoothing
    if process_group is not None or (ordinary and sharded.splits_classes(input, target, weight)):
        if not ordinary:
            raise ValueError(f"with a process_group, ignore_index, reduction and label_smoothing cannot be {settings}")
        return sharded.cross_entropy(input, target, weight, *settings, process_group)
    if ordinary and (dtype := eligibility.cross_entropy_dtype(input, target, weight, ignore_index)):
        return from_logits.cross_entropy(input, target, weight, *settings[:2], float(label_smoothing), dtype, 1.0)
    return F.cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)


@_in_graph_unless_sharded
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """The cross-entropy of `F.linear(input, linear_weight, linear_bias)`, in chunks. The result is at least fp32.

    Args:
        input: hidden states of shape (..., H).
        linear_weight: of shape (V, H). It may be a DTensor that is sharded over V.
        target: int64 labels of shape (...).
        weight: class weights, of shape (V,).
        scale: multiplies the logits.
        softcap: then makes them `softcap * tanh(logits / softcap)`.
        memory_budget: bytes of scratch memory. Less is slower; None takes what full speed needs.
        process_group: its ranks hold consecutive shards of the weight and the bias, and all else alike.
    """
    numbers = arguments.constants(ignore_index, label_smoothing, scale, softcap, memory_budget)
    ignore_index, label_smoothing, scale, softcap, memory_budget = numbers
    arguments.check_settings(scale, softcap, memory_budget)
    operands = [each for each in (input, linear_weight, linear_bias) if each is not None]
    tensors = [*operands, target, *(() if weight is None else (weight,))]
    arguments.check_tensors("linear_cross_entropy", *tensors)
    dtype = arguments.operand_dtype(operands)
    settings = ignore_index, reduction, label_smoothing, scale, softcap, dtype, memory_budget, uses_kernels(input)
    args = from_hidden.Arguments(input, linear_weight, linear_bias, target, weight, *settings)
    if process_group is not None or sharded.splits_head(linear_weight):
        return sharded.linear_cross_entropy(args, process_group)
    if eligibility.runs_in_chunks(*tensors) and eligibility.suit_chunks(args):
        return from_hidden.cross_entropy(*args)
    return from_hidden.cross_entropy_in_torch(*args)


@_in_graph
def log_probs(input: Tensor, target: Tensor, *, temperature: float = 1.0, ignore_index: int = -100) -> Tensor:
    """`log_softmax(input / temperature, -1)` at each label, and 0 at `ignore_index`. The result is at least fp32.

    Args:
        input: logits of shape (..., V).
        target: int64 labels of shape (...).
    """
    arguments.check_tensors("log_probs", input, target)
    temperature, ignore_index = arguments.constants(temperature, ignore_index)
    arguments.check_temperature(temperature)
    arguments.check_labels(target)
    logits = classes_second(input)
    dtype = torch_dtype(input)
    dtype = compute_dtype(dtype) if dtype.is_floating_point else dtype
    args = logits, target, None, ignore_index, "none", 0.0, dtype, 1 / temperature
    if type(ignore_index) is int and eligibility.cross_entropy_dtype(logits, target, None, ignore_index):
        return 0.0 - from_logits.cross_entropy(*args)
    return 0.0 - from_logits.cross_entropy_in_torch(*args)


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    memory_budget: int | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """`log_probs` of a linear layer, in chunks. The arguments are `linear_cross_entropy`'s; the cap comes first."""
    arguments.check_temperature(temperature)
    arguments.check_settings(1.0, softcap, memory_budget)
    return 0.0 - linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        ignore_index=ignore_index,
        reduction="none",
        scale=1 / temperature,
        softcap=None if softcap is None else softcap / temperature,
        memory_budget=memory_budget,
        process_group=process_group,
    )


@_in_graph
def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    reverse: bool = False,
    reduction: str = "mean",
    memory_budget: int | None = None,
) -> Tensor:
    """Each token's KL(teacher ‖ student) from both models' hidden states, in chunks. The teacher gets no gradient.

    Args:
        input: the student's hidden states, of shape (..., H). The teacher's may have another H and dtype.
        linear_weight: of shape (V, H).
        mask: bool or integer, of shape (...). The tokens where it is 0 are skipped.
        temperature: divides both models' logits. The result is not multiplied by its square.
        reverse: gives KL(student ‖ teacher).
        reduction: "mean" over the tokens that are not masked, "sum" or "none". The result is at least fp32.
        memory_budget: bytes of scratch memory. Less is slower; None takes what full speed needs.
    """
    student = [input, linear_weight, *(() if linear_bias is None else (linear_bias,))]
    teacher = [teacher_input, teacher_weight, *(() if teacher_bias is None else (teacher_bias,))]
    tensors = [*student, *teacher, *(() if mask is None else (mask,))]
    arguments.check_tensors("linear_kl_div", *tensors)
    temperature, reverse, memory_budget = arguments.constants(temperature, reverse, memory_budget)
    arguments.check_temperature(temperature)
    arguments.check_budget(memory_budget)
    arguments.check_distillation(student, teacher, mask, reduction)
    frozen = [None if each is None else each.detach() for each in (teacher_input, teacher_weight, teacher_bias)]
    dtypes = arguments.operand_dtype(student), arguments.operand_dtype(teacher)
    settings = float(temperature), bool(reverse), reduction, *dtypes, memory_budget, uses_kernels(input)
    compute = from_hidden.kl_div if eligibility.runs_in_chunks(*tensors) else from_hidden.kl_div_in_torch
    return compute(input, linear_weight, linear_bias, *frozen, mask, *settings)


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
    (dim,) = arguments.constants(dim)
    if not eligibility.suit_kernels(input) or type(dim) is not int or not -input.ndim <= dim < input.ndim:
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
    (log_target,) = arguments.constants(log_target)
    ordinary = size_average is None and reduce is None and reduction in (*REDUCTIONS, "batchmean")
    ordinary = ordinary and type(log_target) is bool and eligibility.suit_kernels(input, target)
    ordinary = ordinary and target.dtype in FLOATS and target.shape == input.shape
    if not ordinary or _kernels.has_few_long_rows(input.shape, input.ndim - 1):
        return F.kl_div(input, target, size_average, reduce, reduction, log_target)
    if reduction == "mean":
        warnings.warn("reduction: 'mean' divides by the classes too. The KL divergence is 'batchmean'.", stacklevel=2)
    dtype = torch.promote_types(cast_dtype(input), cast_dtype(target))
    return from_logits.kl_div(input, target, reduction, log_target, dtype)
