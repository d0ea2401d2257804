"""Cross-entropy of a linear layer, in chunks."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._core.class_losses import label_task
from thunder_lossfuse._core.heads import projection
from thunder_lossfuse._core.options import ClassOptions
from thunder_lossfuse._library import chunked
from thunder_lossfuse._library.definitions import classes_second, like_logits, widened
from thunder_lossfuse._tasks import CrossEntropy, Scaling, compute_dtype


class Arguments(NamedTuple):
    hidden: Tensor
    linear_weight: Tensor
    bias: Tensor | None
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
    "Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, int ignore_index, "
    "str reduction, float smoothing, float scale, float? softcap, ScalarType operand_dtype, int? budget, "
    "bool uses_kernels"
)


def with_whole_logits(*arguments: Any) -> Tensor:
    """The definition, in torch's operations."""
    args = Arguments(*arguments)
    logits = F.linear(*(each.to(args.operand_dtype) for each in args[:3] if each is not None))
    logits = classes_second(widened(logits, args.scale, args.softcap))
    weight = like_logits(args.weight, logits)
    return F.cross_entropy(logits, args.target, weight, None, args.ignore_index, None, args.reduction, args.smoothing)


def _task(*arguments: Any) -> CrossEntropy:
    args = Arguments(*arguments)
    scores = projection(args[:3], args.operand_dtype, args.budget, args.uses_kernels)
    return label_task(scores, args.target, args.weight, args.options())


in_chunks = chunked.define("linear_cross_entropy", _PARAMETERS, chunked.Loss(_task, with_whole_logits, tensors=5))
