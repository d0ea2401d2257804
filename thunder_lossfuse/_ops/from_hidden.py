"""The cross-entropy of a linear layer's logits in chunks, and what all losses of a layer share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._chunked import passes, saved_operands
from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.losses import head_of, head_task
from thunder_lossfuse._core.options import ClassOptions
from thunder_lossfuse._core.tasks import ChunkedTask, CrossEntropy, Scaling, compute_dtype
from thunder_lossfuse._ops.definitions import classes_second, functions, head_logits, like_logits
from thunder_lossfuse._ops.factory import Loss, Tensors

HEAD_PARAMETERS = "Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor? adapter_hidden, Tensor? adapter_weight"


class InChunks(Loss):
    """The first five arguments are the layer's."""

    def task_for(self, wanted: Sequence[bool], args: Sequence[Any]) -> ChunkedTask:
        task = super().task_for(wanted, args)
        return tasks.with_head(task, task.logits.with_gradients(wanted[: len(task.logits.operands)]))

    def forward(self, task: ChunkedTask, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        found, link, *prepared = passes.forward(task, keeps_gradients=not in_operator)
        prepared = prepared if not in_operator or passes.for_preparing(task) else []
        return self.result_of(task, found), link, *prepared

    def task_for_backward(self, task: ChunkedTask, stats: Tensor) -> ChunkedTask:
        return saved_operands.for_backward(task, stats)

    def result_of(self, task: Any, found: Any) -> Tensor:
        return found.detach()  # autograd would forbid writes to a view

    def backward(self, task: Any, wanted: Sequence[bool], upstream: Tensor, stats: Tensor, *prepared: Any) -> Tensors:
        return passes.backward(task, upstream, stats, prepared)

    def from_prepared(self, args: Sequence[Any], upstream: Tensor, stats: Tensor, prepared: Tensor) -> Tensor:
        if not stats.ndim:  # a sum's scale
            return super().from_prepared(args, upstream, stats, prepared)
        return passes.multiplied(prepared, upstream.unsqueeze(-1))

    def empty_outputs(self, task: ChunkedTask, wanted: Sequence[bool]) -> Tensors:
        preparing, hidden = passes.for_preparing(task), task.logits.hidden
        shapes = () if task.sums else hidden.shape[:-1], passes.link_shape(task)
        results = [hidden.new_empty(shape, dtype=task.dtype) for shape in shapes]
        return *results, *(InChunks.empty_gradients(self, preparing, wanted) if preparing else ())

    def empty_gradients(self, task: ChunkedTask, wanted: Sequence[bool], *_: Tensor) -> Tensors:
        return task.logits.gradients(lambda operand, dtype: operand.new_empty(operand.shape, dtype=dtype))


class Arguments(NamedTuple):
    hidden: Tensor
    linear_weight: Tensor
    bias: Tensor | None
    adapter_hidden: Tensor | None
    adapter_weight: Tensor | None
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    scale: float
    softcap: float | None
    operand_dtype: torch.dtype
    budget: int | None
    uses_kernels: bool

    def options(self) -> ClassOptions:
        scaling = Scaling(self.scale / (self.softcap or 1), self.softcap)
        settings = self.reduction, self.ignore_index, self.smoothing, scaling
        return ClassOptions(self.hidden.ndim - 1, compute_dtype(self.operand_dtype), *settings)


_PARAMETERS = (
    f"{HEAD_PARAMETERS}, Tensor target, Tensor? weight, int ignore_index, "
    "str reduction, float smoothing, float scale, float? softcap, ScalarType operand_dtype, int? budget, "
    "bool uses_kernels"
)


def cross_entropy_in_torch(*arguments: Any) -> Tensor:
    args = Arguments(*arguments)
    wide = compute_dtype(args.operand_dtype)
    logits = classes_second(head_logits(args[:5], args.operand_dtype, wide, args.scale, args.softcap))
    settings = None, args.ignore_index, None, args.reduction, args.smoothing
    return functions().cross_entropy(logits, args.target, like_logits(args.weight, logits), *settings)


def _cross_entropy_task(*arguments: Any) -> CrossEntropy:
    args = Arguments(*arguments)
    logits = head_of(args[:5], args.operand_dtype, args.budget, args.uses_kernels)
    return head_task(logits, args.target, args.weight, args.options())


cross_entropy = InChunks("linear_cross_entropy", _PARAMETERS, _cross_entropy_task, cross_entropy_in_torch)
