"""What a back end is asked for: the N×V work of a loss, with every option already turned into coefficients.

The tensors are traced or real. Dimensions are never negative.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

Tensor = Any  # a Thunder proxy or a torch tensor
Dims = tuple[int, ...]
Shape = Sequence[int]
Bounds = tuple[Shape, Shape]  # of a slice: the starts and the ends
Form = Literal["softmax", "log_softmax", "logsumexp"]


def compute_dtype(result: torch.dtype) -> torch.dtype:
    return torch.float64 if result is torch.float64 else torch.float32


def row_shape(shape: Shape, dims: Dims) -> Shape:
    return tuple([size for dim, size in enumerate(shape) if dim not in dims])


@dataclass(frozen=True)
class Scaling:
    """A temperature and a soft cap. The logits x become scale·x, or cap·tanh(scale·x)."""

    scale: float = 1.0
    cap: float | None = None


UNSCALED = Scaling()


def is_moderate(factor: float) -> bool:
    """Whether it and its inverse are far enough from the limits of fp32 to be part of a `Scaling`."""
    return 2**-60 < abs(factor) < 2**60


@dataclass(frozen=True)
class Head:
    """Stands for logits that are never whole: hidden·weightᵀ + bias, and perhaps a low-rank product of the same kind.

    The factors have one dtype. So have the bias and the logits, unless it `widens_logits`.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    gradient_dtypes: tuple[torch.dtype | None, ...]  # of each operand; None where no gradient is wanted
    rounding: torch.dtype | None  # a narrower dtype that the logits pass through
    budget: int | None  # bytes of scratch memory
    uses_kernels: bool
    adapter_hidden: Tensor | None = None
    adapter_weight: Tensor | None = None
    widens_logits: bool = False  # to fp32, as rounding them would swamp a small divergence

    @property
    def logits_dtype(self) -> torch.dtype:
        """Of a real head."""
        return compute_dtype(self.hidden.dtype) if self.widens_logits else self.hidden.dtype

    @property
    def has_wide_logits(self) -> bool:
        """Whether they need other memory than their gradient."""
        return self.logits_dtype is not self.hidden.dtype

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        """Three, or five with an adapter. Gradients come in the same order."""
        plain = self.hidden, self.weight, self.bias
        return plain if self.adapter_weight is None else (*plain, self.adapter_hidden, self.adapter_weight)

    def with_operands(self, operands: Sequence[Tensor | None]) -> "Head":
        names = "hidden", "weight", "bias", "adapter_hidden", "adapter_weight"
        named: dict[str, Any] = dict(zip(names, operands, strict=False))
        return replace(self, **named)

    def gradients(self, make: Callable[[Tensor, torch.dtype], Tensor]) -> tuple[Tensor, ...]:
        """Returns `make(operand, dtype)` for each gradient that is wanted, and None for the others."""
        pairs = zip(self.operands, self.gradient_dtypes, strict=True)
        return tuple(None if dtype is None else make(operand, dtype) for operand, dtype in pairs)

    def with_gradients(self, wanted: Sequence[bool]) -> "Head":
        pairs = zip(self.gradient_dtypes, wanted, strict=True)
        return self.with_dtypes(tuple([dtype if is_wanted else None for dtype, is_wanted in pairs]))

    def frozen(self) -> "Head":
        return self.with_dtypes((None,) * len(self.gradient_dtypes))

    def with_dtypes(self, gradient_dtypes: tuple[torch.dtype | None, ...]) -> "Head":
        return self if gradient_dtypes == self.gradient_dtypes else replace(self, gradient_dtypes=gradient_dtypes)

    @property
    def shape(self) -> Shape:
        return (*self.hidden.shape[:-1], self.weight.shape[0])

    @property
    def device(self) -> Any:
        return self.hidden.device


