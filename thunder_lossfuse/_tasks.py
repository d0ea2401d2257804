"""What a rule asks of a back end: the N×V work of a loss, with every option already turned into coefficients.

The tensors are traced or real. Dimensions are never negative.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

Tensor = Any  # a Thunder proxy or a torch tensor
Dims = tuple[int, ...]
Shape = Sequence[int]
Form = Literal["softmax", "log_softmax", "logsumexp"]


def compute_dtype(result: torch.dtype) -> torch.dtype:
    return torch.float64 if result is torch.float64 else torch.float32


def row_shape(shape: Shape, dims: Dims) -> Shape:
    return tuple([size for dim, size in enumerate(shape) if dim not in dims])


@dataclass(frozen=True)
class Scaling:
    """From scores x to logits: scale·x, or cap·tanh(scale·x)."""

    scale: float = 1.0
    cap: float | None = None


UNSCALED = Scaling()


@dataclass(frozen=True)
class Projection:
    """Scores that are never whole: hidden·weightᵀ + bias. The three operands have one dtype."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    gradient_dtypes: tuple[torch.dtype | None, ...]  # of each operand; None where no gradient is wanted
    rounding: torch.dtype | None  # a narrower dtype that the scores pass through
    budget: int | None  # bytes of scratch memory
    uses_kernels: bool

    def gradients(self, make: Callable[[Tensor, torch.dtype], Tensor]) -> tuple[Tensor, ...]:
        """`make(operand, dtype)` for each gradient that is wanted, and None for the others."""
        pairs = zip((self.hidden, self.weight, self.bias), self.gradient_dtypes, strict=True)
        return tuple(None if dtype is None else make(operand, dtype) for operand, dtype in pairs)

    @property
    def shape(self) -> Shape:
        return (*self.hidden.shape[:-1], self.weight.shape[0])

    @property
    def device(self) -> Any:
        return self.hidden.device


@dataclass
class CrossEntropy:
    """Each row's -Σ t·log softmax, for the target t = kept·label_weight·onehot + (kept·soft + share)·class_weights."""

    scores: Tensor  # or, for the chunked back end, a `Projection`
    dims: Dims
    dtype: torch.dtype  # of the result
    sums: bool  # whether the result is the rows' sum
    divisor: Tensor | int | None  # of the result
    scaling: Scaling = UNSCALED
    label: Tensor | None = None  # one out of range makes its row NaN, which needs no host sync
    label_weight: Tensor | None = None  # NaN for a label out of range
    live: Tensor | None = None  # other rows have no loss and no gradient; the kernels take ones and zeros too
    soft: Tensor | None = None
    kept: float = 1.0
    share: float | None = None
    class_weights: Tensor | None = None
    partner: Tensor | None = None  # asks for a second result, each row's Σ scores·partner
    in_memory: bool = True  # false if nvFuser computes the scores as it goes, so that it cannot gather from them


@dataclass
class Softmax:
    scores: Tensor
    dims: Dims
    dtype: torch.dtype  # of the result
    form: Form
    scaling: Scaling = UNSCALED


@dataclass
class Divergence:
    """The terms p·(log p - log q). An operand with a scaling holds scores, whose softmax along `dims` is p or q."""

    input: Tensor  # or else log q
    target: Tensor  # or else p, or log p
    dims: Dims
    input_scaling: Scaling | None
    target_scaling: Scaling | None
    log_target: bool
    dtype: torch.dtype  # of the result
    sums: bool
    divisor: int | None


Task = CrossEntropy | Softmax | Divergence


class Outputs(NamedTuple):
    """Of a forward kernel."""

    result: Tensor
    stats: Tensor | None  # a few numbers a row, for the backward kernel
    prepared: Tensor | None = None  # the gradient for the expected upstream value
    products: Tensor | None = None  # with the partner


def can_prepare(task: Task) -> bool:
    """Whether a forward kernel can write the gradient too."""
    return isinstance(task, CrossEntropy) and task.sums and task.partner is None


def saves_result(task: Softmax, scores_dtype: torch.dtype) -> bool:
    """Whether the backward pass reads the result, and not scores that are narrower or that a cap's slope needs."""
    return task.form == "softmax" and scores_dtype == task.dtype and task.scaling.cap is None
