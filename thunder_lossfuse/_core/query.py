"""What a front end asks of logits: a `Query` of statistics for each row, and the operands in a `Readout`.

The tensors are traced or real, and the classes are their last dimension.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, NamedTuple

import torch

from thunder_lossfuse._core.report import PrecisionLog, WalkLog
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._core.tensors import Dims, Shape, Tensor, cast, compute_dtype, torch_dtype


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
class Edits:
    """The numbers of a head whose logits the program has edited. Such logits are never rounded to half precision."""

    tanh_scale: float | None = None  # the product z becomes tanh(tanh_scale·z), before the head's offset
    replaces: bool = False  # some entries of each row
    are_several: bool = False  # so that an index may repeat
    filler: float | None = None  # of those, if the head has no replacements


def are_linear(edits: Edits | None) -> bool:
    """Whether a head's edits, if it has any, have all gone into the operands of the GEMM."""
    return edits is None or not (edits.tanh_scale or edits.replaces)


class Head(NamedTuple):
    """Stands for the logits hidden·weightᵀ + bias + adapter_hidden·adapter_weightᵀ, which are never whole.

    With `Edits`, they may then pass through a tanh and gain an offset. Last, a few entries of each row are replaced.

    The same record holds the operands' gradients, or the dtypes of those, with None where none is wanted.
    """

    hidden: Tensor = None  # (..., H)
    weight: Tensor = None  # (V, H)
    bias: Tensor = None  # (V,)
    adapter_hidden: Tensor = None  # (..., R)
    adapter_weight: Tensor = None  # (V, R)
    offset: Tensor = None  # (V,)
    replaced: Tensor = None  # (..., K) classes; one out of range replaces nothing
    replacements: Tensor = None  # (..., K)

    @property
    def layer(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The operands of the GEMM."""
        return self[:5]

    @property
    def shape(self) -> Shape:
        return (*self.hidden.shape[:-1], self.weight.shape[0])

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Head":
        return self._map(change, (True, False, False, True, False, False, True, True))

    def map_classes(self, change: Callable[[Tensor], Tensor]) -> "Head":
        return self._map(change, (False, True, True, False, True, True, False, False))

    def _map(self, change: Callable[[Tensor], Tensor], are_changed: Sequence[bool]) -> "Head":
        pairs = zip(self, are_changed, strict=True)
        return Head(*[change(own) if is_changed and own is not None else own for own, is_changed in pairs])

    def empty_like(self, dtypes: "Head", empty: Callable[[Tensor, torch.dtype], Tensor]) -> "Head":
        """Returns `empty(operand, dtype)` for each gradient that is wanted."""
        return Head(*[dtype and empty(operand, dtype) for operand, dtype in zip(self, dtypes, strict=True)])

    def to(self, dtype: torch.dtype, widens_logits: bool = False, cast: Callable[..., Tensor] = cast) -> "Head":
        """Casts the operands for a GEMM in `dtype`. The bias of logits in fp32 is not rounded."""
        layer = [own if own is None or own.dtype is dtype else cast(own, dtype) for own in self.layer]
        head = Head(*layer, *self[len(layer) :])
        return head._replace(bias=self.bias) if widens_logits else head

    def grad_dtypes(self, dtype: torch.dtype, wanted: Iterable[object] = repeat(True)) -> "Head":
        """A GEMM gives its factors' `dtype` or fp32. So an fp32 gradient is never rounded, and any other is cast."""
        dtypes: list[torch.dtype | None] = []
        for operand, is_wanted in zip(self, wanted, strict=False):
            own = operand.dtype if is_wanted and operand is not None and operand is not self.replaced else None
            dtypes.append(
                own and (torch.float32 if own is not dtype and torch_dtype(operand) is torch.float32 else dtype)
            )
        return Head(*dtypes)


NO_GRADS = Head()

# `statistics` defines them. Only a head can be asked for "top", the likeliest classes in their order, and for "rank",
# the count of the logits above the label's.
StatisticName = Literal[
    "logsumexp",
    "argmax",
    "top",
    "rank",
    "logit",
    "log_prob",
    "log_prob_sum",
    "cross_entropy",
    "divergence",
    "kl_div",
    "mixture",
]
CLASS_VALUED = ("argmax", "top", "rank")  # they are integers, and have no gradient
# A query reads up to three softmaxes: the student's under two scalings, and the teacher's.
STUDENT, RESCALED_STUDENT, TEACHER = range(3)
# The row statistics start with the max and the excess of each of those three. The excess is Σ exp(z - max) - 1: where
# one class has nearly all the probability, the sum itself would round the others away. These columns follow.
MASS_COLUMN, PREPARED_COLUMN, FIRST_VALUE_COLUMN = range(6, 9)
MOST_CLASSES_FOR_ARGMAX = 2**24  # the index is kept among the row statistics, as a float
MOST_STATISTICS = 12  # of one query; each takes registers, and time to compile


@dataclass(frozen=True)
class Statistic:
    """A value for each row of the softmax p, perhaps compared with q. Its grad_output is weight + slope·value."""

    name: StatisticName
    p: int = STUDENT
    q: int | None = None
    label: int | None = None  # an index into the readout's `labels`
    weight: int | None = None  # an index into its `weights`, as is `slope`
    slope: int | None = None
    trains_p: bool = True
    trains_q: bool = True
    # So many values for each row of a head, with labels and weights as wide. Without labels it reads the top classes.
    width: int | None = None
    mixture: tuple[int, ...] | None = None  # the indices of log a and log b in the readout's `constants`
    trains_mixture: bool = True  # false where the gradients through it cancel, as in a Jensen-Shannon divergence
    tangent: int | None = None  # gives the value's derivative by the row scale of this softmax, instead of the value

    @property
    def has_grad(self) -> bool:
        return self.weight is not None or self.slope is not None


@dataclass(frozen=True)
class LabelLoss:
    """Says that a query's statistics add up to a cross-entropy over labels, for which there are faster kernels."""

    dtype: torch.dtype  # of the result
    reduction: str
    ignore_index: int
    smoothing: float


@dataclass(frozen=True)
class Query:
    """Statistics of each row from one pass over the logits, with one gradient for them all. It holds no tensor."""

    statistics: tuple[Statistic, ...]
    dtype: torch.dtype  # of the arithmetic
    scalings: tuple[Scaling, ...] = (UNSCALED,) * 3  # of each softmax, as far as they are used
    row_scales: tuple[int | None, ...] = (None, None, None)  # for each, the index in `constants` of a further factor
    # Whether the forward pass knows the `weights`, up to one factor for all rows. It can then prepare the gradient.
    # Otherwise the weights are the backward pass's grad_outputs.
    is_summed: bool = False
    # The rest is for a head.
    loss: LabelLoss | None = None
    operand_dtype: torch.dtype | None = None  # of the student's GEMM
    teacher_dtype: torch.dtype | None = None
    grad_dtypes: Head | None = None  # None until a front end knows which gradients are wanted
    rounding: torch.dtype | None = None  # a narrower dtype that the logits pass through
    widens_logits: bool = False  # to fp32, as rounding them would swamp a small divergence, or an edit
    edits: Edits | None = None  # of the student's head, which also widens its logits
    memory_budget: int | None = None  # bytes of scratch memory
    may_keep: bool = True  # exponentials until the backward pass, if it has a budget that holds them
    precision: PrecisionLog | None = None  # permits the softmax's tail in 8 bits
    log: WalkLog | None = field(default=None, compare=False)  # so a cached plan's query may have another's
    forces_kernels: bool = False  # also on the CPU, under Triton's interpreter
    needs_row_max: bool = False  # the caller reads the columns before the values
    split: Split | None = None  # the head has only this rank's classes, and the values are those of all classes

    @cached_property
    def trained(self) -> tuple[Statistic, ...]:
        return tuple(statistic for statistic in self.statistics if statistic.has_grad)

    @cached_property
    def softmaxes(self) -> list[int]:
        """Those that are read."""
        return sorted({STUDENT}.union(*((statistic.p, statistic.q or STUDENT) for statistic in self.statistics)))

    @cached_property
    def narrow_columns(self) -> int:
        """Each statistic has a column. If one is a mixture, as many follow for their overlaps."""
        has_mixture = any(statistic.mixture for statistic in self.statistics)
        return FIRST_VALUE_COLUMN + len(self.statistics) * (1 + has_mixture)

    @cached_property
    def columns(self) -> int:
        """The values of the wide statistics come last."""
        return self.narrow_columns + sum(statistic.width or 0 for statistic in self.statistics)

    def result_dtype(self, statistic: Statistic) -> torch.dtype:
        return torch.int64 if statistic.name in CLASS_VALUED else self.dtype

    def values(self, row_stats: Tensor) -> list[Tensor]:
        """Returns a view of each statistic's values."""
        values, start = [], self.narrow_columns
        for column, statistic in enumerate(self.statistics, FIRST_VALUE_COLUMN):
            values.append(row_stats.narrow(-1, start, statistic.width) if statistic.width else row_stats[..., column])
            start += statistic.width or 0
        return values

    def results(self, row_stats: Tensor) -> tuple[Tensor, ...]:
        """Copies the values out, as the caller may change them."""
        pairs = zip(self.values(row_stats), map(self.result_dtype, self.statistics), strict=True)
        return tuple([values.to(dtype, copy=True, memory_format=torch.contiguous_format) for values, dtype in pairs])


def label_loss_query(loss: LabelLoss, scaling: Scaling, **settings: Any) -> Query:
    statistics = Statistic("log_prob", label=0, weight=0), Statistic("log_prob_sum", weight=1)
    used, is_summed = statistics[: 2 if loss.smoothing else 1], loss.reduction != "none"
    return Query(used, compute_dtype(loss.dtype), (scaling,), is_summed=is_summed, loss=loss, **settings)


class Readout(NamedTuple):
    """A query with its operands. `labels`, `weights`, `constants` and `valid` have a value for each row."""

    query: Query
    logits: Tensor  # or a `Head`
    teacher: Tensor = None  # logits or a `Head`; it gets no gradient
    labels: tuple[Tensor, ...] = ()  # one out of range makes its value and its row's gradient NaN
    weights: tuple[Tensor, ...] = ()  # a row whose weights are all 0 has a gradient of exactly 0
    constants: tuple[Tensor, ...] = ()
    valid: Tensor = None  # the rows that are not ignored; the others have values of 0 and no gradient
    class_weights: Tensor = None

    @property
    def dims(self) -> Dims:
        return (len(self.logits.shape) - 1,)

    @property
    def classes(self) -> int:
        return self.query.split.classes if self.query.split else self.logits.shape[-1]

    def map_vectors(self, change: Callable[[Tensor], Tensor], **others: Tensor) -> "Readout":
        labels, weights, constants = [tuple(map(change, own)) for own in (self.labels, self.weights, self.constants)]
        valid = None if self.valid is None else change(self.valid)
        return self._replace(labels=labels, weights=weights, constants=constants, valid=valid, **others)

    def with_heads_cast(self, cast: Callable[..., Tensor] = cast) -> "Readout":
        query, teacher = self.query, self.teacher
        teacher = teacher.to(query.teacher_dtype, query.widens_logits, cast) if query.teacher_dtype else teacher
        return self._replace(logits=self.logits.to(query.operand_dtype, query.widens_logits, cast), teacher=teacher)

    def with_top_labels(self, results: Sequence[Tensor]) -> "Readout":
        """Makes the top classes among a forward pass's results labels, as another GEMM might swap ties."""
        pairs = zip(self.query.statistics, results, strict=False)
        if not (tops := {(own.p, own.width): classes for own, classes in pairs if own.name == "top"}):
            return self
        places = {key: place for place, key in enumerate(tops, len(self.labels))}
        statistics = tuple(
            replace(own, label=places.get((own.p, own.width))) if own.label is None else own
            for own in self.query.statistics
        )
        return self._replace(query=replace(self.query, statistics=statistics), labels=(*self.labels, *tops.values()))

    def with_grad_outputs(self, grad_outputs: Sequence[Tensor | None]) -> "Readout":
        """For a backward pass: keeps only the statistics that have a grad_output, which becomes their weight."""
        pairs = [pair for pair in zip(self.query.statistics, grad_outputs, strict=False) if pair[1] is not None]
        statistics = tuple(replace(statistic, weight=place) for place, (statistic, _) in enumerate(pairs))
        return self._replace(query=replace(self.query, statistics=statistics), weights=tuple(grad for _, grad in pairs))