@dataclass
class CrossEntropy:
    """Each row's -Σ t·log softmax, for the target t = kept·label_weight·onehot + (kept·soft + share)·class_weights."""

    logits: Tensor  # or a `Head`, for the chunks
    dims: Dims
    dtype: torch.dtype  # of the result
    sums: bool  # whether the result is the rows' sum
    divisor: Tensor | int | None  # of the result
    scaling: Scaling = UNSCALED
    label: Tensor | None = None  # one out of range makes its row NaN, which needs no host sync
    label_weight: Tensor | None = None  # NaN for a label out of range
    valid: Tensor | None = (
        None  # the rows that are not ignored; others have no loss and no gradient; bool, or ones and zeros
    )
    soft: Tensor | None = None
    kept: float = 1.0
    share: float | None = None
    class_weights: Tensor | None = None
    multiplier: Tensor | None = None  # asks for a second result, each row's Σ logits·multiplier
    in_memory: bool = True  # false if nvFuser computes the logits as it goes, so that it cannot gather from them
    # For the chunks, which find and count the valid rows in one launch. These stand for `valid`, and for `divisor`.
    ignore_index: int | None = None
    averages: bool = False


@dataclass
class Softmax:
    logits: Tensor
    dims: Dims
    dtype: torch.dtype  # of the result
    form: Form
    scaling: Scaling = UNSCALED


@dataclass
class Divergence:
    """The terms p·(log p - log q). An operand with a scaling holds logits, whose softmax along `dims` is p or q."""

    input: Tensor  # or else log q
    target: Tensor  # or else p, or log p
    dims: Dims
    input_scaling: Scaling | None
    target_scaling: Scaling | None
    log_target: bool
    dtype: torch.dtype  # of the result
    sums: bool
    divisor: int | None


# Each is a function of a row's logits z and their softmax p. The last four compare p with another softmax q.
StatisticName = Literal[
    "logsumexp",
    "argmax",
    "top",  # the likeliest classes, in their order
    "logit",  # z at a label
    "log_prob",  # log p at a label
    "log_prob_sum",  # Σ class_weights·log p
    "cross_entropy",  # -Σ p·log q
    "divergence",  # Σ p·(log p - log q)
    "kl_div",  # the same, but a logit of -inf in p contributes 0
    "mixture",  # Σ p·(log p - log(a·p + b·q))
]
CLASS_VALUED = ("argmax", "top")  # so they have no gradient
# The logits that p and q can come from: the student's under `scaling` or `second_scaling`, and the teacher's.
STUDENT, RESCALED_STUDENT, TEACHER = range(3)
# The columns of a readout's statistics. Before these stand the max and the excess of each of those three. The excess is
# Σ exp(z - max) - 1: where one class has nearly all the probability, the sum itself would round the others away.
MASS_COLUMN, PREPARED_COLUMN, FIRST_VALUE_COLUMN = range(6, 9)
NO_ROW_SCALES = (None, None, None)
MOST_CLASSES_FOR_ARGMAX = 2**24  # the index is kept among the statistics, as a float
MOST_STATISTICS = 12  # of one readout; each takes registers, and time to compile


@dataclass(frozen=True)
class Statistic:
    """One value for each row, or `width` of them. Its upstream gradient is weight + slope·value."""

    name: StatisticName
    p: int = STUDENT
    q: int | None = None
    label: int | None = None  # a place in `labels`
    weight: int | None = None  # a place in `weights`, as is `slope`
    slope: int | None = None
    trains_p: bool = True
    trains_q: bool = True
    # Only for a head. Its labels and weights are as wide, and it has no slope. Without labels it reads the top classes.
    width: int | None = None
    mixture: tuple[int, int] | None = None  # the places of log a and log b in `constants`
    trains_mixture: bool = True  # false where the gradients through it cancel, as in a Jensen-Shannon divergence
    tangent: int | None = None  # asks for the value's derivative by the row scale of these logits, in its place

    @property
    def has_gradient(self) -> bool:
        return self.weight is not None or self.slope is not None


@dataclass
class Readout:
    """Several values of each row from one pass, and one gradient for them all. The classes are the last dimension."""

    logits: Tensor  # or a `Head`, for the chunks
    statistics: tuple[Statistic, ...]
    dtype: torch.dtype  # of the arithmetic, and of all values but an argmax
    scaling: Scaling = UNSCALED
    second_scaling: Scaling | None = None
    teacher: Tensor | None = None  # logits or a `Head`; it gets no gradient
    teacher_scaling: Scaling = UNSCALED
    labels: tuple[Tensor, ...] = ()  # one out of range makes its value and its row's gradient NaN
    class_weights: Tensor | None = None
    valid: Tensor | None = None  # the rows that are not ignored; others have values of 0 and no gradient
    # Whether the forward pass has the weights, so that only one factor for them all is missing. If not, they are
    # the backward pass's upstream gradients. A row whose weights are all 0 has a gradient of exactly 0.
    sums: bool = False
    weights: tuple[Tensor, ...] = ()
    constants: tuple[Tensor, ...] = ()  # a number for each row; they get no gradient
    # For each of the three logits, the place in `constants` of a factor that follows their scaling.
    row_scales: tuple[int | None, ...] = NO_ROW_SCALES

    @property
    def dims(self) -> Dims:
        return (len(self.logits.shape) - 1,)

    @property
    def scalings(self) -> tuple[Any, ...]:
        return self.scaling, self.second_scaling, self.teacher_scaling

    @property
    def narrow_columns(self) -> int:
        """One for each statistic follows the first. If one is a mixture, as many follow for their overlaps."""
        has_mixture = any(each.mixture for each in self.statistics)
        return FIRST_VALUE_COLUMN + len(self.statistics) * (1 + has_mixture)

    @property
    def columns(self) -> int:
        """The values of the wide statistics come last."""
        return self.narrow_columns + sum(each.width or 0 for each in self.statistics)

    @property
    def result_dtypes(self) -> list[torch.dtype]:
        return [torch.int64 if each.name in CLASS_VALUED else self.dtype for each in self.statistics]

    @property
    def result_shapes(self) -> list[Shape]:
        rows = self.logits.shape[:-1]
        return [(*rows, each.width) if each.width else rows for each in self.statistics]

    def values(self, stats: torch.Tensor) -> list[torch.Tensor]:
        values, start = [], self.narrow_columns
        for place, each in enumerate(self.statistics):
            values.append(stats.narrow(-1, start, each.width) if each.width else stats[..., FIRST_VALUE_COLUMN + place])
            start += each.width or 0
        return values

    def results(self, stats: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Copies the statistics' values out, as the caller may change them."""
        columns = zip(self.values(stats), self.result_dtypes, strict=True)
        return tuple([column.to(dtype, copy=True, memory_format=torch.contiguous_format) for column, dtype in columns])

    def with_upstreams(self, weights: Sequence[Tensor], results: Sequence[Tensor]) -> "Readout":
        """The backward pass's task. It keeps the top classes of the `results`, as another GEMM may swap ties."""
        labels, places = list(self.labels), {}
        for each, classes in zip(self.statistics, results, strict=False):
            if each.name == "top":
                places[each.p, each.width] = len(labels)
                labels.append(classes)
        statistics = tuple(
            replace(each, label=places[each.p, each.width]) if places and each.width and each.label is None else each
            for each in self.statistics
        )
        return replace(self, statistics=statistics, labels=tuple(labels), weights=tuple(weights))


Task = CrossEntropy | Softmax | Divergence | Readout
ChunkedTask = CrossEntropy | Readout


class Outputs(NamedTuple):
    """What a forward kernel returns."""

    result: Tensor  # of a readout, a tuple
    stats: Tensor  # a few numbers a row for the backward kernel, or None if it needs none
    prepared: Tensor | None = None  # the gradient for the expected upstream gradient
    products: Tensor | None = None  # each row's Σ logits·multiplier


def with_head(task: ChunkedTask, head: Head) -> ChunkedTask:
    """Copies the task only if it must, since the GPU idles while the host plans."""
    return task if head is task.logits else replace(task, logits=head)


def class_loss_statistics(task: CrossEntropy) -> tuple[Statistic, ...]:
    """A cross-entropy over labels is a weighted sum of these."""
    at_label = Statistic("log_prob", label=0, weight=0)
    return (at_label,) if task.share is None else (at_label, Statistic("log_prob_sum", weight=1))


def can_prepare(task: Task) -> bool:
    """Whether a forward kernel can write the gradient too."""
    if isinstance(task, Readout):
        return task.sums
    return isinstance(task, CrossEntropy) and task.sums and task.multiplier is None


def saves_result(task: Softmax, logits_dtype: torch.dtype) -> bool:
    """Whether the backward pass reads the result. It reads the logits if they are narrower, or for a cap's slope."""
    return task.form == "softmax" and logits_dtype == task.dtype and task.scaling.cap is None
